"""Each kind of supplied model gives the same scores as its own library."""

import json
import pickle
import sys

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy.sparse import csr_matrix
from sklearn.compose import make_column_transformer
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from dehusk.core.errors import InputError, MissingExtraError
from dehusk.data.loading import load
from dehusk.models.backends import isolated_loading
from dehusk.models.supplied.binding import BoundModel
from dehusk.models.supplied.loading import open_model
from tests.models.supplied.helpers import build_detector, make_rows, score_dataset

X, Y = make_rows()
TABLE = X.assign(label=Y)


def make_booster(library, **settings):
    if library == "xgboost":
        return xgboost.XGBClassifier(**{"n_estimators": 10, "n_jobs": 1, "enable_categorical": True} | settings)
    return lightgbm.LGBMClassifier(**{"n_estimators": 10, "n_jobs": 1, "verbose": -1} | settings)


def make_linear_pipeline():
    return make_pipeline(StandardScaler(), LogisticRegression())


def make_categorical_rows():
    rng = np.random.default_rng(1)
    kind, machine = rng.choice(["z", "a", "m"], len(Y)), rng.choice([332, 34404, 7], len(Y))
    frame = X.assign(kind=pd.Categorical(kind, ["z", "m", "a"]), machine=pd.Categorical(machine))
    return frame, np.where(kind == "a", 1, np.where(machine == 7, 0, Y))


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_category_maps_handle_other_levels_and_order(library):
    frame, labels = make_categorical_rows()
    model = make_booster(library).fit(frame, labels)
    subset = frame[(frame["kind"] != "m") & (frame["machine"] != 332)]
    table = subset.astype({"kind": str, "machine": int}).iloc[:, ::-1]
    np.testing.assert_array_equal(score_dataset(model, table), model.predict_proba(subset)[:, 1])
    unseen = subset.assign(kind=pd.Categorical([None] * len(subset), frame["kind"].cat.categories))
    np.testing.assert_array_equal(score_dataset(model, table.assign(kind="new")), model.predict_proba(unseen)[:, 1])


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_xgboost_file_stops_at_best_iteration(tmp_path, suffix):
    model = make_booster("xgboost", n_estimators=200, early_stopping_rounds=8, learning_rate=0.8)
    model.fit(X, Y, eval_set=[make_rows(seed=1)], verbose=False).save_model(path := tmp_path / f"m.{suffix}")
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    loaded = open_model(path)
    assert (loaded.name, loaded.feature_names, loaded.width) == (path.name, list(X), 4)
    np.testing.assert_array_equal(score_dataset(loaded, TABLE), model.predict_proba(X)[:, 1])


def test_lightgbm_crlf_file_keeps_precision_and_sanitized_names(tmp_path):
    model = make_booster("lightgbm").fit(X, Y)
    (path := tmp_path / "m.txt").write_bytes(model.booster_.model_to_string().replace("\n", "\r\n").encode())
    np.testing.assert_array_equal(score_dataset(path, TABLE.iloc[:, ::-1]), model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("corruption", ["truncated", "line", "json"])
def test_open_model_rejects_malformed_file_without_crashing(tmp_path, corruption):
    text = make_booster("lightgbm").fit(X, Y).booster_.model_to_string()
    contents = {
        "truncated": text[: len(text) // 2],
        "line": text.replace("leaf_value=", "x", 1),
        "json": '{"mean_": [1]}',
    }
    (path := tmp_path / "m.txt").write_text(contents[corruption])
    with pytest.raises(InputError, match=r"m\.txt cannot be used"):
        open_model(path)


@pytest.mark.filterwarnings("ignore:.*booster=.* is deprecated")
def test_xgboost_supports_missing_value_and_linear_booster():
    for model in (
        make_booster("xgboost", missing=0),
        xgboost.XGBClassifier(booster="gblinear", n_estimators=3, n_jobs=1),
    ):
        model.fit(X.drop(columns="stamp"), Y)
        np.testing.assert_array_equal(score_dataset(model, TABLE), model.predict_proba(X.drop(columns="stamp"))[:, 1])


@pytest.mark.parametrize("method", ["hist", "exact"])
@pytest.mark.parametrize("convert", [np.asarray, csr_matrix])
def test_xgboost_receives_training_representation(method, convert):
    inputs = convert(X.to_numpy(float))
    model = make_booster("xgboost", tree_method=method, enable_categorical=False).fit(inputs, Y)
    np.testing.assert_array_equal(score_dataset(model.get_booster(), TABLE), model.predict_proba(inputs)[:, 1])


def test_undetectable_sparse_training_adds_note_and_accepts_option():
    counts = np.random.default_rng(0).poisson(1, (400, 3)) * 3.0
    model = make_booster("xgboost").fit(csr_matrix(counts), counts[:, 0] > counts[:, 1])
    assert "--model-input sparse" in build_detector(open_model(model), load(counts)).settings["notes"][0]
    np.testing.assert_array_equal(
        score_dataset(model, counts, sparse=True), model.predict_proba(csr_matrix(counts))[:, 1]
    )


@pytest.mark.parametrize(
    ("library", "settings"),
    [
        ("xgboost", {}),
        ("xgboost", {"objective": "multi:softprob", "num_class": 2}),
        ("xgboost", {"objective": "multi:softmax", "num_class": 2}),
        ("xgboost", {"booster": "dart", "rate_drop": 0.3}),
        ("lightgbm", {"sigmoid": 2}),
        ("lightgbm", {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}),
    ],
)
@pytest.mark.parametrize("malicious", [0, 1])
@pytest.mark.filterwarnings("ignore:.*booster=.* is deprecated")
def test_contributions_sum_to_margin(library, settings, malicious):
    dataset, subset = load(TABLE), np.arange(50)
    bound = BoundModel(open_model(make_booster(library, **settings).fit(X, Y), malicious=malicious), dataset)
    total = bound.compute_contributions(dataset.table, subset).sum(axis=1)
    np.testing.assert_allclose(total, bound.compute_margins(dataset.table, subset), atol=1e-5)
    expected = bound.score(dataset.table, subset)
    np.testing.assert_allclose(1 / (1 + np.exp(-bound.model.trees.slope * total)), expected, atol=1e-5)


def test_pipeline_receives_source_dtypes():
    frame, labels = make_categorical_rows()
    steps = make_column_transformer((OneHotEncoder(), ["kind"]), remainder=StandardScaler())
    model = make_pipeline(steps, LogisticRegression()).fit(frame, labels)
    np.testing.assert_allclose(score_dataset(model, frame.iloc[:, ::-1]), model.predict_proba(frame)[:, 1], rtol=1e-12)
    small = X.drop(columns="stamp").round().to_numpy()  # held as float32, which a scaler must not compute in
    model = make_linear_pipeline().fit(small, Y)
    np.testing.assert_allclose(score_dataset(model, small), model.predict_proba(small)[:, 1], rtol=1e-12)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_pipeline_scores_with_final_booster(library):
    model = make_pipeline(StandardScaler().set_output(transform="pandas"), make_booster(library)).fit(X, Y)
    np.testing.assert_array_equal(score_dataset(model, TABLE), model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("class_names", [("benign", "malware"), ("safe", "malware")])
def test_detector_keeps_estimator_threshold(class_names):
    model = FixedThresholdClassifier(make_linear_pipeline(), threshold=0.8).fit(X, np.array(class_names)[Y])
    dataset = load(TABLE)
    detector = build_detector(open_model(model), dataset)
    flags = detector.score(dataset.table, np.arange(len(Y))) >= detector.threshold
    np.testing.assert_array_equal(flags, model.predict(X) == "malware")


@pytest.mark.parametrize("compress", [0, 3])
def test_pickle_requires_allow_pickle(tmp_path, compress):
    joblib.dump(model := make_linear_pipeline().fit(X, Y), path := tmp_path / "m.bin", compress=compress)
    with pytest.raises(InputError, match="--allow-pickle"):
        open_model(path)
    np.testing.assert_allclose(score_dataset(path, TABLE, allow_pickle=True), model.predict_proba(X)[:, 1])


def test_skops_loads_only_trusted_types(tmp_path):
    io = pytest.importorskip("skops.io")
    io.dump(model := make_linear_pipeline().fit(X, Y), path := tmp_path / "m.skops")
    np.testing.assert_allclose(score_dataset(path, TABLE), model.predict_proba(X)[:, 1])
    io.dump(FunctionTransformer(json.dumps), path)
    with pytest.raises(InputError, match=r"json\.dumps"):
        open_model(path, allow_pickle=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("layout", ["map", "fixed batch", "named"])
def test_onnx_scores_match_sklearn(tmp_path, layout):
    skl2onnx = pytest.importorskip("skl2onnx")
    frame = X.drop(columns="stamp").astype("float32")
    example = frame if layout == "named" else frame.to_numpy()
    steps = [make_column_transformer((StandardScaler(), list(frame)))] * (layout == "named")
    model = make_pipeline(*steps, LogisticRegression()).fit(example, np.array(["safe", "malware"])[Y])
    tensor = skl2onnx.common.data_types.FloatTensorType
    inputs = {"map": [("x", tensor([None, 3]))], "fixed batch": [("x", tensor([7, 3]))]}
    types = inputs.get(layout, [(name, tensor([None, 1])) for name in frame])
    graph = skl2onnx.convert_sklearn(model, initial_types=types, options={"zipmap": layout == "map"})
    (path := tmp_path / "m.onnx").write_bytes(graph.SerializeToString())
    table = frame.iloc[:, ::-1] if layout == "named" else frame
    np.testing.assert_allclose(score_dataset(path, table), model.predict_proba(example)[:, 0], atol=1e-5)


def test_error_names_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    (tmp_path / "m.onnx").write_bytes(b"\x08\x07")
    with pytest.raises(MissingExtraError, match="onnx"):
        open_model(tmp_path / "m.onnx")


def test_reference_imports_from_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "user_detector.py").write_text("def score(frame):\n    return frame['flag']\n")
    (tmp_path / "user_script.py").write_text("raise SystemExit('no weights')\n")
    assert score_dataset("user_detector:score", TABLE).tolist() == X["flag"].tolist()
    for spec, message in (
        ("user_detector:scor", "defines score"),
        ("user_script:f", "no weights"),
        ("a.txt", "neither"),
    ):
        with pytest.raises(InputError, match=message):
            open_model(spec)


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        (make_linear_pipeline(), "not been fitted"),
        (make_booster("xgboost"), "not been fitted"),
        (make_booster("lightgbm"), "not been fitted"),
        (IsolationForest(), "outliers"),
        (LogisticRegression, "is a class"),
        ({}, "is not a model"),
    ],
)
def test_open_model_rejects_unusable_objects(candidate, message):
    with pytest.raises(InputError, match=message):
        open_model(candidate)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_scoring_leaves_model_unmodified(library):
    model = make_booster(library, n_jobs=3).fit(X, Y)
    before = pickle.dumps(model)
    score_dataset(model, TABLE)
    assert pickle.dumps(model) == before


def test_brazilian_model_reproduces_published_confusion_matrix(shared):
    directory = shared / "data/brazilian"
    scaler, booster = json.loads((directory / "scaler.json").read_text()), open_model(directory / "xgboost.json")
    dataset = load(directory / "test_set.csv")
    actual = score_dataset(
        lambda frame: booster.predict((frame.to_numpy(float) - scaler["mean_"]) / scaler["scale_"]), dataset
    )
    assert confusion_matrix(dataset.labels, actual >= 0.5).tolist() == [[4145, 79], [50, 5763]]


def test_ember_detector_reproduces_reference_scores(shared):
    with np.load(shared / "data/ember2024/reference.npz") as reference:
        actual = score_dataset(shared / "data/ember2024/EMBER2024_all.model", reference["vectors"])
        np.testing.assert_allclose(actual, reference["scores"], atol=1e-9)


def test_file_is_validated_once_for_each_content(tmp_path, monkeypatch):
    monkeypatch.setenv("DEHUSK_CACHE", str(tmp_path / "cache"))
    validated = []
    monkeypatch.setattr(isolated_loading, "map_isolated", lambda _, items, **__: validated.extend(items) or [(0, None)])
    for name, tree_count in ("a.txt", 2), ("copy.txt", 2), ("a.txt", 3):
        make_booster("lightgbm", n_estimators=tree_count).fit(X, Y).booster_.save_model(tmp_path / name)
        assert open_model(tmp_path / name).settings["rounds"] == tree_count
    assert [content.count(b"\nTree=") for content in validated] == [2, 3]
