"""XGBoost: boosters, scikit-learn wrappers, and JSON or UBJ files."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from dehusk.core.arrays import Array, count_bits
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.core.matrix import NO_LEVEL, Matrix
from dehusk.models.backends.isolated_loading import load_validated_model
from dehusk.models.backends.protocol import ModelFile
from dehusk.models.backends.saved_inputs import SavedInputs
from dehusk.models.backends.sklearn import check_estimator, predict_without_warnings
from dehusk.models.supplied.model import ContinuationInput, InputForm, SuppliedModel, TreeEnsemble, get_library_name
from dehusk.models.training import FitResult, TrainedModel, Trainer, TrainingInput, check_objective
from dehusk.models.tree_arrays import LEAF, TreeArrays, TreeNodes, pack_categories
from dehusk.runtime.threads import get_thread_count

if TYPE_CHECKING:
    from xgboost import Booster

DEFAULT_SETTINGS = {"n_estimators": 500, "max_depth": 8, "learning_rate": 0.05}
# A confident error has a gradient near 1 and a Hessian near 0, so the steps are bounded.
CONTINUATION_SETTINGS = {
    "n_estimators": 300, "max_depth": 4, "learning_rate": 0.1, "min_child_weight": 0.01, "max_delta_step": 2.0,
    "colsample_bynode": 0.2,
}  # fmt: skip
MAX_SPARSE_DENSITY = 0.5  # training uses a sparse matrix if it stores less than this fraction of the cells
LOGISTIC_OBJECTIVES = ("binary:logistic", "reg:logistic", "multi:softprob")
MISSING_ATTRIBUTE = "dehusk_missing"  # marks a file that dehusk saved, in which only NaN is missing
NODE_FIELDS = (
    "base_weights", "default_left", "left_children", "loss_changes", "right_children", "split_conditions",
    "split_indices", "sum_hessian",
)  # fmt: skip


class XGBoostBackend:
    """Implements `TrainableBackend`."""

    name = "xgboost"
    file_formats = "XGBoost JSON or UBJ"
    trainers: Mapping[str, Trainer] = {
        # UBJ, because XGBoost's JSON parser does not decode every escape that a column name may need.
        "xgboost": Trainer(
            "model.ubj",
            "XGBoost's format",
            min_accuracy=0.95,
            column_sampling_setting="colsample_bynode",
            is_thread_safe=True,
            splits_at_values=True,
        )
    }

    def matches_file_header(self, header: bytes, suffix: str) -> bool:
        return header.lstrip().startswith(b"{")

    def matches_object(self, candidate: Any) -> bool:
        return get_library_name(candidate) == "xgboost"

    def load_model(self, source: ModelFile | Any) -> SuppliedModel:
        if isinstance(source, ModelFile):
            import xgboost

            return load_validated_model(source, _parse_model, "XGBoost", xgboost.__version__)
        if type(source).__name__ == "Booster":
            return _wrap_booster(source, None, stops_at_best_iteration=False)
        check_estimator(source)
        missing = np.nan if source.missing is None else float(source.missing)
        model = _wrap_booster(source.get_booster(), missing, stops_at_best_iteration=True)
        if not hasattr(source, "classes_"):
            return replace(model, name=type(source).__name__)
        return replace(
            model,
            name=type(source).__name__,
            classes=np.asarray(source.classes_).tolist(),
            threshold=0.5,  # XGBClassifier.predict applies it to any objective's output, margins included
            predict_labels=partial(_predict_labels, source),
        )

    def train_model(self, model_name: str, training_input: TrainingInput) -> FitResult:
        return _train_booster(training_input)

    def serialize_model(self, trained: TrainedModel, dataset: Dataset) -> bytes:
        return _serialize_booster(trained, SavedInputs.from_layout(trained.layout, dataset))


def _parse_model(content: bytes) -> SuppliedModel:
    import xgboost

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # XGBoost warns about files from older versions
        booster = xgboost.Booster(model_file=bytearray(content))
        missing = None if booster.attr(MISSING_ATTRIBUTE) is None else np.nan
        return _wrap_booster(booster, missing, stops_at_best_iteration=booster.attr("scikit_learn") is not None)


def _predict_labels(classifier: Any, rows: Any) -> Array:
    labels = predict_without_warnings(classifier.predict, rows, validate_features=False)
    return labels.argmax(axis=1) if labels.ndim == 2 else labels  # two-class softprob gives one-hot rows


def _wrap_booster(booster: Booster, known_missing: float | None, *, stops_at_best_iteration: bool) -> SuppliedModel:
    """Wrap a copy of `booster`. `known_missing` is the input value that it treats as missing, if that is recorded.

    The scikit-learn wrappers stop at the `best_iteration` attribute. `Booster.predict` uses every round, and continued
    training leaves that attribute stale.
    """
    import xgboost

    booster, missing = booster.copy(), np.nan if known_missing is None else known_missing
    booster.set_param({"device": "cpu", "nthread": get_thread_count()})
    learner = json.loads(booster.save_config())["learner"]
    objective, is_linear = learner["objective"]["name"], learner["gradient_booster"]["name"] == "gblinear"
    if int(learner["learner_model_param"].get("num_target", 1)) > 1:
        raise InputError("This XGBoost model has several targets. Wrap it in a function that returns one score.")
    if objective == "multi:softmax":  # softprob uses the same trees, and outputs probabilities
        booster.set_param({"objective": (objective := "multi:softprob")})
    names, feature_types, width = booster.feature_names, booster.feature_types, booster.num_features()
    rounds = booster.num_boosted_rounds()
    notes = []
    if not is_linear and (best_rounds := int(booster.attr("best_iteration") or rounds) + 1) < rounds:
        if stops_at_best_iteration:
            rounds = best_rounds
            notes.append(f"It is scored up to its recorded best iteration: {rounds:,} rounds.")
        else:
            notes.append(
                f"It is scored with all {rounds:,} rounds, as Booster.predict does, although it records a best "
                f"iteration. If it is deployed with that limit, audit booster[:{best_rounds}] instead."
            )
    options: dict[str, Any] = {"iteration_range": (0, 0 if is_linear else rounds), "validate_features": False}

    def predict_dmatrix(rows: Any, **output_options: bool) -> Array:
        matrix = xgboost.DMatrix(rows, missing=missing, feature_types=feature_types, nthread=get_thread_count())
        return booster.predict(matrix, **output_options, **options).reshape(rows.shape[0], -1)

    def predict_rows(rows: Any) -> Array:
        return predict_dmatrix(rows) if is_linear else booster.inplace_predict(rows, missing=missing, **options)

    trees = export_trees = continue_training = None
    if not is_linear:
        truncated = booster[:rounds] if 0 < rounds < booster.num_boosted_rounds() else booster
        gains, index_by_name = np.zeros(width), {name: index for index, name in enumerate(names or ())}
        for name, gain in truncated.get_score(importance_type="total_gain").items():
            gains[index_by_name[name] if names else int(name[1:])] = gain
        export_trees = partial(_export_trees, truncated, missing)
        if objective in ("binary:logistic", "reg:logistic") and learner["gradient_booster"]["name"] == "gbtree":
            continue_training = partial(_continue_training, truncated, objective, missing)
        trees = TreeEnsemble(
            predict_contributions=partial(predict_dmatrix, pred_contribs=True),
            gains=gains,
            slope=1.0 if objective in LOGISTIC_OBJECTIVES else None,
            detect_sparse_training=partial(_detect_sparse_training, truncated) if np.isnan(missing) else None,
        )
    is_classifier = objective.startswith(("binary:", "multi:")) or objective in LOGISTIC_OBJECTIVES
    return SuppliedModel(
        "XGBoost booster",
        "xgboost",
        predict_rows,
        InputForm.EXACT,
        width=width,
        stored_names=names or None,
        classes=list(range(max(2, int(learner["learner_model_param"]["num_class"])))) if is_classifier else None,
        threshold=0.0 if objective == "binary:logitraw" else 0.5 if is_classifier else None,
        is_regressor=not is_classifier and not objective.startswith("rank:"),  # a custom objective is stored as one
        omits_missing_value=known_missing is None,
        notes=notes,
        get_categories=partial(_get_categories, booster) if "c" in (feature_types or ()) else None,
        trees=trees,
        export_trees=export_trees,
        continue_training=continue_training,
        predict_margins=partial(predict_dmatrix, output_margin=True),
        settings={"objective": objective, "rounds": rounds, "rounds_stored": booster.num_boosted_rounds()}
        | ({} if np.isnan(missing) else {"missing": str(missing)}),
    )


def _get_categories(booster: Booster, text_indices: Sequence[int]) -> dict[int, Sequence[Any]]:
    """Return the category values by input index. A model saved before XGBoost 3.1 stores only their codes."""
    stored = booster.get_categories(export_to_arrow=True)
    if stored.empty():
        if text_indices:
            raise InputError(
                "This XGBoost model has categorical columns, but does not record which value has which code. "
                "Wrap it in a function that encodes them as in training."
            )
        return {}
    return {index: values.to_pylist() for index, (_, values) in enumerate(stored.to_arrow()) if values is not None}


def _get_tree_model(learner: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON object that holds the trees; a DART booster nests it under "gbtree"."""
    return learner["gradient_booster"].get("gbtree", learner["gradient_booster"])["model"]


def _export_trees(booster: Booster, missing: float) -> TreeArrays | None:
    """Return the trees of a booster with one output, or with two, whose difference is then the output."""
    learner = json.loads(booster.save_raw("json"))["learner"]
    if learner["gradient_booster"]["name"] == "gblinear":
        return None
    model = _get_tree_model(learner)
    if any(int(tree["tree_param"].get("size_leaf_vector", 1)) > 1 for tree in model["trees"]):
        return None
    weights = np.array(learner["gradient_booster"].get("weight_drop") or model.get("weight_drop") or 1.0)
    if int(learner["learner_model_param"]["num_class"]) == 2:
        weights = weights * np.where(model["tree_info"], 1, -1)
    trees = map(_convert_tree, model["trees"], np.broadcast_to(weights, len(model["trees"])), strict=True)
    return TreeArrays.from_trees(list(trees), np.float32, absent_value=np.nan, missing_value=missing)


def _convert_tree(tree: dict[str, Any], weight: float) -> TreeNodes:
    left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
    is_leaf, missing_left = left < 0, np.array(tree["default_left"], bool)
    conditions = np.array(tree["split_conditions"], np.float32)
    # XGBoost tests value < threshold, and sends a categorical split's listed categories right.
    values = np.where(is_leaf, weight * conditions.astype(np.float64), np.nextafter(conditions, np.float32(-np.inf)))
    nodes = tree.get("categories_nodes", [])
    left[nodes], right[nodes], missing_left[nodes] = right[nodes], left[nodes], ~missing_left[nodes]
    spans = zip(nodes, tree.get("categories_segments", []), tree.get("categories_sizes", []), strict=True)
    category_sets = [(node, pack_categories(tree["categories"][start : start + size])) for node, start, size in spans]
    inputs = np.where(is_leaf, LEAF, tree["split_indices"])
    return TreeNodes(inputs, left, right, values, missing_left, category_sets=category_sets)


def _detect_sparse_training(booster: Booster, is_flag: Array) -> bool | None:
    """Return whether zeros were absent in training, or None if the splits do not show it.

    A threshold on a 0/1 column (`is_flag`, by input) lies between 0 and 1, unless the zeros were absent: the split then
    separates present from missing.
    """
    trees = _get_tree_model(json.loads(booster.save_raw("json"))["learner"])["trees"]
    fields = ("left_children", "split_type", "split_indices", "split_conditions", "default_left")
    left_children, split_types, columns, thresholds, default_left = (
        np.array([value for tree in trees for value in tree.get(field, [0] * len(tree[fields[0]]))]) for field in fields
    )
    is_numeric_split = (left_children >= 0) & (split_types == 0)
    if not is_numeric_split.any():
        return False
    flag_thresholds = thresholds[is_numeric_split][is_flag[columns[is_numeric_split]]]
    dense_count = np.isin(flag_thresholds, (0.5, 1)).sum()
    # XGBoost's sentinel thresholds for "above every value" and "below every value" when the only value is 1.
    sparse_count = (
        ((flag_thresholds > 2) & (flag_thresholds < 2.0001))
        | ((flag_thresholds < 0) & (flag_thresholds > -0.0001))
        | (flag_thresholds < -1e30)
    ).sum()
    if dense_count or sparse_count:
        return bool(sparse_count > dense_count)
    # Without missing values in training, every split has the same default direction.
    return None if len(np.unique(default_left[is_numeric_split])) > 1 else False


def _check_setting_names(settings: Mapping[str, Any], booster: Booster) -> None:
    """Raise InputError for a name in `settings` that the configuration of `booster`, trained with them, lacks.

    XGBoost itself reports an unknown name only by a warning, and only to the thread that imported it.
    """
    known_names = {"n_estimators", "eval_metric", "verbosity", "use_rmm"}
    json.loads(booster.save_config(), object_hook=known_names.update)
    if unknown_names := [name for name in settings if name not in known_names]:
        raise InputError(f"XGBoost does not recognise the settings {unknown_names}.")


def _train_booster(training_input: TrainingInput) -> FitResult:
    import xgboost

    settings = DEFAULT_SETTINGS | dict(training_input.settings)
    check_objective(settings, "binary:logistic", "reg:logistic")
    train, device = training_input.train, training_input.device
    # XGBoost reads an absent entry as missing, so scoring must use the same representation as training.
    stored_count = count_bits(train.bits).sum() + train.numbers.size
    is_sparse = stored_count < MAX_SPARSE_DENSITY * train.n_rows * train.n_columns
    convert_matrix = Matrix.to_sparse if is_sparse else Matrix.to_dense
    parameters: dict[str, Any] = {"objective": "binary:logistic", "seed": training_input.seed, "device": device}
    parameters |= {"nthread": get_thread_count(), **settings}
    if training_input.offsets is not None:
        parameters["base_score"] = 0.5  # training ignores the intercept, which scoring would still add
    rounds = parameters.pop("n_estimators")
    try:
        data = xgboost.QuantileDMatrix(
            convert_matrix(train),
            training_input.train_labels,
            weight=training_input.weights,
            base_margin=training_input.offsets,
            feature_weights=training_input.column_weights,
            max_bin=parameters.get("max_bin"),
            nthread=parameters["nthread"],
        )
        with xgboost.config_context(verbosity=0):
            booster = xgboost.Booster(parameters, [data])
            for round_index in range(rounds):  # `xgboost.train` also evaluates each round, holding the GIL
                booster.update(data, round_index)
                if not round_index:
                    _check_setting_names(settings, booster)
            booster.reset()  # releases the training data
    except (xgboost.core.XGBoostError, TypeError) as error:
        raise InputError(f"XGBoost rejects the settings {settings}: {str(error).splitlines()[0]}") from None
    if device != "cpu" and json.loads(booster.save_config())["learner"]["generic_param"]["device"] == "cpu":
        raise InputError(f"XGBoost cannot use the device {device!r} on this machine. Omit --device.")
    booster.set_param({"device": "cpu"})
    importances = np.zeros(train.n_columns)
    for name, gain in booster.get_score(importance_type="total_gain").items():
        importances[int(name[1:])] = gain

    def score_matrix(matrix: Matrix) -> Array:
        return booster.inplace_predict(convert_matrix(matrix))

    def predict_margins(matrix: Matrix) -> Array:
        return booster.inplace_predict(convert_matrix(matrix), predict_type="margin")

    export_trees = partial(_export_trees, booster, np.nan)
    return FitResult(score_matrix, settings, importances, booster, export_trees, predict_margins, convert_matrix)


def _continue_training(
    booster: Booster, objective: str, missing: float, inputs: ContinuationInput
) -> tuple[SuppliedModel, bytes]:
    """Append trees to `booster`, whose input value `missing` means missing.

    They are trained as a separate model on its margins, because XGBoost's own continuation demands a DataFrame with
    the stored categories, and rejects stored column names that contain a bracket.
    """
    import xgboost

    settings = CONTINUATION_SETTINGS | dict(inputs.settings)
    check_objective(settings, objective)
    parameters: dict[str, Any] = {"objective": objective, "seed": inputs.seed, "nthread": get_thread_count()}
    parameters |= {"validate_parameters": True, **settings, "booster": "gbtree"}
    margins = booster.inplace_predict(inputs.rows, missing=missing, predict_type="margin", validate_features=False)
    try:
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            data = xgboost.DMatrix(
                inputs.rows,
                inputs.labels,
                weight=inputs.weights,
                base_margin=margins,
                missing=missing,
                feature_types=booster.feature_types,
            )
            rounds = parameters.pop("n_estimators")
            addition = _get_tree_model(json.loads(xgboost.train(parameters, data, rounds).save_raw("json"))["learner"])
    except (xgboost.core.XGBoostError, TypeError) as error:
        raise InputError(f"XGBoost rejects the settings {settings}: {str(error).splitlines()[0]}") from None
    if any("are not used" in str(warning.message) for warning in caught_warnings):
        raise InputError(f"XGBoost does not recognise all of the settings {settings}.")
    document = json.loads(booster.save_raw("json"))
    learner = document["learner"]
    for name in ("best_iteration", "best_score"):  # they would hide the new trees
        learner["attributes"].pop(name, None)
    model = _get_tree_model(learner)
    first_id = len(model["trees"])
    model["trees"] += [tree | {"id": first_id + tree["id"]} for tree in addition["trees"]]
    model["tree_info"] += addition["tree_info"]
    model["iteration_indptr"] += [first_id + end for end in addition["iteration_indptr"][1:]]
    model["gbtree_model_param"]["num_trees"] = str(len(model["trees"]))
    continued = xgboost.Booster(model_file=bytearray(json.dumps(document, ensure_ascii=False).encode()))
    return _wrap_booster(continued, missing, stops_at_best_iteration=False), bytes(continued.save_raw("ubj"))


def _serialize_booster(trained: TrainedModel, inputs: SavedInputs) -> bytes:
    """Return the booster as UBJ, with its splits rewritten for a dense table of `inputs`."""
    import xgboost

    document = json.loads(trained.fit.native.save_raw("json"))
    learner = document["learner"]
    tree_model = _get_tree_model(learner)
    for tree in tree_model["trees"]:
        _densify_flag_splits(tree, trained.layout.n_flags)
        _remap_split_columns(tree, inputs)
    learner["learner_model_param"]["num_feature"] = str(len(inputs.names))
    if inputs.categories:
        tree_model["cats"] = _encode_categories(inputs)
    learner["feature_names"] = inputs.names  # Booster's setter rejects [, ] and <, which string features often contain
    booster = xgboost.Booster(model_file=bytearray(json.dumps(document).encode()))
    booster.feature_types = ["c" if index in inputs.categories else "float" for index in range(len(inputs.names))]
    booster.set_attr(**{MISSING_ATTRIBUTE: "nan"})
    return bytes(booster.save_raw("ubj"))


def _densify_flag_splits(tree: dict[str, Any], n_flags: int) -> None:
    """Move every split on the first `n_flags` columns to the threshold 0.5, in place.

    After sparse training such a split separates 1 from absent, so a dense 0 would follow the same branch as 1.
    """
    nodes = {field: np.array(tree[field]) for field in NODE_FIELDS}
    left, right = nodes["left_children"], nodes["right_children"]
    is_flag_split = (left >= 0) & (nodes["split_indices"] < n_flags)
    is_reversed = is_flag_split & (nodes["split_conditions"] > 1)  # the value 1 goes left
    nodes["split_conditions"][is_flag_split], nodes["default_left"][is_flag_split] = 0.5, 1
    # XGBoost assumes right = left + 1, so reversed children exchange their contents and keep their indices.
    order = np.arange(len(left))
    order[left[is_reversed]], order[right[is_reversed]] = right[is_reversed], left[is_reversed]
    tree |= {field: values[order].tolist() for field, values in nodes.items()}
    for node, children in enumerate(zip(tree["left_children"], tree["right_children"], strict=True)):
        if children[0] >= 0:
            tree["parents"][children[0]] = tree["parents"][children[1]] = node


def _remap_split_columns(tree: dict[str, Any], inputs: SavedInputs) -> None:
    """Replace matrix columns with input indices, in place. A split on a level's flag becomes a categorical split."""
    tree["tree_param"]["num_feature"] = str(len(inputs.names))
    for node, column in enumerate(tree["split_indices"]):
        if tree["left_children"][node] < 0:
            continue
        tree["split_indices"][node] = int(inputs.input_indices[column])
        if (level := int(inputs.levels[column])) != NO_LEVEL:
            tree["split_type"][node] = 1
            tree["categories_nodes"].append(node)
            tree["categories_segments"].append(len(tree["categories"]))
            tree["categories_sizes"].append(1)
            tree["categories"].append(level)  # listed categories go right


def _encode_categories(inputs: SavedInputs) -> dict[str, Any]:
    """Return the "cats" object, with which XGBoost recodes a DataFrame's categories to the model's codes."""
    columns = [[name.encode() for name in inputs.categories.get(index, ())] for index in range(len(inputs.names))]
    return {
        "enc": [
            {
                "offsets": [0, *accumulate(map(len, names))] if names else [],
                "utf8_bytes": list(b"".join(names)),
            }
            for names in columns
        ],
        "feature_segments": [0, *accumulate(map(len, columns))],
        "sorted_idx": [code for names in columns for code in sorted(range(len(names)), key=names.__getitem__)],
    }
