"""Detection of columns that leak the label, the packing label or a row's identity."""

import re
from collections.abc import Sequence

import numpy as np

from dehusk.core.arrays import Array, pack_bits, split_into_batches
from dehusk.core.dataset import UNKNOWN
from dehusk.core.feature import Family, Feature
from dehusk.core.table import BITS, Table
from dehusk.features.bookkeeping import describe_bookkeeping_kind
from dehusk.kernels.bit_matrix import count_masked_bits
from dehusk.stats.sampling import subsample_rows

MIN_LEAK_ACCURACY = 0.995  # balanced accuracy; below 1 to tolerate a few corrected labels
MIN_CLASS_ROWS = 10  # with fewer rows in either class, a column can separate them by chance
SCREENING_ROWS = 1000
HEX_DIGEST_PATTERN = re.compile(r"[0-9a-fA-F]{32,}")


def find_leaks(
    table: Table, features: Sequence[Feature], candidates: Array, labels: Array, packed: Array | None
) -> tuple[dict[str, str], list[str]]:
    """Check the table columns with indices `candidates` for leaks.

    `features` has one entry per table column. `labels` and `packed` are (rows,) of 1, 0 or UNKNOWN. Return the reason
    for each leaking column, by name, and the names of the static features that separate the classes perfectly.
    """
    leaks = {}
    for index in candidates.tolist():
        feature = features[index]
        if feature.family is Family.BOOKKEEPING:
            leaks[feature.name] = f"By its name it is {describe_bookkeeping_kind(feature.token)}."
        elif not feature.is_static and (reason := _detect_identifier(table, index)):
            leaks[feature.name] = reason
    remaining = np.array([index for index in candidates.tolist() if features[index].name not in leaks], np.int64)
    perfect_separators = []
    for index, score in find_separating_columns(table, remaining, labels).items():
        if not features[index].is_static:
            leaks[features[index].name] = f"It restates the label: alone it gets {score:.1%} balanced accuracy."
        elif score == 1:
            perfect_separators.append(features[index].name)
    if packed is not None:
        unrecognised = np.array([index for index in remaining.tolist() if not features[index].is_static], np.int64)
        for index, score in find_separating_columns(table, unrecognised, packed).items():
            reason = f"It restates the packing label: alone it gets {score:.1%} balanced accuracy on that."
            leaks.setdefault(features[index].name, reason)
    return leaks, perfect_separators


def find_separating_columns(table: Table, columns: Array, targets: Array) -> dict[int, float]:
    """Return {column index: balanced accuracy} for those of `columns` that predict `targets` on their own.

    `targets` is (rows,) of 1, 0 or UNKNOWN. A column qualifies at MIN_LEAK_ACCURACY or above.
    """
    known_rows = np.flatnonzero(targets != UNKNOWN)
    class_counts = np.bincount(targets[known_rows], minlength=2)
    if class_counts.min() < MIN_CLASS_ROWS:
        return {}
    scores = np.zeros(len(columns))
    descriptors = [table.columns[index] for index in columns.tolist()]
    is_text = np.array([column.categories is not None for column in descriptors], bool)
    is_flag = np.array([column.is_flag for column in descriptors], bool)
    if is_flag.any():
        rates = (
            count_masked_bits(np.asarray(table.blocks[BITS]), pack_bits(np.array([targets == 0, targets == 1])))
            / class_counts
        )
        positions = np.array([column.position for column in descriptors])[is_flag]
        scores[is_flag] = (1 + np.abs(rates[positions, 1] - rates[positions, 0])) / 2
    for index in np.flatnonzero(is_text):
        scores[index] = _score_categories(table.get_stored_values(columns[index])[known_rows] + 1, targets[known_rows])
    # A small sample of each class eliminates nearly every numeric column; only the remainder are sorted in full.
    rng = np.random.default_rng(0)
    rows_by_class = (np.flatnonzero(targets == target) for target in (0, 1))
    sample = np.sort(
        np.concatenate(
            [subsample_rows(class_rows, targets[class_rows], SCREENING_ROWS // 2, rng) for class_rows in rows_by_class]
        )
    )
    numeric_indices = np.flatnonzero(~is_flag & ~is_text)
    for rows in (sample, known_rows):
        for batch in split_into_batches(len(numeric_indices), 64 * len(rows)):
            scores[numeric_indices[batch]] = _score_best_thresholds(
                table.read_numbers(columns[numeric_indices[batch]], rows), targets[rows]
            )
        numeric_indices = numeric_indices[scores[numeric_indices] >= MIN_LEAK_ACCURACY - 0.03]
    return {
        int(columns[index]): round(float(scores[index]), 9) for index in np.flatnonzero(scores >= MIN_LEAK_ACCURACY)
    }


def _score_best_thresholds(numbers: Array, targets: Array) -> Array:
    """Return (columns,) the best balanced accuracy of a single threshold on `numbers` (columns, rows).

    `targets` is (rows,) of 0 and 1. Missing values go to whichever branch scores higher.
    """
    weights = np.where(targets == 1, 1 / targets.sum(), -1 / (targets == 0).sum())
    order = np.argsort(numbers, axis=1)
    values, rate_differences = np.take_along_axis(numbers, order, axis=1), np.cumsum(weights[order], axis=1)[:, :-1]
    is_boundary = (values[:, :-1] != values[:, 1:]) & ~np.isnan(values[:, :-1])
    missing = (np.isnan(numbers) * weights).sum(axis=1, keepdims=True)
    return (
        1
        + np.where(is_boundary, np.maximum(np.abs(rate_differences), np.abs(rate_differences + missing)), 0).max(axis=1)
    ) / 2


def _score_categories(codes: Array, targets: Array) -> float:
    """Return the leave-one-out balanced accuracy of predicting `targets` (rows,) from the category `codes` (rows,)."""
    counts = np.bincount(2 * codes.astype(np.int64) + targets, minlength=2 * codes.max() + 2).reshape(-1, 2)
    is_singleton = counts.sum(axis=1) == 1  # values that occur once, such as rare families, are pooled
    counts = np.vstack([counts[~is_singleton], counts[is_singleton].sum(axis=0)])
    class_counts = counts.sum(axis=0)
    is_correct = (counts - 1) / class_counts > counts[:, ::-1] / class_counts[::-1]
    return float(((counts * is_correct).sum(axis=0) / class_counts).mean())


def _detect_identifier(table: Table, index: int) -> str | None:
    """Return the reason why column `index` is a row identifier, or None if it is not one."""
    column = table.columns[index]
    if table.n_rows < 2 * MIN_CLASS_ROWS or column.block == BITS:
        return None
    if column.categories is not None:
        if len(column.categories) > table.n_rows / 2:
            return f"It is text with {len(column.categories):,} values in {table.n_rows:,} rows, so an identifier."
        if len(column.categories) > MIN_CLASS_ROWS and all(map(HEX_DIGEST_PATTERN.fullmatch, column.categories)):
            return "It holds hashes."
        return None
    values = table.get_stored_values(index)
    head = values[: 2 * MIN_CLASS_ROWS]
    if not np.isfinite(head).all() or (head % 1).any() or len(np.unique(head)) < len(head):
        return None
    if (values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all():
        return "It counts along the rows, so it is a row number."
    if float(values.max()) - float(values.min()) < 2 * len(values) and len(np.unique(values)) == len(values):
        return "Every row has its own number from one dense range, so it is a row number."
    return None
