"""Prediction changes on modified files, for every registered FileIntervention."""

from collections.abc import Mapping, Sequence

from dehusk.core.taxonomy import Concept
from dehusk.report.blocks import Block, Collapsible, Paragraph, Section, SideBySide
from dehusk.report.table import Column, Table, fill_missing, format_percent
from dehusk.report.view import ResultView
from dehusk.schema.summary import PACKED_PAIRS, STRUCTURE_ABLATION, WRAPPED_PAIRS, InterventionEffect

MIN_LISTED_SHARE = 0.1
MIN_HEADLINE_CHANGE = 0.05  # the lower bound that a change other than a wrapper needs to appear in the headline
CHANGE_LABELS = {PACKED_PAIRS: "{}, any packer", WRAPPED_PAIRS: "{}", STRUCTURE_ABLATION: "{} removed"}
TOOL_DESCRIPTIONS = {
    "upx": "packed with UPX",
    "upx-lzma": "packed with UPX and LZMA",
    "nsis": "put inside an NSIS installer, so the model sees the installer, which does not count as packed",
    "self-signed": "signed with a new certificate",
    "unsigned": "signature removed",
}


def build_interventions_section(view: ResultView) -> Section | None:
    effects = view.summary.interventions
    has_files = any(dataset.coverage for dataset in view.result.datasets)
    undefined_fields = (PACKED_PAIRS, WRAPPED_PAIRS, *[STRUCTURE_ABLATION] * has_files)
    notes = dict.fromkeys(filter(None, map(view.get_undefined_note, undefined_fields)))
    if not effects and not (notes and has_files):
        return None
    introduction = (
        "Each file was scored with and without one change that leaves its behaviour intact, so a model that decides "
        "on behaviour gives both the same prediction. Wrapped copies were supplied with the data. For a change marked "
        "'removed', dehusk cut that structure from temporary copies of a sample of held-out files."
    )
    blocks: list[Block] = [Paragraph(introduction), _build_effect_table(view, effects)] if effects else []
    blocks += [_build_cause_block(view, effect) for effect in effects if len(effect.concepts) > 1 or effect.features]
    return Section("Modified files", [*blocks, *notes], implies_verdict=True)


def _format_change(effect: InterventionEffect) -> str:
    return CHANGE_LABELS.get(effect.intervention, "{}").format(effect.change)


def _build_effect_table(view: ResultView, effects: Sequence[InterventionEffect]) -> Table:
    has_rates = any(effect.to_malicious_rate or effect.to_benign_rate for effect in effects)
    columns = [Column("Intervention", visible=False), Column("Change"), Column("Files", "count")]
    columns += [Column("Predictions changed", "bar")]
    for direction, originals in (("To malicious", "Of unflagged"), ("To benign", "Of flagged")):
        columns += [Column("Count", "count", direction, export_name=f"{direction.lower().replace(' ', '_')}_files")]
        columns += [Column(originals, "share", direction, visible=has_rates)]
    rows = [
        (
            *(effect.intervention, _format_change(effect), effect.pairs, effect.changed),
            *(effect.to_malicious, effect.to_malicious_rate, effect.to_benign, effect.to_benign_rate),
            effect.mean_score_change,
        )
        for effect in effects
    ]
    note = "Of unflagged, of flagged: as a share of the originals that had that prediction." * has_rates
    return Table("", [*columns, Column("Mean score change", "change")], rows, "interventions", note)


def _build_cause_block(view: ResultView, effect: InterventionEffect) -> Collapsible:
    dataset = view.result.datasets[0].name
    concepts = Table(
        "By concept",
        [Column("Concept"), Column("Decision share", "bar")],
        [(concept, share) for concept, share in effect.concepts.items() if share],
        stale="interventions" in view.summary.stale,
    )
    rows = [(view.get_feature_name(dataset, feature), share) for feature, share in effect.features.items()]
    features = Table("By feature", [Column("Feature"), Column("Contribution", "bar")], rows)
    return Collapsible(f"Why predictions changed: {_format_change(effect)}", [SideBySide([concepts, features])])


def build_headline_table(view: ResultView) -> Table | None:
    """Return the result of each wrapper (or of packed pairs), and of each other change that alters many predictions."""
    summary = view.summary
    effects = [*summary.wrappers.values()] or [
        effect for effect in summary.interventions if effect.intervention == PACKED_PAIRS
    ]
    effects += [
        effect
        for effect in summary.interventions
        if effect.intervention not in (PACKED_PAIRS, WRAPPED_PAIRS) and effect.changed.low >= MIN_HEADLINE_CHANGE
    ]
    if not effects:
        return None
    dataset = view.result.datasets[0].name
    are_causes_current = "interventions" not in summary.stale
    rows = [
        (
            *(_format_change(effect), effect.pairs, effect.changed, effect.to_malicious, effect.to_benign),
            fill_missing(_format_causes(view, dataset, effect) if are_causes_current else None, "stale"),
        )
        for effect in effects
    ]
    columns = [Column("Change"), Column("Files", "count"), Column("Predictions changed", "bar")]
    columns += [Column("To malicious", "count"), Column("To benign", "count")]
    columns += [Column("Decision shares of the change", "prose", visible=any(row[-1] for row in rows))]
    note = "Each file is compared with its own original."
    note += " This is the best measure of why a tool changes predictions." * any(row[-1] for row in rows)
    for name in summary.wrappers:
        note += f" {name}: {TOOL_DESCRIPTIONS[name]}." if name in TOOL_DESCRIPTIONS else ""
    if any(not effect.changed.value for effect in effects):
        note += " A change with no effect alone can still matter together with others."
    return Table("The same programs, with the wrapper changed", columns, rows, note=note)


def _format_causes(view: ResultView, dataset: str, effect: InterventionEffect) -> str:
    top_feature = next((f"top feature: {view.get_feature_name(dataset, name).label}" for name in effect.features), "")
    return "; ".join(filter(None, (format_concept_shares(effect.concepts), top_feature)))


def format_concept_shares(shares: Mapping[Concept, float]) -> str:
    """Return the concepts that reach MIN_LISTED_SHARE, as "packing 81.0%, layout 12.5%"."""
    return ", ".join(f"{name} {format_percent(share)}" for name, share in shares.items() if share >= MIN_LISTED_SHARE)
