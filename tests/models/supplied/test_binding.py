from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.tree import DecisionTreeClassifier

from dehusk.core.errors import InputError
from dehusk.core.table import Column, Table
from dehusk.data.loading import load
from dehusk.models.supplied import batching, precomputed
from dehusk.models.supplied.loading import open_model
from dehusk.models.supplied.precomputed import build_bytes_detector, build_scores_detector
from tests.models.supplied.helpers import build_detector, make_rows, score_dataset

X, Y = make_rows()
HASHES = [f"{row:064x}" for row in range(len(Y))]


def fit_tree(inputs, labels=Y):
    return DecisionTreeClassifier(max_depth=4, random_state=0).fit(inputs, labels)


def test_function_receives_copies_in_bounded_batches(monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_BYTES", 4800)
    table = X.assign(sha256=HASHES, label=Y, group=Y // 2, packed=X["flag"], junk=1.5)
    dataset, received = load(table, drop="junk"), []

    def score_and_overwrite(frame):
        received.append(frame.copy())
        frame.iloc[:, 0] = 0.25
        return frame.iloc[:, 0]

    detector = build_detector(open_model(score_and_overwrite), dataset)
    received.clear()
    detector.score(dataset.table, np.arange(len(Y)))
    assert max(map(len, received)) == 100
    expected = table.drop(columns=["label", "group", "junk"]).astype({"sha256": object})
    pd.testing.assert_frame_equal(pd.concat(received, ignore_index=True).astype({"sha256": object}), expected)
    assert detector.columns.tolist() == [0, 1, 2, 3, 4, 7]


@pytest.mark.parametrize("convert", [pd.DataFrame, np.asarray])
def test_model_receives_leaking_training_column(convert):
    leaky = X.assign(positives=Y * 40)
    dataset = load(leaky.assign(sha256=HASHES, label=Y))
    assert "positives" in dataset.left_out
    detector = build_detector(open_model(fit_tree(convert(leaky))), dataset)
    assert detector.columns.tolist() == [0, 1, 2, 3, 4]
    assert detector.score(dataset.table, np.arange(len(Y))).tolist() == Y.tolist()


def test_positional_match_rejects_ambiguous_width():
    table = X.assign(kind=np.where(X["flag"], "a", "b"), positives=Y * 40, label=Y)
    with pytest.raises(InputError, match="differ in 'kind', 'positives'"):
        score_dataset(fit_tree(X.assign(extra=0).to_numpy()), table)


def test_mismatch_error_names_model_and_table_columns():
    with pytest.raises(InputError, match=r"lacks 1 of them: 'flag'.*does not know: 'Flag'"):
        score_dataset(fit_tree(X), X.rename(columns={"flag": "Flag"}))
    with pytest.raises(InputError, match=r"takes 3 columns.*has 4 columns"):
        score_dataset(fit_tree(X.to_numpy()[:, :3]), X)
    with pytest.raises(InputError, match=r"2,381 columns \(EMBER v2\).*2,568 columns \(EMBER v3\)"):
        score_dataset(fit_tree(pd.DataFrame(np.eye(2, 2381)).add_prefix("f"), [0, 1]), np.eye(2, 2568))


def test_numbered_names_match_by_position_unless_table_has_them():
    numbered = X.set_axis(["f0", "f1", "f2", "f3"], axis=1)
    model = fit_tree(numbered)
    assert open_model(model).feature_names is None
    for table in X, numbered.iloc[:, ::-1]:
        np.testing.assert_array_equal(score_dataset(model, table), model.predict_proba(numbered)[:, 1])


def test_ember_columns_match_by_original_and_canonical_name():
    frame = pd.DataFrame(np.random.default_rng(0).random((30, 2381), "float32")).add_prefix("F")
    dataset = load(frame)
    assert dataset.feature_names[0].startswith("ember")
    for inputs in frame[["F9", "F2"]], dataset.to_pandas().iloc[:, [9, 2]]:
        assert build_detector(open_model(fit_tree(inputs, Y[:30])), dataset).columns.tolist() == [2, 9]
    np.testing.assert_array_equal(score_dataset(lambda batch: batch["F9"], dataset), frame["F9"])


def test_importances_list_only_used_columns():
    inputs = X.assign(constant=1.5)
    booster = lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(inputs, Y), 5)
    detector = build_detector(open_model(booster), load(inputs))
    assert (len(detector.columns), set(detector.importances)) == (5, set(X))
    assert sum(detector.importances.values()) == pytest.approx(1)


def test_batcher_copies_row_major_block():
    values = X.to_numpy("float32").copy(order="C")
    values.flags.writeable = False
    table = Table(
        [Column(name, "float32", position, "float32") for position, name in enumerate(X)], {"float32": values.T}, len(Y)
    )
    dataset, rows = load(replace(load(X).source, table=table)), np.array([7, 3, 3, 399])
    for kept in [0, 1, 2, 3], [0, 2]:
        model, narrowed = fit_tree(values[:, kept]), load(dataset, drop=list(X.columns.delete(kept)))
        actual = build_detector(open_model(model), narrowed).score(table, rows)
        np.testing.assert_array_equal(actual, model.predict_proba(values[rows][:, kept])[:, 1])


@pytest.mark.parametrize("class_names", [("benign", "malware"), ("goodware", "evil"), ("safe", "bad"), (False, True)])
def test_binding_finds_malicious_class_in_any_order(class_names):
    labels = np.array(class_names)[Y]
    dataset = load(X.assign(label=labels), malicious=str(class_names[1]))
    for model in fit_tree(X, labels), RidgeClassifier().fit(X, labels):
        detector = build_detector(open_model(model), dataset)
        flags = detector.score(dataset.table, np.arange(len(Y))) >= detector.threshold
        assert (flags == Y).mean() > 0.75


@pytest.mark.parametrize(("class_names", "label"), [(("x", "y"), "label"), ((-1, 1), "label"), ((1, 0), "legitimate")])
def test_ambiguous_class_requires_malicious_option(class_names, label):
    model, table = fit_tree(X, np.array(class_names)[Y]), X.assign(**{label: Y if label == "label" else 1 - Y})
    with pytest.raises(InputError, match="--model-malicious"):
        score_dataset(model, table)
    assert ((score_dataset(model, table, malicious=class_names[1]) >= 0.5) == Y).mean() > 0.75


@pytest.mark.parametrize(
    ("make_output", "scale"),
    [
        (lambda v: v, "margin"),
        (lambda v: v > 0, "decision"),
        (lambda v: (1 / (1 + np.exp(-v))).tolist(), "probability"),
        (lambda v: np.column_stack([1 / (1 + np.exp(v)), 1 / (1 + np.exp(-v))]), "probability"),
        (lambda v: np.column_stack([5 - v, 5 + v]), "margin"),
        (lambda v: v[:, None], "margin"),
    ],
)
def test_output_scales_give_same_predictions(make_output, scale):
    dataset = load(X)
    detector = build_detector(open_model(lambda frame: make_output(frame["file size"].to_numpy())), dataset)
    assert detector.settings["scale"] == scale
    for rows in np.arange(len(Y)), np.array([5]), np.array([5, 6]):
        flags = detector.score(dataset.table, rows) >= detector.threshold
        np.testing.assert_array_equal(flags, X["file size"][rows] > 0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda frame: frame["absent"], "KeyError: 'absent'"),
        (lambda frame: None, "returned None"),
        (lambda frame: [0.5], r"400 rows and returned the shape \(1,\)"),
        (lambda frame: np.where(frame.index == 6, np.nan, 0.5), "NaN or infinity for 1 of 400 rows, first for row 7"),
        (lambda frame: ["yes"] * len(frame), "other than numbers"),
    ],
)
def test_faulty_function_raises_input_error(function, message):
    with pytest.raises(InputError, match=message):
        score_dataset(function, X)


def test_scores_detector_reads_score_column():
    dataset = load(X.assign(score=np.linspace(-1, 1, len(Y)), incomplete=np.where(Y, 0.5, np.nan)))
    detector = build_scores_detector(dataset, "score")
    assert (detector.can_rescore, detector.threshold) == (False, 0)
    assert detector.score(dataset.table, np.array([399, 0])).tolist() == [1, -1]
    assert dataset.table.column_index["score"] not in detector.columns
    with pytest.raises(InputError, match="no score in"):
        build_scores_detector(dataset, "incomplete")


def test_bytes_detector_scores_files_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(precomputed, "MAX_BATCH_BYTES", 5)
    paths, sizes = [tmp_path / str(size) for size in range(6)], []
    for size, path in enumerate(paths):
        path.write_bytes(b"x" * size)
    model = open_model(lambda files: sizes.append(len(files)) or [file.count(b"x") / 10 for file in files])
    dataset = load(X[:6])
    detector = build_bytes_detector(model, paths, dataset)
    assert detector.score(dataset.table, np.array([5, 2])).tolist() == [0.5, 0.2]
    assert (sizes, detector.can_rescore) == ([4, 2], False)
    with pytest.raises(InputError, match="6 rows have 5"):
        build_bytes_detector(model, [None, *paths[1:]], dataset)
