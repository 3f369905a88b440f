"""The root document of `result.json`, from which every output is rendered."""

from typing import Any, Literal

from dehusk.core.taxonomy import Concept
from dehusk.schema.base import Document
from dehusk.schema.causes import ABSENT_CONCEPT_NAMES, FeatureCause
from dehusk.schema.findings import FeatureClassification, Finding, NgramFamily
from dehusk.schema.mitigation import MitigationResult, MitigationSummary
from dehusk.schema.observations import FileCoverage, SkippedFile
from dehusk.schema.runs import Run
from dehusk.schema.study import Study
from dehusk.schema.summary import Summary

SCHEMA_VERSION = 2

type LimitOutcome = Literal["within", "exceeded", "uncertain"]


class DatasetStatistics(Document):
    """The size, column roles and data quality of one dataset."""

    name: str
    digest: str  # of the values and roles
    synthetic: bool
    rows: int
    counts: dict[str, int]  # by category
    inputs: int
    label: str | None
    label_reading: str | None = None  # a sentence on which label values were read as malicious and as benign
    packed: str | None  # the source of the packing labels
    packing_inferred: bool  # if so, the categories are no evidence about packing columns
    group: str | None
    groups: int
    duplicates: int
    left_out: dict[str, str]  # column name -> exclusion reason
    skipped: tuple[SkippedFile, ...] = ()
    notes: tuple[str, ...] = ()
    coverage: FileCoverage | None = None
    bias: dict[Concept, float] = {}  # the balanced accuracy that each concept's columns reach alone
    thin: tuple[str, ...] = ()  # categories with too few rows to test


class FilePrediction(Document):
    """The model's output for one file."""

    file: str
    sha256: str
    category: str
    packer: str | None
    score: float
    flagged: bool
    trained_on: bool
    concepts: tuple[Concept, ...]  # the largest contributors to the prediction, in descending order
    manifest: dict[str, str | None] = {}  # the file's cells in the manifest's columns, except its path
    original: str | None = None  # the `file` of which this is a wrapped or packed copy
    # The mean difference in the model's output from files with the opposite prediction, by descending magnitude.
    # Positive is towards malicious. Empty if the model cannot be called, or predicts one class for every file.
    contributions: dict[Concept, float] = {}
    absent_concepts: tuple[Concept, ...] = ()  # those that contribute because the file lacks them
    features: tuple[FeatureCause, ...] = ()  # the largest contributors to the prediction

    def describe_concept(self, concept: Concept) -> str:
        return ABSENT_CONCEPT_NAMES[concept] if concept in self.absent_concepts else concept.value

    def format_causes(self) -> str:
        """Return the leading concepts with their contributions, such as "no signature (+2.31), packing (+0.4)"."""
        return ", ".join(
            self.describe_concept(concept) + (f" ({self.contributions[concept]:+.3g})" if self.contributions else "")
            for concept in self.concepts
        )


class RowPredictions(Document):
    """The prediction for each labelled test row, with which `compare` pairs the rows of two audits."""

    # Base64 of 14 bytes a row, little-endian: a digest of its id (8), its group (4), label (1) and prediction (1).
    records: str
    error_names: dict[int, str]  # the path or id of wrongly predicted rows, by index into the records


class LimitCheck(Document):
    """The comparison of artifact reliance with the user's limit."""

    limit: float
    outcome: LimitOutcome
    sentence: str


class Provenance(Document):
    """The library versions, seed and options needed to reproduce a result."""

    versions: dict[str, str]
    seed: int
    settings: dict[str, Any]


class ResultDocument(Document):
    schema_version: int = SCHEMA_VERSION
    tool: Literal["dehusk"] = "dehusk"
    kind: Literal["audit", "study", "mitigate"]
    summary: Summary
    runs: tuple[Run, ...]
    findings: tuple[Finding, ...]  # a leak first, then by importance
    families: tuple[NgramFamily, ...] = ()
    datasets: tuple[DatasetStatistics, ...]
    files: tuple[FilePrediction, ...] = ()  # of an audit of files, by the first run's model
    overrides: dict[str, FeatureClassification] = {}  # all entries of the verdict file, even without a finding
    idle_verdicts: tuple[str, ...] = ()  # entries of `overrides` that match nothing in this result
    redacted: bool = False  # sample bytes, file names and hashes were removed
    limit: LimitCheck | None = None
    false_positive_limit: LimitCheck | None = None
    predictions: RowPredictions | None = None  # by the majority of the runs; absent if redacted
    study: Study | None = None
    remedies: tuple[MitigationResult, ...] = ()  # the baseline first
    mitigation: MitigationSummary | None = None
    provenance: Provenance
