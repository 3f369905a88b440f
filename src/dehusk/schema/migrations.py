"""Migrations of a parsed result.json from each released format version to the next."""

from collections.abc import Callable
from typing import Any

from dehusk.core.taxonomy import Concept
from dehusk.schema.result import SCHEMA_VERSION
from dehusk.schema.summary import PACKED_PAIRS, STRUCTURE_ABLATION, STRUCTURE_CONCEPTS

type JsonObject = dict[str, Any]


def migrate_result(stored: JsonObject) -> JsonObject:
    """Return `stored` at SCHEMA_VERSION. Its stored conclusion is kept; no value is measured again."""
    for version in range(stored["schema_version"], SCHEMA_VERSION):
        stored = MIGRATIONS[version](stored) | {"schema_version": version + 1}
    return stored


def _migrate_version_1(stored: JsonObject) -> JsonObject:
    migrated = stored | {"summary": _add_interventions(stored["summary"])}
    if (limit := stored.get("limit")) and limit["outcome"] == "passed":
        migrated["limit"] = limit | {"outcome": "exceeded"}
    if study := stored.get("study"):
        cells = [cell | {"summary": _add_interventions(cell["summary"])} for cell in study["cells"]]
        migrated["study"] = study | {"cells": cells}
    return migrated


def _add_interventions(summary: JsonObject) -> JsonObject:
    """List `twins` and `parts` as interventions. Version 1 did not measure the concepts behind a change."""
    effects = []
    if twins := summary.get("twins"):
        changed_count = max(1, twins["to_malicious"] + twins["to_benign"])
        artifact_share = _scale_estimate(twins["changed"], twins["to_malicious"] / changed_count)
        identity = {"intervention": PACKED_PAIRS, "change": "packing", "concept": Concept.PACKING}
        effects.append(twins | identity | {"artifact_share": artifact_share})
    for structure, ablation in summary.get("parts", {}).items():
        counts = {"pairs" if key == "files" else key: value for key, value in ablation.items()}
        identity = {"intervention": STRUCTURE_ABLATION, "change": structure, "concept": STRUCTURE_CONCEPTS[structure]}
        # The share of rows that have the structure is not stored, so the lower bound is 0.
        effects.append(counts | identity | {"artifact_share": _scale_estimate(ablation["changed"], 1) | {"low": 0}})
    undefined = summary.get("undefined", {}) | {"decisions": "Results of format version 1 have no decision shares."}
    return summary | {"interventions": effects, "undefined": undefined}


def _scale_estimate(estimate: JsonObject, factor: float) -> JsonObject:
    return {key: estimate[key] * factor for key in ("value", "low", "high")}


MIGRATIONS: dict[int, Callable[[JsonObject], JsonObject]] = {1: _migrate_version_1}
