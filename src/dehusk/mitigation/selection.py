"""Select a mitigation from its scores on validation rows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.taxonomy import CATEGORIES
from dehusk.evaluation.conclusion import MIN_BALANCED_ACCURACY
from dehusk.mitigation.context import MitigationContext, NotApplicableError
from dehusk.mitigation.cross_validation import BASELINE_PLAN, CrossValidator, MitigationPlan
from dehusk.mitigation.metrics import CategoryLosses, Strata, build_estimate, is_significantly_positive
from dehusk.mitigation.strategies import STRATEGIES
from dehusk.mitigation.transforms import CLASS_PAIRS, MIN_STRATUM_ROWS
from dehusk.models.trainers import ConstantInputError
from dehusk.runtime.progress import track_progress
from dehusk.schema.mitigation import BASELINE, ValidationMetrics
from dehusk.stats.intervals import Z_95

FAMILY_WISE_ERROR_RATE = 0.05  # divided among the mitigations (Bonferroni correction)
MIN_ERROR_REDUCTION = 0.1  # relative reduction of the worst category's error that justifies a change
TARGET_ERROR_REDUCTION = 1 / 3  # a provisional selection's confidence interval must reach this relative reduction
PROVISIONAL_Z_SCORE = 1.0
INTERIM_FOLD_COUNTS = (0, 2)  # after these, validation stops if the mitigation can no longer be selected
MIN_PROBABILITY = 1e-3  # probabilities are clipped to this in the log loss
MIN_LOG_ODDS_RATIO = np.log(2)  # between label and packing, above which a cohort is confounded


class MitigationSelector:
    """Compare mitigations with the baseline on validation rows.

    `scores` maps names to arrays aligned with the row indices `rows`: the baseline first, then the mitigations in
    order of preference. `strata` replaces the dataset's categories. `candidate_count` is the number of mitigations
    for the Bonferroni correction, if `scores` does not hold them all.
    """

    def __init__(
        self,
        dataset: Dataset,
        rows: Array,
        scores: Mapping[str, Array],
        seed: int,
        *,
        strata: Strata | None = None,
        candidate_count: int | None = None,
    ) -> None:
        self._dataset, self._scores, self._seed = dataset, scores, seed
        self._strata = strata or Strata.from_categories(dataset)
        # A very small category is excluded: its error has high variance, and would often be the maximum.
        categories = self._strata.codes[rows]
        is_large_category = np.bincount(categories)[categories] >= MIN_STRATUM_ROWS
        self._has_both_classes = len(np.unique(dataset.labels[rows[is_large_category]])) == 2
        self._is_included = is_large_category | (not self._has_both_classes)
        self._rows = rows[self._is_included]
        self._errors = {name: self._compute_errors(values) for name, values in scores.items()}
        self._z_score = NormalDist().inv_cdf(1 - FAMILY_WISE_ERROR_RATE / max(2, candidate_count or len(scores) - 1))

    def compute_metrics(self, scores: Array) -> ValidationMetrics:
        """Return the metrics of `scores`, aligned with the constructor's `rows`, and their change from the baseline."""
        errors, baseline = self._compute_errors(scores), self._errors[BASELINE]
        return ValidationMetrics(
            errors=errors.observed,
            worst_error=errors.worst[0],
            mean_accuracy=errors.mean_accuracy[0],
            worst_change=build_estimate(errors.worst - baseline.worst),
            mean_accuracy_change=build_estimate(errors.mean_accuracy - baseline.mean_accuracy),
            helps=self._is_better(errors, baseline),
        )

    def select_name(self, expected_to_help: Collection[str]) -> tuple[str, bool]:
        """Return the selected name, and whether the selection is provisional.

        `expected_to_help` names the mitigations that theory favours for this cohort. The most preferred of them can
        be selected provisionally, without a significant improvement.
        """
        preferred = next((name for name in self._errors if name in expected_to_help), None)
        selected = preferred if preferred and self._is_plausible(preferred) else BASELINE
        baseline = self._errors[BASELINE]
        for name, errors in self._errors.items():
            if self._is_better(errors, baseline) and self._is_better(errors, self._errors[selected]):
                selected = name
        return selected, selected != BASELINE and not self._is_better(self._errors[selected], baseline)

    def _is_better(self, candidate: CategoryLosses, reference: CategoryLosses) -> bool:
        reduction = reference.worst - candidate.worst
        return (
            is_significantly_positive(reduction, self._z_score)
            and bool(reduction[0] >= MIN_ERROR_REDUCTION * reference.worst[0])
            and self._has_acceptable_accuracy(candidate)
        )

    def _is_plausible(self, name: str) -> bool:
        """Return whether the validation rows are consistent with an improvement by the mitigation `name`.

        A rare category has too few errors to confirm an improvement, but they can still refute one. The log loss uses
        every row's score, so it has more statistical power than the error rate.
        """
        errors, baseline = self._errors[name], self._errors[BASELINE]
        loss, baseline_loss = self._compute_log_loss(self._scores[name]), self._compute_log_loss(self._scores[BASELINE])
        category_sizes = np.unique(self._strata.codes[self._rows], return_counts=True)[1]
        is_worst_category_rare = category_sizes[baseline_loss.means[0].argmax()] < category_sizes.mean()
        max_reduction = build_estimate(baseline.worst - errors.worst).high
        return (
            bool(is_worst_category_rare and max_reduction >= TARGET_ERROR_REDUCTION * baseline.worst[0] > 0)
            and not is_significantly_positive(loss.worst - baseline_loss.worst, PROVISIONAL_Z_SCORE)
            and self._has_acceptable_accuracy(errors)
        )

    def _has_acceptable_accuracy(self, errors: CategoryLosses) -> bool:
        """Require accuracy above chance and not below the baseline: a random classifier also equalises the errors."""
        accuracy_loss = self._errors[BASELINE].mean_accuracy - errors.mean_accuracy
        return (
            self._has_both_classes
            and not is_significantly_positive(accuracy_loss, Z_95)
            and build_estimate(errors.mean_accuracy).low > MIN_BALANCED_ACCURACY
        )

    def _compute_errors(self, scores: Array) -> CategoryLosses:
        return CategoryLosses.from_scores(
            scores[self._is_included], self._dataset, self._strata, self._rows, self._seed
        )

    def _compute_log_loss(self, scores: Array) -> CategoryLosses:
        label_probabilities = 1 - np.abs(scores[self._is_included] - self._dataset.labels[self._rows])
        losses = -np.log(np.maximum(label_probabilities, MIN_PROBABILITY))
        return CategoryLosses.from_losses(losses, self._dataset, self._strata, self._rows, self._seed)


def is_confounded(dataset: Dataset, rows: Array) -> bool:
    """Return whether label and packing are significantly associated in `rows`, with all four categories present."""
    counts = np.bincount(dataset.categories[rows], minlength=len(CATEGORIES))[CLASS_PAIRS[:2]]
    if counts.min() < MIN_STRATUM_ROWS:
        return False
    log_odds_ratio = np.log(counts[0, 0] * counts[1, 1] / (counts[0, 1] * counts[1, 0]))
    return bool(abs(log_odds_ratio) - Z_95 * np.sqrt((1 / counts).sum()) > MIN_LOG_ODDS_RATIO)


@dataclass(frozen=True)
class Selection:
    """The outcome of validation. No test row has influenced it."""

    context: MitigationContext
    plans: dict[str, MitigationPlan]  # the baseline first
    validated_names: Collection[str]  # the plans whose validation was completed
    selector: MitigationSelector
    selected_name: str
    is_provisional: bool
    skip_reasons: dict[str, str]  # by the name of each strategy that does not apply

    def compute_validation_metrics(self, plan: MitigationPlan) -> ValidationMetrics:
        return self.selector.compute_metrics(self.context.validator.score_validation_rows(plan))


def select_mitigation(context: MitigationContext, strategy_names: Sequence[str]) -> Selection:
    """Cross-validate the baseline and each of `strategy_names`, which are keys of STRATEGIES, and select one."""
    validator = context.validator
    scores = {BASELINE: validator.score_validation_rows(BASELINE_PLAN)}
    plans, skip_reasons = _build_plans(context, strategy_names)
    confounded = is_confounded(validator.dataset, validator.cohort)
    expected_to_help = [name for name, plan in plans.items() if confounded and plan.corrects_imbalance]
    create_selector = partial(
        MitigationSelector,
        validator.dataset,
        validator.validation_rows,
        seed=validator.seed,
        candidate_count=len(plans),
    )

    def is_selectable(name: str, candidate_scores: Array) -> bool:
        return create_selector(scores | {name: candidate_scores}).select_name(expected_to_help)[0] == name

    for name, plan in track_progress(list(plans.items()), "Validating mitigations", len(plans)):
        is_preferred = len(scores) == 1 or name in expected_to_help[:1]
        try:
            if is_preferred or not _is_futile(validator, plan, partial(is_selectable, name)):
                scores[name] = validator.score_validation_rows(plan)
        except ConstantInputError as error:
            skip_reasons[name] = str(error)
            del plans[name]
    selector = create_selector(scores)
    selected_name, is_provisional = selector.select_name(expected_to_help)
    return Selection(
        context, {BASELINE: BASELINE_PLAN} | plans, scores.keys(), selector, selected_name, is_provisional, skip_reasons
    )


def _build_plans(context: MitigationContext, names: Sequence[str]) -> tuple[dict[str, MitigationPlan], dict[str, str]]:
    """Return the plans that apply, with their final models trained, and the reason for each other name."""
    validator, plans, skip_reasons = context.validator, {}, {}
    validator.train_model(BASELINE_PLAN, validator.final_rows)
    for name in names:
        try:
            plans[name] = STRATEGIES[name](context)
        except NotApplicableError as error:
            skip_reasons[name] = str(error)
    validator.train_concurrently((plan, validator.final_rows) for plan in plans.values())
    for name in track_progress(list(plans), "Training mitigations", len(plans)):
        try:
            validator.train_model(plans[name], validator.final_rows)
        except ConstantInputError as error:
            skip_reasons[name] = str(error)
            del plans[name]
    return plans, skip_reasons


def _is_futile(validator: CrossValidator, plan: MitigationPlan, is_selectable: Callable[[Array], bool]) -> bool:
    """Return whether `plan` would not be selected even with no error on the folds that are not yet trained."""
    for fold_count in INTERIM_FOLD_COUNTS:
        if fold_count >= len(validator.folds) or len(validator.folds) == 1:  # one fold's model is the final model
            return False
        best_case = validator.dataset.labels[validator.validation_rows].astype(np.float64)
        if fold_count:
            observed = validator.score_validation_rows(plan, fold_count)
            best_case[: len(observed)] = observed
        if not is_selectable(best_case):
            return True
    return False
