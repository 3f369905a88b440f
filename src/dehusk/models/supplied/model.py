"""A loaded model, independent of its library and not yet bound to a dataset."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.models.tree_arrays import TreeArrays

type ModelTransform = Literal["none", "signed-log"]

_NUMBERED_NAME = re.compile(r"(\D*)(\d+)")


class InputForm(StrEnum):
    """The argument type of `SuppliedModel.predict`."""

    TABLE = "table"  # a DataFrame of all the columns that the source offers
    FRAME = "frame"  # a DataFrame of the model's columns
    ARRAY = "array"  # (rows, columns) in the source's precision, on which the model's arithmetic may depend
    EXACT = "exact"  # (rows, columns) in any dtype that represents the values exactly


@dataclass(frozen=True)
class TreeEnsemble:
    """The additional outputs of a boosted tree model. `predict_contributions` takes what `predict` takes."""

    predict_contributions: Callable[[Any], Array]  # -> (rows, outputs * (columns + 1)), each base value last
    gains: Array  # (columns,) total split gain
    slope: float | None  # score = 1 / (1 + exp(-slope * margin)); None if the score is the margin
    # (columns,) mask of the 0/1 columns -> whether zeros were absent in training, or None if the splits do not show it
    detect_sparse_training: Callable[[Array], bool | None] | None = None


class ScoringMethod(NamedTuple):
    """Replacements for the fields of a SuppliedModel that select one of its outputs as the score."""

    predict: Callable[[Any], Any]
    threshold: float | None
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class ModelOptions:
    """What the user states about a model. None means that it is inferred."""

    sparse: bool | None = None  # whether it was trained on a sparse matrix
    malicious: str | None = None  # its malicious class
    missing: float | None = None  # the input value that it reads as missing
    transform: ModelTransform | None = None  # applied to its numeric inputs
    has_threshold: bool = False  # whether the user replaces its decision threshold


@dataclass(frozen=True)
class ContinuationInput:
    """The rows on which a boosted model receives more trees."""

    rows: Any  # what `SuppliedModel.predict` takes
    labels: Array  # (rows,) 1 for the model's second class
    weights: Array  # (rows,)
    settings: Mapping[str, Any]  # the library's training parameters, over its backend's defaults
    seed: int


@dataclass(frozen=True)
class SuppliedModel:
    """What `ModelBackend.load_model` returns."""

    name: str
    kind: str  # stored in the result's model settings
    predict: Callable[[Any], Any]
    form: InputForm
    width: int | None = None  # the number of input columns
    stored_names: Sequence[str] | None = None  # column names as the model stores them, including generated ones
    sanitize_name: Callable[[str], str] = str  # how the library rewrites a column name when it stores it
    may_generate_names: bool = True  # False if names such as f0, f1, ... always come from the training table
    classes: Sequence[Any] | None = None  # in output order; None if the output is one score, higher for malicious
    threshold: float | None = None  # on the second class's score; None if it must be inferred from the scores
    # indices of the inputs that are text in the table -> each categorical input's values, in code order
    get_categories: Callable[[Sequence[int]], Mapping[int, Sequence[Any]]] | None = None
    trees: TreeEnsemble | None = None
    # Returns None, or trees that sum to the second class's margin (its score, if `predict_margins` is not set).
    export_trees: Callable[[], TreeArrays | None] | None = None
    predict_margins: Callable[[Any], Array] | None = None  # -> (rows,) or (rows, outputs)
    predict_labels: Callable[[Any], Any] | None = None  # -> (rows,) values of `classes`, by its own decision rule
    alternative_methods: Sequence[ScoringMethod] = ()  # tried in order if `predict` disagrees with `predict_labels`
    # Returns a new model with additional trees, and its file in the library's format. None if it cannot be continued.
    continue_training: Callable[[ContinuationInput], tuple[SuppliedModel, bytes]] | None = None
    is_regressor: bool = False  # its output may approximate 0/1 labels or be a margin
    omits_missing_value: bool = False  # True if training takes a missing-value sentinel that is not stored
    inner_models: Sequence[Any] = ()  # wrapped models that may record column names and categories
    sha256: str | None = None  # of its file
    notes: Sequence[str] = ()  # assumptions to report
    options: ModelOptions = ModelOptions()
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def feature_names(self) -> list[str] | None:
        """The stored column names, or None if there are none or they only number the columns."""
        if self.stored_names is None or find_generated_prefix(self.stored_names) is not None:
            return None
        return list(self.stored_names)

    @property
    def has_contributions(self) -> bool:
        return self.trees is not None and len(self.classes or (0, 1)) == 2

    def require_trees(self) -> TreeEnsemble:
        """Return `trees`, or raise InputError if the model has no exact contributions."""
        if self.trees is None or not self.has_contributions:
            raise InputError(
                f"{self.name} has no exact contributions: only two-class XGBoost and LightGBM trees do, when they are "
                "not wrapped in a pipeline or function. `dehusk audit` explains any model, on a set of files."
            )
        return self.trees


def find_generated_prefix(names: Sequence[str]) -> str | None:
    """Return the common prefix if `names` only number the columns (f0, f1, ... or Column_1, ...), else None."""
    match = _NUMBERED_NAME.fullmatch(names[0]) if len(names) else None
    if match is None or match[2] not in ("0", "1"):
        return None
    prefix, first_number = match[1], int(match[2])
    return prefix if all(name == f"{prefix}{number}" for number, name in enumerate(names, first_number)) else None


def get_library_name(model: object) -> str:
    """Return the top-level package that defines the class of `model`.

    A user's subclass, which may override scoring, therefore does not count as its base class's library.
    """
    return type(model).__module__.split(".")[0]


@contextmanager
def reraise_as_input_error(context: str) -> Iterator[None]:
    """Convert an exception or SystemExit from the user's code or file to an InputError that starts with `context`."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        detail = " ".join(str(error).split("Stack trace:")[0].split())[:500]
        raise InputError(f"{context}: {type(error).__name__}: {detail}") from error
