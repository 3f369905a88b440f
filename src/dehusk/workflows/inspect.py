"""`dehusk.inspect`: classify the named features."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.data.loading import load
from dehusk.data.manifest import list_samples
from dehusk.data.roles import resolve_column_name
from dehusk.evidence.associations import choose_default_condition
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.findings import CandidateFeature, build_findings, create_finding
from dehusk.evidence.hash_buckets import classify_feature
from dehusk.evidence.located.observe import observe
from dehusk.evidence.overrides import Overrides, get_feature_identity
from dehusk.features.names import parse_features
from dehusk.rules.book import load_rules
from dehusk.schema.findings import Finding


def inspect(
    features: str | Sequence[str],
    *,
    files: str | os.PathLike[str] | None = None,
    data: Any = None,
    verdicts: str | Path | None = None,
    rules: Sequence[Path] | Path | str = (),
    **roles: Any,
) -> list[Finding]:
    """Return a finding for each of the feature names `features`, in the same order.

    Each is classified from its name, from its statistics in the table `data`, and from its locations in `files` (a
    directory or a manifest). `verdicts` is a verdict file, `rules` are extra rule files, and `roles` go to `load`.
    """
    names = [features] if isinstance(features, str) else list(features)
    book, overrides = load_rules(rules), Overrides.read_file(verdicts)
    samples = None if files is None else list_samples(Path(files).expanduser())
    if data is not None:
        dataset = load(data, **roles)
        columns = [_find_column(dataset, name) for name in names]
        candidates = [CandidateFeature(choose_default_condition(dataset, column)) for column in dict.fromkeys(columns)]
        classifier = ColumnClassifier(dataset, np.union1d(dataset.inputs, columns).astype(np.int64), book, overrides)
        findings_by_name = {
            finding.feature: finding for finding in build_findings(candidates, classifier, samples).findings
        }
        return [findings_by_name[dataset.table.columns[column].name] for column in columns]

    parsed_features = parse_features(names)
    observed = None if samples is None else observe(parsed_features, samples, rules=book)
    if observed and not any(observed.coverage.read.values()) and (skipped := observed.coverage.skipped):
        raise InputError(f"None of the {len(skipped):,} files could be read. {skipped[0].file}: {skipped[0].reason}")
    located_classifications, observations = (observed.judgements, observed.observations) if observed else ({}, {})
    findings = []
    for feature in parsed_features:
        classification, tokens = classify_feature(feature, book)
        classification = located_classifications.get(feature.name, classification)
        finding = create_finding(feature, classification, tokens, observation=observations.get(feature.name))
        findings.append(overrides.apply_to_finding(finding))
    return findings


def _find_column(dataset: Dataset, name: str) -> int:
    """Return the index of the column `name`, or of one of its aliases."""
    column_index = dataset.table.column_index
    if name not in column_index:
        identity = get_feature_identity(name)
        aliases = (column_name for column_name in column_index if get_feature_identity(column_name) == identity)
        name = next(aliases, None) or resolve_column_name(list(column_index), name, "inspect")
    return column_index[name]
