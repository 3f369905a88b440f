"""Secondary measures of what the model relies on: surrogate importance, and score reliance."""

from collections.abc import Iterable
from typing import Any

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.report.blocks import Block, Collapsible, Paragraph, Section
from dehusk.report.glossary import VERDICT_DEFINITIONS
from dehusk.report.sections.decisions import AVAILABLE_COLUMNS, format_stale_columns_note
from dehusk.report.table import Column, Table, fill_missing, format_percent
from dehusk.report.view import ResultView
from dehusk.schema.summary import PermutationScore, PermutationScores

NO_SURROGATE_TEXT = "No tree imitates the model better than a constant on these rows, so there is no importance."
IMPORTANCE_TITLE = "Surrogate importance"
RELIANCE_TITLE = "Score reliance"
RELIANCE_COLUMNS = [
    Column("Reliance", "bar"),
    Column("Permuting the rest", "share", export_name="swapping_the_rest"),
    Column("Within a class", "share"),
    Column("Predictions changed", "share", export_name="decisions_changed"),
    Column("Columns", "count"),
]


def build_importance_section(view: ResultView) -> Section | None:
    summary = view.summary
    if view.result.study:
        return None
    if not view.has_importances:
        return Section(IMPORTANCE_TITLE, [Paragraph(NO_SURROGATE_TEXT)], implies_verdict=True)
    introduction = "TRUSTEE trains small surrogate trees to imitate the model."
    if summary.fidelity is not None:
        introduction += f" They agree with it on {format_percent(summary.fidelity)} of held-out rows."
    introduction += " A tree can use any feature that predicts the model's output, even one that the model never reads."
    blocks: list[Block] = [Paragraph(introduction), _build_surrogate_feature_table(view)]
    blocks += [build_verdict_importance_table(view), _build_concept_importance_table(view)]
    return Section(IMPORTANCE_TITLE, blocks, implies_verdict=True)


def _build_surrogate_feature_table(view: ResultView) -> Table:
    findings = [finding for finding in view.result.findings if finding.importance]
    columns = [Column("Feature"), Column("Importance", "bar"), Column("Concept")]
    columns += [Column("Contribution", "share", visible=view.has_contributions)]
    columns += [Column("Proxy for", visible=any(finding.proxy_for for finding in findings))]
    rows = [
        (
            *(view.get_feature_name(finding.dataset, finding.feature), finding.importance, finding.concept),
            finding.contribution,
            finding.proxy_for and view.get_feature_name(finding.dataset, finding.proxy_for),
        )
        for finding in sorted(findings, key=lambda finding: -(finding.importance or 0))
    ]
    return Table("The trees' features", columns, rows, max_visible_rows=len(rows))


def build_verdict_importance_table(view: ResultView) -> Table:
    summary, total = view.summary, sum(view.summary.offered.values()) or 1
    intervals = summary.share_intervals if "share_intervals" not in summary.stale else None
    rows = []
    for verdict in Verdict:
        column_count = sum(count for concept, count in summary.offered.items() if concept.verdict is verdict)
        rows.append(
            (
                verdict,
                VERDICT_DEFINITIONS[verdict],
                (intervals or summary.share)[verdict],
                column_count / total,
                column_count,
            )
        )
    note = "With 95% intervals." if intervals else "No intervals: they were measured before the latest overrides."
    if summary.share_by_count is not None:
        note += (
            " By the paper's rule, which counts features and takes every opcode and import for behaviour, "
            f"{format_percent(summary.share_by_count)} are artifacts."
        )
    columns = [Column("Verdict"), Column("Meaning", "prose"), Column("Share of importance", "bar"), *AVAILABLE_COLUMNS]
    return Table("By verdict", columns, rows, "shares", note + format_stale_columns_note(view))


def _build_concept_importance_table(view: ResultView) -> Table:
    summary, total = view.summary, sum(view.summary.offered.values()) or 1
    concepts: dict[Concept, float] = summary.concepts | {
        concept: summary.concepts.get(concept, 0.0) for concept in summary.offered
    }
    rows = [
        (concept, str(concept.verdict), share, (column_count := summary.offered.get(concept, 0)) / total, column_count)
        for concept, share in concepts.items()
    ]
    mixed = any(len(finding.concept_shares) > 1 for finding in view.result.findings)
    columns = [Column("Concept"), Column("Verdict", "prose"), Column("Share of importance", "bar"), *AVAILABLE_COLUMNS]
    note = "A feature of mixed evidence is split among its concepts." * mixed
    return Table("By concept", columns, rows, "concepts", note + format_stale_columns_note(view))


def build_reliance_section(view: ResultView) -> Section | None:
    scores = view.summary.swaps
    if view.result.study or view.summary.structures:  # a byte model has no columns to permute
        return None
    if scores is None:
        return Section(RELIANCE_TITLE, [reason]) if (reason := view.get_undefined_note("reliance")) else None
    introduction = (
        f"On {scores.rows:,} held-out rows, some columns were permuted between rows and the rows were scored again. "
        "Score reliance measures movement of the score, and not changes of prediction. Where permuting the rest does "
        "little, these columns suffice."
    )
    verdicts = [(verdict, score) for verdict, score in scores.verdicts.items() if score.columns]
    dataset = view.result.datasets[0].name
    groups = [(view.get_feature_name(dataset, feature), score) for feature, score in scores.groups.items()]
    blocks: list[Block | None] = [
        Paragraph(introduction),
        _build_reliance_table(view, "All columns of a verdict together", "Verdict", verdicts),
        _build_concept_reliance_table(view, scores),
        Collapsible("Each top feature, with its proxy features", [_build_reliance_table(view, "", "Feature", groups)])
        if groups
        else None,
    ]
    return Section(RELIANCE_TITLE, blocks, implies_verdict=True)


def _build_concept_reliance_table(view: ResultView, scores: PermutationScores) -> Table:
    return _build_reliance_table(view, "One concept at a time", "Concept", scores.concepts.items())


def _build_reliance_table(
    view: ResultView, title: str, heading: str, scores: Iterable[tuple[Any, PermutationScore]]
) -> Table:
    rows = [
        (
            key,
            score.reliance,
            score.rest,
            fill_missing(score.within_class, "scores barely vary"),
            score.changed_decisions,
            score.columns,
        )
        for key, score in scores
    ]
    name = f"reliance_by_{heading.lower()}"
    return Table(title, [Column(heading), *RELIANCE_COLUMNS], rows, name, stale="reliance" in view.summary.stale)
