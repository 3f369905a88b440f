"""Repair a supplied XGBoost or LightGBM model, and compare the repair with the original on held-out rows."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN
from dehusk.core.errors import InputError
from dehusk.core.seeds import derive_seed
from dehusk.core.text import format_count
from dehusk.data.cohorts import Cohort, Mix
from dehusk.data.loading import LoadedDataset
from dehusk.data.selection import select_usable_rows, serialise_row_list
from dehusk.evaluation.audit import AuditEvaluation, evaluate_audit
from dehusk.evaluation.dataset_statistics import build_provenance
from dehusk.evaluation.runs import AuditContext, RunContext, execute_run
from dehusk.evaluation.trained_runs import create_population
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.overrides import Overrides
from dehusk.mitigation import messages
from dehusk.mitigation.cross_validation import NO_INDICES, MitigationPlan, draw_folds
from dehusk.mitigation.export import FILE_DESCRIPTIONS, serialise_csv, serialise_rows
from dehusk.mitigation.metrics import THRESHOLD
from dehusk.mitigation.repair_methods import choose_wrapper_thresholds, continue_training, recentre_scores
from dehusk.mitigation.results import Candidate, count_categories, evaluate_candidates
from dehusk.mitigation.selection import MitigationSelector
from dehusk.mitigation.settings import RepairSettings
from dehusk.mitigation.transforms import MIN_STRATUM_ROWS
from dehusk.mitigation.wrapper_strata import CLASS_NAMES, Wrappers
from dehusk.models.detector import Detector
from dehusk.models.registry import get_trainer
from dehusk.models.supplied.binding import BoundModel
from dehusk.models.supplied.model import SuppliedModel
from dehusk.rules.book import RuleBook
from dehusk.runtime.progress import track_progress
from dehusk.schema.mitigation import BASELINE, MitigationSummary
from dehusk.schema.result import ResultDocument

CONTINUED, THRESHOLDS = "continue-training", "wrapper-thresholds"
PLANS = {
    BASELINE: MitigationPlan("The supplied model, unchanged."),
    CONTINUED: MitigationPlan("Trees are added, fitted with equal weight for each class and wrapping tool."),
    THRESHOLDS: MitigationPlan(
        "The supplied model with one threshold for each wrapping tool. It needs each file's tool when scoring, so "
        "it is compared and never chosen."
    ),
}
HARD_NEGATIVES_FILE, THRESHOLDS_FILE = "hard-negatives.parquet", "wrapper-thresholds.csv"


@dataclass(frozen=True)
class RepairRequest:
    """The validated options of one repair."""

    settings: RepairSettings
    model: SuppliedModel  # with `continue_training`
    mix: Mix | None
    rules: RuleBook
    overrides: Overrides
    notes: Sequence[str] = ()  # on how the data were read for the model


class RepairOutput(NamedTuple):
    document: ResultDocument
    files: dict[str, bytes]


def describe_repair_files(model: SuppliedModel) -> dict[str, str]:
    """Return a description of each file that a repair of `model` can write, by file name."""
    trainer = get_trainer(model.kind)
    return {
        trainer.file_name: f"The repaired model, in {trainer.file_format}: same columns and threshold as the original.",
        "row-weights.csv": "The rows that the added trees were fitted to, each with its weight.",
        THRESHOLDS_FILE: "The threshold for each wrapping tool, for use with the original model.",
        HARD_NEGATIVES_FILE: "The benign rows that the original model flags, with all their columns.",
    } | {name: FILE_DESCRIPTIONS[name] for name in ("test-rows.csv", "exclude.txt")}


def run_repair(loaded: LoadedDataset, request: RepairRequest) -> RepairOutput:
    """Return the result, which describes the chosen model, and the contents of the files to save beside it."""
    return _Repair(loaded, request).build_output()


class _Repair:
    """The original model's scores and the partition of the rows, which all steps of one repair share."""

    def __init__(self, loaded: LoadedDataset, request: RepairRequest) -> None:
        self._loaded, self._request = loaded, request
        dataset, settings = self._dataset, self._settings = loaded.dataset, request.settings
        self._original = BoundModel(request.model, dataset)
        self._wrappers = Wrappers.from_dataset(dataset)
        self._threshold = THRESHOLD if settings.threshold is None else settings.threshold
        self._scores = self._original.score(dataset.table, np.arange(len(dataset)))
        rows = select_usable_rows(dataset, settings.exclude)
        self._labelled_rows = rows[dataset.labels[rows] != UNKNOWN]
        if not len(self._labelled_rows):
            raise InputError("A repair needs labelled rows, and the data have none. Name their column with --label.")
        self._missing_data = self._describe_missing_rows(self._labelled_rows)
        self._cohort = self._test_rows = self._labelled_rows  # if nothing can be trained, every row is a test row
        if not self._missing_data:
            population = create_population(dataset, settings)
            cohort = population.build_cohorts(request.mix, settings.rows, 1)[0].rows
            if not (missing_data := self._describe_missing_rows(cohort)):
                self._cohort, self._test_rows = cohort, population.common_test
            self._missing_data = missing_data

    def build_output(self) -> RepairOutput:
        dataset, settings, test_rows = self._dataset, self._settings, self._test_rows
        detectors, files = {BASELINE: self._build_detector(self._original)}, {}
        scores = {BASELINE: recentre_scores(self._scores, self._threshold)[test_rows]}
        folds, validation_scores = self._validate_methods()
        validation_rows, wrappers = np.concatenate(folds), self._wrappers
        selectable = {name: values for name, values in validation_scores.items() if name != THRESHOLDS}
        selector = MitigationSelector(dataset, validation_rows, selectable, settings.seed, strata=wrappers.strata)
        selected_name, _ = selector.select_name(())
        if not self._missing_data:
            rows = self._select_training_rows(self._cohort)
            continued = continue_training(
                self._original, wrappers, rows, self._threshold, settings.params, settings.seed
            )
            detectors[CONTINUED] = self._build_detector(continued.model)
            scores[CONTINUED] = recentre_scores(continued.model.score(dataset.table, test_rows), self._threshold)
            thresholds = choose_wrapper_thresholds(wrappers, rows, self._scores[rows], self._threshold)
            scores[THRESHOLDS] = recentre_scores(self._scores, thresholds[wrappers.codes])[test_rows]
            if not settings.redact:  # wrapper names are cell values
                records = zip(wrappers.names, thresholds.tolist(), strict=True)
                files[THRESHOLDS_FILE] = serialise_csv(["wrapper", "threshold"], records)
            if selected_name == CONTINUED:
                files[get_trainer(self._original.model.kind).file_name] = continued.content
                files["row-weights.csv"] = serialise_rows(dataset, rows, settings.redact, weight=continued.weights)
        files |= self._export_rows(detectors[selected_name])
        candidates = [
            Candidate(
                name,
                PLANS[name],
                test_scores,
                detectors.get(name),
                selector.compute_metrics(validation_scores[name]),
                wrapper_errors=wrappers.compute_errors(test_rows, test_scores >= THRESHOLD),
            )
            for name, test_scores in scores.items()
        ]
        audit = self._audit_model(detectors[selected_name])
        results = evaluate_candidates(candidates, selected_name, audit, dataset, test_rows, settings.seed)
        baseline, selected = results[0], next(result for result in results if result.chosen)
        choice = messages.describe_selection(selected_name, False, len(validation_rows), len(folds))
        summary = MitigationSummary(
            chosen=selected_name,
            is_repair=True,
            sentence=messages.describe_repair(baseline, selected, self._missing_data),
            cost=messages.describe_cost(baseline, selected),
            choice="There was nothing to choose between." if self._missing_data else choice,
            missing_data=(*self._missing_data, *self._describe_untrained_wrappers()),
            test_counts=count_categories(dataset, test_rows),
            validation_counts=count_categories(dataset, validation_rows),
            not_tried={name: self._missing_data[0] for name in PLANS if name not in scores},
            saved={name: text for name, text in describe_repair_files(self._original.model).items() if name in files},
        )
        provenance = build_provenance(settings.seed, settings.dump_for_provenance())
        document = audit.document.replace_fields(
            kind="mitigate", remedies=results, mitigation=summary, provenance=provenance
        )
        return RepairOutput(document, files)

    def _describe_missing_rows(self, rows: Array) -> list[str]:
        """Return a message for each reason why `rows` cannot train a repair. An empty list permits it."""
        wrappers = self._wrappers
        counts, is_trainable = wrappers.count_rows(rows), wrappers.find_trainable(rows)
        is_affected = wrappers.find_affected(rows, self._scores[rows] >= self._threshold)
        reasons = [
            f"The model flags benign files of the wrapping tool {wrappers.names[code]!r}, and the training rows have "
            f"{format_count(int(counts[code, 1]), 'malicious file')} of that tool; at least {MIN_STRATUM_ROWS} are "
            "required. Training on its benign files alone would teach the model that the tool is safe."
            for code in np.flatnonzero(is_affected & (counts[:, 1] < MIN_STRATUM_ROWS))
        ]
        if not reasons and not is_trainable.any():
            reasons.append(f"No tool has {MIN_STRATUM_ROWS} benign and {MIN_STRATUM_ROWS} malicious training rows.")
        return reasons

    def _describe_untrained_wrappers(self) -> list[str]:
        if self._missing_data:
            return []
        counts = self._wrappers.count_rows(self._cohort)
        return [
            f"The tool {name!r} has fewer than {MIN_STRATUM_ROWS} {CLASS_NAMES[counts[code].argmin()]} rows, "
            "so none of its rows is trained on."
            for code, name in enumerate(self._wrappers.names)
            if counts[code].any() and counts[code].min() < MIN_STRATUM_ROWS
        ]

    def _select_training_rows(self, rows: Array) -> Array:
        return rows[self._wrappers.find_trainable(self._cohort)[self._wrappers.codes[rows]]]

    def _validate_methods(self) -> tuple[list[Array], dict[str, Array]]:
        """Return the folds, and the recentred out-of-fold scores of each method that the data permit."""
        dataset, settings, wrappers = self._dataset, self._settings, self._wrappers
        baseline_scores = recentre_scores(self._scores, self._threshold)
        if self._missing_data:
            return [self._cohort], {BASELINE: baseline_scores[self._cohort]}
        folds = list(draw_folds(dataset, self._cohort, wrappers.strata.codes, settings.split, settings.seed))
        scores: dict[str, list[Array]] = {name: [] for name in PLANS}
        for fold in track_progress(folds, "Validating the repair", len(folds)):
            rows = self._select_training_rows(np.setdiff1d(self._cohort, fold))
            if len(np.unique(dataset.labels[rows])) < 2:
                raise InputError("Too few distinct rows or groups are left for both classes to be in every fold.")
            model = continue_training(
                self._original, wrappers, rows, self._threshold, settings.params, settings.seed
            ).model
            thresholds = choose_wrapper_thresholds(wrappers, rows, self._scores[rows], self._threshold)
            scores[BASELINE].append(baseline_scores[fold])
            scores[CONTINUED].append(recentre_scores(model.score(dataset.table, fold), self._threshold))
            scores[THRESHOLDS].append(recentre_scores(self._scores[fold], thresholds[wrappers.codes[fold]]))
        return folds, {name: np.concatenate(values) for name, values in scores.items()}

    def _build_detector(self, model: BoundModel) -> Detector:
        return replace(model.build_detector(), threshold=self._threshold)

    def _audit_model(self, detector: Detector) -> AuditEvaluation:
        """Audit `detector` on the test rows, as `dehusk audit --exclude` would."""
        dataset, request, settings = self._dataset, self._request, self._settings
        run_context = RunContext(dataset, self._test_rows, settings.create_procedure(), settings.seed)
        cohort = Cohort(NO_INDICES, NO_INDICES, self._test_rows, derive_seed(settings.seed, "run", 0))
        context = AuditContext(
            run_context,
            [execute_run(run_context, detector, cohort, 1).output],
            [detector],
            detector.columns,
            replace(cohort, train=np.setdiff1d(np.arange(len(dataset)), self._test_rows)),
            is_supplied=True,
            alerts=(*request.notes, *self._original.notes),
        )
        classifier = ColumnClassifier(dataset, detector.columns, request.rules, request.overrides)
        return evaluate_audit(self._loaded, context, classifier, settings.to_audit_settings(), compare_static=False)

    def _export_rows(self, detector: Detector) -> dict[str, bytes]:
        dataset, test_rows, redact = self._dataset, self._test_rows, self._settings.redact
        files = {
            "test-rows.csv": serialise_rows(dataset, test_rows, redact, score=detector.score(dataset.table, test_rows)),
            "exclude.txt": serialise_row_list(dataset, np.setdiff1d(np.arange(len(dataset)), test_rows)),
        }
        rows = self._labelled_rows
        hard_negatives = rows[(dataset.labels[rows] == 0) & (self._scores[rows] >= self._threshold)]
        if len(hard_negatives) and not redact:  # the table holds sample content
            buffer = io.BytesIO()
            dataset.table.take_rows(hard_negatives).to_dataframe(range(len(dataset.table.columns))).to_parquet(
                buffer, index=False
            )
            files[HARD_NEGATIVES_FILE] = buffer.getvalue()
        return files
