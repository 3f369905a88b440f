"""`dehusk.explain`: TRUSTEE alone, on any rows and any classifier's predictions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.core.matrix import NO_LEVEL, Matrix, MatrixLayout
from dehusk.core.table import Table
from dehusk.data.groups import assign_groups, find_duplicate_sets
from dehusk.formats.in_memory import create_table_builder
from dehusk.runtime.imports import pause_garbage_collection
from dehusk.schema.runs import SurrogateReport
from dehusk.surrogate.explanation import Explanation, explain_matrix
from dehusk.surrogate.selection import SurrogateSettings
from dehusk.surrogate.trust_report import build_trust_report

GROUP_COLUMN = "\0group"  # cannot collide with the caller's column names


class SurrogateTree:
    """A small decision tree that approximates a classifier's predictions."""

    def __init__(self, explanation: Explanation, table: Table, names: list[str], classes: Array, groups: Array) -> None:
        self._explanation, self._table, self._groups = explanation, table, groups
        self._layout = explanation.builder.matrix.layout
        self.feature_names = names
        self.classes = classes
        self.n_leaves = explanation.selection.tree.n_leaves
        self.fidelity = explanation.fidelity  # accuracy against the predictions, on `untouched_rows`
        self.untouched_rows = explanation.test_rows
        self.importances = np.bincount(self._layout.sources, explanation.importances, minlength=len(names))

    @cached_property
    def report(self) -> SurrogateReport:
        """The trust report: nodes, branches, agreement, and fidelity against size."""
        return build_trust_report(self._explanation, self._table, self._groups)

    def predict(self, X: Any) -> Array:
        """Return (rows,) predictions, with the values of `classes`.

        `X` has the explained columns, which are matched by name if it has their names and otherwise by position.
        """
        tree = self._explanation.selection.tree
        used_columns, split_indices = np.unique(tree.columns[tree.splits], return_inverse=True)
        sources, source_indices = np.unique(self._layout.sources[used_columns], return_inverse=True)
        X = X if hasattr(X, "shape") else np.asarray(X)
        table = create_table_builder(self._select_columns(X, sources))[0].build_table()
        values = np.empty((len(used_columns), X.shape[0]))
        for row, (column, index) in enumerate(zip(used_columns, source_indices, strict=True)):
            values[row] = self._read_values(table, index, column)
        columns = np.zeros_like(tree.columns)
        columns[tree.splits] = split_indices
        matrix = Matrix(
            MatrixLayout(used_columns, np.full(len(used_columns), NO_LEVEL), 0), np.empty((0, 0), np.uint64), values
        )
        return self.classes[replace(tree, columns=columns).predict(matrix)]

    def __repr__(self) -> str:
        return f"<SurrogateTree: {self.n_leaves} leaves, fidelity {self.fidelity:.3f}>"

    def _select_columns(self, X: Any, sources: Array) -> Any:
        if hasattr(X, "iloc") and X.ndim == 2:
            index_by_name = {str(name): index for index, name in enumerate(X.columns)}
            if len(index_by_name) == X.shape[1] and index_by_name.keys() >= set(self.feature_names):
                return X.iloc[:, [index_by_name[self.feature_names[source]] for source in sources]]
        if len(X.shape) != 2 or X.shape[1] != len(self.feature_names):
            raise InputError(
                f"X has the shape {X.shape}, and the tree was fitted to {len(self.feature_names):,} columns."
            )
        if hasattr(X, "iloc"):
            return X.iloc[:, sources]
        return (X.tocsc() if hasattr(X, "tocsc") else np.asarray(X))[:, sources]

    def _read_values(self, table: Table, index: int, column: int) -> Array:
        """Return (rows,): the values of the matrix column `column`, read from the column `index` of `table`."""
        training_column = self._table.columns[self._layout.sources[column]]
        if training_column.categories is None:
            if table.columns[index].categories:
                raise InputError(
                    f"Column {training_column.name!r} held numbers when the tree was fitted, and now holds text."
                )
            return table.read_numbers([index])[0]
        levels, codes = table.factorize_column(index)
        return np.array(
            [*(level == training_column.categories[self._layout.levels[column]] for level in levels), False]
        )[codes]


@pause_garbage_collection()  # a wide table has several objects for each column
def explain(
    X: Any,
    predictions: Any,
    *,
    inner: int = 20,
    outer: int = 10,
    sample_fraction: float = 0.1,
    seed: int = 0,
    method: str = "steady",
    top_k: int = 10,
    max_leaves: int = 32,
    groups: Any = None,
    feature_names: Sequence[str] | None = None,
) -> SurrogateTree:
    """Fit a small decision tree to a classifier's predictions.

    `X` is (rows, columns): an array, DataFrame or sparse matrix. `predictions` is the classifier's output for each row,
    one of two values. Identical rows, and rows that share a value of `groups`, stay in one partition. "published" uses
    `inner`, `outer`, `sample_fraction` and `top_k`; "steady" uses `outer` folds and at most `max_leaves` leaves.
    """
    settings = SurrogateSettings(method, inner, outer, sample_fraction, top_k, max_leaves)
    builder, names = create_table_builder(X, feature_names)
    if groups is not None:
        builder.append_column(GROUP_COLUMN, groups)
    table, columns = builder.build_table(), np.arange(len(names))
    if not names or not table.n_rows:
        raise InputError(f"X has {table.n_rows} rows and {len(names)} columns.")
    classes, targets = _encode_predictions(predictions, table.n_rows)
    group_ids = find_duplicate_sets(table, columns)
    # A table of few flags has few distinct rows. Unseen data then repeats them too, so duplicates may be held out.
    if group_ids.max() < table.n_rows / 4:
        group_ids = np.arange(table.n_rows)
    group_ids = assign_groups(table, group_ids, [] if groups is None else [GROUP_COLUMN])
    explanation = explain_matrix(table.build_matrix(table.build_layout(columns)), targets, group_ids, settings, seed)
    return SurrogateTree(explanation, table, names, classes, group_ids)


def _encode_predictions(predictions: Any, n_rows: int) -> tuple[Array, Array]:
    """Return the distinct classes of `predictions`, at most two, and (rows,) uint8 indices into them."""
    values = np.asarray(predictions)
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise InputError(f"There are {n_rows:,} rows, and the predictions have the shape {values.shape}.")
    if any(value is None or value != value for value in set(values.ravel().tolist())):
        raise InputError("Some predictions are missing.")
    classes, targets = np.unique(values.ravel(), return_inverse=True)
    if len(classes) > 2:
        raise InputError(f"The predictions take {len(classes):,} values, not two. Pass decisions, as in scores >= 0.5.")
    return classes, targets.astype(np.uint8)
