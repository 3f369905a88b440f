"""The details of one finding, for the page's dialog and for `dehusk inspect`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dehusk.core.taxonomy import CATEGORIES, Grade
from dehusk.core.text import format_count
from dehusk.report.blocks import Block, Collapsible, DefinitionList, Note, Paragraph, SideBySide
from dehusk.report.table import Category, Column, FeatureName, Highlight, Table, fill_missing, format_percent
from dehusk.report.view import ResultView
from dehusk.schema.findings import FeatureProfile, Finding
from dehusk.schema.observations import Observation

GRADE_DESCRIPTIONS = {
    Grade.ANALYST: "an analyst's override",
    Grade.OBSERVED: "located in the files",
    Grade.MEASURED: "from its associations in the table",
    Grade.INFERRED: "from its name alone",
    Grade.NONE: "no evidence decides",
}


def build_finding_blocks(finding: Finding, view: ResultView | None = None) -> Iterator[Block]:
    """Yield the evidence for `finding`. With `view`, proxy features link to their own findings."""

    def list_categories(codes: Iterable[str]) -> list[Category]:
        if view:
            return view.list_categories(codes, finding.dataset)
        return [Category(code) for code in sorted(set(codes), key=CATEGORIES.index)]

    yield Paragraph(finding.reason)
    if overridden := finding.overruled:
        yield Note("Overridden", f"The evidence said {overridden.concept} ({overridden.grade}). {overridden.reason}")
    if finding.proxy_for:
        label = view.get_feature_name(finding.dataset, finding.proxy_for).label if view else finding.proxy_for
        yield Note("Proxy", f"The model does not use this feature. It is correlated with {label}, which it does use.")
    yield _describe_classification(finding)
    if observation := finding.observation:
        yield from build_excerpt_blocks(finding)
        yield from _build_location_blocks(
            observation, list_categories(code for code, files in observation.searched.items() if files)
        )
    if finding.tokens:
        yield _build_token_table(finding, list_categories(code for token in finding.tokens for code in token.presence))
    if finding.profile:
        yield from _build_profile_blocks(finding.profile, list_categories(finding.profile.presence))
    if finding.stand_ins:
        rows = [
            (
                view.get_feature_name(finding.dataset, proxy.feature, proxy.label)
                if view
                else FeatureName(proxy.feature, proxy.label),
                proxy.concept,
                proxy.likeness,
            )
            for proxy in finding.stand_ins
        ]
        note = f"The closest {len(rows)} of {finding.stand_in_count:,}. " * (finding.stand_in_count > len(rows))
        columns = [Column("Column"), Column("Concept"), Column("Correlation", "number")]
        yield Table("Proxy features", columns, rows, note=note + "A tree could have used any of these instead.")


def build_excerpt_blocks(finding: Finding, *, only_first: bool = False) -> Iterator[Block]:
    """Yield the excerpts of `finding`. A hash bucket's start with its leading name, or else with a note."""
    excerpts = list(finding.observation.excerpts) if finding.observation else []
    if not excerpts:
        return
    if finding.tokens:
        name = finding.tokens[0].token.rpartition(":")[2].lower()  # "kernel32.dll:Sleep" is stored as "Sleep"
        excerpts.sort(key=lambda excerpt: (excerpt.string or "").lower() != name)
        if (excerpts[0].string or name).lower() != name:
            yield Paragraph(f"Several names share this hash bucket. The example shows {excerpts[0].string}.")
    yield excerpts[0]
    if (others := excerpts[1:]) and not only_first:
        yield Collapsible(format_count(len(others), "more occurrence"), others)


def _describe_classification(finding: Finding) -> DefinitionList:
    mixed = len(finding.concept_shares) > 1
    security = {None: None, True: "security-relevant", False: "ordinary"}[finding.bears_on_security]
    importance = (
        finding.importance and f"{format_percent(finding.importance)}; used in {format_count(finding.runs, 'run')}"
    )
    return DefinitionList(
        {
            "Grade": f"{finding.grade}: {GRADE_DESCRIPTIONS[finding.grade]}",
            "Mixed evidence": _format_shares(finding.concept_shares) if mixed else None,
            "Kind of behaviour": security,
            "Contribution": None if finding.contribution is None else format_percent(finding.contribution),
            "Surrogate importance": importance or None,
        }
    )


def _build_location_blocks(observation: Observation, categories: list[Category]) -> Iterator[Block]:
    if observation.withheld:
        yield Note("The locations are inconclusive", observation.withheld)
    if (check := observation.reproduction).status == "contradicted":
        yield Note("Files and table disagree", f"They agree on {check.agreeing:,} of {check.compared:,} rows.")
    yield DefinitionList(
        {
            "Found in": _format_shares(observation.roles),
            "Regions": _format_shares(observation.regions),
            "Sections": _format_shares(observation.sections),
        }
    )
    rows = [
        (category, observation.with_hits.get(category.code, 0), observation.searched[category.code])
        for category in categories
    ]
    columns = [Column("Category"), Column("With it", "count"), Column("Searched", "count"), Column("Share", "bar")]
    yield Table("In the files", columns, [(*row, row[1] / row[2]) for row in rows])
    if observation.strings:
        columns = [Column("String", "code"), Column("Files", "count")]
        yield Table("Whole strings that contain it", columns, list(observation.strings.items()))
    if observation.marks:
        columns = [Column("Marker"), Column("Files with it", "share"), Column("Files without", "share")]
        marks = [
            (mark.mark, mark.with_hit, fill_missing(mark.without_hit, "no such file")) for mark in observation.marks
        ]
        yield Table("Co-occurring toolchain markers", columns, marks)


def _build_token_table(finding: Finding, categories: list[Category]) -> Table:
    columns = [Column("Name", "code"), Column("Concept"), Column("Of the bucket", "share"), Column("Source")]
    columns += [Column(category.short_label, "heat", "Rows that hold it") for category in categories]
    rows = [
        (
            *(token.token, token.concept, token.share, Highlight("a guess") if token.guessed else "this data"),
            *(token.presence.get(category.code) for category in categories),
        )
        for token in finding.tokens
    ]
    return Table("Names in this hash bucket", columns, rows)


def _build_profile_blocks(profile: FeatureProfile, categories: list[Category]) -> Iterator[Block]:
    columns = [Column("Category"), Column("Rows", "count"), Column(f"Condition: {profile.condition}", "bar")]
    rows: list[list[Any]] = [
        [category, profile.rows[category.code], profile.presence[category.code]] for category in categories
    ]
    if profile.quartiles:
        columns += [Column(heading, "number", "Quartiles") for heading in ("Lower", "Median", "Upper")]
        rows = [[*row, *profile.quartiles.get(row[0].code, (None,) * 3)] for row in rows]
    direction = "neither class" if profile.direction == "neither" else profile.direction
    yield Table("In the table", columns, rows, note=f"The condition points to {direction}.")
    associations = {"Association with packing": profile.packing_tie, "Association with the label": profile.label_tie}
    inferred = " (inferred)" * any(category.inferred for category in categories)
    yield SideBySide(
        [
            Table(
                title + inferred,
                [Column("Within"), Column(difference, "points")],
                [
                    (f"{stratum} rows", fill_missing(association, "too few rows"))
                    for stratum, association in by_stratum.items()
                ],
            )
            for (title, by_stratum), difference in zip(
                associations.items(),
                ("Packed minus unpacked, in points", "Malicious minus benign, in points"),
                strict=True,
            )
            if any(association is not None for association in by_stratum.values())
        ]
    )


def _format_shares(shares: Mapping[Any, float]) -> str:
    return ", ".join(f"{name} {format_percent(share)}" for name, share in shares.items())
