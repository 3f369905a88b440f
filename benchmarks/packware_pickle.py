"""Read a synthetic table in the layout of packware's wild.pickle, and compare with pandas.read_pickle.

    python benchmarks/packware_pickle.py TABLE.parquet [--temporary-directory DIR] [--no-peer]

TABLE comes from wild_shaped.py. Its flags become one bool block, half its numbers int64 and half float64; a source
column and 20 columns of section names are added. The pickle is written to a temporary directory under DIR.
Each reader runs in a separate process, and every cell that dehusk returns is compared with what was written.
"""

import argparse
import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from measure import measure

from dehusk.formats.packware.reader import read_packware_pickle

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.formats.packware.legacy_pickle import dump_pickle, make_legacy_frame, make_raw_array

BATCH_COLUMNS = 2000


def iter_columns(parquet: Path):
    """Yield the name and the (rows,) values of each column of the synthetic table."""
    file = pq.ParquetFile(parquet)
    names, rng = file.schema_arrow.names, np.random.default_rng(0)
    for start in range(0, len(names), BATCH_COLUMNS):
        batch = file.read(names[start : start + BATCH_COLUMNS], use_threads=False)
        for number, (name, column) in enumerate(zip(batch.column_names, batch.columns, strict=True)):
            values = column.to_numpy()
            if values.dtype.kind == "f":
                values = values.astype(np.int64 if "_field" in name and number % 2 else np.float64)
            yield name, values.astype(bool) if values.dtype == np.uint8 else values
    yield "source", rng.choice(np.array(["wild", "wild-ember"], object), file.metadata.num_rows)
    for number in range(1, 21):
        section_names = np.array([".text", ".rdata", ".data", ".rsrc", "UPX0", "none"], object)
        yield f"pesection_{number}_name", rng.choice(section_names, file.metadata.num_rows)


def write_pickle(parquet: Path, path: Path) -> str:
    names, column_indices, contents = [], {}, {}
    for name, values in iter_columns(parquet):
        column_indices.setdefault(values.dtype, []).append(len(names))
        names.append(name)
        if values.dtype == object:
            contents.setdefault(values.dtype, []).extend(values)
        else:
            contents.setdefault(values.dtype, path.with_name(values.dtype.name))
            with contents[values.dtype].open("ab") as spool:
                spool.write(values.tobytes())
    blocks = []
    for dtype, content in contents.items():
        stored = content if isinstance(content, list) else content.read_bytes()
        blocks.append(
            (np.array(column_indices[dtype]), make_raw_array((len(column_indices[dtype]), len(values)), dtype, stored))
        )
    dump_pickle(make_legacy_frame(names, blocks, len(values)), path)
    return f"{len(values):,} rows x {len(names):,} columns, {path.stat().st_size / 1e9:.2f} GB"


def measure_dehusk(parquet: Path, path: Path) -> str:
    with measure() as cost:
        source = read_packware_pickle(path)
    table, equal_count = source.table, 0
    for index, (column, (name, values)) in enumerate(zip(table.columns, iter_columns(parquet), strict=True)):
        actual = (
            table.get_stored_values(index)
            if column.categories is None
            else np.array(column.categories)[table.get_stored_values(index)]
        )
        equal_count += column.name == name and np.array_equal(actual, values)
    return f"dehusk: {cost}; {equal_count:,} of {len(table.columns):,} columns equal; notes: {source.notes}"


def measure_pandas(_: Path, path: Path) -> str:
    with measure() as cost, warnings.catch_warnings(action="ignore"):
        shape = pd.read_pickle(path).shape  # safe only because this script wrote the file
    return f"pandas.read_pickle: {cost}; shape {shape}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parquet", type=Path)
    parser.add_argument("--temporary-directory", type=Path)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.temporary_directory) as directory:
        for step in (
            (write_pickle, measure_dehusk) if arguments.no_peer else (write_pickle, measure_dehusk, measure_pandas)
        ):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(step, arguments.parquet, Path(directory) / "wild.pickle").result(), flush=True)


if __name__ == "__main__":
    main()
