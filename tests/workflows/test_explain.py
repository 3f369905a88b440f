import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix

import dehusk

METHODS = ["steady", "published"]


@pytest.fixture(scope="module")
def case():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(2000, 3)), rng.random((2000, 80)) < 0.4])
    return X, np.where(X[:, 40] == 1, X[:, 1] > -0.5, X[:, 7] == 1) ^ (rng.random(2000) < 0.03)


@pytest.mark.parametrize("method", METHODS)
def test_tree_finds_causes_and_reports_test_fidelity(case, method):
    X, predictions = case
    tree = dehusk.explain(X, predictions, method=method)
    rows = tree.untouched_rows
    assert tree.importances[[1, 7, 40]].sum() > 0.9
    assert tree.importances.sum() == pytest.approx(1)
    assert tree.fidelity == np.mean(tree.predict(X[rows]) == predictions[rows]) > 0.9


def test_published_method_fits_every_student(case):
    assert dehusk.explain(*case, method="published").report.students == 200


@pytest.mark.parametrize("method", METHODS)
def test_duplicate_rows_do_not_inflate_fidelity(case, method):
    predictions = np.random.default_rng(1).integers(2, size=700)
    tree = dehusk.explain(
        np.repeat(case[0][:700], 3, axis=0), np.repeat(predictions, 3), method=method, sample_fraction=0.5
    )
    assert tree.fidelity < 0.62


@pytest.mark.parametrize("method", METHODS)
def test_report_ignores_thread_count(case, method, monkeypatch):
    reports = []
    for threads in (1, 5):
        monkeypatch.setenv("NUMBA_NUM_THREADS", str(threads))
        reports.append(dehusk.explain(*case, method=method, seed=3).report)
    assert reports[0] == reports[1]


@pytest.mark.parametrize("convert", [pd.DataFrame, csr_matrix, np.asfortranarray, np.ndarray.tolist])
def test_input_types_give_same_tree(case, convert):
    X, predictions = case
    expected, actual = dehusk.explain(X, predictions), dehusk.explain(convert(X), predictions)
    assert actual.importances == pytest.approx(expected.importances)
    assert (actual.predict(convert(X)) == expected.predict(X)).all()


def test_predict_matches_text_columns_by_name():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"size": rng.random(400), "section": rng.choice([".text", "UPX0", ".rsrc"], 400)})
    predictions = np.where(rows.section == "UPX0", "bad", "good")
    tree = dehusk.explain(rows, predictions)
    assert tree.importances.tolist() == [0, 1]
    assert tree.predict(pd.DataFrame({"section": ["new", "UPX0"], "size": [0, 0]})).tolist() == ["good", "bad"]


@pytest.mark.parametrize(
    ("predictions", "options", "message"),
    [
        (np.linspace(0, 1, 2000), {}, "not two"),
        (np.zeros(5), {}, "2,000 rows"),
        (np.full(2000, np.nan), {}, "missing"),
        (np.arange(2000) % 2, {"method": "best"}, "steady or published"),
        (np.arange(2000) % 2, {"sample_fraction": 0}, "above 0"),
    ],
)
def test_invalid_input_raises_descriptive_error(case, predictions, options, message):
    with pytest.raises(dehusk.InputError, match=message):
        dehusk.explain(case[0], predictions, **options)


def test_subtree_raising_removes_correlated_root():
    rng = np.random.default_rng(0)
    causes = rng.random((3000, 3)) < 0.5
    predictions = causes.sum(axis=1) >= 2
    tree = dehusk.explain(np.column_stack([causes, predictions ^ (rng.random(3000) < 0.15)]), predictions)
    assert (tree.importances[3], tree.fidelity, tree.n_leaves) == (0, 1, 6)
    assert sum(tree.report.nodes[0].rows) == tree.report.pool_rows
