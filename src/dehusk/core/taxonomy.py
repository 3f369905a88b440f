"""The verdicts, concepts and evidence grades of features, and the categories of rows."""

from collections.abc import Iterable
from enum import StrEnum


class Verdict(StrEnum):
    """The top-level class of a feature."""

    ARTIFACT = "artifact"
    BEHAVIOUR = "behaviour"
    LEAK = "leak"
    UNKNOWN = "unknown"


class Concept(StrEnum):
    """What a feature measures. Each concept belongs to one verdict."""

    CERTIFICATE = "certificate"
    TOOLCHAIN = "toolchain"
    PACKING = "packing"
    METADATA = "metadata"
    TEXT = "text"
    LAYOUT = "layout"
    API = "api"
    CODE = "code"
    INDICATOR = "indicator"
    DYNAMIC = "dynamic"
    LEAK = "leak"
    UNKNOWN = "unknown"

    @property
    def verdict(self) -> Verdict:
        if self in (Concept.API, Concept.CODE, Concept.INDICATOR, Concept.DYNAMIC):
            return Verdict.BEHAVIOUR
        return Verdict(self.value) if self in (Concept.LEAK, Concept.UNKNOWN) else Verdict.ARTIFACT


class Grade(StrEnum):
    """The kind of evidence for a verdict, strongest first."""

    ANALYST = "analyst"
    OBSERVED = "observed"
    MEASURED = "measured"
    INFERRED = "inferred"
    NONE = "none"


# Unpacked or packed, benign or malicious; then either class with unknown packing, and unlabelled rows.
CATEGORIES = ("UB", "PB", "UM", "PM", "B", "M", "U")
MIX_CATEGORIES = CATEGORIES[:4]
CATEGORY_NAMES = {
    "UB": "unpacked benign",
    "PB": "packed benign",
    "UM": "unpacked malicious",
    "PM": "packed malicious",
    "B": "benign",
    "M": "malicious",
    "U": "unlabelled",
}


def get_category(malicious: bool | None, packed: bool | None) -> str:
    """Return the entry of CATEGORIES for a row. None means that the label or packing is unknown."""
    if malicious is None:
        return "U"
    return {None: "", False: "U", True: "P"}[packed] + ("M" if malicious else "B")


def map_counts_to_categories(counts: Iterable[int]) -> dict[str, int]:
    """Key `counts`, in the order of CATEGORIES, by category. Zeros are omitted except for MIX_CATEGORIES."""
    defaults = dict.fromkeys(MIX_CATEGORIES, 0)
    return defaults | {name: int(count) for name, count in zip(CATEGORIES, counts, strict=False) if count}


CONCEPTS = tuple(Concept)  # the order of every array that is indexed by concept
