"""Convert a supplied model's raw output to one score per row, higher for more malicious."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN, Dataset
from dehusk.core.errors import InputError
from dehusk.features.bookkeeping import get_bookkeeping_kind
from dehusk.models.supplied.model import SuppliedModel, reraise_as_input_error


class ScoreScale(NamedTuple):
    name: Literal["decision", "probability", "margin", "unknown"]
    threshold: float


def infer_score_scale(scores: Array, is_regressor: bool = False) -> ScoreScale:
    """Infer the scale of `scores`, (rows,). For "unknown", such as 0 to 100, only the user can supply the threshold."""
    if np.isin(scores, (0, 1)).all():
        return ScoreScale("decision", 0.5)
    # A regression on 0/1 labels overshoots that range slightly; -1/1 labels or a custom objective go further.
    if is_regressor and scores.min() > -0.5 and np.mean(scores < -0.1) < 0.2 and scores.max() < 1.5:
        return ScoreScale("probability", 0.5)
    if scores.min() < -1e-6:  # float32 rounding can put a probability slightly outside [0, 1]
        return ScoreScale("margin", 0.0)
    return ScoreScale("probability" if scores.max() <= 1 + 1e-6 else "unknown", 0.5)


def find_malicious_index(model: SuppliedModel, dataset: Dataset | None) -> int:
    """Return the index of the malicious class in `model.classes`, or 1 for a model without classes.

    It uses `model.options.malicious`, then the label values of `dataset`, then the class names. Raises InputError if
    the class is ambiguous.
    """
    if model.classes is None:
        if model.options.malicious not in (None, "1"):
            raise InputError(f"{model.name} has no classes to choose from: its score must rise with maliciousness.")
        return 1
    class_names = [_normalize_label(value) for value in model.classes]
    class_list = ", ".join(repr(value) for value in model.classes[:8])
    if model.options.malicious is not None:
        if _normalize_label(model.options.malicious) not in class_names:
            raise InputError(
                f"--model-malicious is {model.options.malicious!r}, but the classes of {model.name} are {class_list}."
            )
        return class_names.index(_normalize_label(model.options.malicious))
    label_by_value = _map_label_values(dataset) if dataset else {}
    is_binary = set(class_names) in ({"0", "1"}, {"-1", "0", "1"})
    if is_binary and label_by_value.get("0") != 1 and label_by_value.get("1") != 0:
        return class_names.index("1")
    # If 1 means benign in the table, training may have inverted the label. Only --malicious resolves that.
    if set(class_names) <= set(label_by_value) and (not is_binary or (dataset and dataset.roles.malicious)):
        labels = [label_by_value[name] for name in class_names]
    else:
        labels = [{"malicious": 1, "benign": 0}.get(get_bookkeeping_kind(name) or "", UNKNOWN) for name in class_names]
    if len(class_names) == 2 and labels.count(1) == 0 and labels.count(0) == 1:
        return 1 - labels.index(0)
    if labels.count(1) == 1 and (len(class_names) == 2 or UNKNOWN not in labels):
        return labels.index(1)
    raise InputError(
        f"The classes of {model.name} are {class_list}, and it is ambiguous which is malicious"
        + (", since 1 means benign in the table's label" if is_binary else "")
        + ". Name it with --model-malicious, or wrap the model in a function whose score is higher for more malicious."
    )


def extract_scores(model: SuppliedModel, output: Any, rows: Array, malicious_index: int) -> Array:
    """Validate `output`, the result of `model.predict` on the table rows `rows`, and return (rows,) float64 scores.

    `malicious_index` comes from `find_malicious_index`. Raises InputError for a wrong shape or a non-finite value.
    """
    with reraise_as_input_error(f"{model.name} returned a {type(output).__name__} that is not an array of scores"):
        values = np.asarray(output.detach().cpu() if hasattr(output, "detach") else output)
    if values.ndim == 0 and len(rows) == 1 and output is not None:
        values = values.reshape(1)
    n_classes = len(model.classes or (0, 1))
    if values.shape not in ((len(rows),), (len(rows), 1), (len(rows), n_classes)):
        actual = "None" if output is None else f"the shape {values.shape}"
        raise InputError(
            f"{model.name} was given {len(rows):,} rows and returned {actual}; expected one score for each."
        )
    values = values.reshape(len(rows), -1)
    if model.classes is not None and (model.settings.get("method") == "predict" or values.dtype.kind not in "f"):
        if not np.isin(values, model.classes).all():
            raise InputError(f"{model.name} returned values that are not among its classes.")
        return (values[:, 0] == model.classes[malicious_index]).astype(np.float64)
    with reraise_as_input_error(f"{model.name} returned something other than numbers"):
        values = values.astype(np.float64)
    if not (is_finite := np.isfinite(values).all(axis=1)).all():
        raise InputError(
            f"{model.name} returned NaN or infinity for {(~is_finite).sum():,} of {len(rows):,} rows, first for row "
            f"{rows[~is_finite][0] + 1:,}. It must return a number for every row; check how it handles missing values."
        )
    if values.shape[1] == 1:
        return values[:, 0] if malicious_index == 1 else invert_score(model, values[:, 0])
    if values.shape[1] == 2 and not np.allclose(values.sum(axis=1), 1, atol=1e-2) and model.threshold is None:
        return values[:, malicious_index] - values[:, 1 - malicious_index]  # two logits: only their difference matters
    if values.shape[1] == 2 or model.options.has_threshold:
        return values[:, malicious_index]
    # The class with the highest output is predicted, so the score compares the malicious class with the best other one.
    malicious, runner_up = values[:, malicious_index], np.delete(values, malicious_index, axis=1).max(axis=1)
    is_probability = model.threshold != 0 and (values >= 0).all()
    return malicious / np.maximum(malicious + runner_up, 1e-300) if is_probability else malicious - runner_up


def align_output(model: SuppliedModel, output: Any, build_inputs: Callable[[], Any]) -> Any:
    """Return a pandas `output` in the order of the input rows, by its index. Any other output is returned as it is.

    The index may hold the input's row labels or the values of one of its columns. `build_inputs` returns the input.
    """
    if not hasattr(output, "iloc"):
        return output
    index = output.index
    if index.name is not None and index.name in getattr(inputs := build_inputs(), "columns", ()):
        keys = inputs[index.name]
        if index.tolist() == keys.tolist():
            return output
        if index.is_unique and keys.is_unique and keys.isin(index).all():
            return output.loc[keys]
        raise InputError(
            f"{model.name} returned scores indexed by {index.name!r}, which does not identify each input row. "
            "Keep the index or the order of the DataFrame that it receives."
        )
    is_permutation = index.dtype.kind in "iu" and np.array_equal(np.sort(index), np.arange(len(index)))
    return output.sort_index() if is_permutation else output


def invert_score(model: SuppliedModel, score: Any) -> Any:
    """Convert `score`, a float or an array, from the second class's score to the first class's."""
    is_margin = model.threshold == 0 or model.settings.get("method") == "decision_function"
    return -score if is_margin else 1 - score


def _map_label_values(dataset: Dataset) -> dict[str, int]:
    """Return the parsed label (0, 1 or UNKNOWN) for each normalised value of the label column."""
    if dataset.roles.label is None:
        return {}
    values, codes = dataset.table.factorize_column(dataset.table.column_index[dataset.roles.label])
    distinct_codes, first_rows = np.unique(codes, return_index=True)
    labels: Sequence[int] = dataset.labels[first_rows].tolist()
    pairs = zip(distinct_codes.tolist(), labels, strict=True)
    return {_normalize_label(values[code]): label for code, label in pairs if code >= 0}


def _normalize_label(value: Any) -> str:
    text = str(value).strip().lower().removesuffix(".0")
    return {"true": "1", "false": "0"}.get(text, text)
