"""scikit-learn: any object with its estimator interface, skops files, a random forest and a logistic regression."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError, MissingExtraError, require_extra
from dehusk.core.matrix import NO_LEVEL, Matrix
from dehusk.models.backends.protocol import ModelFile, NestedModel
from dehusk.models.backends.saved_inputs import SavedInputs
from dehusk.models.supplied.model import (
    InputForm,
    ScoringMethod,
    SuppliedModel,
    get_library_name,
    reraise_as_input_error,
)
from dehusk.models.training import FitResult, TrainedModel, Trainer, TrainingInput
from dehusk.models.tree_arrays import LEAF, TreeArrays, TreeNodes
from dehusk.runtime.threads import get_thread_count

FOREST_SETTINGS = {"n_estimators": 300}
LOGISTIC_SETTINGS = {"alpha": 10.0, "max_iter": 500}
SCORING_METHODS = ("predict_proba", "decision_function", "predict")  # in order of preference
SKOPS_TREE_TYPE = "sklearn.tree._tree.Tree"


class SklearnBackend:
    """Implements `TrainableBackend`."""

    name = "sklearn"
    file_formats = "skops"
    trainers: Mapping[str, Trainer] = {
        "forest": Trainer(
            "model.skops",
            "skops' format (its trees load only with --allow-pickle)",
            check_serialization_dependencies=partial(require_extra, "Saving a forest model", "skops", "skops"),
        ),
        "logistic": Trainer(
            "model.skops",
            "skops' format",
            check_serialization_dependencies=partial(require_extra, "Saving a logistic model", "skops", "skops"),
        ),
    }

    def matches_file_header(self, header: bytes, suffix: str) -> bool:
        return header.startswith(b"PK\x03\x04")

    def matches_object(self, candidate: Any) -> bool:
        return any(hasattr(candidate, method) for method in SCORING_METHODS)

    def load_model(self, source: ModelFile | Any) -> SuppliedModel | NestedModel:
        if isinstance(source, ModelFile):
            return NestedModel(_load_skops_file(source))
        if get_library_name(source) == "sklearn":
            if type(source).__name__ == "FrozenEstimator":
                return NestedModel(source.estimator)
            if hasattr(source, "best_estimator_"):
                return NestedModel(source.best_estimator_)
            if len(getattr(source, "steps", ())) == 1:
                return NestedModel(source.steps[0][1])
        return _wrap_estimator(source)

    def train_model(self, model_name: str, training_input: TrainingInput) -> FitResult:
        return _train_forest(training_input) if model_name == "forest" else _train_logistic(training_input)

    def serialize_model(self, trained: TrainedModel, dataset: Dataset) -> bytes:
        return _serialize_estimator(trained, dataset)


def predict_without_warnings(predict: Callable[..., Any], rows: Any, **options: Any) -> Any:
    """Call a boosting wrapper's `predict` on an array, which it would warn about for lacking column names."""
    with warnings.catch_warnings(action="ignore"):
        return predict(rows, **options)


def check_estimator(estimator: Any) -> None:
    """Raise InputError if `estimator` is unfitted, is unsupervised, or has several targets or only one class."""
    from sklearn.base import BaseEstimator
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    name = type(estimator).__name__
    if isinstance(estimator, BaseEstimator):
        final_step = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
        if hasattr(final_step, "fit_predict") and not hasattr(final_step, "classes_"):
            raise InputError(
                f"This {name} finds outliers or clusters, and which of them are malicious is not recorded. "
                "Wrap it in a function whose score is higher for more malicious."
            )
        if _has_threshold(final_step):  # it may wrap a fitted estimator without being fitted itself
            final_step = getattr(final_step, "estimator_", final_step.estimator)
        # check_is_fitted relies on an attribute naming convention that other estimators need not follow.
        if get_library_name(final_step) in ("sklearn", "xgboost", "lightgbm"):
            try:
                check_is_fitted(final_step)
            except NotFittedError:
                raise InputError(f"This {name} has not been fitted, and dehusk never fits a supplied model.") from None
    classes = getattr(estimator, "classes_", None)
    if classes is not None and (np.ndim(classes[0]) or len(classes) < 2):
        raise InputError(f"This {name} has several targets or one class. Wrap it in a function that returns one score.")


def _wrap_estimator(estimator: Any) -> SuppliedModel:
    check_estimator(estimator)
    name = type(estimator).__name__
    names, classes = getattr(estimator, "feature_names_in_", None), getattr(estimator, "classes_", None)
    classes = None if classes is None else np.asarray(classes).tolist()
    width = getattr(estimator, "n_features_in_", None) or None
    method, *alternatives = _list_scoring_methods(estimator, classes)
    # A threshold meta-estimator returns the scores of its inner estimator.
    scorer = getattr(estimator, "estimator_", estimator.estimator) if _has_threshold(estimator) else estimator
    has_margins = type(scorer).__name__.endswith("GradientBoostingClassifier")
    return SuppliedModel(
        name,
        "estimator",
        method.predict,
        InputForm.FRAME if names is not None else InputForm.ARRAY if width else InputForm.TABLE,
        width=len(names) if names is not None else width and int(width),
        stored_names=None if names is None else [str(name) for name in names],
        classes=classes,
        threshold=method.threshold,
        export_trees=partial(_export_trees, scorer),
        predict_margins=scorer.decision_function if has_margins else None,
        predict_labels=getattr(estimator, "predict", None) if classes else None,
        alternative_methods=alternatives,
        is_regressor=classes is None and method.settings["method"] == "predict",
        inner_models=_list_inner_models(estimator),
        settings=method.settings,
    )


def _list_scoring_methods(estimator: Any, classes: list[Any] | None) -> list[ScoringMethod]:
    """Return the outputs of `estimator` that may determine its predictions, the most likely first."""
    final = _find_final_estimator(estimator)
    names = [name for name in SCORING_METHODS if hasattr(estimator, name)]
    if _has_threshold(final) and classes:
        threshold = getattr(final, "best_threshold_", getattr(final, "threshold", None))
        name = names[0] if final.response_method == "auto" else final.response_method
        if isinstance(threshold, Real):
            positive = final._curve_scorer._get_pos_label() if hasattr(final, "_curve_scorer") else final.pos_label
            threshold = float(threshold)
            if positive == classes[0]:  # SuppliedModel.threshold applies to the second class
                threshold = 1 - threshold if name == "predict_proba" else -threshold
            return [ScoringMethod(getattr(estimator, name), threshold, {"method": name, "threshold_source": "model"})]
        names = [name]
    elif type(final).__name__ in ("SVC", "NuSVC") and "predict_proba" not in names and len(classes or ()) > 2:
        names = ["predict"]  # libsvm predicts by pairwise votes, which its multi-class margins do not reproduce
    thresholds = {"predict_proba": 0.5, "decision_function": 0.0, "predict": None if classes is None else 0.5}
    names = [name for name in names if name != "predict"] or names
    return [ScoringMethod(getattr(estimator, name), thresholds[name], {"method": name}) for name in names]


def _has_threshold(estimator: Any) -> bool:
    return type(estimator).__name__.endswith(("ThresholdClassifier", "ThresholdClassifierCV"))


def _find_final_estimator(estimator: Any) -> Any:
    """Return the estimator that makes the prediction inside any pipelines, searches and FrozenEstimators."""
    if type(estimator).__name__ == "FrozenEstimator":
        return _find_final_estimator(estimator.estimator)
    if hasattr(estimator, "steps"):
        return _find_final_estimator(estimator.steps[-1][1])
    return _find_final_estimator(estimator.best_estimator_) if hasattr(estimator, "best_estimator_") else estimator


def _list_inner_models(estimator: Any) -> list[Any]:
    """Return the fitted estimators to which a calibration, threshold, voting or stacking wrapper passes its input."""
    name = type(estimator).__name__
    if name == "CalibratedClassifierCV":
        return [estimator.calibrated_classifiers_[0].estimator]
    if _has_threshold(estimator):
        return [getattr(estimator, "estimator_", estimator.estimator)]
    members = estimator.estimators_ if name.startswith(("Voting", "Stacking", "OneVsRest")) else []
    return [member for member in members if get_library_name(member) in ("xgboost", "lightgbm")]


def _export_trees(estimator: Any) -> TreeArrays | None:
    """Return the trees of a single tree, a forest or a gradient boosting model; None for any other estimator."""
    name = type(estimator).__name__ if get_library_name(estimator) == "sklearn" else ""
    if name.startswith(("DecisionTree", "ExtraTree", "RandomForest")):
        members = getattr(estimator, "estimators_", [estimator])
        return TreeArrays.from_trees([_convert_tree(member.tree_, 1 / len(members)) for member in members], np.float32)
    if name.startswith("GradientBoosting"):
        trees = [_convert_tree(member.tree_, estimator.learning_rate) for member in estimator.estimators_[:, 0]]
        return TreeArrays.from_trees(trees, np.float32)
    if name.startswith("HistGradientBoosting") and estimator.is_categorical_ is None:
        trees = [_convert_histogram_tree(predictors[0].nodes) for predictors in estimator._predictors]
        return TreeArrays.from_trees(trees, np.float64)
    return None


def _convert_tree(tree: Any, weight: float) -> TreeNodes:
    left, right = tree.children_left, tree.children_right
    values = np.where(left < 0, weight * tree.value[:, 0, -1], tree.threshold)
    return TreeNodes(np.where(left < 0, LEAF, tree.feature), left, right, values, tree.missing_go_to_left)


def _convert_histogram_tree(nodes: Array) -> TreeNodes:
    inputs = np.where(nodes["is_leaf"], LEAF, nodes["feature_idx"])
    values = np.where(nodes["is_leaf"], nodes["value"], nodes["num_threshold"])
    return TreeNodes(inputs, nodes["left"], nodes["right"], values, nodes["missing_go_to_left"])


def _load_skops_file(file: ModelFile) -> Any:
    try:
        import skops.io
    except ImportError:
        raise MissingExtraError(f"{file.name} is a zip archive, as skops files are. Reading one", "skops") from None
    with reraise_as_input_error(f"{file.name} is a zip archive, but cannot be read as a skops file"):
        # A dtype is stored as an empty array. A tree's indices are not bounds-checked, so it requires allow_pickle.
        trusted = ["numpy.dtype", *[SKOPS_TREE_TYPE] * file.allow_pickle]
        if untrusted := [name for name in skops.io.get_untrusted_types(data=file.content) if name not in trusted]:
            advice = "load it in a module of your own and pass module:name"
            raise InputError(
                f"{file.name} contains types that skops does not trust: {', '.join(untrusted[:8])}. If you trust them, "
                f"{'pass --allow-pickle' if untrusted == [SKOPS_TREE_TYPE] else advice}."
            )
        return skops.io.loads(file.content, trusted=trusted)


def _train_forest(training_input: TrainingInput) -> FitResult:
    from sklearn.ensemble import RandomForestClassifier

    settings = FOREST_SETTINGS | dict(training_input.settings)
    forest = RandomForestClassifier(random_state=training_input.seed, n_jobs=get_thread_count())
    _fit_estimator(forest, settings, training_input.train.to_dense(), training_input)
    forest.set_params(n_jobs=1)  # threads would sum the trees in a nondeterministic order
    export_trees = partial(_export_trees, forest)
    return FitResult(partial(_score_matrix, forest), settings, forest.feature_importances_, forest, export_trees)


def _train_logistic(training_input: TrainingInput) -> FitResult:
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import QuantileTransformer
    from threadpoolctl import threadpool_limits

    train, seed = training_input.train, training_input.seed
    regression, settings = LogisticRegression(random_state=seed), LOGISTIC_SETTINGS | dict(training_input.settings)
    # Sizes and addresses span many orders of magnitude; their quantiles have the same range as the flags.
    quantiles = QuantileTransformer(n_quantiles=min(100, train.n_rows), random_state=seed)
    numeric_steps = make_pipeline(SimpleImputer(strategy="median", keep_empty_features=True), quantiles)
    # Index arrays, because ColumnTransformer skips an empty array but not an empty slice.
    flag_columns, numeric_columns = np.split(np.arange(train.n_columns), [train.layout.n_flags])
    scaling = ColumnTransformer([("flags", "passthrough", flag_columns), ("numbers", numeric_steps, numeric_columns)])
    with threadpool_limits(1):  # makes floating-point sums independent of the core count
        scaled = scaling.fit_transform(train.to_dense())
        _fit_estimator(regression, settings, scaled, training_input)
    pipeline = make_pipeline(scaling, regression)
    importances = np.abs(regression.coef_[0]) * scaled.std(axis=0)
    return FitResult(partial(_score_matrix, pipeline), settings, importances, pipeline)


def _fit_estimator(estimator: Any, settings: dict[str, Any], values: Array, training_input: TrainingInput) -> None:
    from sklearn.exceptions import ConvergenceWarning

    try:
        with warnings.catch_warnings(), np.errstate(over="ignore", invalid="ignore"):
            warnings.simplefilter("ignore", ConvergenceWarning)  # the test accuracy is reported in any case
            estimator.set_params(**settings)
            estimator.fit(values, training_input.train_labels, sample_weight=training_input.weights)
    except ValueError as error:
        raise InputError(f"{type(estimator).__name__} rejects the settings {settings}: {error}") from None


def _score_matrix(estimator: Any, matrix: Matrix) -> Array:
    return estimator.predict_proba(matrix.to_dense())[:, 1]


def _serialize_estimator(trained: TrainedModel, dataset: Dataset) -> bytes:
    """Return a skops file of a pipeline that converts a DataFrame to the training matrix and then calls the model."""
    import skops.io
    from sklearn.compose import ColumnTransformer
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

    inputs, n_flags = SavedInputs.from_layout(trained.layout, dataset), trained.layout.n_flags
    indices, levels = inputs.input_indices, inputs.levels
    text_indices = list(dict.fromkeys(indices[levels != NO_LEVEL].tolist()))
    categories = [[inputs.categories[index][level] for level in levels[indices == index]] for index in text_indices]
    transformers = [
        ("flags", "passthrough", indices[:n_flags][levels[:n_flags] == NO_LEVEL].tolist()),
        ("levels", OneHotEncoder(categories=categories, handle_unknown="ignore", sparse_output=False), text_indices),
        ("numbers", "passthrough", indices[n_flags:].tolist()),
    ]
    example = dataset.table.to_dataframe(inputs.sources, np.arange(1)).set_axis(inputs.names, axis=1)
    for index, names in zip(text_indices, categories, strict=True):
        example[inputs.names[index]] = names[0]
    # The cast goes through np.positive, because skops trusts numpy's ufuncs and no other functions.
    to_float32 = FunctionTransformer(np.positive, kw_args={"dtype": "float32", "casting": "unsafe"})
    selector = ColumnTransformer(transformers).fit(example)
    return skops.io.dumps(Pipeline([("columns", selector), ("float32", to_float32), ("model", trained.fit.native)]))
