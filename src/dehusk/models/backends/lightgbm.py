"""LightGBM: boosters, scikit-learn wrappers and text files."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.core.matrix import NO_LEVEL, Matrix
from dehusk.models.backends.fast_scoring import FastScorer
from dehusk.models.backends.isolated_loading import load_validated_model
from dehusk.models.backends.protocol import ModelFile
from dehusk.models.backends.saved_inputs import SavedInputs
from dehusk.models.backends.sklearn import check_estimator, predict_without_warnings
from dehusk.models.supplied.model import ContinuationInput, InputForm, SuppliedModel, TreeEnsemble, get_library_name
from dehusk.models.training import FitResult, TrainedModel, Trainer, TrainingInput, check_objective
from dehusk.models.tree_arrays import LEAF, TreeArrays, TreeNodes
from dehusk.runtime.threads import get_thread_count

if TYPE_CHECKING:
    from lightgbm import Booster

DEFAULT_SETTINGS = {"n_estimators": 500, "num_leaves": 63, "learning_rate": 0.05}
# A confident error has a gradient near 1 and a Hessian near 0, so the steps are bounded.
CONTINUATION_SETTINGS = {
    "n_estimators": 300, "num_leaves": 15, "learning_rate": 0.1, "min_data_in_leaf": 5, "lambda_l2": 1.0,
    "max_delta_step": 2.0, "feature_fraction_bynode": 0.2,
}  # fmt: skip
CATEGORICAL_DECISION = 1  # the decision_type that sends the listed categories left and all other values right
DEFAULT_LEFT_DECISION = 2
MISSING_NONE, MISSING_ZERO = 0, 1  # bits 2 and 3 of decision_type; 2 means that NaN is missing


class LightGBMBackend:
    """Implements `TrainableBackend`."""

    name = "lightgbm"
    file_formats = "LightGBM text"
    trainers: Mapping[str, Trainer] = {
        "lightgbm": Trainer(
            "model.txt", "LightGBM's format", column_sampling_setting="feature_fraction_bynode", is_thread_safe=True
        )
    }

    def matches_file_header(self, header: bytes, suffix: str) -> bool:
        return header.startswith((b"tree\n", b"tree\r\n"))

    def matches_object(self, candidate: Any) -> bool:
        return get_library_name(candidate) == "lightgbm"

    def load_model(self, source: ModelFile | Any) -> SuppliedModel:
        if isinstance(source, ModelFile):
            import lightgbm

            return load_validated_model(source, _parse_model, "LightGBM", lightgbm.__version__)
        if type(source).__name__ == "Booster":
            return _wrap_booster(source, source.model_to_string())
        check_estimator(source)
        model = _wrap_booster(source.booster_, source.booster_.model_to_string())
        classes = np.asarray(source.classes_).tolist() if hasattr(source, "classes_") else model.classes
        has_labels = hasattr(source, "classes_") and model.classes is not None  # a custom objective predicts margins
        predict_labels = partial(predict_without_warnings, source.predict, num_threads=get_thread_count())
        return replace(
            model, name=type(source).__name__, classes=classes, predict_labels=predict_labels if has_labels else None
        )

    def train_model(self, model_name: str, training_input: TrainingInput) -> FitResult:
        return _train_booster(training_input)

    def serialize_model(self, trained: TrainedModel, dataset: Dataset) -> bytes:
        return _serialize_booster(trained.fit.native, SavedInputs.from_layout(trained.layout, dataset))


def _parse_model(content: bytes) -> SuppliedModel:
    """LightGBM can abort the process on malformed `content`, so call this through `load_validated_model`."""
    import lightgbm

    text = content.decode("utf-8-sig")
    text = text.replace("\r\n", "\n") if "\r" in text else text
    if "\nend of trees" not in text and "\nfeature importances:" not in text:  # LightGBM 2.1 writes only the second
        raise InputError('it is truncated: the line "end of trees" is missing')
    # `tree_sizes` lets LightGBM parse trees in parallel. It holds byte counts, which an edit or a conversion of line
    # endings invalidates, so it is computed again.
    sizes = " ".join(str(stop - start) for start, stop in pairwise(_find_tree_offsets(text)))
    if (stated := re.search(r"(?m)^tree_sizes=(.*)$", text[: text.find("\nTree=")])) and stated[1] != sizes:
        text = text[: stated.start(1)] + sizes + text[stated.end(1) :]
    return _wrap_booster(lightgbm.Booster(model_str=text), text)


def _find_tree_offsets(text: str) -> list[int]:
    """Return the offset of each "Tree=" block in a model's `text`, and then the end of the last block."""
    offsets = [match.start() + 1 for match in re.finditer("\nTree=", text)]
    return [*offsets, text.index("\n\n", offsets[-1]) + 2] if offsets else []


def _wrap_booster(booster: Booster, text: str) -> SuppliedModel:
    """`text` is the booster in LightGBM's format, up to its best iteration, at which `predict` stops too."""
    header = dict(line.partition("=")[::2] for line in text[: text.find("\nTree=")].split("\n"))
    objective, *parameters = header.get("objective", "custom").split()
    slope = float(dict(parameter.partition(":")[::2] for parameter in parameters).get("sigmoid", 1))
    rounds = booster.best_iteration if booster.best_iteration > 0 else booster.current_iteration()
    is_logistic = objective in ("binary", "cross_entropy", "multiclass")
    is_classifier = is_logistic or objective == "multiclassova"

    def predict_rows(rows: Any, **output_options: bool) -> Array:
        output = booster.predict(rows, num_threads=get_thread_count(), **output_options)
        return np.asarray(output).reshape(rows.shape[0], -1)

    def predict_contributions(rows: Any) -> Array:
        return predict_rows(rows.toarray() if hasattr(rows, "toarray") else rows, pred_contrib=True)

    # A random forest's score comes from the mean of its trees, while the raw margin is their sum.
    margin_scale = 1 / max(1, rounds) if "average_output" in header else 1.0
    declaration = re.search(r"\n\[categorical_feature: ([\d,]+)\]\n", text[text.rfind("\nTree=") + 1 :])
    declared_indices = [int(index) for index in declaration[1].split(",")] if declaration else []
    is_continuable = objective in ("binary", "cross_entropy") and "average_output" not in header
    category_maps = booster.pandas_categorical
    gains = booster.feature_importance("gain", iteration=rounds)
    trees = TreeEnsemble(predict_contributions, gains, slope * margin_scale if is_logistic else None)
    export_trees = cache(partial(_export_trees, text))
    predict: Callable[[Any], Array] = predict_rows
    predict_margins: Callable[[Any], Array] = partial(predict_rows, raw_score=True)
    if is_continuable:
        predict, predict_margins = (
            FastScorer(predict, export_trees, slope),
            FastScorer(predict_margins, export_trees, 0.0),
        )
    return SuppliedModel(
        "LightGBM booster",
        "lightgbm",
        predict,
        InputForm.EXACT,
        width=booster.num_feature(),
        stored_names=booster.feature_name(),
        sanitize_name=lambda name: name.replace(" ", "_"),
        classes=list(range(max(2, int(header["num_class"])))) if is_classifier else None,
        threshold=0.0 if objective == "custom" else 0.5 if is_classifier else None,
        is_regressor=not is_classifier and "rank" not in objective,
        get_categories=partial(_get_categories, category_maps, declared_indices) if category_maps else None,
        trees=None if "\nis_linear=1" in text else trees,  # LightGBM has no contributions for linear trees
        export_trees=export_trees,
        predict_margins=predict_margins,
        continue_training=partial(_continue_training, booster, header, slope) if is_continuable else None,
        settings={"objective": objective, "rounds": rounds},
    )


def _get_categories(
    category_maps: list[list[Any]], declared_indices: list[int], text_indices: Sequence[int]
) -> dict[int, Sequence[Any]]:
    """Assign `category_maps` to input indices. LightGBM stores them in column order, but without their columns."""
    candidates = {
        tuple(sorted(indices))
        for indices in ({*declared_indices, *text_indices}, text_indices)
        if len(indices) == len(category_maps)
    }
    if len(candidates) != 1:
        raise InputError(
            f"This LightGBM model was trained on {len(category_maps)} pandas categorical columns, and it is ambiguous "
            f"which they are: it declares {len(declared_indices)}, and {len(text_indices)} of its columns are text in "
            "the table. Wrap it in a function that sets their types as in training."
        )
    return dict(zip(candidates.pop(), category_maps, strict=True))


def _export_trees(text: str) -> TreeArrays | None:
    """Return the trees of a model's `text` with one output, or with two, whose difference is then the output."""
    offsets, trees = _find_tree_offsets(text), []
    has_two_outputs = "\nnum_tree_per_iteration=2\n" in text[: min(offsets, default=0)]
    for index, (start, stop) in enumerate(pairwise(offsets)):
        fields = dict(line.partition("=")[::2] for line in text[start:stop].split("\n"))
        if fields.get("is_linear") == "1":
            return None
        trees.append(_convert_tree(fields, -1 if has_two_outputs and index % 2 == 0 else 1))
    return TreeArrays.from_trees(trees, np.float64)


def _convert_tree(fields: dict[str, str], sign: int) -> TreeNodes:
    """Convert one "Tree=" block. Its splits keep their indices, and its leaves follow them."""

    def parse_field(key: str, dtype: type = np.int64) -> Array:
        return np.fromstring(fields.get(key, ""), dtype, sep=" ")

    thresholds, leaf_values = parse_field("threshold", np.float64), parse_field("leaf_value", np.float64)
    decisions = parse_field("decision_type")
    left, right = (
        np.where(children < 0, len(thresholds) + ~children, children)
        for children in (parse_field("left_child"), parse_field("right_child"))
    )
    is_numeric, missing_type = decisions & CATEGORICAL_DECISION == 0, decisions >> 2 & 3
    # A numeric split without a missing type reads NaN as 0. A categorical split sends NaN right.
    missing_left = np.where(missing_type == MISSING_NONE, thresholds >= 0, decisions & DEFAULT_LEFT_DECISION != 0)
    boundaries, words = parse_field("cat_boundaries"), parse_field("cat_threshold")
    category_sets = [
        (node, words[boundaries[int(thresholds[node])] : boundaries[int(thresholds[node]) + 1]])
        for node in np.flatnonzero(~is_numeric).tolist()
    ]
    padding = np.zeros(len(leaf_values), bool)
    return TreeNodes(
        inputs=np.append(parse_field("split_feature"), np.full(len(leaf_values), LEAF)),
        left=np.append(left, padding),
        right=np.append(right, padding),
        values=np.append(thresholds, sign * leaf_values),
        missing_left=np.append(is_numeric & missing_left, padding),
        zero_is_missing=np.append(is_numeric & (missing_type == MISSING_ZERO), padding),
        category_sets=category_sets,
    )


def _train_booster(training_input: TrainingInput) -> FitResult:
    import lightgbm

    settings = DEFAULT_SETTINGS | dict(training_input.settings)
    check_objective(settings, "binary", "cross_entropy", "xentropy")
    parameters: dict[str, Any] = {"objective": "binary", "seed": training_input.seed, "verbosity": -1}
    parameters |= {"deterministic": True, "force_col_wise": True, "num_threads": get_thread_count()}
    parameters |= {"min_data_in_leaf": min(20, max(1, training_input.train.n_rows // 20)), **settings}
    if training_input.column_weights is not None:
        parameters["feature_contri"] = training_input.column_weights.tolist()
    rounds = parameters.pop("n_estimators")
    try:
        data = lightgbm.Dataset(
            training_input.train.to_dense(),
            training_input.train_labels,
            weight=training_input.weights,
            init_score=training_input.offsets,
        )
        booster = lightgbm.train(parameters, data, rounds)
    except (lightgbm.basic.LightGBMError, TypeError, ValueError) as error:
        raise InputError(f"LightGBM rejects the settings {settings}: {error}") from None

    export_trees = cache(lambda: _export_trees(booster.model_to_string()))

    def predict_matrix(matrix: Matrix, *, raw_score: bool) -> Array:
        predict = partial(booster.predict, raw_score=raw_score, num_threads=get_thread_count())
        slope = 0.0 if raw_score else float(parameters.get("sigmoid", 1))
        return FastScorer(lambda rows: np.asarray(predict(rows)), export_trees, slope)(matrix.to_dense())

    score_matrix, predict_margins = (partial(predict_matrix, raw_score=raw_score) for raw_score in (False, True))
    return FitResult(score_matrix, settings, booster.feature_importance("gain"), booster, export_trees, predict_margins)


def _continue_training(
    booster: Booster, header: Mapping[str, str], slope: float, inputs: ContinuationInput
) -> tuple[SuppliedModel, bytes]:
    """`header` holds the fields of the booster's text that precede its trees, and `slope` its sigmoid parameter."""
    import lightgbm

    objective = header["objective"].split()[0]
    settings = CONTINUATION_SETTINGS | dict(inputs.settings)
    check_objective(settings, objective)
    parameters: dict[str, Any] = {"objective": objective, "sigmoid": slope, "seed": inputs.seed, "verbosity": -1}
    parameters |= {"deterministic": True, "force_col_wise": True, "num_threads": get_thread_count(), **settings}
    # A numeric input is described as "[min:max]", an unused one as "none", and a categorical one by its codes.
    descriptions = header["feature_infos"].split()
    categorical = [index for index, text in enumerate(descriptions) if text[0] != "[" and text != "none"]
    try:
        data = lightgbm.Dataset(
            inputs.rows,
            inputs.labels,
            weight=inputs.weights,
            feature_name=booster.feature_name(),
            categorical_feature=categorical,
        )
        continued = lightgbm.train(parameters, data, parameters.pop("n_estimators"), init_model=booster)
    except (lightgbm.basic.LightGBMError, TypeError, ValueError) as error:
        raise InputError(f"LightGBM rejects the settings {settings}: {error}") from None
    continued.pandas_categorical = booster.pandas_categorical
    text = continued.model_to_string()
    return _wrap_booster(continued, text), text.encode()


def _serialize_booster(booster: Booster, inputs: SavedInputs) -> bytes:
    """Return the booster as text, with its splits rewritten for a table of `inputs` in float64."""
    text = booster.model_to_string()
    header, *trees = map(_parse_fields, text[: text.index("end of trees")].strip().split("\n\n"))
    if any(tree["is_linear"] != ["0"] or tree["num_cat"] != ["0"] for tree in trees):
        raise InputError("A LightGBM model with linear_tree or categorical_feature cannot be saved. Omit that setting.")
    ranges = dict(zip(inputs.input_indices.tolist(), header["feature_infos"], strict=True))
    ranges |= {index: ":".join(map(str, range(len(names)))) for index, names in inputs.categories.items()}
    header["feature_infos"] = [ranges.get(index, "none") for index in range(len(inputs.names))]
    header["feature_names"] = [re.sub(r"[ \r\n\0]", "_", name) for name in inputs.names]
    header["max_feature_idx"] = [str(len(inputs.names) - 1)]
    del header["tree_sizes"]  # the rewrite invalidates these byte counts, and they are optional
    for tree in trees:
        _remap_split_columns(tree, inputs)
    blocks = ["".join(f"{key}={' '.join(tokens)}\n" for key, tokens in block.items()) for block in (header, *trees)]
    categories = json.dumps(list(inputs.categories.values()))
    preamble = "tree\n" + "average_output\n" * ("\naverage_output\n" in text)  # the lines without a value
    sections = [preamble + blocks[0], *blocks[1:], "end of trees\n", f"pandas_categorical:{categories}\n"]
    return "\n".join(sections).encode()


def _parse_fields(block: str) -> dict[str, list[str]]:
    lines = (line.partition("=") for line in block.split("\n"))
    return {key: value.split() for key, separator, value in lines if separator}


def _remap_split_columns(tree: dict[str, list[str]], inputs: SavedInputs) -> None:
    """Replace matrix columns with input indices, in place. A split on a level's flag becomes a categorical split."""
    boundaries, bitsets = [0], []
    for node, column in enumerate(map(int, tree["split_feature"])):
        tree["split_feature"][node] = str(inputs.input_indices[column])
        if (level := int(inputs.levels[column])) == NO_LEVEL:
            tree["threshold"][node] = repr(_widen_threshold(float(tree["threshold"][node])))
            continue
        tree["left_child"][node], tree["right_child"][node] = tree["right_child"][node], tree["left_child"][node]
        tree["decision_type"][node], tree["threshold"][node] = str(CATEGORICAL_DECISION), str(len(boundaries) - 1)
        bitsets += [0] * (level // 32) + [1 << level % 32]
        boundaries.append(len(bitsets))
    if bitsets:
        tree["num_cat"] = [str(len(boundaries) - 1)]
        tree["cat_boundaries"], tree["cat_threshold"] = list(map(str, boundaries)), list(map(str, bitsets))


def _widen_threshold(threshold: float) -> float:
    """Return the largest float64 that is at most `threshold` after rounding to float32, as all training values were."""
    if abs(threshold) >= float(np.finfo(np.float32).max):
        return threshold
    below = np.float32(threshold)
    below = below if float(below) <= threshold else np.nextafter(below, np.float32(-np.inf))
    midpoint = (float(below) + float(np.nextafter(below, np.float32(np.inf)))) / 2
    return midpoint if np.float32(midpoint) == below else float(np.nextafter(midpoint, -np.inf))
