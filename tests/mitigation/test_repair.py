import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

import dehusk
from dehusk.core.errors import InputError
from dehusk.mitigation.repair_methods import choose_wrapper_thresholds, recentre_scores
from dehusk.mitigation.wrapper_strata import Wrappers
from tests.mitigation.tables import ENTROPY, FAST_OPTIONS, IMPORTS, index_mitigations, make_confounded_table

COLUMNS = [ENTROPY, "MajorLinkerVersion", "subsystem", *IMPORTS]
OPTIONS = FAST_OPTIONS | {"params": {"n_estimators": 60, "learning_rate": 0.3}}


def make_table(seed):
    table = make_confounded_table(150, seed)
    is_console = np.random.default_rng(seed + 100).random(len(table)) < np.where(table.label, 0.8, 0.2)
    return table.assign(subsystem=pd.Categorical(np.where(is_console, "console", "gui"), ["gui", "native", "console"]))


TABLE = make_table(1)


def train_biased_model(library, **params):
    """Return a model trained on unpacked benign and packed malicious rows, with a few of the other categories."""
    table = make_table(0)
    table = table[(table.label == table.packed) | (table.index % 40 == 0)]
    if library == "lightgbm":
        return lightgbm.LGBMClassifier(n_estimators=30, verbose=-1, **params).fit(table[COLUMNS], table.label)
    return xgboost.XGBClassifier(n_estimators=30, enable_categorical=True, **params).fit(table[COLUMNS], table.label)


def score_with_library(path, table):
    if path.suffix == ".txt":
        return lightgbm.Booster(model_file=path).predict(table[COLUMNS])
    classifier = xgboost.XGBClassifier(enable_categorical=True)
    classifier.load_model(path)
    return classifier.predict_proba(table[COLUMNS])[:, 1]


@pytest.mark.parametrize(
    ("library", "file_name", "threshold"), [("lightgbm", "model.txt", 0.5), ("xgboost", "model.ubj", 0.8)]
)
def test_repair_reduces_worst_error_and_saves_drop_in_model(tmp_path, no_figures, library, file_name, threshold):
    model = train_biased_model(library)
    original_scores = model.predict_proba(TABLE[COLUMNS])[:, 1]
    result = dehusk.mitigate(TABLE, model, threshold=threshold, out=tmp_path, **OPTIONS)
    baseline, repaired, thresholds = result.remedies
    assert (result.mitigation.chosen, thresholds.name) == ("continue-training", "wrapper-thresholds")
    assert np.array_equal(model.predict_proba(TABLE[COLUMNS])[:, 1], original_scores)
    assert "detection rate by" in result.mitigation.sentence

    test_rows, training_rows = (pd.read_csv(tmp_path / name) for name in ("test-rows.csv", "row-weights.csv"))
    assert not set(test_rows.row) & set(training_rows.row)
    table = TABLE.loc[test_rows.row]
    scores = score_with_library(tmp_path / file_name, table)
    assert scores == pytest.approx(test_rows.score, abs=1e-6)
    is_malicious, was_flagged = table.label == 1, original_scores[test_rows.row] >= threshold
    detection_change = (scores >= threshold)[is_malicious].mean() - was_flagged[is_malicious].mean()
    assert repaired.detection_change.value == pytest.approx(detection_change)
    assert baseline.wrapper_errors["packed"].false_positives.value == pytest.approx(baseline.errors["PB"])

    unseen = make_table(2)
    before, after = (
        ((values >= threshold) != unseen.label).groupby([unseen.label, unseen.packed]).mean().max()
        for values in (model.predict_proba(unseen[COLUMNS])[:, 1], score_with_library(tmp_path / file_name, unseen))
    )
    assert after < before / 2


@pytest.mark.parametrize("query", ["label == 0", "label == 0 or packed == 0"])
def test_wrapper_without_malicious_rows_exports_hard_negatives_only(tmp_path, no_figures, query):
    model, table = train_biased_model("lightgbm"), TABLE.query(query)
    table = table.assign(wrapper=np.where(table.packed, "upx", "none"))
    result = dehusk.mitigate(table, model, out=tmp_path, **OPTIONS)
    assert list(index_mitigations(result)) == ["none"]
    assert any("'upx'" in message and "0 malicious files" in message for message in result.mitigation.missing_data)
    assert not (tmp_path / "model.txt").exists()
    expected = table.sha256[(table.label == 0) & (model.predict(table[COLUMNS]) == 1)]
    assert list(pd.read_parquet(tmp_path / "hard-negatives.parquet").sha256) == list(expected)


def test_continuation_discards_trees_after_best_iteration(tmp_path, no_figures):
    model = train_biased_model("xgboost")
    model.get_booster().set_attr(best_iteration="9")
    dehusk.mitigate(TABLE, model, out=tmp_path, **OPTIONS)
    saved = xgboost.Booster(model_file=tmp_path / "model.ubj")
    assert (saved.num_boosted_rounds(), saved.attr("best_iteration")) == (10 + 60, None)


def test_repair_rejects_output_directory_of_its_model(tmp_path):
    train_biased_model("lightgbm").booster_.save_model(tmp_path / "detector.txt")
    with pytest.raises(InputError, match="contains the file of --model"):
        dehusk.mitigate(TABLE, tmp_path / "detector.txt", out=tmp_path)


def test_wrapper_thresholds_separate_classes_within_each_wrapper():
    wrappers = Wrappers.from_dataset(dehusk.load(TABLE))
    scores = (0.1 + 0.2 * TABLE.label + 0.5 * TABLE.packed).to_numpy()
    thresholds = choose_wrapper_thresholds(wrappers, np.arange(len(TABLE)), scores, 0.5)
    assert dict(zip(wrappers.names, thresholds, strict=True)) == pytest.approx({"unpacked": 0.2, "packed": 0.7})


def test_recentred_scores_keep_predictions_and_order():
    scores = np.array([0, 0.3, np.nextafter(0.9, 0), 0.9, 0.95, 1])
    recentred = recentre_scores(scores, 0.9)
    assert np.array_equal(recentred >= 0.5, scores >= 0.9)
    assert (np.diff(recentred) > 0).all()
