"""Where the errors are and why: slices of the rows, months, and clusters of false positives."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from dehusk.core.taxonomy import Verdict
from dehusk.report.blocks import (
    Axis,
    Block,
    Chart,
    Collapsible,
    Note,
    Paragraph,
    Section,
    Series,
    build_share_axis,
    round_scale_maximum,
)
from dehusk.report.sections.interventions import format_concept_shares
from dehusk.report.table import Column, Table, format_percent
from dehusk.report.view import ResultView, format_slug
from dehusk.schema.slices import MONTH, Slice, TimeSummary, WorstSlice, format_attribute

CLUSTERS_TITLE = "False positives by cause"
MAX_SUMMARY_ROWS = 10
MAX_SUMMARY_CLUSTERS = 3
MAX_MONTH_TICKS = 5
LEADING_CONCEPT_NOTE = "The leading concept compares the errors with unrelated, correctly classified files."


def build_slices_section(view: ResultView) -> Section | None:
    slices_by_column = {column: slices for column, slices in view.summary.slices.items() if column != MONTH}
    worst_table = build_worst_slice_table(view)
    if not slices_by_column and not worst_table:
        return None
    introduction = "Where the errors are concentrated."
    if not worst_table:
        introduction += f" No slice is significantly worse than the rest. {LEADING_CONCEPT_NOTE}"
    blocks: list[Block | None] = [Paragraph(introduction), worst_table]
    blocks += [
        Collapsible(
            f"By {format_attribute(column)}", [_build_slice_table(column, slices, number)], open=not worst_table
        )
        for number, (column, slices) in enumerate(slices_by_column.items(), 1)
    ]
    return Section("Errors by slice", blocks)


def build_slice_summary_blocks(view: ResultView) -> Iterator[Block]:
    """Yield the worst slices, the largest slices of each --by column, the AUT and the largest clusters."""
    summary = view.summary
    if table := build_worst_slice_table(view):
        yield replace(table, max_visible_rows=MAX_SUMMARY_ROWS)
    for column in view.result.provenance.settings.get("by") or ():
        if column in summary.slices and column != MONTH:
            table = _build_slice_table(column, summary.slices[column], 0)
            table = table.select_columns("Value", "Rows", "Errors", "Flagged", "Leading concept")
            note = f"The largest {MAX_SUMMARY_ROWS} of {len(table.rows):,} values."
            note *= len(table.rows) > MAX_SUMMARY_ROWS
            yield replace(
                table, title=f"Errors by {format_attribute(column)}", note=note, max_visible_rows=MAX_SUMMARY_ROWS
            )
    if summary.over_time:
        yield Note("Over time", _format_time_summary(summary.over_time))
    if not summary.unsupported and (table := build_cluster_table(view)):
        table = table.select_columns("Rows", "Share", "Cause", "Concepts", "Example")
        yield replace(table, title=CLUSTERS_TITLE, max_visible_rows=MAX_SUMMARY_CLUSTERS)


def build_worst_slice_table(view: ResultView) -> Table | None:
    """Return the slices with significantly more errors than the other rows."""
    worst_slices = view.summary.worst_slices
    columns = [Column("Column", visible=False), Column("Value", visible=False), Column("Slice"), Column("Kind")]
    columns += [
        Column("Rows", "count"),
        Column("Rate", "bar"),
        Column("Rate elsewhere", "share", export_name="other_rows"),
    ]
    columns += [Column("Leading concept", visible=any(item.leading_concept for item in worst_slices))]
    rows = [
        (
            *(item.column, item.value, _format_slice(item), item.kind),
            *(item.rate.rows, item.rate, item.other_rate, item.leading_concept),
        )
        for item in worst_slices
    ]
    sentences = ["Each is significantly worse than the other rows. Slices overlap, so a slice need not be the cause."]
    sentences += [
        f"Most or all errors of {_format_slice(item)} are also in "
        f"{_format_slice(worst_slices[item.confounded_with])}, which may explain them."
        for item in worst_slices
        if item.confounded_with is not None
    ]
    if any(item.leading_concept for item in worst_slices):
        sentences.append(LEADING_CONCEPT_NOTE)
        sentences += ["Comparing a copy with its own original can give another."] * bool(view.summary.wrappers)
    return Table("The worst slices", columns, rows, "worst_slices", " ".join(sentences)) if rows else None


def _format_slice(item: WorstSlice) -> str:
    return f"{format_attribute(item.column)} = {item.value}"


def _build_slice_table(column: str, slices: Mapping[str, Slice], number: int) -> Table:
    has_false_positives = any(item.false_positives for item in slices.values())
    has_false_negatives = any(item.false_negatives for item in slices.values())
    columns = [Column("Value", "code"), Column("Rows", "count")]
    columns += [Column("Errors" if has_false_positives or has_false_negatives else "Flagged", "bar")]
    columns += [Column("False positives", "share", visible=has_false_positives and has_false_negatives)]
    columns += [Column("False negatives", "share", visible=has_false_positives and has_false_negatives)]
    columns += [Column("F1", "share", visible=False), Column("Leading concept")]
    rows = [
        (value, item.rows, item.errors, item.false_positives, item.false_negatives, item.f1, item.leading_concept)
        for value, item in sorted(slices.items(), key=lambda entry: -entry[1].rows)
    ]
    return Table("", columns, rows, f"slices_{number:02}_{format_slug(column)}")


def build_time_section(view: ResultView) -> Section | None:
    months = view.summary.slices.get(MONTH)
    if not months:
        return None
    blocks: list[Block] = [Paragraph(_format_time_summary(view.summary.over_time))] if view.summary.over_time else []
    blocks += [*_build_month_charts(months), Collapsible("The charts' data", [_build_month_table(months)])]
    return Section("Errors over time", blocks)


def _format_time_summary(time: TimeSummary) -> str:
    return (
        f"From {time.first_month} to {time.last_month}, the error rate averages {format_percent(time.aut_error)}"
        + ("" if time.aut_f1 is None else f" and F1 {format_percent(time.aut_f1)}")
        + ". Every month has equal weight in this mean, which is also called the area under time (AUT)."
        + " The split was random, so these months are not later than the training rows."
        * (time.follows_training is False)
    )


def _build_month_charts(months: Mapping[str, Slice]) -> Iterator[Chart]:
    positions = {month: _count_months(month) for month in months if month[:4].isdecimal() and month[5:7].isdecimal()}
    if len(positions) < 2:
        return
    first, last = min(positions.values()), max(positions.values())
    ticks = dict.fromkeys(
        round(first + (last - first) * step / (MAX_MONTH_TICKS - 1)) for step in range(MAX_MONTH_TICKS)
    )
    axis = Axis("Month", [(tick, f"{tick // 12}-{tick % 12 + 1:02}") for tick in ticks])
    rates = [months[month].errors for month in positions]
    points = [(x, rate.value) for x, rate in zip(positions.values(), rates, strict=True)]
    errors = Series("error rate", points, 0, intervals=[(rate.low, rate.high) for rate in rates])
    maximum = round_scale_maximum(max(rate.high for rate in rates))
    note = "Vertical bars are 95% intervals. They are long where a month has few rows."
    yield Chart("Errors by month", axis, build_share_axis("Error rate", 0, maximum), [errors], note=note)
    series = []
    for style, verdict in enumerate((Verdict.BEHAVIOUR, Verdict.ARTIFACT)):
        shares = {x: share for month, x in positions.items() if (share := months[month].verdicts.get(verdict))}
        intervals = [(share.low, share.high) for share in shares.values()]
        series.append(Series(verdict, [(x, share.value) for x, share in shares.items()], style, intervals=intervals))
    if len(series[0].points) > 1:
        note += " Months with too few flagged rows have no point."
        yield Chart("Decision shares by month", axis, build_share_axis("Decision share"), series, note=note)


def _count_months(month: str) -> int:
    """Return the number of months from year 0 to `month`, given as YYYY-MM."""
    return 12 * int(month[:4]) + int(month[5:7]) - 1


def _build_month_table(months: Mapping[str, Slice]) -> Table:
    columns = [Column("Month"), Column("Rows", "count"), Column("Errors", "share"), Column("F1", "share")]
    verdicts = (Verdict.ARTIFACT, Verdict.BEHAVIOUR)
    columns += [Column(verdict.capitalize(), "share", "Decision share") for verdict in verdicts]
    rows = [
        (month, item.rows, item.errors, item.f1, *map(item.verdicts.get, verdicts), item.leading_concept)
        for month, item in months.items()
    ]
    return Table("", [*columns, Column("Leading concept")], rows, "months", max_visible_rows=len(rows))


def build_clusters_section(view: ResultView) -> Section | None:
    if not (table := build_cluster_table(view)):
        return None
    scope = " in the first run's own test rows" * view.is_trained
    introduction = f"The false positives{scope}, grouped by which features raise their scores."
    return Section(CLUSTERS_TITLE, [Paragraph(introduction), table], implies_verdict=True)


def build_cluster_table(view: ResultView) -> Table | None:
    clusters = view.summary.false_positive_clusters
    is_redacted = view.result.redacted  # the description is then withheld
    columns = [Column("Rows", "count"), Column("Share", "share"), Column("Cause", visible=not is_redacted)]
    columns += [Column("Concepts", "prose", visible=is_redacted)]
    columns += [Column("Example", "code", visible=not is_redacted, export_name="examples")]
    rows = [
        (
            *(cluster.rows, cluster.share, cluster.description, format_concept_shares(cluster.concepts)),
            *(next(iter(cluster.files), None), "; ".join(cluster.files)),
        )
        for cluster in clusters
    ]
    columns.append(Column("Files", visible=False))
    note = "A concept's percentage is its part of the rise in score. Decision shares count changed predictions instead."
    if (remainder := 1 - sum(cluster.share for cluster in clusters)) > 1e-6:
        note += f" The other {format_percent(remainder)} are in no listed group."
    is_stale = "file_causes" in view.summary.stale
    return Table("", columns, rows, "false_positive_clusters", note, stale=is_stale) if rows else None
