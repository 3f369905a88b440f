"""Transforms that a mitigation applies to a training set.

A `strata` argument is a (dataset rows,) array of indices into CATEGORIES.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from dehusk.core.arrays import Array, take_bits
from dehusk.core.dataset import Dataset
from dehusk.core.matrix import Matrix
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import CATEGORIES
from dehusk.features.names import parse_feature
from dehusk.models.training import TrainingInput

MIN_STRATUM_ROWS = 10  # smaller counts are raised to this in weights and offsets, to bound the influence of outliers
# The (benign, malicious) category indices of unpacked rows, packed rows, and rows without a packing label.
CLASS_PAIRS = [[CATEGORIES.index(f"{prefix}B"), CATEGORIES.index(f"{prefix}M")] for prefix in ("U", "P", "")]
COLUMN_SAMPLE_FRACTION = 0.125
PERMUTED_ROW_FRACTION = 0.5
MIN_COLUMN_WEIGHT = 0.1


@dataclass(frozen=True)
class TrainingSet:
    """A trainer's input, with the indices of the dataset rows that it contains."""

    dataset: Dataset
    rows: Array
    training_input: TrainingInput
    baseline_importances: Mapping[str, float]  # by column name, of the baseline trained on the same rows

    def replace_input(self, training_input: TrainingInput) -> TrainingSet:
        return replace(self, training_input=training_input)


Transform = Callable[[TrainingSet], TrainingSet]


def create_reweighting(strata: Array) -> Transform:
    """Return a transform that gives every stratum the same total weight, with a mean row weight of 1."""

    def reweight_rows(training_set: TrainingSet) -> TrainingSet:
        row_strata = strata[training_set.rows]
        weights = 1 / np.maximum(np.bincount(row_strata), MIN_STRATUM_ROWS)[row_strata]
        return training_set.replace_input(replace(training_set.training_input, weights=weights / weights.mean()))

    return reweight_rows


def create_logit_adjustment(strata: Array) -> Transform:
    """Return a transform that sets each row's offset to the prior log-odds of its class pair in `strata`.

    The model then does not need to learn the prior from the columns.
    """

    def add_prior_offsets(training_set: TrainingSet) -> TrainingSet:
        row_strata = strata[training_set.rows]
        counts, offsets = np.bincount(row_strata, minlength=len(CATEGORIES)), np.zeros(len(CATEGORIES))
        for pair in CLASS_PAIRS:
            if counts[pair].all():  # with one class the log-odds are infinite, and the rows would have zero gradient
                benign_count, malicious_count = np.maximum(counts[pair], MIN_STRATUM_ROWS)
                offsets[pair] = np.log(malicious_count / benign_count)
        return training_set.replace_input(replace(training_set.training_input, offsets=offsets[row_strata]))

    return add_prior_offsets


def create_undersampling(strata: Array) -> Transform:
    """Return a transform that subsamples every stratum to the smallest one with at least MIN_STRATUM_ROWS rows.

    It must precede any other transform, because it does not subsample weights, offsets or groups.
    """

    def undersample_rows(training_set: TrainingSet) -> TrainingSet:
        row_strata, original = strata[training_set.rows], training_set.training_input
        counts, rng = np.bincount(row_strata), create_rng(original.seed, "balance")
        size = counts[counts >= MIN_STRATUM_ROWS].min(initial=counts.max())
        samples = [rng.permutation(np.flatnonzero(row_strata == stratum))[:size] for stratum in np.unique(row_strata)]
        indices = np.sort(np.concatenate(samples))
        sampled = replace(
            original, train=original.train.take_rows(indices), train_labels=original.train_labels[indices]
        )
        return replace(training_set, rows=training_set.rows[indices], training_input=sampled)

    return undersample_rows


def create_group_assignment(strata: Array) -> Transform:
    """Return a transform that passes `strata` to the trainer as the groups of a group-robust loss."""

    def assign_groups(training_set: TrainingSet) -> TrainingSet:
        return training_set.replace_input(replace(training_set.training_input, groups=strata[training_set.rows]))

    return assign_groups


def create_permutation(columns: Array) -> Transform:
    """Return a transform in which PERMUTED_ROW_FRACTION of the rows copy `columns` from a random row of either class.

    `columns` are indices into the table. Labels are unchanged.
    """

    def permute_columns(training_set: TrainingSet) -> TrainingSet:
        original = training_set.training_input
        matrix, rng = original.train, create_rng(original.seed, "swap")
        row_count, flag_count = matrix.n_rows, matrix.layout.n_flags
        is_permuted = rng.random(row_count) < PERMUTED_ROW_FRACTION
        source_rows = np.where(is_permuted, rng.permutation(row_count), np.arange(row_count))
        is_selected = np.isin(matrix.layout.sources, columns)
        flags, numeric = np.flatnonzero(is_selected[:flag_count]), np.flatnonzero(is_selected[flag_count:])
        bits, numbers = matrix.bits.copy(), matrix.numbers.copy()
        bits[flags], numbers[numeric] = take_bits(bits, flags, source_rows), numbers[np.ix_(numeric, source_rows)]
        return training_set.replace_input(replace(original, train=Matrix(matrix.layout, bits, numbers)))

    return permute_columns


def create_column_sampling(setting_name: str) -> Transform:
    """Return a transform that samples columns at each split, so that the trees do not all use the same ones.

    `setting_name` is the trainer's parameter for the sampled fraction. A smaller fraction set by the user is kept.
    """

    def set_sample_fraction(training_set: TrainingSet) -> TrainingSet:
        original = training_set.training_input
        fraction = max(COLUMN_SAMPLE_FRACTION, round(original.train.n_columns**-0.5, 3))
        if isinstance(user_fraction := original.settings.get(setting_name), float):
            fraction = min(fraction, user_fraction)
        return training_set.replace_input(replace(original, settings={**original.settings, setting_name: fraction}))

    return set_sample_fraction


def penalise_families(training_set: TrainingSet) -> TrainingSet:
    """Weight each column by the fraction of the baseline's importance that is outside its feature family."""
    original, importances = training_set.training_input, training_set.baseline_importances
    columns = training_set.dataset.table.columns
    names = [columns[source].name for source in original.train.layout.sources.tolist()]
    _, families = np.unique([parse_feature(name).family for name in (*names, *importances)], return_inverse=True)
    family_importances = np.bincount(families, [*np.zeros(len(names)), *importances.values()])
    weights = np.maximum(1 - family_importances[families[: len(names)]], MIN_COLUMN_WEIGHT)
    return training_set.replace_input(replace(original, column_weights=weights / weights.max()))
