"""The classification of one feature, with its evidence."""

from collections.abc import Mapping
from typing import Literal

from dehusk.core.taxonomy import Concept, Grade, Verdict
from dehusk.schema.base import Document
from dehusk.schema.observations import Observation


def find_majority_concept(shares: Mapping[Concept, float]) -> Concept:
    """Return the concept whose share exceeds one half, or UNKNOWN if there is none."""
    return next((concept for concept, share in shares.items() if share > 0.5), Concept.UNKNOWN)


class FeatureClassification(Document):
    """The concept and verdict of one feature, according to one source of evidence."""

    concept: Concept  # the one with a strict majority of `concept_shares`, else unknown
    concept_shares: dict[Concept, float]  # sums to 1
    verdict: Verdict
    grade: Grade
    reason: str  # whole sentences, for the report
    bears_on_security: bool | None = None  # null unless the verdict is behaviour

    @staticmethod
    def from_shares(
        shares: Mapping[Concept, float], grade: Grade, reason: str, bears_on_security: bool | None = None
    ) -> FeatureClassification:
        """Derive `concept` and `verdict` from `shares`. `bears_on_security` is ignored unless that is behaviour."""
        concept = find_majority_concept(shares)
        verdict = concept.verdict
        return FeatureClassification(
            concept=concept,
            concept_shares={key: share for key, share in shares.items() if share},
            verdict=verdict,
            grade=grade,
            reason=reason,
            bears_on_security=bears_on_security if verdict is Verdict.BEHAVIOUR else None,
        )

    @staticmethod
    def from_concept(
        concept: Concept, grade: Grade, reason: str, bears_on_security: bool | None = None
    ) -> FeatureClassification:
        """Give `concept` a share of 1."""
        return FeatureClassification.from_shares({concept: 1.0}, grade, reason, bears_on_security)


class FeatureProfile(Document):
    """A feature's distribution. Each `*_tie` is a difference in the share of rows that meet `condition` (-1 to 1)."""

    condition: str  # "present", "> 6.9", "= .upx0"
    rows: dict[str, int]  # by category
    counts: dict[str, int]  # rows with a non-zero value, by category
    presence: dict[str, float]  # the share of rows that meet the condition
    quartiles: dict[str, tuple[float, float, float]] | None = None  # of a numeric column
    direction: Literal["malicious", "benign", "neither"]  # the class associated with the condition
    packing_tie: dict[str, float | None]  # packed minus unpacked, within "benign" and "malicious"; null if too few rows
    label_tie: dict[str, float | None]  # malicious minus benign, within "unpacked" and "packed"


class ProxyFeature(Document):
    """Another feature that is strongly correlated with a finding's feature."""

    feature: str
    label: str
    likeness: float  # phi correlation with the finding's condition; if numeric, its magnitude at the best threshold
    concept: Concept


class TokenShare(Document):
    """One of the tokens that hash to a bucket column."""

    token: str
    concept: Concept
    share: float  # of the bucket
    presence: dict[str, float] = {}  # the share of each category's rows that contain the token
    guessed: bool = False  # from a dictionary of common names, not from this data


class Finding(FeatureClassification):
    feature: str
    label: str  # the name, decoded
    family: str
    dataset: str | None = None
    importance: float | None = None  # the mean over its dataset's runs
    contribution: float | None = None  # its share of the mean score gap over pairs; null if the model cannot be called
    proxy_for: str | None = (
        None  # of a surrogate's feature that the model does not use: the correlated one that it does
    )
    runs: int = 0  # the number of runs that list this feature
    profile: FeatureProfile | None = None
    stand_ins: tuple[ProxyFeature, ...] = ()  # the most correlated proxy features
    stand_in_count: int = 0
    group: str | None = None  # the leading feature among the findings that are proxies for each other
    tokens: tuple[TokenShare, ...] = ()
    observation: Observation | None = None
    overruled: FeatureClassification | None = None  # the evidence-based classification, if an analyst overrode it
    measured_as: dict[Concept, float] | None = None  # `concept_shares` when the metrics were measured, if different


class NgramFamily(Document):
    """Overlapping n-grams, merged into the byte sequence that contains them."""

    hex: str
    decoded: str
    members: tuple[str, ...]
    concept: Concept
    importance: float
    dataset: str
