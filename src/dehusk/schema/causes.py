"""The causes of single predictions, and of groups of false positives."""

from dehusk.core.taxonomy import Concept
from dehusk.schema.base import Document

# How a concept reads where the cause is that a file lacks it.
ABSENT_CONCEPT_NAMES = {
    Concept.CERTIFICATE: "no signature",
    Concept.API: "missing imports",
    Concept.CODE: "missing code",
    Concept.INDICATOR: "missing strings",
}


def format_feature_value(value: float | str | None) -> str:
    if isinstance(value, float | int):
        return f"{int(value):,}" if float(value).is_integer() else f"{value:.4g}"
    return "missing" if value is None else value


class FeatureCause(Document):
    """One feature's part in a prediction. Positive contributions favour the malicious class."""

    feature: str
    label: str
    concept: Concept
    value: float | str | None  # null if missing
    contribution: float

    def format_text(self) -> str:
        return f"{self.label} = {format_feature_value(self.value)}"


class FalsePositiveCluster(Document):
    """False positives with similar contributions. Shares are of the contributions towards malicious."""

    rows: int
    share: float  # of the false positives that were clustered
    concepts: dict[Concept, float]  # shares, in descending order
    features: tuple[FeatureCause, ...]  # each with the cluster's median value, and its share as the contribution
    files: tuple[str, ...]  # file names, or row ids for a table; the most typical first
    description: str
