"""The stored result of one classifier and its surrogate tree."""

from typing import Any, Literal

from dehusk.core.taxonomy import Concept
from dehusk.schema.base import Document, Rate


class RunFeature(Document):
    name: str
    importance: float
    counts: dict[str, int]  # the cohort's rows in which it is not zero, by category


class TreeNode(Document):
    """Node 0 is the root. A leaf has no feature."""

    rows: tuple[int, int]  # pool rows that the classifier predicts as (benign, malicious)
    feature: str | None = None
    question: str | None = None  # the split condition: "present", "> 6.9", "= .upx0"
    no: int | None = None
    yes: int | None = None
    missing: Literal["yes", "no"] | None = None  # the child that receives missing values
    importance: float = 0.0


class TreeBranch(Document):
    """A path from the root to one of the largest leaves."""

    steps: tuple[tuple[int, bool], ...]  # (node index, outcome of its split condition)
    leaf: int
    malicious: bool
    rows: int
    purity: float
    coverage: tuple[float, float]  # its share of the rows predicted (benign, malicious)


class FeatureUsage(Document):
    """The tree nodes that split on one feature."""

    name: str
    nodes: int
    rows: int  # rows that reach those nodes


class TreeSizePoint(Document):
    """The size and fidelity of the tree pruned with the parameter `limit`."""

    limit: float
    leaves: int
    depth: int
    fidelity: float


class FeatureAblation(Document):
    """A model retrained without `removed` and the features removed by earlier ablations."""

    removed: str
    accuracy: float | None
    f1: float | None
    fidelity: float | None
    next_feature: str | None


class SurrogateReport(Document):
    """TRUSTEE's trust report."""

    method: str
    students: int
    pool_rows: int
    untouched_rows: int
    leaves: int
    depth: int
    fidelity: Rate
    balanced_fidelity: float  # the mean over the two predicted classes; 0.5 is a constant tree
    confusion: tuple[tuple[int, int], tuple[int, int]]  # classifier by tree, on the held-out rows
    accuracy: float | None  # against the labels
    full_leaves: int
    full_fidelity: float  # before pruning
    agreement: float  # with the other rounds' trees, as macro F1
    agreements: tuple[float, ...]
    nodes: tuple[TreeNode, ...]
    top_features: tuple[FeatureUsage, ...]
    top_nodes: tuple[int, ...]  # indices into `nodes`, by rows times the Gini difference of the two children
    top_splits: tuple[TreeNode, ...] = ()  # the same ranking of the unpruned tree, as `trustee` reports it
    branches: tuple[TreeBranch, ...]
    size_curves: dict[str, tuple[TreeSizePoint, ...]]  # by "top_k", "cost_complexity", "depth" and "leaves"
    ablations: tuple[FeatureAblation, ...] = ()


class Run(Document):
    dataset: str
    model: str
    composition: str  # "3:2:0:5", or "all" for the table's proportions
    number: int  # from 1
    seed: int
    counts: dict[str, int]  # the whole cohort, by category
    split: dict[str, int]  # rows for "train", "validation" and "test"
    accuracy: float | None  # this and the next three fields are measured on the run's test rows
    f1: float | None
    auc: float | None
    confusion: tuple[tuple[int, int], tuple[int, int]]  # [[TN, FP], [FN, TP]]
    gate: float | None = None  # the minimum accuracy that the paper requires of this model
    under_gate: bool = False
    errors: dict[str, Rate] = {}  # by category, on the common test set
    common_accuracy: float | None = None  # the mean over those categories
    fidelity: float | None
    dominant: Literal["artifact", "behaviour", "undecided"] = "undecided"
    leading_concept: Concept | None = None
    concepts: dict[Concept, float] = {}  # importance, largest first
    features: tuple[RunFeature, ...]  # most important first
    own_importances: dict[str, float] = {}  # the model's built-in importances (gain or TabNet masks), top columns only
    surrogate: SurrogateReport | None
    settings: dict[str, Any] = {}
    undefined: dict[str, str] = {}  # null field -> reason
