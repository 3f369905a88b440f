"""A supplied model on files, through the command: packed pairs, structure ablation, files.csv and `why`."""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import xgboost

from dehusk import wrap
from dehusk.features.ember.columns import list_column_names
from dehusk.pe.synthetic.spec import Signature
from tests.pe.samples import build_sample, read_launcher

SIGNED_FILE_COUNT = 12


def write_packed_pairs(directory, contents):
    if not shutil.which("upx"):
        pytest.skip("upx is not installed")
    (directory / "plain").mkdir()
    for number, content in enumerate(contents):
        (directory / f"plain/my app, {number}.exe").write_bytes(content)
    return wrap(directory / "plain", directory / "wrapped", wrapper="upx").manifest


def score_by_upx_marker(files):
    return [0.9 if b"UPX!" in content else 0.1 for content in files]


def train_stump(column_count, column):
    """Return a model of `column_count` inputs that flags a row in which the input at index `column` is zero."""
    rows, labels = np.zeros((40, column_count)), np.arange(40) % 2
    rows[labels == 0, column] = 1
    return xgboost.train({"objective": "binary:logistic", "max_depth": 1}, xgboost.DMatrix(rows, labels), 5)


def test_packed_pairs_measure_packing_effect_on_byte_model(dehusk, tmp_path):
    contents = [*(read_launcher("t32.exe") + bytes([number]) * 64 for number in range(1, 7)), b"MZ and no more"]
    manifest = write_packed_pairs(tmp_path, contents)
    model = ("--model", f"{__name__}:score_by_upx_marker", "--model-input", "bytes", "--features", "ember3")
    code, _ = dehusk("audit", manifest, *model, "--out", tmp_path / "out", "--runs", 1, "--workers", 1)
    summary = json.loads((tmp_path / "out/result.json").read_text())["summary"]
    assert (code, summary["conclusion"], summary["evidence"], summary["reliance"]) == (0, "artifact", "decisions", None)
    assert (summary["decisions"]["method"], summary["leading_concept"]) == ("occlusion", "packing")
    assert (summary["twins"]["pairs"], summary["twins"]["to_malicious"], summary["twins"]["to_benign"]) == (6, 6, 0)
    assert summary["twins"]["changed"]["low"] == pytest.approx(0.61, abs=0.01)
    assert (summary["parts"]["other overlay"]["files"], summary["parts"]["other overlay"]["to_benign"]) == (12, 0)


def test_signature_ablation_changes_predictions_of_signature_model(dehusk, tmp_path):
    (tmp_path / "files").mkdir()
    for number in range(2 * SIGNED_FILE_COUNT):
        content = build_sample(timestamp=1_600_000_000 + number, signature=Signature() if number % 2 else None)
        (tmp_path / f"files/{number}.exe").write_bytes(content)
    first_sha256 = hashlib.sha256((tmp_path / "files/0.exe").read_bytes()).hexdigest()
    (tmp_path / "trained_on.txt").write_text(first_sha256)
    train_stump(2351, list_column_names(1).index("ember2_general_has_signature")).save_model(tmp_path / "v1.json")
    options = ("--model", tmp_path / "v1.json", "--exclude", tmp_path / "trained_on.txt", "--runs", 1, "--workers", 1)

    assert dehusk("audit", tmp_path / "files", *options, "--out", tmp_path / "out")[0] == 0
    summary = json.loads((tmp_path / "out/result.json").read_text())["summary"]
    changed = {part: (effect["files"], effect["to_malicious"]) for part, effect in summary["parts"].items()}
    others = dict.fromkeys(("Rich header", "version resource", "timestamps"), (2 * SIGNED_FILE_COUNT - 1, 0))
    assert changed == {"signature": (SIGNED_FILE_COUNT, SIGNED_FILE_COUNT), **others}
    rows = pd.read_csv(tmp_path / "out/files.csv").set_index("file")
    assert rows["flagged"].to_dict() == {f"{number}.exe": number % 2 == 0 for number in range(2 * SIGNED_FILE_COUNT)}
    assert set(zip(rows["flagged"], rows["leading_concepts"], strict=True)) == {
        (True, "no signature"),
        (False, "certificate"),
    }
    assert rows[rows["trained_on"]]["sha256"].tolist() == [first_sha256]


def test_why_contributions_sum_to_ember_score(dehusk, shared, tmp_path):
    write_packed_pairs(tmp_path, [read_launcher("t32.exe")])
    model = shared / "data/ember2024/EMBER2024_all.model"
    code, printed = dehusk("why", next((tmp_path / "wrapped/upx").iterdir()), "--model", model, "--json")
    attribution = json.loads(printed)
    assert (code, attribution["flagged"], attribution["packer"], attribution["feature_set"]) == (
        0,
        True,
        "UPX",
        "ember3",
    )
    listed = sum(feature["contribution"] for feature in attribution["features"]) + attribution["others"]
    for total in (listed, sum(attribution["concepts"].values())):
        assert 1 / (1 + np.exp(-attribution["base"] - total)) == pytest.approx(attribution["score"], abs=1e-9)
    assert attribution["concepts"]["packing"] > 0


def test_why_prints_bytes_of_packware_feature(dehusk, tmp_path):
    rows = pd.DataFrame({"string_b'QQSV'": np.arange(40) % 2, "imp_sleep": 0})
    booster = xgboost.train({"objective": "binary:logistic"}, xgboost.DMatrix(rows, np.arange(40) % 2), 5)
    booster.save_model(tmp_path / "model.ubj")
    (tmp_path / "a.exe").write_bytes(build_sample())
    code, printed = dehusk("why", tmp_path / "a.exe", "--model", tmp_path / "model.ubj")
    score = booster.inplace_predict(np.array([[1, 1]]))[0]
    assert (code, "a.exe is flagged" in printed, "51 51 53 56" in printed) == (0, True, True)
    assert f"{score:.4f}  score" in printed


@pytest.mark.parametrize(
    ("content", "model", "message"),
    [
        (b"not a program", "tests.planted:score_by_certificate", "Pass one PE file"),
        (build_sample(), "tests.planted:score_by_certificate", "does not say which columns"),
    ],
    ids=["file", "model"],
)
def test_why_rejects_unsupported_input(dehusk, tmp_path, content, model, message):
    (tmp_path / "a.exe").write_bytes(content)
    code, printed = dehusk("why", tmp_path / "a.exe", "--model", model)
    assert (code, message in printed) == (2, True)
