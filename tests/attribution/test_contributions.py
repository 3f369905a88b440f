"""Compare exact and sampled contributions with Shapley values computed by brute force."""

from dataclasses import replace
from itertools import permutations, product
from math import factorial

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy.sparse import csr_matrix
from sklearn import ensemble, tree
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dehusk.attribution import sampled_contributions
from dehusk.attribution.contributions import compute_contributions
from dehusk.data.loading import load
from dehusk.models.supplied.loading import open_model
from dehusk.models.trainers import fit
from dehusk.models.training import TrainingInput
from tests.models.supplied.helpers import build_detector

ROWS, REFERENCE_ROWS = np.arange(20), np.arange(20, 40)


def make_frame(seed=0, n_rows=400):
    """Return flags, float64-only numbers, missing values and a text column, with labels that depend on all of them."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "flag": rng.integers(0, 2, n_rows),
            "size": np.where(rng.random(n_rows) < 0.2, np.nan, rng.normal(size=n_rows)),
            "stamp": 1_700_000_000 + rng.integers(0, 600, n_rows),
            "count": rng.poisson(1, n_rows) - 1,
            "linker": pd.Categorical(rng.choice([None, *(f"v{index}" for index in range(40))], n_rows)),
        }
    )
    signal = frame["size"].fillna(1) * (2 * frame["flag"] - 1) + (frame["stamp"] - 1_700_000_300) / 200
    signal += 2 * (frame["linker"].cat.codes % 3 == 0) + (frame["count"] == 0) - 1
    return frame, (signal + rng.normal(0, 0.3, n_rows) > 0).astype(int).to_numpy()


def score_coalitions(score, table, columns):
    """Return the (pairs,) scores with each subset of `columns` taken from ROWS and the rest from REFERENCE_ROWS."""
    donor, reference = table.take_rows(ROWS), table.take_rows(REFERENCE_ROWS)
    return {
        mask: score(reference.replace_columns(donor, columns[np.array(mask)]), np.arange(len(ROWS)))
        for mask in product([False, True], repeat=len(columns))
    }


def compute_shapley_values(score, table, columns):
    scores, count = score_coalitions(score, table, columns), len(columns)
    values = np.zeros((len(ROWS), count))
    for mask, index in product(scores, range(count)):
        if not mask[index]:
            weight = factorial(sum(mask)) * factorial(count - sum(mask) - 1) / factorial(count)
            values[:, index] += weight * (scores[(*mask[:index], True, *mask[index + 1 :])] - scores[mask])
    return values


def compute_flat_contributions(detector, table, rows=ROWS, reference_rows=REFERENCE_ROWS):
    return compute_contributions(detector, table, rows, reference_rows, np.zeros((1, len(detector.columns)), int), 0)


def assert_exact(detector, table):
    result = compute_flat_contributions(detector, table)
    expected = compute_shapley_values(detector.load_trees().predict_outputs, table, detector.columns)
    assert result.is_exact
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(result.values.toarray(), expected, atol=2e-5)
    np.testing.assert_allclose(result.gaps, expected.sum(axis=1), atol=2e-5)


def make_xgboost(**settings):
    return xgboost.XGBClassifier(n_estimators=8, n_jobs=1, enable_categorical=True, **settings)


def make_lightgbm(**settings):
    return lightgbm.LGBMClassifier(n_estimators=8, n_jobs=1, verbose=-1, min_data_per_group=5, **settings)


# name: (model, the columns that it cannot take)
TREE_MODELS = {
    "xgboost": (make_xgboost(), []),
    "xgboost sentinel": (make_xgboost(missing=-1), []),
    "xgboost two outputs": (make_xgboost(objective="multi:softprob", num_class=2), []),
    "xgboost dart": (make_xgboost(booster="dart", rate_drop=0.4), []),
    "lightgbm": (make_lightgbm(), []),
    "lightgbm zero as missing": (make_lightgbm(zero_as_missing=True), []),
    "lightgbm without missing": (make_lightgbm(use_missing=False), []),
    "lightgbm two outputs": (make_lightgbm(objective="multiclass", num_class=2), []),
    "lightgbm forest": (make_lightgbm(boosting_type="rf", subsample=0.6, subsample_freq=1), []),
    "tree": (tree.DecisionTreeClassifier(random_state=0), ["linker"]),
    "forest": (ensemble.RandomForestClassifier(5, random_state=0), ["linker"]),
    "extra trees": (ensemble.ExtraTreesRegressor(5, random_state=0), ["linker"]),
    "gradient boosting": (ensemble.GradientBoostingClassifier(n_estimators=8), ["linker", "size"]),
    "histogram boosting": (ensemble.HistGradientBoostingClassifier(max_iter=8), ["linker"]),
}


@pytest.mark.filterwarnings("ignore:.*booster=.* is deprecated")
@pytest.mark.parametrize("name", TREE_MODELS)
def test_supplied_tree_contributions_match_brute_force(name):
    frame, labels = make_frame(seed=len(name))
    model, excluded = TREE_MODELS[name]
    model.fit(frame.drop(columns=excluded), labels)
    dataset = load(frame.iloc[:, ::-1].astype({"linker": object}))
    malicious = len(name) % 2 if hasattr(model, "classes_") else None
    assert_exact(build_detector(open_model(model, malicious=malicious), dataset), dataset.table)


def test_sparse_xgboost_contributions_match_brute_force():
    frame, labels = make_frame()
    values = frame.drop(columns="linker").fillna(0).to_numpy(float)
    dataset, model = load(values), make_xgboost().fit(csr_matrix(values), labels)
    assert_exact(build_detector(open_model(model, sparse=True), dataset), dataset.table)


@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "forest"])
def test_trained_tree_contributions_treat_text_levels_as_one_column(name):
    frame, labels = make_frame()
    dataset = load(frame.astype({"linker": object}))
    matrix = dataset.table.build_matrix(dataset.table.build_layout(dataset.inputs))
    trained = fit(name, TrainingInput(matrix, labels, matrix, labels, 0, {"n_estimators": 10}))
    assert_exact(trained.build_detector(dataset.table), dataset.table)


@pytest.mark.parametrize("model", [make_lightgbm(linear_tree=True), make_pipeline(StandardScaler(), make_xgboost())])
def test_unsupported_tree_model_falls_back_to_sampling(model):
    frame, labels = make_frame()
    dataset = load(frame := frame.drop(columns="linker"))
    result = compute_flat_contributions(build_detector(open_model(model.fit(frame, labels)), dataset), dataset.table)
    scores = model.predict_proba(frame)[:, 1]
    assert not result.is_exact
    np.testing.assert_allclose(result.values.toarray().sum(axis=1), scores[ROWS] - scores[REFERENCE_ROWS], atol=1e-6)


def test_inconsistent_trees_fall_back_to_sampling():
    frame, labels = make_frame()
    dataset = load(frame.astype({"linker": object}))
    detector = build_detector(open_model(make_xgboost().fit(frame, labels)), dataset)
    inverted = replace(detector.load_trees(), sign=-1.0)
    assert not compute_flat_contributions(replace(detector, load_trees=lambda: inverted), dataset.table).is_exact


def test_sampled_contributions_converge_to_owen_values(monkeypatch):
    monkeypatch.setattr(sampled_contributions, "MIN_PATHS", 8000)
    monkeypatch.setattr(sampled_contributions, "MAX_SCORED_ROWS", 100_000)
    dataset = load(make_frame()[0].astype({"linker": object}))

    def score_rows(rows):
        return rows["flag"] * rows["size"].fillna(1).clip(-1, 1) * (rows["count"] >= 0) + rows["linker"].isna() - 0.5

    detector, groups = build_detector(open_model(score_rows), dataset), np.array([0, 0, 1, 1, 2])
    scores = score_coalitions(detector.score, dataset.table, detector.columns)
    orders = [order for order in permutations(range(5)) if np.count_nonzero(np.diff(groups[list(order)])) == 2]
    expected = np.zeros((len(ROWS), 5))
    for order, step in product(orders, range(5)):
        before, after = (tuple(index in order[:count] for index in range(5)) for count in (step, step + 1))
        expected[:, order[step]] += (scores[after] - scores[before]) / len(orders)
    result = compute_contributions(detector, dataset.table, ROWS, REFERENCE_ROWS, groups[None], 0)
    np.testing.assert_allclose(result.values.toarray(), expected, atol=0.1)
    assert result.values[:, 2].count_nonzero() == 0


@pytest.fixture(scope="module")
def wide_dataset():
    return load(np.random.default_rng(0).random((400, 500), np.float32))


def compute_wide_contributions(dataset, score):
    """Pair the rows in which column 7 is above 0.5 with the other rows."""
    is_flagged, rng = dataset.to_numpy()[:, 7] > 0.5, np.random.default_rng(0)
    rows, reference_rows = (rng.choice(np.flatnonzero(mask), 200) for mask in (is_flagged, ~is_flagged))
    detector = build_detector(open_model(lambda frame: score(frame.to_numpy(float))), dataset)
    return compute_flat_contributions(detector, dataset.table, rows, reference_rows)


def score_few_columns(values):
    return 4 * values[:, 7] + values[:, 100:112].sum(axis=1) * (values[:, 7] > 0.3)


def test_sampling_within_budget_credits_only_used_columns(wide_dataset, monkeypatch):
    monkeypatch.setattr(sampled_contributions, "MAX_SCORED_ROWS", 6000)
    batch_sizes = []
    result = compute_wide_contributions(wide_dataset, lambda x: batch_sizes.append(len(x)) or score_few_columns(x))
    totals = np.abs(result.values.toarray()).sum(axis=0)
    assert sum(batch_sizes) <= 6000 + 3 * 400
    assert set(np.flatnonzero(totals)) <= {7, *range(100, 112)}
    assert totals.argmax() == result.selection_weights.argmax() == 7
    np.testing.assert_allclose(result.values.toarray().sum(axis=1), result.gaps)


def test_selection_weights_ignore_increasing_transform(wide_dataset, monkeypatch):
    monkeypatch.setattr(sampled_contributions, "MAX_SCORED_ROWS", 6000)
    expected = compute_wide_contributions(wide_dataset, score_few_columns)
    actual = compute_wide_contributions(wide_dataset, lambda values: np.exp(3 * score_few_columns(values)))
    np.testing.assert_array_equal(actual.selection_weights, expected.selection_weights)


@pytest.mark.parametrize("noise", [1e-6, 0.05, 0.3])
def test_noise_is_not_attributed(wide_dataset, noise):
    rng = np.random.default_rng(1)
    result = compute_wide_contributions(wide_dataset, lambda x: 0.8 * (x[:, 7] > 0.5) + rng.normal(0, noise, len(x)))
    shares = result.values.toarray().mean(axis=0) / result.gaps.mean()
    assert shares[7] > 0.95
    assert np.abs(np.delete(shares, 7)).max() < 0.01


def test_pure_noise_has_no_contributions(wide_dataset):
    rng = np.random.default_rng(1)
    assert compute_wide_contributions(wide_dataset, lambda values: rng.random(len(values))).values.count_nonzero() == 0


def test_identical_rows_and_empty_input_give_no_contributions(wide_dataset):
    detector = build_detector(open_model(lambda frame: frame.iloc[:, 0]), wide_dataset)
    for rows in ROWS, ROWS[:0]:
        result = compute_flat_contributions(detector, wide_dataset.table, rows, rows)
        assert (result.values.shape, result.values.count_nonzero()) == ((len(rows), 500), 0)
