"""The features that the model uses: verdicts, bytes, n-gram families (the paper's Table V) and heatmaps."""

from collections.abc import Sequence

from dehusk.evaluation.importance import average_importances
from dehusk.report.blocks import FilterableTable, Group, Paragraph, Section, collapse_cells
from dehusk.report.finding import build_excerpt_blocks
from dehusk.report.table import Column, Table
from dehusk.report.view import CellKey, ResultView
from dehusk.schema.findings import Finding
from dehusk.schema.runs import Run

MIN_LEADING_WEIGHT = 0.01
MAX_TYPICAL_HITS = 3
HEATMAP_FEATURE_COUNT = 12


def build_findings_section(view: ResultView) -> Section | None:
    if not view.result.findings:
        return None
    introduction = (
        "The features with the largest contributions, then those that only the surrogate trees use."
        if view.has_contributions
        else "The features of the surrogate trees. They correlate with the predictions; the model may not read them."
    )
    introduction += " Open one to see its evidence, or to override its verdict and save that in a verdicts.toml file."
    if any(finding.tokens for finding in view.result.findings):
        introduction += " Some are hash buckets, which are labelled with their most common names."
    table = FilterableTable(
        _build_findings_table(view), ("Verdict", "Concept", "Grade"), "name or concept", loads_overrides=True
    )
    return Section("Features", [Paragraph(introduction), table], implies_verdict=True)


def _get_weight(view: ResultView, finding: Finding) -> float:
    """Return the contribution of `finding` if the result has contributions, or else its importance."""
    return (finding.contribution if view.has_contributions else finding.importance) or 0.0


def build_leading_table(view: ResultView, count: int) -> Table:
    """Return a table of the first `count` findings that are leaks or reach MIN_LEADING_WEIGHT."""
    findings = [
        finding
        for finding in view.result.findings
        if _get_weight(view, finding) >= MIN_LEADING_WEIGHT or finding.verdict == "leak"
    ]
    rows = [
        (
            *(view.get_feature_name(finding.dataset, finding.feature), _get_weight(view, finding), finding.concept),
            *(_format_direction(finding), finding.grade, _find_majority_role(finding)),
        )
        for finding in findings[:count]
    ]
    columns = [Column("Feature"), Column("Contribution" if view.has_contributions else "Importance", "bar")]
    columns += [Column("Concept"), Column("Points to", "prose"), Column("Grade")]
    columns.append(Column("Found mostly in", "prose", visible=any(row[-1] for row in rows)))
    if not view.has_contributions:
        return Table("Features that correlate with the predictions", columns, rows)
    note = "Estimated by sampling." * (view.summary.contribution_method == "sampled")
    return Table("The model's top features", columns, rows, note=note)


def _format_direction(finding: Finding) -> str | None:
    profile = finding.profile
    return f"{profile.direction} if {profile.condition}" if profile and profile.direction != "neither" else None


def _find_majority_role(finding: Finding) -> str | None:
    roles = finding.observation.roles if finding.observation and not finding.observation.withheld else {}
    return next((role for role, share in roles.items() if share > 0.5), None)


def _build_findings_table(view: ResultView) -> Table:
    columns = [
        Column("Feature"),
        Column("Contribution", "bar", visible=view.has_contributions),
        Column("Importance", "bar", visible=not view.has_contributions),
        Column("Concept"),
        Column("Verdict"),
        Column("Grade"),
        Column("Condition", "code"),
        Column("Points to"),
        Column("Proxy for", visible=any(finding.proxy_for for finding in view.result.findings)),
        Column("Runs", "count", visible=not view.has_contributions),
        Column("Dataset", visible=len(view.result.datasets) > 1),
        Column("Proxy features", "count", export_name="stand_ins", visible=False),
        Column("Reason", visible=False),
    ]
    rows = [
        (
            view.get_feature_name(finding.dataset, finding.feature),
            finding.contribution,
            finding.importance,
            finding.concept,
            str(finding.verdict),
            finding.grade,
            finding.profile and finding.profile.condition,
            finding.profile and finding.profile.direction,
            finding.proxy_for and view.get_feature_name(finding.dataset, finding.proxy_for),
            finding.runs,
            finding.dataset,
            finding.stand_in_count,
            finding.reason,
        )
        for finding in view.result.findings
    ]
    return Table("", columns, rows, "findings", max_visible_rows=len(rows))


def build_bytes_section(view: ResultView) -> Section | None:
    if not (groups := list_typical_hits(view)):
        return None
    introduction = Paragraph(
        "Where the highest-ranked features that can be located occur in a file. Header fields have no such example."
    )
    return Section("Bytes", [introduction, *groups[:MAX_TYPICAL_HITS]], implies_verdict=True)


def list_typical_hits(view: ResultView, min_weight: float = 0) -> list[Group]:
    """Return the first excerpt of each located finding that reaches `min_weight`, one per proxy group."""
    groups: dict[str, Group] = {}
    for finding in view.result.findings:
        if finding.observation and finding.observation.excerpts and _get_weight(view, finding) >= min_weight:
            title = f"{finding.label}: {finding.concept} ({finding.grade})"
            group = Group(title, [Paragraph(finding.reason), *build_excerpt_blocks(finding, only_first=True)])
            groups.setdefault(finding.group or finding.feature, group)
    return list(groups.values())


def build_families_section(view: ResultView) -> Section | None:
    result = view.result
    if not result.families and not result.study:
        return None
    columns = [
        Column("Decoded"),
        Column("Concept"),
        Column("Importance", "share"),
        Column("Grams", "count"),
        Column("Bytes", "code"),
        Column("Dataset", visible=len(result.datasets) > 1),
        Column("Members", visible=False),
    ]
    rows = [
        (
            family.decoded,
            family.concept,
            family.importance,
            len(family.members),
            bytes.fromhex(family.hex).hex(" "),
            family.dataset,
            " ".join(family.members),
        )
        for family in result.families
    ]
    introduction = "Overlapping n-grams are one piece of evidence. Here they are merged into one byte sequence."
    if result.study:
        table = Table(
            "Families of n-grams (Table V)", columns, rows, "table_5_families", max_visible_rows=40, for_paper=True
        )
    else:
        table = Table("", columns, rows, "families", max_visible_rows=40)
    return Section(
        "N-gram families", [Paragraph(introduction if rows else "No tree used n-grams that overlap."), table]
    )


def build_heatmaps_section(view: ResultView) -> Section | None:
    tables = {
        view.format_cell_title(key): [_build_heatmap(view, key, runs)]
        for key, runs in view.cells.items()
        if any(run.features for run in runs)
    }
    if not tables:
        return None
    introduction = (
        "Presence is the share of a category's rows that meet the condition. A feature that follows the packed "
        "categories rather than the malicious ones is a sign of packing."
    )
    return Section("Presence and importance", [Paragraph(introduction), *collapse_cells(tables)])


def _build_heatmap(view: ResultView, key: CellKey, runs: Sequence[Run]) -> Table:
    dataset = key[0]
    importances = [{feature.name: feature.importance for feature in run.features} for run in runs]
    top = list(average_importances(importances))[:HEATMAP_FEATURE_COUNT]
    profiles = [finding.profile if (finding := view.get_finding(dataset, name)) else None for name in top]
    categories = view.list_categories((code for profile in profiles if profile for code in profile.presence), dataset)
    columns = [
        Column("Feature"),
        Column("Condition", "code"),
        *(Column(category.short_label, "heat", "Presence") for category in categories),
        *(Column(f"Run {run.number}", "heat", "Importance") for run in runs),
    ]
    rows = [
        (
            view.get_feature_name(dataset, name),
            profile and profile.condition,
            *(profile and profile.presence.get(category.code) for category in categories),
            *(importance.get(name) for importance in importances),
        )
        for name, profile in zip(top, profiles, strict=True)
    ]
    note = "An empty cell of importance: that run's tree did not use the feature."
    if view.result.study:
        title = f"Presence and importance: {view.format_cell_title(key)} (Figures 2 to 4)"
        return Table(title, columns, rows, f"figure_2-4_heatmap_{view.format_cell_slug(key)}", note, for_paper=True)
    return Table("", columns, rows, "heatmap" + f"_{view.format_cell_slug(key)}" * (len(view.cells) > 1), note)
