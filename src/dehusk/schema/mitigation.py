"""The stored results of mitigations, and the selection among them."""

from dehusk.core.taxonomy import Concept
from dehusk.schema.base import Document, Estimate, Rate
from dehusk.schema.summary import DecisionShares

BASELINE = "none"


class ValidationMetrics(Document):
    """A mitigation's metrics on held-out rows of the cohort. Selection uses only these metrics."""

    errors: dict[str, float]  # by category
    worst_error: float
    mean_accuracy: float  # over the categories
    worst_change: Estimate  # paired difference from the baseline; negative is better
    mean_accuracy_change: Estimate  # paired difference from the baseline; positive is better
    helps: bool  # the improvement is statistically significant, and costs no mean accuracy


class EliminationStep(Document):
    """One iteration of auditing the model, dropping its leading concept and retraining."""

    dropped: Concept | None  # in this iteration; None in the first, which is the baseline
    columns: int  # the cumulative number of dropped columns
    turns_to: Concept | None  # the concept with the largest decision share after this round
    reliance: float | None  # the decision share of that concept
    worst_error: float  # this and `mean_accuracy` are measured on the validation rows
    mean_accuracy: float


class WrapperErrors(Document):
    """The errors on the test rows of one wrapper. A rate is None if the wrapper has no rows of that class."""

    false_positives: Rate | None
    false_negatives: Rate | None


class MitigationResult(Document):
    """One mitigation. All metrics except `validation` and `shifts` are measured on the common test set."""

    name: str
    chosen: bool
    description: str  # a sentence
    errors: dict[str, float | None]  # by category; UB, PB, UM and PM are always present
    error_intervals: dict[str, Rate]  # of the categories that have rows
    worst_category: str
    worst_error: Estimate
    mean_accuracy: float  # over the categories
    worst_change: Estimate  # paired difference from the baseline; negative is better
    mean_accuracy_change: Estimate  # paired difference from the baseline; positive is better
    accuracy: float
    auc: float | None
    detection: dict[str, Rate | None]  # at "1%" and "0.1%" false positives
    artifact_reliance: Estimate | None  # on artifacts and leaks together
    reliance: dict[Concept, float] | None
    shifts: dict[str, Estimate] = {}  # by the keys of `MitigationSummary.shifts`; lower is better
    decisions: DecisionShares | None = None
    false_positive_change: Estimate | None = None  # over all benign rows, paired with the baseline; negative is better
    detection_change: Estimate | None = None  # over all malicious rows, paired with the baseline; positive is better
    wrapper_errors: dict[str, WrapperErrors] = {}  # by wrapper, for a supplied model
    validation: ValidationMetrics | None  # None if validation stopped, because it could no longer be selected
    dropped_concepts: tuple[Concept, ...] = ()
    dropped_columns: int = 0
    undefined: dict[str, str] = {}  # null field -> reason; detection rates have keys like "detection at 1%"


class MitigationSummary(Document):
    """The outcome of comparing mitigations. The result's summary, runs and findings describe the selected model."""

    chosen: str  # BASELINE if no mitigation improves on it
    provisional: bool = False  # too few validation rows to confirm or exclude a reduction in error
    sentence: str
    cost: str | None = None  # the categories whose errors rise, as a sentence that `sentence` also contains
    is_repair: bool = False  # the baseline is a supplied model, and the mitigations start from it
    choice: str  # how the mitigation was selected, in one or two sentences
    missing_data: tuple[str, ...] = ()  # sentences
    test_counts: dict[str, int]  # by category
    validation_counts: dict[str, int]
    shifts: dict[str, str] = {}  # "twins", "later dates", "unseen packer": a description of each metric
    loop: tuple[EliminationStep, ...] = ()
    static_only: str | None = None  # with CAPE or capa columns: the name of the baseline trained without them
    not_tried: dict[str, str] = {}  # skipped mitigation or shift -> reason
    saved: dict[str, str] = {}  # output file name -> description
