"""How often the search for the worst slice finds a planted one, and how often it claims one where none is planted.

Rows have a toolchain (5 values), a wrapper (4), a signature (2) and a month (36), all independent. The planted
toolchain has five times the others' error rate. Half of the rows are benign.
"""

import argparse

import numpy as np

from dehusk.stats.slice_search import find_worst_slices

VALUE_COUNTS = (5, 4, 2, 36)
PLANTED_RATIO = 5


def search_random_rows(seed, row_count, error_rate, ratio):
    """Return the claimed (column, value) pairs, most significant first. Toolchain 0 has `ratio` times `error_rate`."""
    rng = np.random.default_rng(seed)
    columns = [rng.integers(0, count, row_count) for count in VALUE_COUNTS]
    is_error = rng.random(row_count) < error_rate * np.where(columns[0] == 0, ratio, 1)
    tests = find_worst_slices(is_error, np.arange(row_count) % 2, np.arange(row_count), columns)
    return [(test.column, test.value) for test in tests]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=300)
    seeds = range(parser.parse_args().seeds)
    for row_count, error_rate in (300, 0.05), (500, 0.05), (1000, 0.02), (1000, 0.05), (3000, 0.02):
        found = [search_random_rows(seed, row_count, error_rate, PLANTED_RATIO)[:1] == [(0, 0)] for seed in seeds]
        claimed = [bool(search_random_rows(seed, row_count, error_rate, 1)) for seed in seeds]
        print(
            f"{row_count:,} rows, {error_rate:.0%} errors: planted slice first in {np.mean(found):.1%}; "
            f"a slice claimed without cause in {np.mean(claimed):.1%}"
        )


if __name__ == "__main__":
    main()
