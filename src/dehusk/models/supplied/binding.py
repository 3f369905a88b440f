"""Bind a supplied model to the columns of one dataset."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.core.table import Table
from dehusk.models.detector import Detector
from dehusk.models.supplied.batching import InputBatcher
from dehusk.models.supplied.columns import match_columns
from dehusk.models.supplied.model import ContinuationInput, SuppliedModel, reraise_as_input_error
from dehusk.models.supplied.outputs import (
    ScoreScale,
    align_output,
    extract_scores,
    find_malicious_index,
    infer_score_scale,
    invert_score,
)
from dehusk.models.supplied.preprocessing_checks import find_likely_sentinels, has_signed_log_splits
from dehusk.models.tree_arrays import BoundTrees

PROBE_ROW_COUNT = 512  # evenly spaced rows on which the inputs and the score scale are checked
MAX_CHECKED_ROWS, MAX_CHECKED_CELLS = 10_000, 10_000_000  # for the comparison with the model's own decisions
TIE_TOLERANCE = 1e-6  # a score this close to the threshold is decided by the model's own rule


class BoundModel:
    """Scores rows of a dataset with a supplied model, so that its decisions equal those that its owner gets.

    `columns` holds the table column indices in the model's input order, and `notes` the assumptions to report.
    Construction scores the probe rows, and raises InputError if the model fails or its inputs are in doubt.
    """

    def __init__(self, model: SuppliedModel, dataset: Dataset) -> None:
        self.model, self._dataset = model, dataset
        self._match = match_columns(model, dataset)
        self.columns = self._match.columns
        self._batcher = InputBatcher(model, dataset, self._match)
        self._malicious_index = find_malicious_index(model, dataset)
        self._probe_rows = _select_spaced_rows(len(dataset), PROBE_ROW_COUNT)
        self.notes = [*model.notes, *self._batcher.notes]
        self._export_trees = cache(model.export_trees or (lambda: None))
        self._load_trees = cache(self._bind_trees)
        self._is_sparse = self._infer_sparse_input() if model.options.sparse is None else model.options.sparse
        self.model, self._scale = self._select_scoring_method()
        self._check_preprocessing()

    @property
    def has_contributions(self) -> bool:
        return self.model.has_contributions

    def score(self, table: Table, rows: Array) -> Array:
        """Return (rows,) float64 scores for `rows` of `table`, which has the dataset's columns.

        Where the model predicts benign for a score at its threshold, that score is lowered to just below it.
        """
        scores, threshold = self._score_rows(self.model, table, rows, self._is_sparse), self._scale.threshold
        is_tied = np.abs(scores - threshold) <= TIE_TOLERANCE
        if self.model.predict_labels and not self.model.options.has_threshold and is_tied.any():
            highest_benign = np.nextafter(threshold, -np.inf)
            scores[is_tied] = np.where(
                self._predict_decisions(table, rows[is_tied]),
                scores[is_tied].clip(min=threshold),
                scores[is_tied].clip(max=highest_benign),
            )
        return scores

    def build_detector(self) -> Detector:
        model, table = self.model, self._dataset.table
        settings = {"kind": model.kind, **model.settings, "scale": self._scale.name, "matched_by": self._match.method}
        settings |= {"input": "sparse" if self._is_sparse else "dense", "notes": self.notes}
        if model.classes is not None:
            settings["malicious_class"] = str(model.classes[self._malicious_index])
        optional = {"sha256": model.sha256, "missing": model.options.missing, "transform": model.options.transform}
        settings |= {key: str(value) for key, value in optional.items() if value is not None}
        gains = model.trees.gains if model.trees else np.zeros(0)
        importances = {
            table.columns[self.columns[index]].name: float(gains[index] / gains.sum()) for index in gains.nonzero()[0]
        }
        columns, threshold = np.unique(self.columns), self._scale.threshold
        return Detector(
            model.name,
            columns,
            self.score,
            threshold,
            settings,
            importances,
            load_trees=self._load_trees,
            find_split_columns=self._find_split_columns,
        )

    def compute_contributions(self, table: Table, rows: Array) -> Array:
        """Return (rows, columns + 1): the library's contributions towards malicious, then the base value.

        Each row sums to its margin.
        """
        trees = self.model.require_trees()
        results = [np.empty((0, len(self.columns) + 1))]
        for batch in self._batcher.plan_batches(len(rows)):
            with reraise_as_input_error(f"{self.model.name} failed to compute contributions"):
                output = trees.predict_contributions(self._batcher.build_batch(table, rows[batch], self._is_sparse))
            results.append(self._orient_to_malicious(output.reshape(len(output), -1, len(self.columns) + 1)))
        return np.concatenate(results)

    def compute_margins(self, table: Table, rows: Array) -> Array:
        """Return (rows,) raw margins, higher for more malicious. The model must have `predict_margins`."""
        assert self.model.predict_margins
        margins = [np.empty(0)]
        for batch in self._batcher.plan_batches(len(rows)):
            inputs = self._batcher.build_batch(table, rows[batch], self._is_sparse)
            output = self.model.predict_margins(inputs)
            margins.append(self._orient_to_malicious(output.reshape(len(output), -1)))
        return np.concatenate(margins)

    def continue_training(
        self, rows: Array, weights: Array, settings: Mapping[str, Any], seed: int
    ) -> tuple[BoundModel, bytes]:
        """Return a copy of the model with more trees, fitted to the labelled `rows` with `weights`, and its file."""
        model, labels = self.model, self._dataset.labels[rows]
        assert model.continue_training
        inputs = self._batcher.build_batch(self._dataset.table, rows, self._is_sparse)
        labels = labels if self._malicious_index else 1 - labels
        continued, content = model.continue_training(ContinuationInput(inputs, labels, weights, settings, seed))
        continued = replace(
            continued,
            name=model.name,
            classes=model.classes,
            options=replace(model.options, sparse=self._is_sparse, transform=model.options.transform or "none"),
            omits_missing_value=False,
            get_categories=model.get_categories,
        )
        return BoundModel(continued, self._dataset), content

    def _bind_trees(self) -> BoundTrees | None:
        model = self.model
        if len(model.classes or (0, 1)) != 2 or not (arrays := self._export_trees()):
            return None
        build_batch = partial(self._batcher.build_batch, sparse=self._is_sparse)
        predict_outputs = self.compute_margins if model.predict_margins else self.score
        slope = (model.trees.slope if model.trees else None) if model.predict_margins else 0.0
        if model.settings.get("method") == "predict":  # the scores are labels, or a regression's values
            slope = None
        sign = 1.0 if self._malicious_index else -1.0
        return BoundTrees(arrays, self.columns, build_batch, predict_outputs, sign, slope)

    def _find_split_columns(self) -> Array | None:
        """Return the table columns that the trees split on, unless the others also change the probe rows' scores."""
        if (trees := self._load_trees()) is None:
            return None
        table, rows = self._dataset.table.take_rows(self._probe_rows), np.arange(len(self._probe_rows))
        donor = table.take_rows(np.roll(rows, len(rows) // 2))
        modified = table.replace_columns(donor, np.setdiff1d(self.columns, trees.split_columns))
        is_unchanged = np.allclose(self.score(modified, rows), self.score(table, rows), rtol=1e-9, atol=0)
        return trees.split_columns if is_unchanged else None

    def _orient_to_malicious(self, by_output: Array) -> Array:
        """Reduce (rows, 1 or 2 outputs, ...) margins to (rows, ...), with positive values towards malicious."""
        values = by_output.astype(np.float64)
        second_class = values[:, 0] if values.shape[1] == 1 else values[:, 1] - values[:, 0]
        return second_class if self._malicious_index else -second_class

    def _score_rows(self, model: SuppliedModel, table: Table, rows: Array, sparse: bool) -> Array:
        scores = np.empty(len(rows))
        for batch in self._batcher.plan_batches(len(rows)):
            build_inputs = partial(self._batcher.build_batch, table, rows[batch], sparse)
            inputs = build_inputs()
            n_rows, n_columns = inputs.shape
            with reraise_as_input_error(f"{model.name} failed on {n_rows:,} rows of {n_columns:,} columns"):
                output = align_output(model, model.predict(inputs), build_inputs)
            scores[batch] = extract_scores(model, output, rows[batch], self._malicious_index)
        return scores

    def _predict_decisions(self, table: Table, rows: Array) -> Array:
        """Return (rows,) bool: whether the model's own decision rule predicts the malicious class."""
        return self._score_rows(_select_label_output(self.model), table, rows, self._is_sparse) == 1

    def _score_with_scale(self, model: SuppliedModel, rows: Array) -> tuple[Array, ScoreScale]:
        scores = self._score_rows(model, self._dataset.table, rows, self._is_sparse)
        name, threshold = infer_score_scale(scores, model.is_regressor)
        if model.threshold is not None:
            is_inverted = self._malicious_index == 0 and model.settings.get("method") != "predict"
            threshold = invert_score(model, model.threshold) + 0.0 if is_inverted else model.threshold  # never -0.0
            name = "margin" if threshold == 0 else "probability" if name == "unknown" else name
        return scores, ScoreScale(name, threshold)

    def _select_scoring_method(self) -> tuple[SuppliedModel, ScoreScale]:
        """Return the model with the first output that reproduces its own decisions on a sample, and its scale."""
        model = self.model
        if model.predict_labels is None:
            return model, self._score_with_scale(model, self._probe_rows)[1]
        row_count = np.clip(MAX_CHECKED_CELLS // len(self.columns), PROBE_ROW_COUNT, MAX_CHECKED_ROWS)
        rows = _select_spaced_rows(len(self._dataset), row_count)
        expected = self._predict_decisions(self._dataset.table, rows)
        mismatch_counts = []
        for candidate in (model, *(replace(model, **method._asdict()) for method in model.alternative_methods)):
            scores, scale = self._score_with_scale(candidate, rows)
            is_tied = np.abs(scores - scale.threshold) <= TIE_TOLERANCE
            mismatch_counts.append(int((((scores >= scale.threshold) != expected) & ~is_tied).sum()))
            # With the user's threshold, the scores need only rise towards the model's malicious predictions.
            is_falling = len(np.unique(expected)) == 2 and scores[expected].mean() < scores[~expected].mean()
            if not mismatch_counts[-1] or (model.options.has_threshold and not is_falling):
                return candidate, scale
        mismatch = f"{mismatch_counts[0]:,} of {len(expected):,} sampled rows"
        if model.options.has_threshold:
            raise InputError(
                f"The scores of {model.name} contradict its own predictions on {mismatch}, so --threshold and --fpr "
                "cannot apply to them. Omit the option, or wrap the model in a function that returns its score."
            )
        self.notes.append(
            f"Its scores at the default threshold differ from its own predictions on {mismatch}, so its predicted "
            "labels are audited instead. To audit its scores, pass its threshold as --threshold."
        )
        return _select_label_output(model), ScoreScale("decision", 0.5)

    def _check_preprocessing(self) -> None:
        """Raise InputError if the splits suggest a transform or a missing value that the user has not stated."""
        model, table, options = self.model, self._dataset.table, self.model.options
        if (trees := self._export_trees()) is None:
            return
        rows = self._probe_rows[self._batcher.plan_batches(len(self._probe_rows))[0]]
        sample = np.asarray(self._batcher.build_batch(table, rows), np.float64)
        if options.transform is None and has_signed_log_splits(trees, sample):
            raise InputError(
                f"{model.name} appears to be trained on sign(x) * log(1 + |x|): on columns whose values are in the "
                "thousands or more, its thresholds are near their logarithms. Pass --model-transform signed-log, or "
                "--model-transform none to give it the values as they are."
            )
        if options.missing is not None or not model.omits_missing_value or self._is_sparse:
            return
        for sentinel in find_likely_sentinels(trees, sample):
            before, after = (
                extract_scores(model, model.predict(inputs), rows, self._malicious_index) >= self._scale.threshold
                for inputs in (sample, np.where(sample == sentinel, np.nan, sample))
            )
            if changed_count := int((before != after).sum()):
                raise InputError(
                    f"{model.name} appears to be trained with {sentinel} as its missing value, which it does not "
                    f"record. That changes {changed_count:,} of {len(rows):,} sampled decisions. Pass "
                    f"--missing {sentinel}, or --missing nan if only NaN was missing."
                )

    def _infer_sparse_input(self) -> bool:
        """Return whether the splits show sparse training. Add a note if they do, or if it is unknown and matters."""
        model, table, rows = self.model, self._dataset.table, self._probe_rows
        if not (model.trees and model.trees.detect_sparse_training):
            return False
        sample = self._batcher.build_batch(table, rows[self._batcher.plan_batches(len(rows))[0]])
        is_sparse = model.trees.detect_sparse_training(((sample == 0) | (sample == 1)).all(axis=0))
        if is_sparse:
            self.notes.append("Its splits show that it was trained on a sparse matrix, so zeros are given as absent.")
        elif is_sparse is None:
            dense_scores, sparse_scores = (self._score_rows(model, table, rows, sparse) for sparse in (False, True))
            threshold = 0.5 if model.threshold is None else model.threshold
            if changed_count := int(((dense_scores >= threshold) != (sparse_scores >= threshold)).sum()):
                self.notes.append(
                    "It may have been trained on a sparse matrix, in which XGBoost reads zeros as missing. It is given "
                    f"dense rows; sparse ones change {changed_count:,} of {len(rows):,} sampled decisions. If it was, "
                    "pass --model-input sparse."
                )
        return bool(is_sparse)


def _select_spaced_rows(n_rows: int, count: int) -> Array:
    return np.unique(np.linspace(0, n_rows - 1, min(count, n_rows)).astype(np.int64))


def _select_label_output(model: SuppliedModel) -> SuppliedModel:
    """Return `model` with its predicted labels as its output, which `extract_scores` converts to 0 and 1."""
    assert model.predict_labels
    return replace(model, predict=model.predict_labels, threshold=0.5, settings={**model.settings, "method": "predict"})
