"""Train mitigation plans on the folds of one cohort, with caches for column screening and for models."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.matrix import MatrixLayout
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import Concept
from dehusk.data.dates import compute_date_ranks
from dehusk.evaluation.settings import Settings
from dehusk.mitigation.transforms import TrainingSet, Transform
from dehusk.models.detector import Detector
from dehusk.models.trainers import ConstantInputError, fit, get_screening_limit, map_fits, select_training_columns
from dehusk.models.training import TrainedModel, TrainingInput
from dehusk.stats.sampling import draw_fraction, draw_latest_groups

MAX_FOLDS = 5
TARGET_VALIDATION_ROWS = 75  # of the smallest category, over all folds
MAX_FOLD_ROWS = 25_000  # bounds the cohort's row count times the fold count
RESCREEN_FRACTION = 0.1  # columns are screened again if a plan drops more than this fraction of the screened ones
# Evaluating every split threshold takes most of a boosting library's training time.
REDUCED_BIN_SETTINGS = {"xgboost": {"max_bin": 32}, "lightgbm": {"max_bin": 32}}
MAX_CONCURRENT_CELLS = 2_000_000  # a larger matrix keeps a library's own threads busy, and two would double the memory
NO_INDICES = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class MitigationPlan:
    """How one mitigation changes training."""

    description: str
    transforms: tuple[Transform, ...] = ()
    dropped_columns: Array = field(default_factory=lambda: NO_INDICES)  # indices into the table, ascending
    dropped_concepts: tuple[Concept, ...] = ()
    corrects_imbalance: bool = False  # it removes the cohort's association between label and packing
    full_budget: bool = False  # it is trained with the baseline's column and bin counts


BASELINE_PLAN = MitigationPlan("The unmodified model, trained on the unmodified cohort.", full_budget=True)


class MitigatedModel(NamedTuple):
    """A model trained under one plan, with the inputs that are needed to reproduce it."""

    trained: TrainedModel
    detector: Detector
    rows: Array  # training row indices
    weights: Array | None  # (training rows,)
    offsets: Array | None  # (training rows,) log-odds
    column_weights: dict[int, float]  # by index into the table


class CrossValidator:
    """Train and validate plans on `cohort`, an array of row indices, with the trainer `model_name`.

    `folds` holds the validation rows of each fold, and `validation_rows` is their concatenation. `final_rows` are the
    training rows of the reported models.
    """

    def __init__(self, dataset: Dataset, cohort: Array, model_name: str, settings: Settings, seed: int) -> None:
        self.dataset, self.cohort, self.model_name = dataset, cohort, model_name
        self.settings, self.seed = settings, seed
        self.folds = list(draw_folds(dataset, cohort, dataset.categories, settings.split, seed))
        self.validation_rows = np.concatenate(self.folds)
        # One fold implies a large cohort, where retraining every plan on all rows would double the time.
        self.final_rows = cohort if len(self.folds) > 1 else self.get_training_rows(0)
        self._column_limit = get_screening_limit(model_name, settings.params)
        self._input_layout = dataset.table.build_layout(dataset.inputs)
        self._screening_cache: dict[tuple[bytes, bytes, int], Array] = {}
        self._model_cache: dict[tuple[bytes, bytes, tuple[Transform, ...], bool], MitigatedModel] = {}

    def get_training_rows(self, fold_index: int) -> Array:
        """Return the cohort's rows outside the fold."""
        return np.setdiff1d(self.cohort, self.folds[fold_index])

    def has_reduced_budget(self, rows: Array) -> bool:
        """Return whether mitigations trained on `rows` get half the baseline's columns and fewer bins, to save time.

        They do if screening limits the baseline's columns and the user has not set `screen`.
        """
        if "screen" in self.settings.params:
            return False
        return len(self._screen_columns(rows, NO_INDICES, self._column_limit)) == self._column_limit

    def score_validation_rows(self, plan: MitigationPlan, fold_count: int | None = None) -> Array:
        """Return the out-of-fold scores of `plan`, aligned with the rows of the first `fold_count` folds, or of all."""
        folds = self.folds[:fold_count]
        training_rows = [self.get_training_rows(fold_index) for fold_index in range(len(folds))]
        self.train_concurrently((plan, rows) for rows in training_rows)
        detectors = [self.train_model(plan, rows).detector for rows in training_rows]
        return np.concatenate(
            [detector.score(self.dataset.table, rows) for detector, rows in zip(detectors, folds, strict=True)]
        )

    def train_concurrently(self, requests: Iterable[tuple[MitigationPlan, Array]]) -> None:
        """Fill the cache with the model of each (plan, rows), on one thread each, if that is safe and faster.

        A plan with transforms needs the baseline of the same rows, which should already be cached.
        """
        if len(self.cohort) * len(self._input_layout.sources) > MAX_CONCURRENT_CELLS:
            return

        def train_request(request: tuple[MitigationPlan, Array]) -> None:
            with suppress(ConstantInputError):  # `train_model` raises it again for the caller that needs the model
                self.train_model(*request)

        list(map_fits(self.model_name, self.settings.device, train_request, list(requests)))

    def train_model(self, plan: MitigationPlan, rows: Array) -> MitigatedModel:
        """Return the model of `plan` on the row indices `rows`, from the cache if it has been trained before."""
        key = rows.tobytes(), plan.dropped_columns.tobytes(), plan.transforms, plan.full_budget
        if key not in self._model_cache:
            self._model_cache[key] = self._fit_model(plan, rows)
        return self._model_cache[key]

    def _fit_model(self, plan: MitigationPlan, rows: Array) -> MitigatedModel:
        dataset, table = self.dataset, self.dataset.table
        is_reduced = self.has_reduced_budget(rows) and not plan.full_budget
        column_limit = self._column_limit // 2 if is_reduced else self._column_limit
        bin_settings = REDUCED_BIN_SETTINGS.get(self.model_name, {}) if is_reduced else {}
        layout = self._select_layout(plan, rows, column_limit)
        matrix, params = table.build_matrix(layout, rows), bin_settings | self.settings.params | {"screen": 0}
        training_input = TrainingInput(
            matrix,
            dataset.labels[rows],
            matrix.take_rows(NO_INDICES),
            NO_INDICES,
            self.seed,
            params,
            self.settings.device,
        )
        baseline_importances = self.train_model(BASELINE_PLAN, rows).detector.importances if plan.transforms else {}
        training_set = TrainingSet(dataset, rows, training_input, baseline_importances)
        for transform in plan.transforms:
            training_set = transform(training_set)
        training_input = training_set.training_input
        trained = fit(self.model_name, training_input)
        recorded_settings = {"seed": self.seed, **trained.fit.settings}
        recorded_settings |= {"screen": column_limit, "columns_offered": len(self._input_layout.sources)}
        trained = replace(trained, fit=replace(trained.fit, settings=recorded_settings))
        column_weights = () if training_input.column_weights is None else training_input.column_weights.tolist()
        return MitigatedModel(
            trained,
            trained.build_detector(table),
            training_set.rows,
            training_input.weights,
            training_input.offsets,
            dict(zip(layout.sources.tolist(), column_weights, strict=False)),
        )

    def _select_layout(self, plan: MitigationPlan, rows: Array, column_limit: int) -> MatrixLayout:
        screened = self._screen_columns(rows, NO_INDICES, column_limit)
        remaining = screened[~np.isin(self._input_layout.sources[screened], plan.dropped_columns)]
        if len(remaining) < (1 - RESCREEN_FRACTION) * len(screened) or (plan.full_budget and len(plan.dropped_columns)):
            remaining = self._screen_columns(rows, plan.dropped_columns, column_limit)
        return self._input_layout.select_columns(remaining)

    def _screen_columns(self, rows: Array, dropped_columns: Array, column_limit: int) -> Array:
        """Return the indices, into the layout of all inputs, of the columns that pass screening on `rows`."""
        key = rows.tobytes(), dropped_columns.tobytes(), column_limit
        if key not in self._screening_cache:
            indices = np.flatnonzero(~np.isin(self._input_layout.sources, dropped_columns))
            matrix = self.dataset.table.build_matrix(self._input_layout.select_columns(indices), rows)
            selected = select_training_columns(matrix, self.dataset.labels[rows], column_limit, self.seed)
            self._screening_cache[key] = indices[selected.indices]
        return self._screening_cache[key]


def draw_folds(dataset: Dataset, cohort: Array, strata: Array, split: str, seed: int) -> Iterator[Array]:
    """Yield as many fifths of the cohort as its smallest stratum needs; if `split` is "time", the latest fifth.

    `strata` has a code for each row of the dataset.
    """
    remaining = cohort
    if split == "time":
        date_ranks = compute_date_ranks(dataset)[remaining]
        yield remaining[draw_latest_groups(date_ranks, dataset.groups[remaining], 1 / MAX_FOLDS)]
        return
    smallest_count = int(np.unique(strata[remaining], return_counts=True)[1].min())
    required_folds = math.ceil(TARGET_VALIDATION_ROWS * MAX_FOLDS / smallest_count)
    fold_count = min(MAX_FOLDS, required_folds, max(1, MAX_FOLD_ROWS // len(remaining)))
    rng = create_rng(seed, "folds")
    for fold_index in range(fold_count):
        fraction = 1 / (MAX_FOLDS - fold_index)
        is_drawn = draw_fraction(strata[remaining], dataset.groups[remaining], fraction, rng)
        if is_drawn.any():
            yield remaining[is_drawn]
        remaining = remaining[~is_drawn]
