"""Find evidence in a tree model's splits that its training data was preprocessed in a way that its file omits."""

import numpy as np

from dehusk.core.arrays import Array
from dehusk.kernels.tree_shapley import CATEGORICAL, FLAGS, INPUT, MISSING_LEFT
from dehusk.models.tree_arrays import TreeArrays

SENTINELS = (-1, -9, -99, -999, -9999, -99999, -999999)
MIN_LARGE_VALUE = 1000
MAX_LOG_VALUE = 45  # log(2**64) is 44.4
MIN_LARGE_COLUMNS = 2
MAX_FINITE_THRESHOLD = 1e30  # a split that only separates missing values has a threshold beyond this


def find_likely_sentinels(trees: TreeArrays, sample: Array) -> list[int]:
    """Return the SENTINELS in `sample`, (rows, inputs), that `trees` appear to have been trained to read as missing.

    XGBoost gives every split the same default direction unless its column had missing values in training. Both
    directions on columns that have a sentinel as their minimum, and no NaN, therefore suggest that it was missing.
    """
    splits = trees.nodes[(trees.nodes[:, INPUT] >= 0) & (trees.nodes[:, FLAGS] & CATEGORICAL == 0)]
    minima = sample.min(axis=0)[splits[:, INPUT]]  # NaN if the column has one
    return [value for value in SENTINELS if len(np.unique(splits[minima == value, FLAGS] & MISSING_LEFT)) == 2]


def has_signed_log_splits(trees: TreeArrays, sample: Array) -> bool:
    """Return whether the thresholds of `trees` fit the logarithms of `sample`, (rows, inputs), and not its values.

    Only non-negative columns with a median of at least MIN_LARGE_VALUE count. Standardised or min-max scaled inputs
    also give small thresholds, but those are negative or far below the logarithm of the median.
    """
    medians = np.median(np.nan_to_num(sample, posinf=0, neginf=0), axis=0)
    is_large = (medians >= MIN_LARGE_VALUE) & ~(sample < 0).any(axis=0)
    inputs = trees.nodes[:, INPUT]
    is_relevant = (inputs >= 0) & is_large[inputs] & (trees.nodes[:, FLAGS] & CATEGORICAL == 0)
    is_relevant &= np.abs(trees.values) < MAX_FINITE_THRESHOLD
    columns, inverse = np.unique(inputs[is_relevant], return_inverse=True)
    thresholds = trees.values[is_relevant]
    if len(columns) < MIN_LARGE_COLUMNS or thresholds.max() > 2 * MAX_LOG_VALUE or thresholds.min() < -0.01:
        return False
    highest = np.zeros(len(columns))
    np.maximum.at(highest, inverse, thresholds)
    return bool(np.mean((highest > np.log1p(medians[columns]) / 2) & (highest < MAX_LOG_VALUE)) > 0.5)
