"""The pooled measurements of a set of runs, and the conclusion drawn from them."""

from typing import Literal

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.schema.base import Document, Estimate, Rate
from dehusk.schema.causes import FalsePositiveCluster
from dehusk.schema.slices import Slice, TimeSummary, WorstSlice

# Names of the built-in file interventions. Each also has a field of its own in Measurements.
PACKED_PAIRS = "twins"
WRAPPED_PAIRS = "wrappers"
STRUCTURE_ABLATION = "parts"
STRUCTURE_CONCEPTS = {
    "signature": Concept.CERTIFICATE,
    "other overlay": Concept.LAYOUT,
    "Rich header": Concept.TOOLCHAIN,
    "version resource": Concept.TEXT,
    "timestamps": Concept.METADATA,
}


class DecisionShares(Document):
    """The share of the model's decisions that each verdict and concept accounts for.

    Each mapping sums to 1. A share can be slightly negative, where a concept counts against the model's flags.
    """

    pairs: int  # of a flagged and an unflagged row
    flagged_rows: int  # distinct rows in those pairs
    unflagged_rows: int
    verdicts: dict[Verdict, Estimate]
    concepts: dict[Concept, Estimate]  # in descending order
    wrapper: Estimate  # artifacts and leaks together
    method: Literal["columns", "occlusion"] = "columns"  # "occlusion" for a model that reads bytes


class PermutationScore(Document):
    """The score change from permuting a set of columns, as a share of the change from permuting all columns."""

    columns: int
    reliance: Estimate
    rest: Estimate  # from permuting all other columns; a low value means that these columns suffice
    within_class: float | None  # with a donor of the same class
    changed_decisions: Rate


class PermutationScores(Document):
    rows: int
    concepts: dict[Concept, PermutationScore]
    verdicts: dict[Verdict, PermutationScore]  # all artifacts together, and so on
    wrapper: PermutationScore  # artifacts and leaks together
    groups: dict[str, PermutationScore]  # each top feature with its proxies
    leads: dict[Verdict, Estimate]  # reliance minus rest, paired by row
    # Each concept's share of the score gap between the rows nearest the other prediction and their partners, in
    # descending order. Where nearly all rows get one prediction, it replaces the decision shares.
    near_threshold: dict[Concept, float] = {}


class PredictionChanges(Document):
    """The predictions that differ between original files and their modified copies."""

    changed: Rate  # the share of pairs whose predictions differ
    to_malicious: int
    to_benign: int
    mean_score_change: float  # modified minus original


class InterventionEffect(PredictionChanges):
    """The effect on predictions of one fixed change to files."""

    intervention: str  # the registered name
    change: str  # such as "signature" or "packing"
    concept: Concept  # that the change alters
    pairs: int
    to_malicious_rate: Rate | None = None  # among the originals that are not flagged
    to_benign_rate: Rate | None = None  # among the originals that are flagged
    concepts: dict[Concept, float] = {}  # decision shares within the changed pairs, in descending order
    features: dict[str, float] = {}  # the largest contributions within the changed pairs, by column name
    # `changed`, counting only the changes through artifacts, and reduced if the change applies to few files
    artifact_share: Estimate
    hides_behaviour: bool = False  # the flags that it removes came mainly from behavioural columns


class PackedPairs(PredictionChanges):
    """Files that the data hold both unpacked and packed."""

    pairs: int


class StructureAblation(PredictionChanges):
    """Held-out files that have one structure, scored again without it."""

    files: int  # tested


class StructureOcclusion(Document):
    """Files that have one structure, scored again by a byte model with that structure overwritten.

    The files are a sample with up to equally many flagged and unflagged ones.
    """

    files: int
    changed: Rate  # predictions, as the mean of both fills
    flagged: int  # of `files`, before occlusion
    to_benign: dict[Literal["zeros", "random"], int]  # by fill
    to_malicious: dict[Literal["zeros", "random"], int]
    rejected: int  # files on which the model raised an error; they count as unchanged
    concept: Concept | None  # None if the structure holds several
    is_parsed: bool  # parsers follow its fields, so a change may mean only that the model could not parse the file


class ColumnSubsetMetrics(Document):
    """A model of some of the columns, on the common test set."""

    columns: int
    balanced_accuracy: Estimate | None
    errors: dict[str, Rate]  # by category


class DynamicGain(Document):
    """What the columns from CAPE and capa add."""

    static: ColumnSubsetMetrics
    joined: ColumnSubsetMetrics
    gain: Estimate  # in balanced accuracy


class Stability(Document):
    """The mean overlap of two runs' importances, from 0 to 1."""

    by_column: float
    by_group: float
    by_concept: float
    same_leading_concept: float  # the share of runs


class Robustness(Document):
    worst_category: str  # "untested" where one of the four has no rows
    worst_error: Estimate | None
    swapped_accuracy: Estimate | None  # balanced, with all artifacts permuted


class ThresholdPoint(Document):
    threshold: float
    flagged: dict[str, float]  # by category


class OperatingPoint(Document):
    threshold: float
    origin: Literal["assumed", "given", "model", "false-positive rate", "validation"]
    curve: tuple[ThresholdPoint, ...]


class Measurements(Document):
    """Everything that the decision rules read."""

    decisions: DecisionShares | None = None
    contribution_method: Literal["exact", "sampled"] | None = None  # None if the findings are only correlates
    share: dict[Verdict, float]  # of the surrogates' importance; sums to 1
    share_intervals: dict[Verdict, Estimate] | None = None
    concepts: dict[Concept, float] = {}  # the surrogates' importance, in descending order
    share_by_count: float | None = None  # of features that are not opcodes or imports: the paper's rule
    reliance: dict[Concept, float] | None = None
    swaps: PermutationScores | None = None
    trees_misled: bool = False  # the model and its surrogates ranked different verdicts first
    within_class: dict[Verdict, Estimate] | None = None  # how well each verdict's columns explain scores in a class
    interventions: tuple[InterventionEffect, ...] = ()
    twins: PackedPairs | None = None
    wrappers: dict[str, InterventionEffect] = {}  # by wrapper; where empty, `undefined["wrappers"]` may give the reason
    parts: dict[str, StructureAblation] = {}  # by structure; where empty, `undefined["parts"]` may give the reason
    false_positive_clusters: tuple[FalsePositiveCluster, ...] = ()  # of the first model, the largest first
    structures: dict[str, StructureOcclusion] = {}  # only for a model that reads bytes; the most influential first
    dynamic: DynamicGain | None = None
    slices: dict[str, dict[str, Slice]] = {}  # by column, then by value
    worst_slices: tuple[WorstSlice, ...] = ()  # most significant first
    over_time: TimeSummary | None = None
    column_subsets: dict[str, ColumnSubsetMetrics] = {}  # "all", "behaviour", "artifact"; if empty, see `undefined`
    unsupported: str | None = None  # why no conclusion can be drawn; the command then exits with 3
    offered: dict[Concept, int] = {}  # the number of the model's columns, by concept
    behaviour_unread: bool = False  # the table has behavioural names, yet none of `offered` counts as behaviour
    balanced_accuracy: Estimate | None = None
    fidelity: float | None = None
    balanced_fidelity: float | None = None
    errors: dict[str, Rate] = {}  # by category; for unlabelled rows, the share flagged
    unseen: tuple[str, ...] = ()  # tested categories that are absent from training
    untested: tuple[str, ...] = ()  # categories with no rows
    robustness: Robustness | None = None
    operating_point: OperatingPoint | None = None
    overlap: float | None = None  # the mean share of its rows that a run has in common with another
    stability: Stability | None = None
    alerts: tuple[str, ...] = ()
    stale: tuple[str, ...] = ()  # fields that were measured under earlier verdicts
    undefined: dict[str, str] = {}  # the reason for each null


type ConclusionValue = Literal["artifact", "behaviour", "leak", "undecided"]
# "swaps" occurs only in results of format version 1.
type EvidenceKind = Literal["decisions", "twins", "intervention", "swaps", "surrogate", "columns", "none"]


class Summary(Measurements):
    """The measurements, and the conclusion that follows from them."""

    conclusion: ConclusionValue
    basis: Literal["model", "surrogate"]
    evidence: EvidenceKind  # the strongest that decides
    leading_concept: Concept | None
    sentence: str
    certainty: str  # the confidence in the conclusion, in a sentence or two
    objection: str | None = None  # why the leading verdict is inconclusive
    advice: tuple[str, ...] = ()
