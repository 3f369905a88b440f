"""The input, output and description of a trainable model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from dehusk.core.arrays import Array, split_into_batches
from dehusk.core.errors import InputError
from dehusk.core.matrix import Matrix, MatrixLayout
from dehusk.core.table import Table
from dehusk.models.detector import Detector
from dehusk.models.tree_arrays import BoundTrees, TreeArrays

SCORE_BATCH_BYTES = 128 << 20


@dataclass(frozen=True)
class Trainer:
    """The properties of one trainable model, such as `--model forest`. Its backend does the training."""

    file_name: str  # of the serialised model
    file_format: str  # a description of that file, for the user
    min_accuracy: float | None = None  # the test accuracy that the paper requires of a run
    screening_limit: int = 2048  # the default of the `screen` setting: columns kept of a wider table
    paper_settings: Mapping[str, Any] = field(default_factory=dict)  # overrides that reproduce the paper
    column_sampling_setting: str | None = None  # boosting only: the setting for the column fraction per split
    is_thread_safe: bool = False  # whether several fits on the CPU may run at once in one process
    splits_at_values: bool = False  # whether each split is `value < t` for a training value t, and never a midpoint
    supports_groups: bool = False  # whether training uses `TrainingInput.groups`
    # Each raises MissingExtraError if an optional dependency is not installed.
    check_training_dependencies: Callable[[], None] | None = None
    check_serialization_dependencies: Callable[[], None] | None = None


@dataclass(frozen=True)
class TrainingInput:
    """The data and settings of one training run."""

    train: Matrix
    train_labels: Array  # (rows,) 0 or 1
    validation: Matrix
    validation_labels: Array
    seed: int
    settings: Mapping[str, Any] = field(default_factory=dict)  # overrides of the model's defaults
    device: str = "cpu"
    weights: Array | None = None  # (training rows,)
    groups: Array | None = None  # (training rows,); TabNet then minimises the worst group's loss
    offsets: Array | None = None  # (training rows,) added to the log-odds in training only; boosting only
    column_weights: Array | None = None  # (columns,) at most 1; a lower weight penalises the column; boosting only


@dataclass(frozen=True)
class FitResult:
    """What `TrainableBackend.train_model` returns."""

    score: Callable[[Matrix], Array]  # a matrix with the training columns -> (rows,) probability of malicious
    settings: Mapping[str, Any]  # the effective settings; JSON values only
    importances: Array | None = None  # (columns,) as the library reports them
    native: Any = None  # the library's model object
    # For tree models. `export_trees` returns None if they are unsupported, and its leaves sum to `predict_margins` if
    # that is set, or else to `score`.
    export_trees: Callable[[], TreeArrays | None] | None = None
    predict_margins: Callable[[Matrix], Array] | None = None
    convert_matrix: Callable[[Matrix], Any] = Matrix.to_dense  # to the library's input


@dataclass(frozen=True)
class TrainedModel:
    """A fitted model, with the columns that screening selected for it."""

    name: str
    fit: FitResult
    columns: Array  # indices into `TrainingInput.train`
    layout: MatrixLayout  # of those columns

    def _find_split_columns(self) -> Array | None:
        """Return the ascending table columns that a boosted model uses, or None for another kind of model."""
        if self.fit.predict_margins is None or self.fit.importances is None:
            return None
        return np.unique(self.layout.sources[self.fit.importances != 0])  # every boosted split has a positive gain

    def build_detector(self, table: Table) -> Detector:
        """Return a Detector with threshold 0.5 whose importances are summed by column of `table` and sum to 1."""

        def predict_rows(predict: Callable[[Matrix], Array], table: Table, rows: Array) -> Array:
            batches = split_into_batches(len(rows), 4 * len(self.columns), SCORE_BATCH_BYTES)
            scores = [predict(table.build_matrix(self.layout, rows[batch])) for batch in batches]
            return np.concatenate([np.empty(0), *scores])

        def build_batch(table: Table, rows: Array) -> Any:
            return self.fit.convert_matrix(table.build_matrix(self.layout, rows))

        @cache
        def load_trees() -> BoundTrees | None:
            arrays = self.fit.export_trees() if self.fit.export_trees else None
            predict_outputs = partial(predict_rows, self.fit.predict_margins or self.fit.score)
            slope = float(self.fit.settings.get("sigmoid", 1)) if self.fit.predict_margins else 0.0
            return BoundTrees(arrays, self.layout.sources, build_batch, predict_outputs, 1.0, slope) if arrays else None

        by_matrix_column = np.zeros(len(self.columns)) if self.fit.importances is None else self.fit.importances
        totals = np.bincount(self.layout.sources, by_matrix_column)
        importances = {
            table.columns[index].name: float(totals[index] / totals.sum()) for index in totals.nonzero()[0].tolist()
        }
        columns, score_rows = np.unique(self.layout.sources), partial(predict_rows, self.fit.score)
        return Detector(
            self.name,
            columns,
            score_rows,
            0.5,
            self.fit.settings,
            importances,
            load_trees=load_trees,
            trained=self,
            find_split_columns=self._find_split_columns,
        )


def check_objective(settings: Mapping[str, Any], *allowed: str) -> None:
    """Raise InputError if `settings["objective"]` is set and is not one of `allowed`, which output a probability."""
    if settings.get("objective", allowed[0]) not in allowed:
        raise InputError(f"The objective {settings['objective']!r} does not output a probability. Use {allowed[0]!r}.")
