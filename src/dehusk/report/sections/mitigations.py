"""Mitigations, compared on one held-out test set."""

import math
from collections.abc import Sequence

from dehusk.core.taxonomy import Concept
from dehusk.report.blocks import (
    Block,
    Chart,
    Collapsible,
    DefinitionList,
    Group,
    Paragraph,
    Section,
    Series,
    Steps,
    build_share_axis,
    round_scale_maximum,
)
from dehusk.report.sections.performance import ERROR_LABELS
from dehusk.report.table import Column, Highlight, Missing, Table, fill_missing, format_percent
from dehusk.report.view import ResultView
from dehusk.schema.mitigation import BASELINE, MitigationResult, MitigationSummary

NAME_COLUMN = Column("Mitigation", export_name="remedy")
MODEL_LOADERS = {
    "model.ubj": 'xgboost.Booster(model_file="model.ubj")',
    "model.txt": 'lightgbm.Booster(model_file="model.txt")',
}
UNEXPORTABLE_MITIGATIONS = ("swap-artifacts", "group-robust")
MAX_CHARTED_ERROR_RATIO = 2  # to the baseline's worst error; a larger one would compress the rest of the chart


def build_mitigations_section(view: ResultView) -> Section | None:
    summary, results = view.result.mitigation, view.result.remedies
    if summary is None:
        return None
    introduction = (
        f"Mitigations were compared on {sum(summary.validation_counts.values()):,} validation rows, and "
        f"are shown here on {sum(summary.test_counts.values()):,} held-out test rows. The sections after "
        f"this one describe the chosen model ({summary.chosen})."
    )
    blocks: list[Block | None] = [
        Paragraph(introduction),
        _build_trade_off_chart(results),
        build_comparison_table(view),
        build_wrapper_error_table(view),
        _build_shift_table(summary, results),
        _build_elimination_table(summary),
        Collapsible(
            "What each mitigation does",
            [DefinitionList({result.name: _format_description(result, summary) for result in results})],
        ),
        Collapsible("Each mitigation's errors by category", [_build_error_table(view, results)]),
        Collapsible("Detection at low false-positive rates", [_build_detection_table(results)]),
        Collapsible("Score reliance on each concept", [_build_reliance_table(view, results)]),
        Collapsible("The validation metrics behind the choice", [_build_validation_table(results)]),
        Collapsible("Not tried", [DefinitionList({**summary.not_tried})]) if summary.not_tried else None,
    ]
    return Section("Mitigations", blocks)


def _find_model_file(summary: MitigationSummary) -> str | None:
    return next((name for name in summary.saved if name.startswith("model.")), None)


def list_usage_advice(summary: MitigationSummary) -> list[str]:
    """Return the headline's step that names the saved model, if a mitigation was chosen and saved."""
    if summary.chosen == BASELINE or not (model_file := _find_model_file(summary)):
        return []
    return [f"Test the saved `{model_file}` on your own files. The report's 'Using the chosen model' has the steps."]


def build_usage_section(view: ResultView) -> Section | None:
    summary = view.result.mitigation
    if summary is None or not summary.saved:
        return None
    model_file = _find_model_file(summary)
    saved_files = DefinitionList({name: text.replace("`", "") for name, text in summary.saved.items()})
    if model_file is None:
        return Section("Saved files", [saved_files])
    point = view.summary.operating_point
    options = f" --threshold {point.threshold:g}" if point and point.origin != "assumed" else ""
    steps = [
        f"Score a table or a directory of files: `dehusk audit DATA --model DIR/{model_file}{options} --out check`. "
        "DIR is the mitigation's output directory. For files, check/files.csv has each score."
    ]
    if loader := MODEL_LOADERS.get(model_file):
        steps.append(f"Score in your own code: load it with `{loader}`. The file names its columns.")
    if "exclude.txt" in summary.saved:
        steps.append("Reproduce these test metrics: audit the same data, adding `--exclude DIR/exclude.txt`.")
    if "column-weights.csv" in summary.saved:
        steps.append(
            "Retrain in your own pipeline: take the columns of column-weights.csv and the rows of row-weights.csv, "
            "with `weight` as the sample weight and `offset` as the base margin. The settings are "
            "`runs[0].settings` in result.json. Score without offsets."
            if summary.chosen not in UNEXPORTABLE_MITIGATIONS
            else f"Retrain: run `dehusk mitigate DATA --remedy {summary.chosen}`. Row weights cannot express it."
        )
    return Section("Using the chosen model", [Steps(steps), Group("Saved files", [saved_files])])


def list_costs(baseline: MitigationResult, result: MitigationResult) -> list[str]:
    """Return the categories in which `result` has a higher test error than `baseline`, largest increase first."""
    increases = {
        code: rate.value - baseline.error_intervals[code].value
        for code, rate in result.error_intervals.items()
        if code in baseline.error_intervals
    }
    return sorted((code for code in increases if increases[code] > 0), key=lambda code: -increases[code])


def _format_largest_cost(baseline: MitigationResult, result: MitigationResult) -> str | None:
    if not (costs := list_costs(baseline, result)):
        return None if result is baseline else "none"
    before, after = (format_percent(item.error_intervals[costs[0]].value) for item in (baseline, result))
    return f"{costs[0]} {before} to {after}"


def build_before_after_table(view: ResultView) -> Table | None:
    """Return the baseline's and the chosen mitigation's test error in each category."""
    baseline = view.result.remedies[0]
    chosen = next(result for result in view.result.remedies if result.chosen)
    if chosen is baseline:
        return None
    costs, rows = list_costs(baseline, chosen), []
    for category in view.list_categories(chosen.error_intervals):
        before, after = baseline.error_intervals[category.code], chosen.error_intervals[category.code]
        effect = Highlight("cost") if category.code in costs else "gain" if after.value < before.value else "same"
        rows.append((category, before, after, effect, ERROR_LABELS[category.code[-1]], after.rows))
    columns = [Column("Category"), Column("Before", "share"), Column("After", "share"), Column("Effect")]
    columns += [Column("Kind of error"), Column("Rows", "count")]
    return Table("Test errors before and after", columns, rows)


def build_wrapper_error_table(view: ResultView) -> Table | None:
    """Return the test errors of each repair of a supplied model, by wrapper."""
    rows = [
        (
            *(wrapper, _format_title(result)),
            *(fill_missing(rate, "no rows") for rate in (errors.false_positives, errors.false_negatives)),
        )
        for wrapper in view.result.remedies[0].wrapper_errors
        for result in view.result.remedies
        if (errors := result.wrapper_errors.get(wrapper))
    ]
    columns = [Column("Wrapping tool", export_name="wrapper"), NAME_COLUMN]
    columns += [Column("False positives", "share"), Column("False negatives", "share")]
    return Table("Test errors by wrapping tool", columns, rows, "remedy_wrapper_errors") if rows else None


def build_comparison_table(view: ResultView) -> Table:
    results, stale = view.result.remedies, bool(view.summary.stale)
    has_decisions = any(result.decisions for result in results)
    columns = [
        NAME_COLUMN,
        Column("Worst error", "share"),
        Column("Worst category", export_name="in"),
        Column("Change in points", "points"),
        Column("Largest cost"),
        Column("Mean accuracy", "share"),
        Column("Accuracy", "share"),
        Column("Reliance on artifacts", "share", visible=not has_decisions),
        Column("Decisions from artifacts", "share", visible=has_decisions),
        Column("False positive change", "points", visible=False),
        Column("Detection change", "points", visible=False),
    ]
    rows = [
        (
            *(_format_title(result), result.worst_error, view.get_category(result.worst_category).short_label),
            None if result.name == BASELINE else result.worst_change,
            _format_largest_cost(results[0], result),
            *(result.mean_accuracy, result.accuracy),
            Missing("stale") if stale else fill_missing(result.artifact_reliance, "not measured"),
            Missing("stale") if stale else fill_missing(result.decisions and result.decisions.wrapper, "not measured"),
            *(result.false_positive_change, result.detection_change),
        )
        for result in results
    ]
    note = (
        "Largest cost: the category whose error rises most. Mean accuracy weighs the categories equally. "
        + _join_undefined_reasons(results, "artifact_reliance", "reliance")
    )
    return Table("All mitigations", columns, rows, "remedies", note)


def _build_trade_off_chart(results: Sequence[MitigationResult]) -> Chart:
    limit = max(MAX_CHARTED_ERROR_RATIO * results[0].worst_error.value, 0.1)
    charted = [result for result in results if result.chosen or result.worst_error.value <= limit]
    series = [
        Series(
            _format_title(result),
            [(result.accuracy, result.worst_error.value)],
            style,
            "before" if result.name == BASELINE else "after" * result.chosen,
        )
        for style, result in enumerate(charted)
    ]
    floor = min(math.floor(25 * min(result.accuracy for result in charted) - 0.25) / 25, 0.96)
    omitted = ", ".join(result.name for result in results if result not in charted)
    return Chart(
        "The trade-off: lower right is better",
        build_share_axis("Accuracy on all test rows", max(floor, 0)),
        build_share_axis(
            "Worst category's error", 0, round_scale_maximum(max(result.worst_error.value for result in charted))
        ),
        series,
        note=f"Off the chart, with over {MAX_CHARTED_ERROR_RATIO} times the baseline's worst error: {omitted}."
        * bool(omitted),
    )


def _build_error_table(view: ResultView, results: Sequence[MitigationResult]) -> Table:
    categories = view.list_categories([*view.summary.untested, *results[0].errors])
    columns = [NAME_COLUMN, *(Column(category.short_label, "share", "Error") for category in categories)]
    rows = [
        (
            _format_title(result),
            *(result.error_intervals.get(category.code, Missing("untested")) for category in categories),
        )
        for result in results
    ]
    return Table("", columns, rows, "remedy_errors")


def _build_shift_table(summary: MitigationSummary, results: Sequence[MitigationResult]) -> Table | None:
    if not summary.shifts:
        return None
    columns = [NAME_COLUMN, *(Column(name.capitalize(), "bar") for name in summary.shifts)]
    rows = [
        (_format_title(result), *(result.shifts.get(name, Missing("untested")) for name in summary.shifts))
        for result in results
    ]
    note = " ".join(f"{name.capitalize()}: {sentence}" for name, sentence in summary.shifts.items())
    return Table("Errors on data unlike the training rows; lower is better", columns, rows, "remedy_shifts", note)


def _build_elimination_table(summary: MitigationSummary) -> Table:
    columns = [
        Column("Dropped"),
        Column("Columns dropped", "count", export_name="columns_gone"),
        Column("Next leading concept", export_name="it_turns_to"),
        Column("Its share", "share", export_name="reliance_on_that"),
    ]
    columns += [Column("Worst error", "share"), Column("Mean accuracy", "share")]
    rows = [
        (step.dropped or "nothing", step.columns, step.turns_to, step.reliance, step.worst_error, step.mean_accuracy)
        for step in summary.loop
    ]
    return Table(
        "Dropping the leading concept and retraining, repeatedly",
        columns,
        rows,
        "remedy_loop",
        "On the validation rows.",
    )


def _build_detection_table(results: Sequence[MitigationResult]) -> Table:
    rates = list(results[0].detection)
    columns = [NAME_COLUMN, Column("AUC", "share"), *(Column(rate, "share", "Detection at") for rate in rates)]
    rows = [
        (_format_title(result), result.auc, *(fill_missing(result.detection[rate], "too few rows") for rate in rates))
        for result in results
    ]
    return Table(
        "",
        columns,
        rows,
        "remedy_detection",
        _join_undefined_reasons(results, "auc", *(f"detection at {rate}" for rate in rates)),
    )


def _build_reliance_table(view: ResultView, results: Sequence[MitigationResult]) -> Table:
    concepts = [concept for concept in Concept if any((result.reliance or {}).get(concept) for result in results)]
    columns = [NAME_COLUMN, *(Column(concept, "heat") for concept in concepts)]
    rows = [
        (_format_title(result), *(result.reliance and result.reliance.get(concept, 0.0) for concept in concepts))
        for result in results
    ]
    return Table("", columns, rows, "remedy_reliance", stale=bool(view.summary.stale))


def _build_validation_table(results: Sequence[MitigationResult]) -> Table:
    columns = [NAME_COLUMN, Column("Helps")]
    for metric in ("Worst error", "Mean accuracy"):
        columns += [Column("Value", "share", metric), Column("Change in points", "points", metric)]
    rows = [
        (
            _format_title(result),
            validation.helps,
            validation.worst_error,
            validation.worst_change,
            validation.mean_accuracy,
            validation.mean_accuracy_change,
        )
        for result in results
        if (validation := result.validation)
    ]
    return Table("", columns, rows, "remedy_validation")


def _format_title(result: MitigationResult) -> str:
    return result.name + " (baseline)" * (result.name == BASELINE) + " (chosen)" * result.chosen


def _format_description(result: MitigationResult, summary: MitigationSummary) -> str:
    static = " Against the baseline, this shows what the dynamic columns add."
    return result.description + static * (result.name == summary.static_only)


def _join_undefined_reasons(results: Sequence[MitigationResult], *fields: str) -> str:
    return " ".join(
        dict.fromkeys(result.undefined[field] for result in results for field in fields if field in result.undefined)
    )
