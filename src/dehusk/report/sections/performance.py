"""Prediction quality: errors by category and threshold, robustness, and the gain from dynamic features."""

from collections import Counter

from dehusk.core.taxonomy import CATEGORIES
from dehusk.report.blocks import (
    Axis,
    Chart,
    Collapsible,
    Paragraph,
    Section,
    Series,
    build_share_axis,
    round_scale_maximum,
)
from dehusk.report.table import Column, Highlight, Missing, Table, fill_missing, format_cell
from dehusk.report.view import ResultView
from dehusk.schema.base import Rate
from dehusk.schema.slices import WRAPPER
from dehusk.schema.summary import DynamicGain, OperatingPoint

DYNAMIC_TITLE = "Static against static plus dynamic"
COLUMN_SUBSETS_TITLE = "What the table could support"
ERROR_LABELS = {"B": "false positives", "M": "false negatives", "U": "flagged; the truth is unknown"}
THRESHOLD_ORIGINS = {
    "model": "the model's own",
    "assumed": "assumed",
    "given": "given",
    "false-positive rate": "set by a false-positive rate",
    "validation": "chosen on validation rows, because one class is rare",
}


def build_dynamic_section(view: ResultView) -> Section | None:
    if view.summary.dynamic is None:
        return Section(DYNAMIC_TITLE, [reason]) if (reason := view.get_undefined_note("dynamic")) else None
    introduction = "The first run's model, with and without the columns from CAPE and capa, on the same rows."
    return Section(DYNAMIC_TITLE, [Paragraph(introduction), build_dynamic_table(view, view.summary.dynamic)])


def build_dynamic_table(view: ResultView, dynamic: DynamicGain) -> Table:
    categories = view.list_categories(dynamic.joined.errors)
    columns = [Column("Inputs"), Column("Columns", "count"), Column("Balanced accuracy", "share")]
    columns += [Column(category.short_label, "share", "Error") for category in categories]
    rows = [
        (name, metrics.columns, metrics.balanced_accuracy, *(metrics.errors[category.code] for category in categories))
        for name, metrics in (("static", dynamic.static), ("static plus dynamic", dynamic.joined))
    ]
    significance = ", which is not statistically significant" * (dynamic.gain.low <= 0 <= dynamic.gain.high)
    note = f"Balanced accuracy changes by {format_cell(dynamic.gain, 'points')} points{significance}."
    return Table("", columns, rows, "static_and_dynamic", note)


def build_column_subsets_section(view: ResultView) -> Section | None:
    if not (table := build_column_subset_table(view)):
        return None
    introduction = (
        "The same model, trained on one kind of column alone. If behavioural columns do nearly as well as all "
        "columns, these data can support a model that ignores the wrapper."
    )
    return Section(COLUMN_SUBSETS_TITLE, [Paragraph(introduction), table, view.get_undefined_note("column_subsets")])


def build_column_subset_table(view: ResultView) -> Table | None:
    if not (subsets := view.summary.column_subsets):
        return None
    categories = view.list_categories(code for metrics in subsets.values() for code in metrics.errors)
    columns = [Column("Inputs"), Column("Columns", "count"), Column("Balanced accuracy", "share")]
    columns += [Column(category.short_label, "share", "Error") for category in categories]
    rows = [
        (name, metrics.columns, metrics.balanced_accuracy, *(metrics.errors.get(item.code) for item in categories))
        for name, metrics in subsets.items()
    ]
    return Table("", columns, rows, "column_subsets", stale="offered" in view.summary.stale)


def build_errors_section(view: ResultView) -> Section | None:
    if view.result.study or not view.summary.errors:
        return None
    introduction = "An overall accuracy hides the rare categories, and those are where reliance on the wrapper shows."
    point = view.summary.operating_point
    curves = _build_threshold_blocks(view, point) if point and len(point.curve) > 1 else (None,)
    return Section("Errors by category", [Paragraph(introduction), build_error_table(view), *curves])


def build_error_table(view: ResultView) -> Table:
    summary, rows = view.summary, []
    is_mean = any(run.errors != view.result.runs[0].errors for run in view.result.runs)
    for category in view.list_categories([*summary.errors, *summary.untested]):
        error = summary.errors.get(category.code)
        count = f"{round(error.value * error.rows):,} " if error and error.rows and not is_mean else ""
        label = ERROR_LABELS[category.code[-1]].removesuffix("s" * (count == "1 "))
        copies = describe_wrapped_errors(view, category.code)
        remark = (
            Highlight("unseen in training")
            if category.code in summary.unseen
            else "; ".join(filter(None, (count + label, copies)))
        )
        rows.append((category, error, error.rows, remark) if error else (category, Missing("untested"), 0, "no rows"))
    scale = round_scale_maximum(max((error.high for error in summary.errors.values()), default=1))
    columns = [Column("Category"), Column("Error", "bar", scale=scale), Column("Rows", "count"), Column("Remark")]
    point = summary.operating_point
    note = f"At a threshold of {point.threshold:.4g} ({THRESHOLD_ORIGINS[point.origin]})." if point else ""
    note += " The mean over the runs." * is_mean
    if rate := get_original_false_positives(view):
        note += f" On the {rate.rows:,} benign originals alone, false positives are {format_cell(rate, 'share')}."
    return Table("", columns, rows, "errors", note)


def get_original_false_positives(view: ResultView) -> Rate | None:
    """Return the false-positive rate on the originals, if the data have wrapped copies."""
    originals = view.summary.slices.get(WRAPPER, {}).get("none") if view.summary.wrappers else None
    return originals.false_positives if originals else None


def describe_wrapped_errors(view: ResultView, category: str) -> str:
    """Return a clause that says how many of the errors in `category` are wrapped copies, or "" if none is."""
    files = [row for row in view.result.files if row.category == category]
    rate = view.summary.errors.get(category)
    if not rate or len(files) != rate.rows:  # the rate was measured on other rows
        return ""
    errors = [row for row in files if row.flagged != category.endswith("M")]
    if not (copies := [row for row in errors if row.original]):
        return ""
    tools = Counter(row.manifest.get(WRAPPER) or row.packer for row in copies)
    listing = ", ".join(tool for tool, _ in tools.most_common() if tool)
    if len(errors) == 1:
        clause = "the one error is a wrapped copy"
    else:
        quantity = "all" if len(copies) == len(errors) else f"{len(copies):,} of the"
        clause = f"{quantity} {len(errors):,} errors are wrapped copies"
    return clause + f" ({listing})" * bool(listing)


def _build_threshold_blocks(view: ResultView, point: OperatingPoint) -> tuple[Chart, Collapsible]:
    categories = view.list_categories(point.curve[0].flagged)
    thresholds = [curve_point.threshold for curve_point in point.curve]
    low, high = min(*thresholds, point.threshold), max(*thresholds, point.threshold)
    ticks = [low + (high - low) * step / 4 for step in range(5)]
    series = [
        Series(
            str(category),
            [(curve_point.threshold, curve_point.flagged[category.code]) for curve_point in point.curve],
            CATEGORIES.index(category.code),
        )
        for category in categories
    ]
    chart = Chart(
        "Rows flagged at each threshold",
        Axis("Threshold", [(tick, f"{tick:.3g}") for tick in ticks]),
        build_share_axis("Rows flagged"),
        series,
        markers=False,
        reference_line=(point.threshold, f"{point.threshold:.3g}, {THRESHOLD_ORIGINS[point.origin]}"),
        note="Of the first run's model." * view.has_several_models,
    )
    columns = [
        Column("Threshold", "number"),
        *(Column(category.short_label, "share", "Flagged") for category in categories),
    ]
    rows = [
        (curve_point.threshold, *(curve_point.flagged[category.code] for category in categories))
        for curve_point in point.curve
    ]
    return chart, Collapsible("The chart's data", [Table("", columns, rows, "thresholds")])


def build_robustness_section(view: ResultView) -> Section | None:
    summary, robustness = view.summary, view.summary.robustness
    if view.result.study or robustness is None:
        return None
    worst_error_remark = "One of the four categories has no rows."
    if robustness.worst_error:
        worst_error_remark = (
            f"On {view.get_category(robustness.worst_category)} rows. The interval allows for another being the worst."
        )
    permuted_remark = "What is left when the wrapper is another file's. 50% is chance."
    if robustness.swapped_accuracy is None:
        permuted_remark = summary.undefined.get("balanced_accuracy") or summary.undefined.get("reliance", "")
    accuracy_remark = summary.undefined.get("balanced_accuracy", "On the rows as they are.")
    rows = [
        ("Worst category's error", fill_missing(robustness.worst_error, "untested"), worst_error_remark),
        ("Balanced accuracy", fill_missing(summary.balanced_accuracy, "not measured"), accuracy_remark),
        (
            "Balanced accuracy, artifacts permuted",
            fill_missing(robustness.swapped_accuracy, "not measured"),
            permuted_remark,
        ),
    ]
    columns = [Column("Metric", export_name="figure"), Column("Value", "bar"), Column("Remark")]
    return Section("Robustness", [Table("", columns, rows, "robustness", stale="robustness" in summary.stale)])
