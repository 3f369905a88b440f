"""Benchmark extraction of a 56,000-column vocabulary against a naive script that uses pefile, Capstone and sets.

Every dehusk run starts with an empty row cache and new workers, and is pinned to as many cores as it has workers. Its
time includes starting the workers and building the table. The script's time is CPU time on a sample, scaled up.
The benchmark also checks that the locator agrees with the extracted values, and counts how often it opens each file.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from measure import Cost, measure
from naive_extraction import NaiveExtractor, extract_ngrams

from dehusk.core.dataset import Source
from dehusk.core.sample import Sample
from dehusk.data.extraction.pipeline import extract_table
from dehusk.evidence.located import observe
from dehusk.features.names import parse_feature
from dehusk.features.packware.locator import PresenceLocator, is_locatable
from dehusk.features.packware.vocabulary import select_vocabulary
from dehusk.pe.image import Image
from dehusk.rules.book import load_rules

COLUMN_COUNT = 56_000
LOCATED_FEATURE_COUNT = 50
VOCABULARY_STEP = 5  # the vocabulary is selected from every n-th file


class TimedRun(NamedTuple):
    source: Source
    cost: Cost
    cpu: float


@contextmanager
def use_empty_cache():
    with tempfile.TemporaryDirectory() as directory:
        os.environ["DEHUSK_CACHE"] = directory
        yield


@contextmanager
def pin_cores(core_count):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def pad_vocabulary(vocabulary, samples):
    """Pad `vocabulary` to COLUMN_COUNT with n-grams of `samples`; harmless files have fewer imports than packware's."""
    names, rng = dict.fromkeys(vocabulary), random.Random(0)
    for sample in rng.choices(samples, k=1000):
        if len(names) < COLUMN_COUNT:
            data = sample.path.read_bytes()
            start = rng.randrange(len(data))
            names |= dict.fromkeys(f"ngram_{gram!r}" for gram in sorted(extract_ngrams(data[start : start + 500])))
    return list(names)[:COLUMN_COUNT]


def write_distinct_copies(samples, copy_count, directory):
    """Yield `copy_count` copies of each sample, with the copy's index appended so that none is a cache hit."""
    for copy in range(copy_count):
        for sample_index, sample in enumerate(samples):
            path = Path(directory) / f"{copy}-{sample_index}"
            path.write_bytes(sample.path.read_bytes() + copy.to_bytes(4, "little"))
            yield Sample(path, path.name)


def time_extraction(title, samples, vocabulary, workers):
    with pin_cores(workers), measure() as cost:
        cpu_start = sum(os.times()[:4])
        source = extract_table(samples, name="benchmark", vocabulary=vocabulary, workers=workers)
        cpu = sum(os.times()[:4]) - cpu_start
    print(f"  {title}: {cost}, {cpu:.2f} CPU s, {source.table.n_rows:,} rows, {len(source.skipped)} skipped")
    return TimedRun(source, cost, cpu)


def compare_core_counts(samples, vocabulary, *, also_cached=False):
    """Time extraction on two cores and on one, and return the one-core run."""
    print(f"{len(samples):,} files, {sum_file_sizes(samples) / 1e6:,.0f} MB")
    with use_empty_cache():
        two_core_cost = time_extraction("two cores", samples, vocabulary, 2).cost
        if also_cached:
            time_extraction("two cores, cached", samples, vocabulary, 2)
    with use_empty_cache():
        one_core_run = time_extraction("one core", samples, vocabulary, 1)
    print(f"  speedup of two cores over one: {one_core_run.cost.seconds / two_core_cost.seconds:.2f}x")
    return one_core_run


def sum_file_sizes(samples):
    return sum(sample.path.stat().st_size for sample in samples)


def count_differing_cells(table, vocabulary, rows, expected):
    indices = [table.column_index[name] for name in vocabulary]
    actual, mismatch_count = table.read_numbers(indices, np.array(rows)), 0
    for index, values, column in zip(indices, actual, zip(*expected, strict=True), strict=True):
        if categories := table.columns[index].categories:
            mismatch_count += sum(categories[int(code)] != text for code, text in zip(values, column, strict=True))
        else:
            mismatch_count += int((np.abs(values - np.array(column, float)) > 1e-6).sum())
    return mismatch_count


def check_locator(table, features, extracted_samples, rows):
    locator, indices = PresenceLocator(features, max_hits=1), [table.column_index[feature.name] for feature in features]
    set_count = mismatch_count = 0
    for row in rows:
        hits = locator.find_hits(Image(extracted_samples[row].path.read_bytes()))
        extracted = table.read_numbers(indices, np.array([row]))[:, 0] == 1
        set_count += int(extracted.sum())
        mismatch_count += int((extracted != [bool(hits[feature.name]) for feature in features]).sum())
    print(
        f"cells where the locator differs: {mismatch_count:,} of {len(rows) * len(features):,}, "
        f"of which {set_count:,} are 1"
    )


def count_reads(features, samples):
    """Locate `features` in this process, where an audit hook counts every file that Python opens."""

    def map_in_process(function, items, **_):
        return ((item, function(item)) for item in items)

    open_counts, paths, start = Counter(), {str(sample.path) for sample in samples}, time.process_time()
    sys.addaudithook(lambda event, args: open_counts.update([str(args[0])]) if event == "open" and args[1] else None)
    with patch.object(observe, "map_isolated", map_in_process):
        observe.observe(features, samples, rules=load_rules())
    counts = sorted({open_counts[path] for path in paths})
    print(
        f"locating {len(features)} features in {len(samples):,} files: {time.process_time() - start:.1f} CPU s; "
        f"opens of each file: {counts}"
    )


def run_peer(table, vocabulary, extracted_samples, rows):
    """Run the naive extractor on `rows`, and return its CPU seconds scaled to all `extracted_samples`."""
    peer, seconds, mismatch_count = NaiveExtractor(vocabulary), 0.0, 0
    for batch_start in range(0, len(rows), 200):
        start = time.process_time()
        expected = [peer(extracted_samples[row].path.read_bytes()) for row in rows[batch_start : batch_start + 200]]
        seconds += time.process_time() - start
        mismatch_count += count_differing_cells(table, vocabulary, rows[batch_start : batch_start + 200], expected)
    size_ratio = sum_file_sizes(extracted_samples) / sum_file_sizes(extracted_samples[row] for row in rows)
    scaled = seconds * min(size_ratio, len(extracted_samples) / len(rows))  # whichever favours the peer
    print(
        f"naive script: {seconds:.1f} CPU s for {len(rows):,} files, so {scaled:.1f} s for {len(extracted_samples):,}"
    )
    print(f"cells where it differs: {mismatch_count:,} of {len(rows) * len(vocabulary):,}")
    return scaled


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("directory", type=Path, help="harmless PE files")
    parser.add_argument("--step", type=int, default=3, help="use every n-th file")
    parser.add_argument("--peer-step", type=int, default=10, help="the peer and the locator read every n-th of those")
    parser.add_argument("--times", type=int, default=10, help="distinct copies of each file in the second round")
    options = parser.parse_args()
    paths = [path for path in sorted(options.directory.rglob("*")) if path.is_file() and path.suffix != ".csv"]
    samples = [Sample(path, str(path.relative_to(options.directory))) for path in paths[:: options.step]]

    with use_empty_cache(), measure() as cost:
        selected = select_vocabulary(samples[::VOCABULARY_STEP])
    vocabulary = pad_vocabulary(selected, samples)
    print(f"selecting {len(selected):,} columns in {len(samples[::VOCABULARY_STEP]):,} files: {cost}")
    print(f"padded to {len(vocabulary):,} columns")
    with use_empty_cache():
        extract_table(samples[:2], name="compile", vocabulary=selected, workers=1)

    small_run = compare_core_counts(samples, vocabulary, also_cached=True)
    with tempfile.TemporaryDirectory() as directory:
        large_run = compare_core_counts(list(write_distinct_copies(samples, options.times, directory)), vocabulary)
    print(
        f"peak memory on one core at {options.times}x the files: {large_run.cost.peak_gb / small_run.cost.peak_gb:.2f}x"
    )

    table, extracted_samples = (
        small_run.source.table,
        [sample for sample in samples if sample.name not in small_run.source.skipped],
    )
    rows = list(range(0, len(extracted_samples), options.peer_step))
    peer = run_peer(table, vocabulary, extracted_samples, rows)
    for run, copy_count in (small_run, 1), (large_run, options.times):
        print(
            f"speedup of dehusk on one core, at {copy_count * len(extracted_samples):,} files: "
            f"{copy_count * peer / run.cost.seconds:.1f}x by wall time, {copy_count * peer / run.cpu:.1f}x by CPU time"
        )

    features = [feature for feature in map(parse_feature, vocabulary) if is_locatable(feature)]
    check_locator(table, features, extracted_samples, rows)
    count_reads(random.Random(0).sample(features, LOCATED_FEATURE_COUNT), [extracted_samples[row] for row in rows])


if __name__ == "__main__":
    main()
