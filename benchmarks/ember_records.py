"""Time the vectorisation of EMBER's JSONL against a naive script that uses json and FeatureHasher.

Each input is repeated to --rows records. dehusk's time covers the whole reader, which also validates each record,
counts the tokens in each bucket and infers packing.
"""

import argparse
import json
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from measure import measure
from naive_vectors import vectorise_record

from dehusk.formats.ember.lines import read_lines
from dehusk.formats.reading import read_source


def write_repeated_records(input_path, output_path, row_count):
    """Cycle the records at `input_path` to `row_count` lines, with unique hashes so that none is a duplicate."""
    records = [json.loads(line.text) for line in islice(read_lines([input_path]), row_count)]
    with output_path.open("w") as file:
        for number, record in enumerate(islice(cycle(records), row_count)):
            print(json.dumps(record | {"sha256": f"{number:064x}"}), file=file)


def read_naive_vectors(path):
    with path.open() as lines:
        return np.array([vectorise_record(json.loads(line)) for line in lines])


def measure_call(title, function):
    """Print the cost of calling `function`, and return its result and its CPU seconds."""
    with measure() as cost:
        start = time.process_time()
        result = function()
        cpu_seconds = time.process_time() - start
    print(f"  {title}: {cost}, {cpu_seconds:.2f} CPU s")
    return result, cpu_seconds


def compare_readers(input_path, row_count):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "records.jsonl"
        write_repeated_records(input_path, path, 10)
        read_source(path), read_naive_vectors(path)  # warm up imports and compilation
        write_repeated_records(input_path, path, row_count)
        print(f"{input_path.name}: {row_count:,} records, {path.stat().st_size / 1e6:,.0f} MB")
        source, dehusk_seconds = measure_call("dehusk", lambda: read_source(path))
        expected, naive_seconds = measure_call("naive script", lambda: read_naive_vectors(path))
    mismatch_count = (expected != source.table.read_numbers(range(expected.shape[1])).T).sum()
    speedup = naive_seconds / dehusk_seconds
    print(f"  {speedup:.1f}x by CPU time; cells that differ: {mismatch_count:,} of {expected.size:,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, nargs="+", help="JSONL of PE files, of any EMBER version")
    parser.add_argument("--rows", type=int, default=30_000)
    options = parser.parse_args()
    for records_path in options.records:
        compare_readers(records_path, options.rows)
