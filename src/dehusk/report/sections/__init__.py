"""The sections of the report, which follow its headline at two levels: the evidence and the method.

To add one, write a function that takes a `ResultView` and returns a `Section`, or None if the result has no content
for it, and list it in `LEVELS`. Its named tables become CSV files and DataFrames.
"""

from collections.abc import Callable
from typing import NamedTuple

from dehusk.report.blocks import Section
from dehusk.report.sections import (
    data,
    decisions,
    error_causes,
    files,
    findings,
    interventions,
    mitigations,
    occlusion,
    performance,
    reliance,
    study,
    study_tables,
    surrogates,
)
from dehusk.report.view import ResultView


class Level(NamedTuple):
    id: str
    title: str
    description: str
    is_collapsed: bool  # its sections start collapsed
    builders: dict[str, Callable[[ResultView], Section | None]]  # by HTML id, in page order


LEVELS = (
    Level(
        "evidence",
        "Evidence",
        "The measurements behind the answer.",
        False,
        {
            "answers": study.build_answers_section,
            "mitigations": mitigations.build_mitigations_section,
            "usage": mitigations.build_usage_section,
            "compositions": study_tables.build_compositions_section,
            "decisions": decisions.build_decisions_section,
            "interventions": interventions.build_interventions_section,
            "structures": occlusion.build_occlusion_section,
            "findings": findings.build_findings_section,
            "bytes": findings.build_bytes_section,
            "errors": performance.build_errors_section,
            "clusters": error_causes.build_clusters_section,
            "slices": error_causes.build_slices_section,
            "time": error_causes.build_time_section,
            "files": files.build_files_section,
            "column_subsets": performance.build_column_subsets_section,
            "dynamic": performance.build_dynamic_section,
            "bias": data.build_bias_section,
        },
    ),
    Level(
        "method",
        "Method",
        "Secondary measures, the surrogate trees, and the input. Open a section to read it.",
        True,
        {
            "reliance": reliance.build_reliance_section,
            "robustness": performance.build_robustness_section,
            "importance": reliance.build_importance_section,
            "top_features": study_tables.build_top_features_section,
            "families": findings.build_families_section,
            "heatmaps": findings.build_heatmaps_section,
            "trees": surrogates.build_trees_section,
            "trust": surrogates.build_trust_section,
            "stability": surrogates.build_stability_section,
            "data": data.build_data_section,
            "coverage": data.build_coverage_section,
            "provenance": data.build_provenance_section,
            "glossary": data.build_glossary_section,
        },
    ),
)


def build_sections(view: ResultView) -> dict[str, Section]:
    """Return the sections that have content, by HTML id, in page order."""
    builders = (item for level in LEVELS for item in level.builders.items())
    return {name: section for name, build_section in builders if (section := build_section(view))}
