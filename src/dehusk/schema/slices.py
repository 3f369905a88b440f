"""Errors grouped by an attribute of the rows, such as the toolchain or the month."""

from typing import Literal

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.schema.base import Document, Estimate, Rate

MONTH = "month"
WRAPPER = "wrapper"

type ErrorKind = Literal["false positives", "false negatives", "flags"]  # "flags" if no row has a label


def format_attribute(column: str) -> str:
    """Return the display name of the slice attribute `column`. In prose, "the wrapper" means all artifacts."""
    return "wrapping tool" if column == WRAPPER else column


class Slice(Document):
    """The held-out rows that share one value of a column."""

    rows: int
    errors: Rate  # the share of `rows` that is misclassified; if no row of the data has a label, the share flagged
    false_positives: Rate | None = None  # among the benign rows
    false_negatives: Rate | None = None  # among the malicious rows
    f1: float | None = None  # null without malicious rows
    leading_concept: Concept | None = None  # the largest decision share in the slice's errors; null if too few
    # For a month: the decision shares of the pairs whose flagged row is in it. Empty if there are too few pairs.
    decision_pairs: int = 0
    verdicts: dict[Verdict, Estimate] = {}
    concepts: dict[Concept, float] = {}  # in descending order


class WorstSlice(Document):
    """A slice with significantly more errors of one kind than the other rows, allowing for the slices tested."""

    column: str
    value: str
    kind: ErrorKind
    rate: Rate
    other_rate: Rate  # in the rows of the same class outside the slice
    adjusted_p: float
    leading_concept: Concept | None = None
    confounded_with: int | None = None  # the index of an earlier worst slice that holds most of this one's errors


class TimeSummary(Document):
    """The area under time (AUT) of the curves in `slices["month"]`: their mean by the trapezoidal rule."""

    first_month: str
    last_month: str
    months: int  # that have held-out rows
    aut_error: float
    aut_f1: float | None  # over the months with malicious rows; null if there are fewer than two
    follows_training: bool | None  # whether the split was by time; null for a supplied model
