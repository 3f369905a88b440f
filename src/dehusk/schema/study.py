"""A study's compositions, and its answers to the paper's three questions."""

from typing import Literal

from dehusk.schema.base import Document, Estimate, Rate
from dehusk.schema.summary import Summary


class StudyCell(Document):
    """The runs of one model on one composition of one dataset."""

    dataset: str
    model: str
    composition: str  # as in its runs: "3:2:0:5", or "signed 3:2:0:5" where another attribute than packing is mixed
    attribute: str  # "packed", "signed"; its false and true values replace U and P in the keys below
    asked: dict[str, int]  # requested rows, by UB, PB, UM and PM
    achieved: dict[str, int]
    errors: dict[str, Rate]  # on the common test set, by the same keys; empty with --paper, which reserves none
    summary: Summary
    experiment: str | None = None  # the paper's name for this composition: "Biased dataset"
    stale_at_first: tuple[str, ...] = ()  # `summary.stale` when the study ended, before later overrides
    doubt: str | None = None  # why the cell is excluded from RQ1, as a clause; None if it is included


class ImportanceAgreement(Document):
    """The overlap of the importances of two models or two datasets, from 0 to 1."""

    first: str
    second: str
    within: str  # the dataset that two models share, or the model that two datasets share
    grain: Literal["column", "group", "concept"]
    agreement: Estimate  # the interval is over compositions and runs; by concept, `unknown` agrees with nothing
    chance: float  # the agreement if either's importances were assigned to random available columns
    chance_high: float  # the 95th percentile of agreement by chance
    at_most: float  # the upper bound, if all unknown or unshared columns agreed
    compositions: int  # compared: those in which both models beat chance and have faithful trees
    basis: Literal["model", "surrogate"] = "surrogate"  # "model": of decision shares; otherwise of the trees


class ImportanceConcentration(Document):
    """How much of a model's importance belongs to its top feature."""

    dataset: str
    model: str
    runs: int
    top_importance: float  # the mean over runs
    collapsed_runs: int  # runs in which one feature has nearly all importance


class ResearchAnswer(Document):
    question: Literal["RQ1", "RQ2", "RQ3"]
    asks: str
    answer: Literal["artifact", "behaviour", "leak", "mixed", "yes", "no", "cannot tell"]
    sentence: str  # the headline, followed by all `details`
    details: tuple[str, ...] = ()  # a paragraph for each model or pair


class PaperMetric(Document):
    """A metric reported by the paper, and this study's value for it."""

    what: str
    paper: str
    ours: str


class Study(Document):
    cells: tuple[StudyCell, ...]
    answers: tuple[ResearchAnswer, ...] = ()
    between_models: tuple[ImportanceAgreement, ...] = ()
    between_datasets: tuple[ImportanceAgreement, ...] = ()
    concentration: tuple[ImportanceConcentration, ...] = ()
    # Pairs that share most columns. Other pairs are compared by concept only.
    alike_datasets: tuple[tuple[str, str], ...] = ()
    paper_figures: tuple[PaperMetric, ...] = ()  # with --paper
    notes: tuple[str, ...] = ()
