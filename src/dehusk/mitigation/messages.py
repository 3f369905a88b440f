"""The sentences that summarise a comparison of mitigations."""

from collections.abc import Collection, Mapping, Sequence

from dehusk.core.taxonomy import CATEGORY_NAMES, MIX_CATEGORIES, Concept, Verdict
from dehusk.evaluation.conclusion import MIN_BALANCED_ACCURACY
from dehusk.evaluation.dataset_statistics import MIN_CATEGORY_ROWS
from dehusk.schema.mitigation import BASELINE, MitigationResult

SHIFT_METRIC_NAMES = {
    "twins": "the share of predictions that packing changes",
    "later dates": "the error on later files",
    "unseen packer": "the error on an unseen packer",
}
REDUCED_BUDGET_NOTE = (
    " The table is wide, so to save time the mitigations had half of the baseline's columns and, for boosting, fewer "
    "bins. Pass --param screen=N to train them all with the same settings."
)


def describe_outcome(
    baseline: MitigationResult, selected: MitigationResult, *, has_candidates: bool, is_provisional: bool
) -> str:
    """Compare `selected` with `baseline` on the test rows. `has_candidates` is false if no mitigation applied."""
    baseline_error = f"{baseline.worst_error.value:.1%} ({baseline.worst_category})"
    if selected.name == BASELINE:
        reason = (
            "No mitigation helps significantly on the validation rows"
            if has_candidates
            else "No mitigation could be tried"
        )
        return f"{reason}, so the model is unchanged. On the test rows its worst category's error is {baseline_error}."
    if selected.worst_change.high < 0:
        significance = "On the test rows, the reduction in the worst error is statistically significant."
    elif selected.worst_change.low > 0:
        significance = "The test rows contradict the choice: keep the baseline."
    else:
        significance = "On the test rows, the change in the worst error is not statistically significant."
    if selected.mean_accuracy_change.high < 0:
        significance += " The loss of mean accuracy is statistically significant."
    marker = " (provisional)" if is_provisional else ""
    verb = "lowers" if selected.worst_error.value < baseline.worst_error.value else "changes"
    cost = describe_cost(baseline, selected) or "No category's error rises."
    return (
        f"The mitigation {selected.name!r}{marker} {verb} the worst error from {baseline.worst_error.value:.1%} to "
        f"{selected.worst_error.value:.1%}. {cost} The categories' mean accuracy goes from "
        f"{baseline.mean_accuracy:.1%} to {selected.mean_accuracy:.1%}. {significance}"
    )


def describe_repair(baseline: MitigationResult, selected: MitigationResult, missing_data: Sequence[str]) -> str:
    """Compare a repair with the supplied model, or give the first of `missing_data`, which prevented the repair."""
    if missing_data:
        return f"The model is not repaired. {missing_data[0]}"
    sentence = describe_outcome(baseline, selected, has_candidates=True, is_provisional=False)
    if selected.name == BASELINE or not (selected.false_positive_change and selected.detection_change):
        return sentence
    return (
        f"{sentence} Over all test rows, the false-positive rate changes by "
        f"{100 * selected.false_positive_change.value:+.1f} points and the detection rate by "
        f"{100 * selected.detection_change.value:+.1f} points."
    )


def describe_cost(baseline: MitigationResult, selected: MitigationResult) -> str | None:
    """Return a sentence that lists each category whose test error rises, the largest rise first; None if none does.

    It also lists each distribution shift whose metric rises above the baseline's confidence interval.
    """
    before, after = baseline.error_intervals, selected.error_intervals
    worse = [name for name in after if after[name].value > before[name].value]
    clauses = [
        f"false {'positives' if name.endswith('B') else 'negatives'} on {CATEGORY_NAMES[name]} files rise from "
        f"{before[name].value:.1%} to {after[name].value:.1%}"
        for name in sorted(worse, key=lambda name: before[name].value - after[name].value)
    ]
    clauses += [
        f"{SHIFT_METRIC_NAMES[name]} rises from {baseline.shifts[name].value:.1%} to {estimate.value:.1%}"
        for name, estimate in selected.shifts.items()
        if name in baseline.shifts and estimate.value > baseline.shifts[name].high
    ]
    return f"The cost: {', and '.join(clauses)}." if clauses else None


def describe_selection(selected_name: str, is_provisional: bool, row_count: int, fold_count: int) -> str:
    """Explain why `selected_name` was selected on `row_count` validation rows in `fold_count` folds."""
    rows = f"{row_count:,} validation rows" + (f" in {fold_count} folds" if fold_count > 1 else "")
    if selected_name == BASELINE:
        return f"On {rows}, no mitigation significantly reduced the worst category's error and kept the mean accuracy."
    if is_provisional:
        return (
            f"The choice is provisional. It was made without the test rows, and {rows} had too few errors to confirm "
            "or contradict it. This mitigation is the default where, as here, packing predicts the label and the "
            "worst category is rare."
        )
    return f"It was chosen on {rows}, where it significantly reduced the worst error and kept the mean accuracy."


def describe_missing_data(counts: Mapping[str, int], concepts: Collection[Concept], best_accuracy: float) -> list[str]:
    """Return one message for each kind of row or column that the cohort lacks.

    `counts` are the cohort's row counts by category, `concepts` those of its columns, and `best_accuracy` the highest
    mean accuracy of any model on the validation rows.
    """
    messages = []
    if not any(counts[category] for category in MIX_CATEGORIES):
        messages.append("The data do not record which rows are packed. Name such a column with --packed.")
    else:
        for category in MIX_CATEGORIES:
            name = CATEGORY_NAMES[category]
            if not counts[category]:
                messages.append(
                    f"The cohort has no {name} rows ({category}), so no mitigation can be trained or validated on them."
                )
            elif counts[category] < MIN_CATEGORY_ROWS:
                messages.append(
                    f"Collect more {name} files ({category}): {counts[category]:,} training rows are too few for a "
                    "reliable choice."
                )
    if not any(concept.verdict is Verdict.BEHAVIOUR for concept in concepts):
        messages.append(
            "No column is known to describe behaviour, so a mitigation can only replace one artifact with another. "
            "Add imports, or join sandbox reports with --cape or capabilities with --capa."
        )
    if best_accuracy <= MIN_BALANCED_ACCURACY:
        messages.append("Across the categories every model is near chance: columns that predict the label are missing.")
    return messages


def suggest_additional_data(baseline: MitigationResult) -> str:
    """Return advice for the case in which no mitigation helps and `describe_missing_data` finds nothing."""
    assert baseline.validation  # the baseline is always validated
    if not baseline.validation.worst_error:
        return "The model makes no errors on the validation rows. Harder rows, such as later ones, would test it."
    worst_category = max(baseline.validation.errors, key=baseline.validation.errors.__getitem__)
    return (
        f"The validation error is highest in {worst_category}. "
        "More such rows could help, or columns that predict their label."
    )
