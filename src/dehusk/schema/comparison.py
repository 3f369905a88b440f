"""The differences between audits."""

from typing import Literal

from dehusk.schema.base import Document, Estimate

# "changed" is a statistically significant difference in a metric that has no preferred direction.
type ChangeOutcome = Literal["within noise", "better", "worse", "changed"]


class MetricChange(Document):
    """One metric in both audits."""

    figure: str  # the metric's name
    before: Estimate
    after: Estimate
    outcome: ChangeOutcome


class PairedErrors(Document):
    """One kind of error among the rows that both audits tested."""

    kind: str  # "false positives" or "false negatives"
    rows: int  # shared, of the class in which that error can occur
    new: int
    fixed: int
    p_value: float  # one-sided, in the direction of the change
    outcome: ChangeOutcome
    new_rows: tuple[str, ...]  # the path or id of each new error


class MetricTrend(Document):
    figure: str  # the metric's name
    values: tuple[Estimate | None, ...]  # by audit


class Comparison(Document):
    conclusions: tuple[str, ...]  # by audit
    changes: tuple[MetricChange, ...]  # between the last two audits
    paired: tuple[PairedErrors, ...] = ()  # empty if the last two audits share no rows
    trends: tuple[MetricTrend, ...] = ()  # of more than two audits
    regressed: bool
    conclusive: bool  # false if either audit supports no conclusion
    sentence: str
    notes: tuple[str, ...] = ()
