"""Decision shares: what the model decides on, by verdict and by concept."""

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.report.blocks import Block, Paragraph, Section, StackedBar
from dehusk.report.glossary import CONCEPT_DEFINITIONS, VERDICT_DEFINITIONS
from dehusk.report.table import Column, Table, format_percent
from dehusk.report.view import ResultView
from dehusk.schema.summary import DecisionShares

TITLE = "Decision shares"
MIN_LISTED_SHARE = 0.005  # a smaller share of a leak or of unknown features is left out of the headline
MAX_NOTED_SHARE = -0.02  # the bar's note names each share up to this
AVAILABLE_COLUMNS = [Column("Share of columns", "grey bar"), Column("Columns", "count")]


def build_share_bar(view: ResultView) -> StackedBar | None:
    """Return the headline's bar: the decision shares if they were measured, or else the surrogates' importance."""
    summary = view.summary
    if decisions := summary.decisions:
        shares: dict[Concept | Verdict, float] = {name: estimate.value for name, estimate in decisions.concepts.items()}
        if "decisions.concepts" in summary.stale and "decisions" not in summary.stale:
            shares = {verdict: estimate.value for verdict, estimate in decisions.verdicts.items()}
        title = "Share of the model's decisions" + ", over all models and mixes" * bool(view.result.study)
        totals = {verdict: share for verdict, share in decisions.verdicts.items() if _is_listed(verdict, share.value)}
        negative = [f"{name} {format_percent(share)}" for name, share in shares.items() if share <= MAX_NOTED_SHARE]
        note = f"Not drawn: {', '.join(negative)}. A negative share favours benign in flagged files." * bool(negative)
        return StackedBar(title, _sort_by_verdict(shares), totals, "decisions" in summary.stale, note)
    if not view.has_importances or view.result.study:
        return None
    estimates = summary.share_intervals if "share_intervals" not in summary.stale else None
    return StackedBar(
        "Importance in surrogate trees, not measured on the model",
        _sort_by_verdict(dict(summary.concepts.items())),
        {
            verdict: estimates[verdict] if estimates else share
            for verdict, share in summary.share.items()
            if _is_listed(verdict, share)
        },
    )


def _is_listed(verdict: Verdict, share: float) -> bool:
    return verdict in (Verdict.ARTIFACT, Verdict.BEHAVIOUR) or abs(share) >= MIN_LISTED_SHARE


def _sort_by_verdict(shares: dict[Concept | Verdict, float]) -> list[tuple[Concept | Verdict, float]]:
    def get_sort_key(item: tuple[Concept | Verdict, float]) -> tuple[int, float]:
        return list(Verdict).index(Concept(item[0]).verdict if isinstance(item[0], Concept) else item[0]), -item[1]

    return sorted(shares.items(), key=get_sort_key)


def build_decisions_section(view: ResultView) -> Section | None:
    decisions = view.summary.decisions
    if view.result.study:
        return None
    if decisions is None:
        return Section(TITLE, [note]) if (note := view.get_undefined_note("decisions")) else None
    introduction = (
        f"Measured on {decisions.pairs:,} pairs drawn from {decisions.flagged_rows:,} flagged and "
        f"{decisions.unflagged_rows:,} unflagged rows. A model can use only the columns that it is given, so each "
        "share is shown beside that concept's share of the columns."
    )
    if decisions.method == "occlusion":
        introduction = "The model reads bytes, so these shares come from overwriting each structure of its files."
    blocks: list[Block] = [
        Paragraph(introduction),
        build_concept_table(view, decisions),
        build_verdict_table(view, decisions),
    ]
    return Section(TITLE, blocks, implies_verdict=True)


def build_verdict_table(view: ResultView, decisions: DecisionShares) -> Table:
    offered = view.summary.offered
    rows = []
    for verdict, share in decisions.verdicts.items():
        column_count = sum(count for concept, count in offered.items() if concept.verdict is verdict)
        rows.append((verdict, VERDICT_DEFINITIONS[verdict], share, *_count_columns(view, column_count)))
    columns = [Column("Verdict"), Column("Meaning", "prose"), *_list_share_columns(decisions)]
    is_stale = "decisions" in view.summary.stale
    return Table("By verdict", columns, rows, "decisions_by_verdict", format_stale_columns_note(view), stale=is_stale)


def build_concept_table(view: ResultView, decisions: DecisionShares) -> Table:
    offered = view.summary.offered
    rows = [
        (concept, CONCEPT_DEFINITIONS[concept], share, *_count_columns(view, offered.get(concept, 0)))
        for concept, share in decisions.concepts.items()
        if concept in offered or share.value
    ]
    columns = [Column("Concept"), Column("Meaning", "prose"), *_list_share_columns(decisions)]
    is_stale = bool({"decisions", "decisions.concepts"} & set(view.summary.stale))
    return Table("By concept", columns, rows, "decisions_by_concept", format_stale_columns_note(view), stale=is_stale)


def _list_share_columns(decisions: DecisionShares) -> list[Column]:
    has_columns = decisions.method != "occlusion"  # a byte model reads none of the table's columns
    return [Column("Decision share", "bar"), *(column._replace(visible=has_columns) for column in AVAILABLE_COLUMNS)]


def _count_columns(view: ResultView, column_count: int) -> tuple[float, int]:
    return column_count / (sum(view.summary.offered.values()) or 1), column_count


def format_stale_columns_note(view: ResultView) -> str:
    return " The counts of columns are stale." * ("offered" in view.summary.stale)
