import hashlib

import pandas as pd
import pytest

import dehusk
from tests.planted import make_planted_table, score_by_certificate

TABLE = make_planted_table(400)
OPTIONS = {"ablations": 0, "swaps": False, "params": {"n_estimators": 5}}


def test_saved_run_reproduces_its_test_metrics(tmp_path):
    result = dehusk.audit(TABLE, runs=2, save_models=True, out=tmp_path, **OPTIONS)
    run, directory = result.runs[1], tmp_path / "models/run-2"
    split = pd.read_csv(directory / "split.csv")
    assert split.split.value_counts().to_dict() == run.split
    assert split.score.notna().tolist() == (split.split == "test").tolist()

    path = directory / "model.ubj"
    repeated = dehusk.audit(TABLE, path, exclude=directory / "exclude.txt", runs=1, swaps=False, missing=float("nan"))
    assert repeated.runs[0].confusion == run.confusion
    assert repeated.runs[0].settings["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()

    repeated.save(tmp_path)
    assert not path.exists()
    assert dehusk.Result.read(tmp_path).runs[0].settings["missing"] == "nan"


def test_redaction_omits_ids_and_models_with_sample_text(tmp_path):
    result = dehusk.audit(TABLE, runs=1, save_models=True, redact=True, out=tmp_path, **OPTIONS)
    assert {path.name for path in (tmp_path / "models/run-1").iterdir()} == {"split.csv", "exclude.txt"}
    assert pd.read_csv(tmp_path / "models/run-1/split.csv").id.isna().all()
    assert "No model was saved" in result.summary.alerts[-1]


def test_save_models_requires_output_directory_and_trained_model(tmp_path):
    for options in {}, {"model": score_by_certificate, "out": tmp_path}:
        with pytest.raises(dehusk.InputError, match="--save-models needs"):
            dehusk.audit(TABLE, save_models=True, **options)
