"""Across estimators, wrappers, objectives and file formats, every decision equals the one that the owner gets."""

import hashlib
import re

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import (
    AdaBoostClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, TunedThresholdClassifierCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

import dehusk
from dehusk.core.errors import InputError
from dehusk.data.loading import load
from dehusk.models.supplied.loading import open_model
from tests.models.supplied.helpers import build_detector, make_rows, score_dataset

X, Y = make_rows()
X = X.drop(columns="stamp").astype("float32")
# Malicious sorts second, first, and second of three.
LABELS = {
    "numbers": Y,
    "text": np.array(["safe", "malware"])[Y],
    "three": np.where(Y, "malware", np.where(X["count"] > 1, "adware", "safe")),
}

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def predict_decisions(model, data=X, **options):
    dataset = load(data)
    detector = build_detector(open_model(model, **options), dataset)
    return detector.score(dataset.table, np.arange(len(dataset))) >= detector.threshold


def assert_decisions_equal(model, expected, data=X, **options):
    assert 0 < np.mean(expected) < 1
    np.testing.assert_array_equal(predict_decisions(model, data, **options), expected)


def make_forest():
    return RandomForestClassifier(4, random_state=0)  # an even number of votes gives many scores of exactly 0.5


def make_lightgbm(**settings):
    return lightgbm.LGBMClassifier(n_estimators=10, n_jobs=1, verbose=-1, **settings)


def make_xgboost(**settings):
    return xgboost.XGBClassifier(n_estimators=10, n_jobs=1, enable_categorical=True, **settings)


def make_ensemble(ensemble_type, **settings):
    return ensemble_type([("forest", make_forest()), ("linear", LogisticRegression())], **settings)


ESTIMATORS = {
    "forest": make_forest,
    "neighbours": lambda: KNeighborsClassifier(4),
    "logistic": LogisticRegression,
    "ridge": RidgeClassifier,
    "svc": SVC,
    "svc with probabilities": lambda: SVC(probability=True, random_state=0),
    "linear svc": LinearSVC,
    "adaboost": lambda: AdaBoostClassifier(n_estimators=5, random_state=0),
    "histogram": lambda: HistGradientBoostingClassifier(max_iter=5),
    "stacking": lambda: make_ensemble(StackingClassifier, cv=2),
    "hard voting": lambda: make_ensemble(VotingClassifier),
    "lightgbm": make_lightgbm,
    "linear trees": lambda: make_lightgbm(linear_tree=True),
}


@pytest.mark.parametrize("label_kind", LABELS)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_decisions_match_predict(name, label_kind):
    model, malicious = ESTIMATORS[name]().fit(X, LABELS[label_kind]), 1 if label_kind == "numbers" else "malware"
    assert_decisions_equal(model, model.predict(X) == malicious, malicious=malicious)


THRESHOLD_MODELS = {
    "float32": lambda: FixedThresholdClassifier(LogisticRegression(), threshold=np.float32(0.8)),
    "tied": lambda: FixedThresholdClassifier(make_forest(), threshold=0.75),
    "margin": lambda: FixedThresholdClassifier(LogisticRegression(), threshold=1, response_method="decision_function"),
    "tuned": lambda: TunedThresholdClassifierCV(LogisticRegression(), cv=2, thresholds=7),
}
WRAPPERS = {
    "none": lambda model, labels: model.fit(X, labels),
    "pipeline": lambda model, labels: make_pipeline(StandardScaler(), model).fit(X, labels),
    "frozen": lambda model, labels: FrozenEstimator(make_pipeline(StandardScaler(), model).fit(X, labels)),
    "frozen step": lambda model, labels: make_pipeline(
        StandardScaler().set_output(transform="pandas"), FrozenEstimator(model.fit(X, labels))
    ).fit(X, labels),
    "search": lambda model, labels: GridSearchCV(make_pipeline(StandardScaler(), model), {}, cv=2).fit(X, labels),
}


@pytest.mark.parametrize("label_kind", ["numbers", "text"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", THRESHOLD_MODELS)
def test_wrapped_threshold_is_kept(name, wrapper, label_kind):
    model = WRAPPERS[wrapper](THRESHOLD_MODELS[name](), LABELS[label_kind])
    assert_decisions_equal(model, np.isin(model.predict(X).astype(str), ["1", "malware"]))
    assert build_detector(open_model(model), load(X)).settings["scale"] != "decision"


class StrictClassifier(LogisticRegression):
    def predict(self, rows):
        return (self.predict_proba(rows)[:, 1] > 0.9).astype(int)


def test_unknown_decision_rule_uses_labels_unless_threshold_is_supplied():
    model = StrictClassifier().fit(X, Y)
    assert_decisions_equal(model, model.predict(X) == 1)
    assert "--threshold" in build_detector(open_model(model), load(X)).settings["notes"][0]
    np.testing.assert_allclose(score_dataset(model, X, has_threshold=True), model.predict_proba(X)[:, 1], atol=1e-6)


@pytest.mark.parametrize(("name", "label_kind"), [("svc with probabilities", "text"), ("logistic", "three")])
def test_supplied_threshold_applies_to_class_probability(name, label_kind):
    model = ESTIMATORS[name]().fit(X, LABELS[label_kind])
    expected = model.predict_proba(X)[:, list(model.classes_).index("malware")]
    np.testing.assert_allclose(score_dataset(model, X, malicious="malware", has_threshold=True), expected, atol=1e-6)


def test_preprocessing_options_require_supplied_model():
    with pytest.raises(InputError, match="apply only to a supplied"):
        dehusk.audit(X.assign(label=Y), missing=-1)


def test_supplied_threshold_rejects_scores_that_contradict_labels():
    model = LogisticRegression().fit(X, Y)
    model.predict = lambda rows: (model.decision_function(rows) < 0).astype(int)
    with pytest.raises(InputError, match="contradict its own predictions on 400 of 400"):
        predict_decisions(model, has_threshold=True)


def test_pickled_forest_keeps_tie_rule_and_records_sha256(tmp_path):
    joblib.dump(model := make_forest().fit(X, Y), path := tmp_path / "model.joblib")
    assert (model.predict_proba(X)[:, 1] == 0.5).sum() > 10
    assert_decisions_equal(path, model.predict(X) == 1, allow_pickle=True)
    settings = build_detector(open_model(path, allow_pickle=True), load(X)).settings
    assert settings["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("label_kind", LABELS)
@pytest.mark.parametrize("name", ["forest", "svc", "svc with probabilities", "linear svc", "ridge", "stacking"])
def test_onnx_decisions_match_label_output(name, label_kind, zipmap, tmp_path, monkeypatch):
    skl2onnx, runtime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")
    monkeypatch.setattr("dehusk.models.backends.onnx.load_validated_model", lambda file, parse, _: parse(file.content))
    values, malicious = X.to_numpy(), 1 if label_kind == "numbers" else "malware"
    model = ESTIMATORS[name]().fit(values, LABELS[label_kind])
    graph = skl2onnx.to_onnx(model, values[:1], options=None if zipmap or name == "linear svc" else {"zipmap": False})
    (path := tmp_path / "model.onnx").write_bytes(graph.SerializeToString())
    labels = runtime.InferenceSession(path).run(None, {"X": values})[0].ravel()
    assert_decisions_equal(path, labels == malicious, values, malicious=malicious)
    if label_kind != "three" and name != "svc with probabilities":
        assert len(np.unique(score_dataset(path, values))) > 2


def test_onnx_reads_external_weights_from_model_directory(tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    for name, sign in ("owner", 1), ("other", -1):
        weights = onnx.numpy_helper.from_array(np.array([[sign], [0], [0]], np.float32), "weights")
        rows, scores = (
            onnx.helper.make_tensor_value_info(key, onnx.TensorProto.FLOAT, [None, width])
            for key, width in (("rows", 3), ("scores", 1))
        )
        node = onnx.helper.make_node("MatMul", ["rows", "weights"], ["scores"])
        graph = onnx.helper.make_graph([node], "linear", [rows], [scores], [weights])
        model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 17)])
        (tmp_path / name).mkdir()
        onnx.save(model, tmp_path / name / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    monkeypatch.chdir(tmp_path / "other")
    assert_decisions_equal(tmp_path / "owner/m.onnx", X["file size"] >= 0)


def compute_logistic_gradients(margins, data):
    probabilities = 1 / (1 + np.exp(-margins))
    return probabilities - data.get_label(), probabilities * (1 - probabilities)


@pytest.mark.filterwarnings("ignore:.*is now deprecated")
@pytest.mark.parametrize("objective", ["binary:logistic", "binary:logitraw", "binary:hinge", "multi:softmax"])
def test_xgboost_classifier_decisions_match_predict(objective):
    model = make_xgboost(objective=objective, **({"num_class": 2} if "multi" in objective else {})).fit(X, Y)
    assert_decisions_equal(model, model.predict(X) == 1)


def test_custom_objective_uses_margin_threshold_and_regression_does_not():
    matrix = xgboost.DMatrix(X, Y)
    booster = xgboost.train({"nthread": 1}, matrix, 10, obj=compute_logistic_gradients)
    assert_decisions_equal(booster, booster.predict(matrix) >= 0)
    settings = {"objective": compute_logistic_gradients, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(settings, lightgbm.Dataset(X, Y), 10)
    assert_decisions_equal(booster, booster.predict(X) >= 0)
    for model in xgboost.XGBRegressor(n_estimators=30, n_jobs=1), LinearRegression():
        assert model.fit(X.clip(-1, 2), Y).predict(X.clip(-1, 2)).min() < 0
        assert_decisions_equal(model, model.predict(X.clip(-1, 2)) >= 0.5, X.clip(-1, 2))


def test_xgboost_booster_ignores_stale_best_iteration(tmp_path):
    inverted, matrix, settings = xgboost.DMatrix(X, 1 - Y), xgboost.DMatrix(X, Y), {"objective": "binary:logistic"}
    booster = xgboost.train(settings, inverted, 9, evals=[(matrix, "v")], early_stopping_rounds=2, verbose_eval=False)
    booster = xgboost.train(settings, matrix, 20, xgb_model=booster)
    booster.save_model(path := tmp_path / "model.json")
    assert booster.best_iteration == 0
    for model in booster, path:
        assert_decisions_equal(model, booster.predict(matrix) >= 0.5)
    assert "booster[:1]" in build_detector(open_model(path), load(X)).settings["notes"][0]


@pytest.mark.parametrize("sentinel", [-1, -999])
def test_xgboost_sentinel_requires_missing_option(sentinel):
    data = X.assign(**{"file size": X["file size"] + 9}).mask(np.random.default_rng(0).random(X.shape) < 0.2, sentinel)
    matrix = xgboost.DMatrix(data, Y, missing=sentinel)
    booster = xgboost.train({"objective": "binary:logistic", "nthread": 1}, matrix, 20)
    with pytest.raises(InputError, match=f"--missing {sentinel}"):
        predict_decisions(booster, data)
    assert_decisions_equal(booster, booster.predict(matrix) >= 0.5, data, missing=sentinel)
    assert_decisions_equal(booster, booster.inplace_predict(data) >= 0.5, data, missing=np.nan)


@pytest.mark.parametrize("method", ["hist", "exact"])
def test_ordinary_negative_value_needs_no_missing_option(method):
    data = X.assign(count=X["count"] - 1, **{"file size": X["file size"].mask(X.index % 5 == 0)})
    booster = xgboost.train({"objective": "binary:logistic", "tree_method": method}, xgboost.DMatrix(data, Y), 20)
    assert_decisions_equal(booster, booster.inplace_predict(data) >= 0.5, data)


SIZES = pd.DataFrame({"a": np.exp(12 + X["file size"]), "b": 4096 * (1 + X["count"]), "c": X["flag"] - 0.5})


@pytest.mark.parametrize("make_model", [make_lightgbm, make_xgboost, make_forest])
def test_signed_log_model_requires_transform_option(make_model):
    transformed = np.sign(SIZES) * np.log1p(np.abs(SIZES))
    model = make_model().fit(transformed, Y)
    with pytest.raises(InputError, match="--model-transform signed-log"):
        predict_decisions(model, SIZES)
    assert_decisions_equal(model, model.predict(transformed) == 1, SIZES, transform="signed-log")
    assert_decisions_equal(model, model.predict(transformed) == 1, transformed)
    np.testing.assert_array_equal(predict_decisions(model, SIZES, transform="none"), model.predict(SIZES) == 1)


@pytest.mark.parametrize("scale", [lambda x: x, lambda x: (x - x.mean()) / x.std(), lambda x: x / x.max()])
def test_other_scalings_are_not_reported_as_signed_log(scale):
    model = make_lightgbm().fit(scale(SIZES), Y)
    np.testing.assert_array_equal(predict_decisions(model, SIZES), model.predict(SIZES) == 1)


def test_lightgbm_2_1_file_loads(tmp_path):
    booster = make_lightgbm().fit(X, Y).booster_
    text = booster.model_to_string().replace("version=v4", "version=v2").split("end of trees")[0]
    text = re.sub(r"(?m)^(leaf_weight|internal_weight|is_linear)=.*\n", "", text)
    (path := tmp_path / "model.txt").write_text(text + "feature importances:\nflag=3\n\npandas_categorical:[]\n")
    assert_decisions_equal(path, booster.predict(X) >= 0.5)


BOOSTER_WRAPPERS = {
    "calibrated": lambda model, data: CalibratedClassifierCV(model, cv=2).fit(data, Y),
    "prefit calibrated": lambda model, data: CalibratedClassifierCV(FrozenEstimator(model.fit(data, Y))).fit(data, Y),
    "prefit threshold": lambda model, data: FixedThresholdClassifier(model.fit(data, Y), threshold=0.7),
    "voting": lambda model, data: VotingClassifier([("only", model)], voting="soft").fit(data, Y),
}


@pytest.mark.parametrize("wrapper", BOOSTER_WRAPPERS)
@pytest.mark.parametrize("make_model", [make_lightgbm, make_xgboost])
def test_wrapped_booster_accepts_spaces_and_categoricals(make_model, wrapper):
    kinds = pd.Categorical(np.where(np.arange(len(Y)) % 3, np.array(["z", "a"])[Y], "m"), ["z", "m", "a"])
    data = X.assign(kind=kinds, machine=pd.Categorical(np.array([332, 7])[np.arange(len(Y)) % 2]))
    model = BOOSTER_WRAPPERS[wrapper](make_model(), data)
    table = data.astype({"kind": str, "machine": int}).iloc[:, ::-1].assign(extra=1.5)
    assert_decisions_equal(model, model.predict(data) == 1, table)


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows["file size"].sort_values(),
        lambda rows: rows.sort_values("count")[["file size"]],
        lambda rows: rows.set_index("file size", drop=False)["file size"].sort_index(),
        lambda rows: rows.set_index("count")["file size"],
    ],
)
def test_pandas_output_is_aligned_by_index(function):
    assert_decisions_equal(function, X["file size"] >= 0)


def test_reordered_output_with_ambiguous_index_is_rejected():
    with pytest.raises(InputError, match="indexed by 'count'"):
        predict_decisions(lambda rows: rows.set_index("count")["file size"].sort_index())
