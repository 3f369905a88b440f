"""The statistics, alerts and provenance that a result records about its data and software."""

import hashlib
import json
import platform
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any

import numpy as np

from dehusk.core.arrays import Array, split_into_batches
from dehusk.core.dataset import Dataset
from dehusk.core.taxonomy import CATEGORIES, Concept, Verdict, map_counts_to_categories
from dehusk.core.text import format_count
from dehusk.data.dates import has_dates
from dehusk.evaluation.dataset_bias import measure_concept_bias
from dehusk.schema.findings import Finding
from dehusk.schema.observations import FileCoverage, SkippedFile
from dehusk.schema.result import DatasetStatistics, Provenance

LIBRARIES = ("dehusk", "numpy", "numba", "scikit-learn", "xgboost", "xgboost-cpu", "lightgbm", "torch", "pefile")
MIN_CATEGORY_ROWS = 100  # a fifth is tested, which leaves an interval some 30 points wide


def compute_dataset_digest(dataset: Dataset) -> str:
    """Return the SHA-256 of every value and every role."""
    digest = hashlib.sha256(json.dumps(list(dataset.table.columns)).encode())
    for roles in (dataset.labels, dataset.categories, dataset.groups, dataset.inputs):
        digest.update(np.ascontiguousarray(roles, np.int64).data)
    for name in sorted(dataset.table.blocks):
        block = dataset.table.blocks[name]
        block = block.T if block.strides[0] < block.strides[1] else block  # iterate in memory order
        for batch in split_into_batches(len(block), block.shape[1] * block.itemsize):
            digest.update(np.ascontiguousarray(block[batch]).data)
    return digest.hexdigest()


def compute_dataset_statistics(
    dataset: Dataset, columns_by_concept: Mapping[Concept, Array], seed: int, coverage: FileCoverage | None = None
) -> DatasetStatistics:
    """Describe `dataset`. `coverage` says which rows had files, where features were located in files."""
    source, packed = dataset.source, dataset.attributes.get("packed")
    counts = map_counts_to_categories(np.bincount(dataset.categories, minlength=len(CATEGORIES)))
    notes = [*source.notes, *dataset.notes]
    if has_dates(dataset):
        notes.append("The rows have dates: --split time tests a trained model on the latest ones.")
    return DatasetStatistics(
        name=source.name,
        digest=compute_dataset_digest(dataset),
        synthetic=source.synthetic,
        rows=len(dataset),
        counts=counts,
        inputs=len(dataset.inputs),
        label=dataset.roles.label,
        label_reading=dataset.label_reading,
        packed=packed.source if packed else None,
        packing_inferred=bool(packed and packed.inferred),
        group=dataset.roles.group,
        groups=dataset.groups.max() + 1,
        duplicates=dataset.duplicate_count,
        left_out=dict(dataset.left_out),
        skipped=tuple(SkippedFile(file=file, reason=reason) for file, reason in source.skipped.items()),
        notes=tuple(notes),
        coverage=coverage,
        bias=measure_concept_bias(dataset, columns_by_concept, seed),
        thin=tuple(
            name for name, count in counts.items() if count < MIN_CATEGORY_ROWS and (count or packed) and name != "U"
        ),
    )


def build_dataset_alerts(dataset: Dataset, coverage: FileCoverage | None) -> list[str]:
    """Return a sentence for each property of the data that limits the validity of the metrics."""
    alerts = [_format_collection_alert(dataset)] if dataset.collection_leaks else []
    if count := dataset.conflicting_hash_count:
        alerts.append(
            f"{count:,} {'hash has' if count == 1 else 'hashes have'} both labels: the same file is benign in one row "
            "and malicious in another. No model can be right on both; correct or remove those rows."
        )
    if separators := dataset.perfect_separators:
        remainder = f" and {len(separators) - 3:,} more" if len(separators) > 3 else ""
        alerts.append(
            f"{', '.join(separators[:3])}{remainder} alone separate{'s' * (len(separators) == 1)} the classes "
            "perfectly. No real feature does: the two classes were probably collected or processed differently."
        )
    if (packed := dataset.attributes.get("packed")) and packed.inferred:
        alerts.append(
            "Packing was inferred, not supplied. The categories UB, PB, UM and PM are therefore no evidence of "
            "reliance on the entropy, section or stub columns that it was inferred from."
        )
    if coverage and coverage.packing_labels_contradicted:
        alerts.append(
            f"The files contradict {coverage.packing_labels_contradicted:,} of the "
            f"{coverage.packing_labels_checked:,} packing labels that could be checked."
        )
    if skipped := len(dataset.source.skipped):
        alerts.append(f"{format_count(skipped, 'file')} could not be read, and gave no row. The report lists them.")
    return alerts


def _format_collection_alert(dataset: Dataset) -> str:
    leaks = dataset.collection_leaks
    # One example for each class: the most frequent account if there is one, else the most frequent identifier.
    examples = dict.fromkeys(
        max(leaks, key=lambda leak: (sign * (leak.benign_count - leak.malicious_count) > 0, leak.kind == "account SID"))
        for sign in (1, -1)
    )
    evidence = "; ".join(
        f"the {leak.kind} {leak.identifier!r} occurs in {leak.benign_count:,} benign "
        f"and {leak.malicious_count:,} malicious rows"
        for leak in examples
    )
    columns = {name for leak in leaks for name in leak.columns}
    kept = " unless --keep names them" if columns & set(dataset.kept_leaks) else ""
    return (
        f"Collection leak: the classes seem to have run on different sandbox machines ({evidence}). "
        f"dehusk trains on none of the {format_count(len(columns), 'column')} with such an identifier{kept}, "
        "but other columns may differ between the machines too. Run both classes on the same machines."
    )


def build_provenance(seed: int, settings: dict[str, Any]) -> Provenance:
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return Provenance(versions=versions, seed=seed, settings=settings)


def build_leak_alerts(findings: Iterable[Finding]) -> list[str]:
    """Return a sentence for each leak among `findings`."""
    return [
        f"The model reads {finding.feature}, a leak. {finding.reason}"
        for finding in findings
        if finding.verdict is Verdict.LEAK
    ]
