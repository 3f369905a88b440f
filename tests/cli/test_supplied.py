"""Audits of a user's own model on a table, through the command."""

import json
import sys

import lightgbm
import numpy as np
import pytest
import xgboost

from tests.planted import CAPABILITIES, CERTIFICATE, make_planted_table, score_by_capabilities

FUNCTION = ("--model", "tests.planted:score_by_capabilities")
TABLE = make_planted_table(600)


@pytest.fixture
def audit(dehusk, tmp_path):
    def run_audit(table, *options):
        table.to_csv(tmp_path / "table.csv", index=False)
        code, printed = dehusk("audit", tmp_path / "table.csv", "--out", tmp_path / "out", "--runs", 1, *options)
        stored = tmp_path / "out/result.json"
        return code, " ".join(printed.split()), json.loads(stored.read_text()) if code != 2 else None

    return run_audit


def score_with_weak_leak(rows):
    return 0.99 * score_by_capabilities(rows) + 0.01 * (rows["vt_detections"] > 5)


def test_brazilian_model_requires_its_scaler(dehusk, shared, manual_script, tmp_path, monkeypatch):
    directory = shared / "data/brazilian"
    (tmp_path / "brazilian_wrapper.py").write_text(manual_script("def score(rows)"))
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    options = ("audit", "test_set.csv", "--out", tmp_path / "out", "--runs", 1, "--model")

    assert dehusk(*options, "brazilian_wrapper:score")[0] == 0
    assert json.loads((tmp_path / "out/result.json").read_text())["runs"][0]["confusion"] == [[4145, 79], [50, 5763]]
    code, printed = dehusk(*options, "xgboost.json")
    assert (code, "Suspect the input" in printed) == (3, True)


def test_score_column_is_explained_by_surrogate_and_excluded_from_inputs(audit):
    code, printed, result = audit(TABLE.assign(risk=100 * score_by_capabilities(TABLE)), "--scores", "risk")
    assert (code, "Give --threshold or --fpr" in printed) == (3, True)

    code, _, result = audit(
        TABLE.assign(risk=100 * score_by_capabilities(TABLE)), "--scores", "risk", "--threshold", 50
    )
    summary = result["summary"]
    assert (code, summary["conclusion"], summary["basis"], summary["reliance"]) == (0, "behaviour", "surrogate", None)
    assert {entry["feature"] for entry in result["findings"]} == set(CAPABILITIES)
    assert (summary["operating_point"]["origin"], summary["alerts"]) == ("given", [])


@pytest.mark.parametrize("round_scores", [lambda scores: scores.round(3), lambda scores: (scores >= 0.5).astype(int)])
def test_model_must_reproduce_supplied_scores(audit, round_scores):
    table = TABLE.assign(risk=round_scores(score_by_capabilities(TABLE)))
    assert audit(table, *FUNCTION, "--scores", "risk")[0] == 0

    table.loc[7, "risk"] = 1 - table.loc[7, "risk"]
    code, printed, result = audit(table, *FUNCTION, "--scores", "risk")
    assert (code, result["summary"]["conclusion"]) == (3, "undecided")
    assert "does not reproduce the supplied scores: 1 of 600 rows differ" in printed


def test_fpr_calibration_excludes_its_rows_from_testing(audit):
    code, _, result = audit(TABLE, *FUNCTION, "--fpr", 0.05)
    point, (benign, malicious) = result["summary"]["operating_point"], result["runs"][0]["confusion"]
    assert (code, point["origin"]) == (0, "false-positive rate")
    assert point["threshold"] == pytest.approx(1 / (1 + np.exp(-1)))  # just above two capabilities
    assert sum(malicious) == TABLE["label"].sum()
    assert sum(benign) == pytest.approx((TABLE["label"] == 0).sum() / 2, abs=2)
    assert audit(TABLE, *FUNCTION, "--fpr", 0.001)[0] == 2
    assert audit(TABLE, *FUNCTION, "--fpr", 0.05, "--threshold", 0.5)[0] == 2


@pytest.mark.parametrize("kept", ["benign", "unlabelled"])
def test_audit_accepts_one_class_or_no_labels(audit, kept):
    table = TABLE[TABLE["label"] == 0] if kept == "benign" else TABLE.drop(columns="label")
    code, _, result = audit(table, *FUNCTION)
    errors = result["summary"]["errors"].values()
    assert (code, result["summary"]["conclusion"], result["runs"][0]["f1"]) == (0, "behaviour", None)
    assert sum(entry["value"] * entry["rows"] for entry in errors) == pytest.approx(
        (score_by_capabilities(table) > 0.5).sum()
    )


def test_weakly_used_leak_ranks_first_and_unused_leak_is_omitted(audit):
    table = TABLE.assign(vt_detections=30 * TABLE["label"], sha256=[f"{row:064x}" for row in range(len(TABLE))])
    _, printed, result = audit(table, "--model", f"{__name__}:score_with_weak_leak")
    leaks = [entry["feature"] for entry in result["findings"] if entry["verdict"] == "leak"]
    assert (result["findings"][0]["feature"], leaks) == ("vt_detections", ["vt_detections"])
    assert "The model reads vt_detections, a leak" in printed


def test_unused_leak_correlated_with_predictions_is_omitted(audit):
    _, _, result = audit(TABLE.assign(vt_detections=30 * (score_by_capabilities(TABLE) >= 0.5)), *FUNCTION)
    assert {entry["feature"] for entry in result["findings"]} == set(CAPABILITIES)
    assert ("leak" in result["summary"]["offered"], result["summary"]["alerts"]) == (False, [])


def test_audit_reads_crlf_lightgbm_file_and_reports_leak(audit, tmp_path):
    table = TABLE.assign(vt_detections=30 * TABLE["label"])
    rows = lightgbm.Dataset(table[[*CAPABILITIES, "vt_detections"]], table["label"])
    booster = lightgbm.train({"objective": "binary", "verbose": -1, "num_threads": 1}, rows, 10)
    (tmp_path / "model.txt").write_bytes(booster.model_to_string().replace("\n", "\r\n").encode())
    code, _, result = audit(table, "--model", tmp_path / "model.txt")
    assert (code, result["summary"]["conclusion"], result["findings"][0]["feature"]) == (0, "leak", "vt_detections")

    code, printed, _ = audit(TABLE, "--model", tmp_path / "model.txt")
    assert (code, "lacks 1 of them: 'vt_detections'" in printed, CERTIFICATE[0][:9] in printed) == (2, True, True)


def test_ember_version_mismatch_names_both_versions(dehusk, tmp_path):
    rng = np.random.default_rng(0)
    xgboost.train({}, xgboost.DMatrix(rng.random((20, 2568)), np.arange(20) % 2), 1).save_model(tmp_path / "v3.json")
    np.savez(tmp_path / "v2.npz", X=rng.random((20, 2381), np.float32), y=np.arange(20) % 2)
    code, printed = dehusk("audit", tmp_path / "v2.npz", "--model", tmp_path / "v3.json", "--out", tmp_path / "out")
    assert (code, "2,568 columns (EMBER v3)" in printed, "2,381 columns (EMBER v2)" in printed) == (2, True, True)


def test_label_class_and_model_class_are_independent(audit, tmp_path):
    inputs, path = TABLE[list(CAPABILITIES)], tmp_path / "inverted.json"
    is_benign = np.asarray(score_by_capabilities(TABLE) < 0.5).astype(int)
    xgboost.XGBClassifier(n_estimators=20).fit(inputs, is_benign).save_model(path)
    table = TABLE.assign(label=np.where(is_benign, "keep", "block"))

    code, _, result = audit(table, "--model", path, "--malicious", "block", "--model-malicious", 0)
    assert (code, result["runs"][0]["settings"]["malicious_class"]) == (0, "0")
    assert result["runs"][0]["accuracy"] > 0.95
