"""The steps of `why`: extract a file and its reference, attribute the score, and classify the features."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset, Source
from dehusk.core.errors import InputError
from dehusk.core.sample import Sample
from dehusk.core.table import Table
from dehusk.core.taxonomy import Concept
from dehusk.data.loading import extract_samples, load
from dehusk.evaluation.settings import FeatureSetName, ValidatedOptions
from dehusk.evidence.findings import create_finding
from dehusk.evidence.overrides import Overrides
from dehusk.evidence.single_file import ExtractedFile, classify_file_features, collect_excerpts
from dehusk.features.names import parse_feature
from dehusk.features.protocols import ExtractionPlan
from dehusk.features.registry import detect_feature_set
from dehusk.formats.reading import read_source
from dehusk.models.detector import Detector
from dehusk.models.supplied.binding import BoundModel
from dehusk.models.supplied.extraction_plan import plan_extraction
from dehusk.models.supplied.loading import open_model
from dehusk.models.supplied.model import SuppliedModel
from dehusk.models.supplied.precomputed import build_bytes_detector
from dehusk.pe.files import read_file
from dehusk.pe.image import MalformedFileError
from dehusk.rules.book import RuleBook, load_rules
from dehusk.schema.attribution import FeatureContribution, FileAttribution, ReferenceFile
from dehusk.workflows.precompile import precompile_kernels

FILE_ROW, REFERENCE_ROW = np.array([0]), np.array([1])
GENERATED_REFERENCE_NAME = "a generated empty program"
BYTES_PLAN = ExtractionPlan("packware", ["generic_fileSize"])  # a byte model needs only the files' metadata


class WhySettings(ValidatedOptions):
    reference: Path | None = None
    top: int = Field(10, ge=1)
    threshold: float | None = None
    features: FeatureSetName | None = None
    vocabulary: Any = None
    entry_name: Literal["original", "patched"] = "original"
    model_input: Literal["table", "sparse", "bytes"] = "table"
    model_malicious: str | int | None = None
    model_transform: Literal["none", "signed-log"] | None = None
    missing: float | None = Field(default=None, allow_inf_nan=True)
    allow_pickle: bool = False
    verdicts: Path | None = None
    rules: Path | tuple[Path, ...] = ()


class _ColumnContributions(NamedTuple):
    columns: Array  # table columns
    values: Array  # (columns,)
    base: float
    output: float  # `base` plus the sum of `values`
    method: Literal["exact", "sampled"]
    is_margin: bool


def attribute_file(file: str | os.PathLike[str], model_source: Any, settings: WhySettings) -> FileAttribution:
    """Return what `dehusk.why` returns."""
    rules, overrides = load_rules(settings.rules), Overrides.read_file(settings.verdicts)
    samples = [_open_sample(Path(path)) for path in (file, settings.reference) if path is not None]
    model = _open_model(model_source, settings)
    if len(samples) == 2 or model.has_contributions or settings.model_input == "bytes":
        return _attribute_samples(samples, model, settings, rules, overrides)
    from dehusk.pe.synthetic import build_pe
    from dehusk.pe.synthetic.spec import PeSpec

    with TemporaryDirectory() as directory:
        (path := Path(directory) / "reference").write_bytes(build_pe(PeSpec()))
        return _attribute_samples([*samples, Sample(path, GENERATED_REFERENCE_NAME)], model, settings, rules, overrides)


def _attribute_samples(
    samples: Sequence[Sample], model: SuppliedModel, settings: WhySettings, rules: RuleBook, overrides: Overrides
) -> FileAttribution:
    """`samples` holds the file, and then its reference if there is one."""
    plan = _plan_extraction(model, settings)
    precompile_kernels(plan.feature_set, fits_surrogates=False)
    source = _extract_source(samples, plan, settings)
    dataset = load(source, drop=plan.unused_columns)
    table, notes = dataset.table, [*plan.notes, *source.notes]
    if settings.model_input == "bytes":
        from dehusk.workflows.byte_attribution import attribute_bytes

        detector = build_bytes_detector(model, [sample.path for sample in samples], dataset)
        fields = attribute_bytes(samples, detector, rules, settings.top)
    else:
        bound_model = BoundModel(model, dataset)
        detector = bound_model.build_detector()
        files = [
            ExtractedFile(
                sample,
                dataset.ids[row],
                _read_flag(table, "packed", row),
                # The tokens of a table are counted over all its rows. The second extraction reads the cache.
                source.tokens and (_extract_source([sample], plan, settings) if samples[1:] else source).tokens,
            )
            for row, sample in enumerate(samples)
        ]
        contributions = _compute_column_contributions(bound_model, detector, table)
        fields = _describe_contributions(contributions, table, files, rules, overrides, settings.top)
        fields["slope"] = model.trees.slope if model.trees and contributions.is_margin else None
        notes += bound_model.notes

    scores = detector.score(table, np.arange(len(samples)))
    threshold = detector.threshold if settings.threshold is None else settings.threshold
    reference = None
    if samples[1:]:
        reference = ReferenceFile(
            file=samples[1].name, sha256=dataset.ids[1], score=scores[1], flagged=scores[1] >= threshold
        )
        if reference.flagged == (scores[0] >= threshold):
            notes.append(
                "The reference gets the same prediction, so the contributions explain only the difference in score. "
                "To see what decides, pass a file with the other prediction as --reference."
            )
    packer = _read_values(table, [table.column_index["packer_name"]], 0)[0]
    return FileAttribution(
        file=samples[0].name,
        sha256=dataset.ids[0],
        packed=_read_flag(table, "packed", 0),
        packer=None if packer is None else str(packer),
        signed=_read_flag(table, "attribute_signed", 0),
        model=model.name,
        feature_set="bytes" if settings.model_input == "bytes" else plan.feature_set,
        reference=reference,
        score=scores[0],
        threshold=threshold,
        threshold_assumed=settings.threshold is None,
        flagged=scores[0] >= threshold,
        verdicts=_sum_by_key((concept.verdict, value) for concept, value in fields["concepts"].items()),
        notes=tuple(notes),
        **fields,
    )


def _compute_column_contributions(bound_model: BoundModel, detector: Detector, table: Table) -> _ColumnContributions:
    """Contrast the first row of `table` with its second, or without one, with the trees' own expected margin."""
    if table.n_rows == 1:
        *values, base = bound_model.compute_contributions(table, FILE_ROW)[0]
        margin = bound_model.compute_margins(table, FILE_ROW)[0]
        return _ColumnContributions(bound_model.columns, np.array(values), base, margin, "exact", is_margin=True)
    from dehusk.attribution.contributions import compute_contributions

    # The concepts are not known yet, but columns of one family are often interchangeable.
    families = [parse_feature(table.columns[column].name).family for column in detector.columns.tolist()]
    hierarchy = np.unique(families, return_inverse=True)[1][None]
    result = compute_contributions(detector, table, FILE_ROW, REFERENCE_ROW, hierarchy, seed=0)
    is_margin = result.is_exact and bound_model.model.predict_margins is not None
    output = (bound_model.compute_margins if is_margin else detector.score)(table, FILE_ROW)[0]
    method: Literal["exact", "sampled"] = "exact" if result.is_exact else "sampled"
    return _ColumnContributions(
        detector.columns, result.values.toarray()[0], output - result.gaps[0], output, method, is_margin
    )


def _describe_contributions(
    contributions: _ColumnContributions,
    table: Table,
    files: Sequence[ExtractedFile],
    rules: RuleBook,
    overrides: Overrides,
    top: int,
) -> dict[str, Any]:
    """Return the fields of FileAttribution that describe `contributions`, with findings for the `top` largest."""
    ranking = np.argsort(-np.abs(contributions.values), kind="stable")[: np.count_nonzero(contributions.values)]
    amounts, columns = contributions.values[ranking].tolist(), contributions.columns[ranking].tolist()
    features = [parse_feature(table.columns[column].name) for column in columns]
    values = [_read_values(table, columns, row) for row in range(len(files))]
    classified = classify_file_features(features, values, amounts, files, rules)
    findings = [
        overrides.apply_to_finding(
            create_finding(feature, item.classification, item.tokens, observation=item.observation)
        )
        for feature, item in zip(features[:top], classified, strict=False)
    ]
    excerpts = collect_excerpts(findings, files[0])
    concept_amounts: list[tuple[Concept, float]] = []
    for feature, item, amount in zip(features, classified, amounts, strict=True):
        shares = (overrides.get_classification(feature.name) or item.classification).concept_shares
        concept_amounts += [(concept, amount * share) for concept, share in shares.items()]
    return {
        "method": contributions.method,
        "output": "margin" if contributions.is_margin else "score",
        "base": contributions.base,
        "total": sum(amounts),
        "margin": contributions.output,
        "concepts": _sum_by_key(concept_amounts),
        "features": [
            FeatureContribution(
                contribution=amounts[index],
                value=values[0][index],
                reference_value=values[1][index] if files[1:] else None,
                finding=finding,
                excerpt=excerpts[index],
            )
            for index, finding in enumerate(findings)
        ],
        "other_features": len(amounts[top:]),
        "others": sum(amounts[top:]),
    }


def _open_sample(path: Path) -> Sample:
    path = path.expanduser()
    try:
        if not read_file(path).startswith(b"MZ"):
            raise MalformedFileError("it does not start with MZ")
    except MalformedFileError as error:
        raise InputError(f"{path}: {error.reason}. Pass one PE file; for several, use `dehusk audit`.") from None
    return Sample(path, path.name)


def _open_model(model_source: Any, settings: WhySettings) -> SuppliedModel:
    sparse = True if settings.model_input == "sparse" else None
    return open_model(
        model_source,
        allow_pickle=settings.allow_pickle,
        sparse=sparse,
        malicious=settings.model_malicious,
        missing=settings.missing,
        transform=settings.model_transform,
        has_threshold=settings.threshold is not None,
    )


def _plan_extraction(model: SuppliedModel, settings: WhySettings) -> ExtractionPlan:
    if settings.model_input == "bytes":
        return BYTES_PLAN
    if settings.vocabulary is not None:
        vocabulary = _read_vocabulary(settings.vocabulary)
        return ExtractionPlan(settings.features or detect_feature_set(vocabulary), vocabulary)
    if settings.features is None and not model.feature_names and not model.width:
        raise InputError(
            f"{model.name} does not say which columns it reads. Pass --features ember2 or ember3, its training table "
            "as --vocabulary, or --model-input bytes."
        )
    return plan_extraction(model, settings.features)


def _read_vocabulary(vocabulary: Any) -> list[str]:
    if isinstance(vocabulary, list | tuple):
        return list(vocabulary)
    source = vocabulary.source if isinstance(vocabulary, Dataset) else read_source(vocabulary)
    return [column.name for column in source.table.columns]


def _extract_source(samples: Sequence[Sample], plan: ExtractionPlan, settings: WhySettings) -> Source:
    source = extract_samples(
        samples, samples[0].path, plan.feature_set, plan.vocabulary, 1, entry_name=settings.entry_name
    )
    for name, reason in source.skipped.items():
        raise InputError(f"{name} cannot be read: {reason}.")
    return source


def _read_values(table: Table, columns: Sequence[int], row: int) -> list[float | str | None]:
    numbers = table.read_numbers(columns, np.array([row]))[:, 0].tolist()
    return [
        None if number != number else levels[int(number)] if (levels := table.columns[column].categories) else number
        for column, number in zip(columns, numbers, strict=True)
    ]


def _read_flag(table: Table, column_name: str, row: int) -> bool | None:
    (value,) = _read_values(table, [table.column_index[column_name]], row)
    return None if value is None else bool(value)


def _sum_by_key[K](items: Iterable[tuple[K, float]]) -> dict[K, float]:
    """Return the sum of each key's values, in descending magnitude."""
    totals: defaultdict[K, float] = defaultdict(float)
    for key, value in items:
        totals[key] += value
    return dict(sorted(totals.items(), key=lambda item: -abs(item[1])))
