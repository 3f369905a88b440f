import json

import numpy as np
import pandas as pd
import pytest
import xgboost

import dehusk
from dehusk.core.errors import InputError
from dehusk.mitigation.strategies import STRATEGIES
from dehusk.workflows.result import Result
from tests.mitigation.tables import ENTROPY, FAST_OPTIONS, FEW_TREES, IMPORTS, index_mitigations, make_confounded_table

TABLE = make_confounded_table()
SKEWED_MIX = "9:1:1:9"


def run_mitigate(table=TABLE, **options):
    return dehusk.mitigate(table, **{"params": FEW_TREES, **FAST_OPTIONS, **options})


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    out = tmp_path_factory.mktemp("mitigated")
    run_mitigate(mix=SKEWED_MIX, out=out)
    return out


@pytest.fixture(scope="module")
def result(output_directory):
    return Result.read(output_directory)


def test_selected_mitigation_reduces_worst_error_and_packing_reliance(result):
    (chosen,) = [mitigation for mitigation in result.remedies if mitigation.chosen]
    baseline = result.remedies[0]
    assert baseline.name == "none" and baseline.worst_category in ("PB", "UM")
    assert chosen.worst_error.value < 2 / 3 * baseline.worst_error.value
    assert chosen.mean_accuracy > baseline.mean_accuracy
    assert baseline.reliance["packing"] > 0.5 > chosen.reliance["packing"]
    assert f"{chosen.worst_error.value:.1%}" in result.mitigation.sentence
    assert {name: rate.value for name, rate in result.summary.errors.items()} == pytest.approx(chosen.errors)


def test_headline_states_each_category_that_gets_worse(result):
    baseline, chosen = result.remedies[0], index_mitigations(result)[result.mitigation.chosen]
    worse = [name for name in baseline.errors if chosen.errors[name] > baseline.errors[name]]
    assert worse and result.mitigation.cost in result.mitigation.sentence
    assert all(f"{baseline.errors[name]:.1%} to {chosen.errors[name]:.1%}" in result.mitigation.cost for name in worse)


def test_mitigation_reduces_decision_share_of_packing(result):
    baseline, chosen = result.remedies[0], index_mitigations(result)[result.mitigation.chosen]
    assert baseline.decisions.concepts["packing"].low > chosen.decisions.concepts["packing"].high
    assert chosen.decisions == result.summary.decisions


def test_early_stopping_keeps_selection_and_test_metrics(result, monkeypatch):
    monkeypatch.setattr("dehusk.mitigation.selection.INTERIM_FOLD_COUNTS", ())
    monkeypatch.setattr("dehusk.mitigation.cross_validation.MAX_CONCURRENT_CELLS", 0)
    exhaustive = run_mitigate(mix=SKEWED_MIX)
    assert any(mitigation.validation is None for mitigation in result.remedies)
    assert all(mitigation.validation for mitigation in exhaustive.remedies)
    assert exhaustive.mitigation.chosen == result.mitigation.chosen
    assert [mitigation.errors for mitigation in exhaustive.remedies] == [
        mitigation.errors for mitigation in result.remedies
    ]


def test_skipped_mitigations_and_shifts_have_reasons(result):
    assert result.mitigation.not_tried.keys() == {
        *("group-robust", "static-only"),
        *("twins", "later dates", "unseen packer"),
    }
    assert index_mitigations(result).keys() == {"none", *STRATEGIES} - result.mitigation.not_tried.keys()


def test_dropped_concepts_have_zero_reliance(result):
    mitigations, (first, second, *_) = index_mitigations(result), result.mitigation.loop
    assert mitigations["drop-packing"].reliance["packing"] == 0
    assert mitigations["drop-artifacts"].artifact_reliance.value == 0
    assert mitigations["swap-artifacts"].artifact_reliance.value < mitigations["none"].artifact_reliance.value
    assert (first.dropped, first.turns_to, second.dropped, second.turns_to) == (None, "packing", "packing", "api")


def test_metrics_match_exported_scores_of_held_out_rows(output_directory, result):
    training_rows, test_rows = (pd.read_csv(output_directory / name) for name in ("row-weights.csv", "test-rows.csv"))
    assert not set(training_rows.row) & set(test_rows.row)
    assert training_rows.category.value_counts().to_dict() == pytest.approx(
        {"UB": 320, "PB": 36, "UM": 36, "PM": 320}, abs=1
    )
    assert list(test_rows.id) == list(TABLE.sha256[test_rows.row])
    is_error = (test_rows.score >= 0.5) != TABLE.label[test_rows.row].to_numpy()
    assert is_error.groupby(test_rows.category).mean().to_dict() == pytest.approx(
        index_mitigations(result)[result.mitigation.chosen].errors
    )


def test_selection_ignores_rows_outside_cohort(output_directory, result):
    training_rows = pd.read_csv(output_directory / "row-weights.csv").row
    altered, other_rows = TABLE.copy(), TABLE.index.difference(training_rows)
    altered.loc[other_rows, IMPORTS] = 1 - altered.loc[other_rows, IMPORTS]
    altered_result = run_mitigate(altered, mix=SKEWED_MIX)
    assert altered_result.mitigation.chosen == result.mitigation.chosen
    assert [mitigation.validation for mitigation in altered_result.remedies] == [
        mitigation.validation for mitigation in result.remedies
    ]
    assert altered_result.remedies[0].errors != result.remedies[0].errors


@pytest.mark.parametrize("strategy_name", ["reweight-and-drop", "offset-packing"])
def test_exported_weights_reproduce_model_in_xgboost(tmp_path, strategy_name):
    result = run_mitigate(mix=SKEWED_MIX, remedies=strategy_name, out=tmp_path)
    assert result.mitigation.chosen == strategy_name
    rows, columns, dropped, test_rows = (
        pd.read_csv(tmp_path / f"{name}.csv")
        for name in ("row-weights", "column-weights", "dropped-columns", "test-rows")
    )
    assert dropped.to_numpy().tolist() == [[ENTROPY, "packing"]] * (strategy_name == "reweight-and-drop")
    params = {
        key: result.runs[0].settings[key] for key in (*FEW_TREES, "colsample_bynode") if key in result.runs[0].settings
    }
    model = xgboost.XGBClassifier(**params, base_score=0.5, random_state=result.runs[0].settings["seed"])
    model.fit(
        TABLE.loc[rows.row, columns.column], TABLE.label[rows.row], sample_weight=rows.weight, base_margin=rows.offset
    )
    assert model.predict_proba(TABLE.loc[test_rows.row, columns.column])[:, 1] == pytest.approx(
        test_rows.score, abs=1e-5
    )


def test_saved_model_uses_user_parameters(output_directory):
    trees = xgboost.Booster(model_file=output_directory / "model.ubj").get_dump()
    assert len(trees) == FEW_TREES["n_estimators"]
    assert max(line.count("\t") for tree in trees for line in tree.splitlines()) == FEW_TREES["max_depth"]


def test_baseline_selection_reports_missing_category():
    result = run_mitigate(mix="1:1:0:1", remedies=["combined", "drop-artifacts"], table=TABLE.drop(columns=IMPORTS[1:]))
    assert [mitigation.name for mitigation in result.remedies if mitigation.chosen] == ["none"]
    assert result.mitigation.sentence.startswith("No mitigation helps")
    assert "no unpacked malicious rows (UM)" in result.mitigation.missing_data[0]


def test_inapplicable_mitigation_is_reported_as_untried():
    assert run_mitigate(remedies="group-robust").mitigation.sentence.startswith("No mitigation could be tried")


def test_selection_rejects_chance_level_model():
    noise = TABLE[["label", "packed", ENTROPY]].assign(CheckSum=np.random.default_rng(0).random(len(TABLE)))
    result = run_mitigate(noise, mix=SKEWED_MIX, remedies=["combined", "reweight-and-drop"])
    assert index_mitigations(result)["reweight-and-drop"].worst_error.value < result.remedies[0].worst_error.value
    assert result.mitigation.chosen == "none"
    assert "No column is known to describe behaviour" in " ".join(result.mitigation.missing_data)


def test_selection_keeps_error_free_baseline():
    result = run_mitigate(
        TABLE.assign(**{IMPORTS[0]: TABLE.label}), mix=SKEWED_MIX, remedies="combined", keep=IMPORTS[0]
    )
    assert (result.mitigation.chosen, result.remedies[0].worst_error.value) == ("none", 0)


def test_categories_default_to_classes_without_packing_labels():
    result = run_mitigate(TABLE.drop(columns="packed"), remedies=["combined", "drop-packing"])
    assert result.remedies[0].errors["PB"] is None and result.remedies[0].worst_category in ("B", "M")
    assert "combined" in result.mitigation.not_tried
    assert "--packed" in result.mitigation.missing_data[0]


def test_detection_rate_requires_enough_benign_rows():
    baseline = run_mitigate(make_confounded_table(800), remedies="none").remedies[0]
    assert 0.2 < baseline.detection["1%"].value < 0.8
    assert baseline.detection["0.1%"] is None and "3,000 benign" in baseline.undefined["detection at 0.1%"]


def test_static_only_matches_baseline_without_dynamic_columns(tmp_path):
    reports = tmp_path / "caps.jsonl"
    with reports.open("w") as lines:
        for row in TABLE.itertuples():
            names = ["Read file", *["Log keystrokes"] * (row.label and row.Index % 10 > 0)]
            caps = [{"Capability": name, "Namespace": "collection"} for name in names]
            print(json.dumps({"sha256": row.sha256, "caps": caps}), file=lines)
    result = run_mitigate(capa=reports, remedies="static-only")
    static = index_mitigations(result)[result.mitigation.static_only]
    assert static.errors == run_mitigate(remedies="none").remedies[0].errors
    assert result.remedies[0].accuracy > static.accuracy + 0.05


def test_logistic_model_trains_on_flags_only():
    dropped = run_mitigate(model="logistic", params={}, remedies="drop-artifacts").remedies[1]
    assert dropped.dropped_columns == 3 and dropped.accuracy > 0.75


def test_tabnet_supports_group_robust_mitigation():
    pytest.importorskip("torch")
    params = {"max_epochs": 2, "n_steps": 1, "n_shared": 1, "n_independent": 0, "group_step": 0.2}
    result = run_mitigate(
        model="tabnet", mix=SKEWED_MIX, split="random", params=params, remedies=["group-robust", "combined"]
    )
    baseline, robust = result.remedies
    assert robust.chosen and robust.worst_error.value < 2 / 3 * baseline.worst_error.value
    assert result.runs[0].settings["groups"] == 4
    assert result.mitigation.not_tried["combined"] == "It is for XGBoost and LightGBM."


def test_redaction_removes_hashes_from_all_files(tmp_path):
    run_mitigate(remedies="none", redact=True, out=tmp_path)
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(digest.encode() in written for digest in TABLE.sha256[:50])


def test_export_does_not_overwrite_user_model(tmp_path):
    (tmp_path / "model.ubj").write_text("user model")
    with pytest.raises(InputError, match="not written by dehusk"):
        run_mitigate(out=tmp_path)
    assert (tmp_path / "model.ubj").read_text() == "user model"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "absent.ubj"}, "neither a file"),
        ({"model": xgboost.XGBClassifier()}, "fit"),
        ({"model": lambda rows: rows[ENTROPY]}, "cannot be repaired"),
        ({"threshold": 0.9}, "applies to a supplied model"),
        ({"remedies": "invalid"}, "--remedy 'invalid' is unknown"),
        ({"mix": "9:1:1"}, "four ratios"),
        ({"mix": "1:1:0:0"}, "too few for both classes"),
        ({"rows": 3}, "too few for both classes"),
        ({"rows": 10**6}, "can supply 1,280"),
        ({"params": {"depht": 3}}, "does not recognise"),
        ({"params": {"max_depth": "deep"}}, "rejects"),
        ({"params": {"objective": "binary:logitraw"}}, "does not output a probability"),
        ({"params": {"screen": -1}}, "screen is -1"),
        ({"split": "time"}, "needs a column of dates"),
        ({"runs": 3}, "no option 'runs'"),
        ({"table": TABLE[TABLE.label == 1]}, "one class"),
        ({"table": TABLE.drop(columns="packed"), "mix": SKEWED_MIX}, "--packed"),
    ],
)
def test_invalid_option_raises_descriptive_error(options, message):
    with pytest.raises(InputError, match=message):
        run_mitigate(**options)


def test_small_cohort_keeps_baseline():
    result = run_mitigate(rows=24)
    assert result.mitigation.chosen == "none"
    assert "more packed benign files (PB): 6 training rows" in " ".join(result.mitigation.missing_data)
