"""Audit a generated X_test.dat with a supplied model at several sizes, each in a fresh process.

The rows are synthetic: the reference vectors, with their sizes, counts, times and histograms jittered and their import
buckets mixed, and labelled by the model's score of the vector that they came from, with 5% flipped.
"""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from measure import measure

from dehusk.core.arrays import split_into_batches
from dehusk.features.ember.columns import get_column_indices, get_hash_blocks
from dehusk.features.ember.hashing import BlockKind

HISTOGRAM_FIRST_COLUMNS = ("histogram_0", "byteentropy_0")
LARGE_VALUE_THRESHOLD = 1000  # a value above this is a size, an address or a time


def write_vector_files(reference, directory, row_count):
    """Write `row_count` perturbed `reference` vectors and their labels to X_test.dat and y_test.dat in `directory`."""
    vectors, labels = reference["vectors"].astype(np.float32), reference["scores"] >= 0.5
    function_columns, rng = get_hash_blocks(3)[BlockKind.FUNCTIONS].columns, np.random.default_rng(0)
    large_columns = np.flatnonzero(np.median(vectors, axis=0) > LARGE_VALUE_THRESHOLD)
    with (directory / "X_test.dat").open("wb") as vector_file, (directory / "y_test.dat").open("wb") as label_file:
        for batch in split_into_batches(row_count, vectors[0].nbytes):
            source_rows = rng.integers(len(vectors), size=batch.stop - batch.start)
            rows = vectors[source_rows]
            rows[:, large_columns] = np.rint(
                rows[:, large_columns] * rng.uniform(0.8, 1.2, (len(rows), len(large_columns)))
            )
            for start in (get_column_indices(3)[name] for name in HISTOGRAM_FIRST_COLUMNS):
                cells = rows[:, start : start + 256]
                cells *= 0.8 + 0.4 * rng.random(cells.shape, np.float32)
                cells /= cells.sum(axis=1, keepdims=True)
            rows[
                np.arange(len(rows))[:, None],
                rng.integers(function_columns.start, function_columns.stop, (len(rows), 4)),
            ] += 1
            rows.tofile(vector_file)
            (labels[source_rows] ^ (rng.random(len(rows)) < 0.05)).astype(np.int32).tofile(label_file)


def measure_audit(directory, model):
    import dehusk

    with measure() as cost:
        result = dehusk.audit(directory, model=model, out=directory / "report")
    run = result.runs[0]
    print(
        f"  {cost}, {time.process_time():.0f} CPU s; {np.sum(run.confusion):,} rows scored, accuracy "
        f"{run.accuracy:.3f}, fidelity {run.fidelity:.3f}, conclusion {result.summary.conclusion}",
        flush=True,
    )
    return cost.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path, help="an .npz with EMBER version 3 `vectors` and their `scores`")
    parser.add_argument("model", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000, 100_000, 1_000_000], help="the first warms up")
    parser.add_argument("--temporary-directory", type=Path, default=Path(tempfile.gettempdir()), help="not on tmpfs")
    options = parser.parse_args()
    reference = dict(np.load(options.reference))
    required_bytes, free_bytes = (
        max(options.rows) * reference["vectors"].shape[1] * 4,
        shutil.disk_usage(options.temporary_directory).free,
    )
    if free_bytes < 1.2 * required_bytes:
        parser.error(
            f"{options.temporary_directory} has {free_bytes / 1e9:.1f} GB free; "
            f"the largest file needs {required_bytes / 1e9:.1f} GB."
        )
    seconds = []
    for row_count in options.rows:
        with tempfile.TemporaryDirectory(dir=options.temporary_directory) as directory:
            write_vector_files(reference, Path(directory), row_count)
            print(f"{row_count:,} synthetic rows", flush=True)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                seconds.append(executor.submit(measure_audit, Path(directory), options.model).result())
    if len(seconds) > 1:
        print(f"{options.rows[-1]:,} rows over {options.rows[-2]:,}: {seconds[-1] / seconds[-2]:.1f}x the time")


if __name__ == "__main__":
    main()
