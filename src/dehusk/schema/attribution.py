"""The per-feature attribution of one file's score, which `dehusk why` returns."""

from typing import Literal

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.schema.base import Document
from dehusk.schema.findings import Finding
from dehusk.schema.observations import Excerpt


class FeatureContribution(Document):
    """One feature's contribution to the model's output. Positive values favour the malicious class."""

    contribution: float
    value: float | str | None  # in this file
    reference_value: float | str | None = None
    finding: Finding
    excerpt: Excerpt | None  # null for an absent pattern or a whole-file measurement


class ReferenceFile(Document):
    """The file with which another is contrasted."""

    file: str
    sha256: str
    score: float
    flagged: bool


class StructureEffect(Document):
    """The score of a file with one structure overwritten: the mean over zeros and random bytes."""

    structure: str
    score: float
    is_parsed: bool  # a model that parses the file may fail without this structure, whatever it reads


class FileAttribution(Document):
    """`base + total` equals `margin`, up to the library's rounding error. `concepts` sums to `total`."""

    schema_version: int = 1
    file: str
    sha256: str
    packed: bool | None  # inferred from the file
    packer: str | None
    signed: bool | None = None
    model: str
    feature_set: str
    reference: ReferenceFile | None = None
    method: Literal["exact", "sampled", "occlusion"] = "exact"
    output: Literal["margin", "score"] = "margin"  # the unit of `base`, `total`, `margin` and every contribution
    # The output for `reference`. Without one, the trees' expected margin, or the score with every concept overwritten.
    base: float
    total: float  # the sum of all contributions
    margin: float  # the output for this file
    slope: float | None  # score = 1 / (1 + exp(-slope * margin)); null if the score is not logistic
    score: float
    threshold: float
    threshold_assumed: bool
    flagged: bool
    verdicts: dict[Verdict, float]  # net contributions, by descending magnitude
    concepts: dict[Concept, float]
    features: tuple[FeatureContribution, ...] = ()  # those with the largest magnitude
    other_features: int = 0  # the number of non-zero contributions omitted from `features`
    others: float = 0.0  # their sum
    structures: tuple[StructureEffect, ...] = ()  # for a byte model, in place of `features`
    notes: tuple[str, ...] = ()
