import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.core.errors import InputError
from dehusk.models.registry import TRAINERS
from tests.mitigation.tables import FAST_OPTIONS, FEW_TREES, make_confounded_table

PARAMS = {
    "xgboost": FEW_TREES,
    "lightgbm": FEW_TREES,
    "forest": {"n_estimators": 5, "min_samples_leaf": 5},
    "logistic": {},
    "tabnet": {"max_epochs": 1, "n_steps": 1, "n_shared": 1, "n_independent": 0},
}
REQUIRED_MODULES = {"forest": "skops", "logistic": "skops", "tabnet": "torch"}


def make_edge_case_table():
    """Return a sparse table with text, missing values, float64-only numbers and names that need escaping."""
    table, rng = make_confounded_table(), np.random.default_rng(1)

    def draw_correlated_flag(strength):
        return rng.random(len(table)) < np.where(table.label, strength, 1 - strength)

    table["subsystem name"] = np.where(
        draw_correlated_flag(0.7), "gui", rng.choice(["console", "native", "é", None], len(table))
    )
    table["TimeDateStamp"] = 1_600_000_000 + 130 * draw_correlated_flag(0.7) + rng.integers(0, 130, len(table))
    table["SizeOfCode"] = np.where(draw_correlated_flag(0.7), np.nan, rng.integers(0, 3, len(table)))
    table["string_b'<a href=\"x\">[1], {y}:'"] = draw_correlated_flag(0.7).astype(int)
    return table.assign(**{f"imp_rare{n}": (rng.random(len(table)) < 0.03).astype(int) for n in range(20)})


def assert_audit_agrees(data, output_directory, model, result):
    options = {
        "exclude": output_directory / "exclude.txt",
        "allow_pickle": model == "forest",
        "runs": 1,
        **FAST_OPTIONS,
    }
    audit = dehusk.audit(data, str(output_directory / TRAINERS[model].file_name), **options)
    chosen = next(remedy for remedy in result.remedies if remedy.chosen)
    assert {name: estimate.value for name, estimate in audit.summary.errors.items()} == chosen.errors
    assert (audit.runs[0].accuracy, audit.runs[0].auc) == pytest.approx((chosen.accuracy, chosen.auc), abs=1e-4)
    assert audit.summary.reliance == pytest.approx(result.summary.reliance, abs=1e-4)


@pytest.mark.parametrize("model", TRAINERS)
def test_saved_model_reproduces_reported_metrics(tmp_path, model):
    pytest.importorskip(REQUIRED_MODULES.get(model, model))
    data, output_directory = tmp_path / "table.csv", tmp_path / "out"
    make_edge_case_table().to_csv(data, index=False)
    remedy = "combined" if model in ("xgboost", "lightgbm") else "reweight-and-drop"
    result = dehusk.mitigate(
        data, model, mix="9:1:1:9", remedies=remedy, params=PARAMS[model], out=output_directory, **FAST_OPTIONS
    )
    assert result.mitigation.chosen == remedy
    assert_audit_agrees(data, output_directory, model, result)


def test_saved_model_keeps_positional_columns(tmp_path):
    table = make_confounded_table().drop(columns="sha256")
    table.insert(2, "constant", 1)
    table.columns = ["label", "packed", *(f"f{index}" for index in range(table.shape[1] - 2))]
    result = dehusk.mitigate(table, remedies="none", params=FEW_TREES, out=tmp_path, **FAST_OPTIONS)
    assert_audit_agrees(table, tmp_path, "xgboost", result)


def test_serialization_rejects_linear_trees(tmp_path):
    params = FEW_TREES | {"linear_tree": True}
    with pytest.raises(InputError, match="linear_tree"):
        dehusk.mitigate(
            make_confounded_table(), "lightgbm", remedies="none", params=params, out=tmp_path, **FAST_OPTIONS
        )


@pytest.mark.parametrize(
    ("model", "params"),
    [
        ("xgboost", {}),
        ("xgboost", {"num_parallel_tree": 2, "subsample": 0.8, "scale_pos_weight": 2}),
        ("lightgbm", {}),
        ("lightgbm", {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.7, "max_depth": 8}),
        ("forest", {}),
    ],
)
def test_saved_model_scores_identically_in_native_library(tmp_path, model, params):
    library = pytest.importorskip("skops.io" if model == "forest" else model)
    table = make_edge_case_table()
    dehusk.mitigate(table, model, remedies="none", params=PARAMS[model] | params, out=tmp_path, **FAST_OPTIONS)
    test_rows, path = pd.read_csv(tmp_path / "test-rows.csv"), tmp_path / TRAINERS[model].file_name
    kept = set(pd.read_csv(tmp_path / "column-weights.csv").column)
    rows = table.loc[test_rows.row, [name for name in table if name in kept]].astype({"subsystem name": "category"})
    if model == "xgboost":
        scores = library.Booster(model_file=path).inplace_predict(rows, validate_features=False)
    elif model == "lightgbm":
        scores = library.Booster(model_file=path).predict(rows)
    else:
        scores = library.load(path, trusted=library.get_untrusted_types(file=path)).predict_proba(rows)[:, 1]
    assert scores == pytest.approx(test_rows.score, abs=1e-6)
