"""Random inputs for `find_sparsemax_support`, and a reference implementation that sorts."""

import numpy as np


def generate_support_case(seed):
    """Return random positional arguments for `find_sparsemax_support`."""
    rng = np.random.default_rng(seed)
    row_count, term_count = rng.integers(1, 12), rng.choice([1, 5, 16, 19])
    column_count = rng.choice([1, 7, 128, 129, 700])
    deviation = rng.choice([0.001, 0.1, 1, 1e6])
    keys = np.sort(rng.integers(0, row_count * column_count, rng.integers(0, 3 * column_count)))
    left, right = rng.normal(size=(row_count, term_count)), rng.normal(size=(column_count, term_count))
    scale, shift = rng.normal(0, deviation, column_count), rng.normal(0, deviation, column_count)
    if seed % 3 == 0:
        shift.sort()  # each tile then has higher scores than the previous ones
    return left, right, scale, shift, keys, rng.random(len(keys)), int(rng.choice([3, 150, 1024]))


def find_support_by_sorting(left, right, scale, shift, keys, factors, limit):
    """Return the same indices as `find_sparsemax_support`, computed from the full score matrix."""
    scores = left @ right.T * scale + shift
    np.multiply.at(scores.reshape(-1), keys, factors)
    support = []
    for row, values in enumerate(scores):
        order = np.argsort(-values, kind="stable")[:limit]
        size = max(k for k in range(1, len(order) + 1) if 1 + k * values[order[k - 1]] > values[order[:k]].sum())
        support += sorted(row * len(values) + order[:size])
    return support
