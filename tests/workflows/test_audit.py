import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier

import dehusk
from tests.planted import (
    CAPABILITIES,
    CERTIFICATE,
    ENTROPY,
    UNKNOWN_NGRAM,
    make_planted_table,
    score_by_capabilities,
    score_by_certificate,
)

FAST_OPTIONS = {"runs": 2, "ablations": 1, "params": {"n_estimators": 40, "learning_rate": 0.2, "max_depth": 3}}


@pytest.fixture(scope="module")
def trained():
    return dehusk.audit(make_planted_table(), mix="1:1:1:1", **FAST_OPTIONS)


def test_audit_finds_planted_cause_of_trained_model(trained):
    summary = trained.summary
    assert (summary.conclusion, summary.basis, summary.leading_concept) == ("artifact", "model", "certificate")
    assert sum(summary.share.values()) == pytest.approx(1)
    assert {finding.feature for finding in trained.findings} >= {
        feature.name for run in trained.runs for feature in run.features
    }
    contributions = [finding.contribution for finding in trained.findings]
    assert contributions == sorted(contributions, reverse=True)
    assert sum(contributions) == pytest.approx(1, abs=0.03)
    assert {item.feature for item in trained.findings[0].stand_ins} == set(CERTIFICATE) - {trained.findings[0].feature}
    assert trained.findings[0].profile.direction == "benign"
    assert next(iter(trained.datasets[0].bias)) == "certificate"


def test_run_metrics_match_confusion_matrix(trained):
    for run in trained.runs:
        (true_negatives, false_positives), (false_negatives, true_positives) = run.confusion
        assert len(set(run.counts.values())) == 1
        assert sum(run.counts.values()) == sum(run.split.values())
        assert run.accuracy == (true_negatives + true_positives) / run.split["test"]
        assert run.f1 == 2 * true_positives / (2 * true_positives + false_negatives + false_positives)
        assert run.under_gate == (run.accuracy < 0.95)


def test_same_seed_gives_same_result(trained):
    assert dehusk.audit(make_planted_table(), mix="1:1:1:1", **FAST_OPTIONS) == trained


@pytest.mark.parametrize("model", ["lightgbm", "forest", "logistic"])
def test_every_trainer_learns_planted_cause(model):
    result = dehusk.audit(make_planted_table(600), model, runs=1, ablations=0)
    assert result.runs[0].accuracy > 0.85
    assert result.summary.leading_concept == "certificate"


def test_summary_lists_categories_absent_from_training():
    summary = dehusk.audit(make_planted_table(), mix="5:0:0:5", **FAST_OPTIONS).summary
    assert summary.unseen == ("PB", "UM")
    assert min(summary.errors[name].low for name in ("PB", "UM")) > max(summary.errors[n].high for n in ("UB", "PM"))
    assert summary.leading_concept == "packing"


@pytest.mark.parametrize(
    ("model", "concept", "conclusion"),
    [(score_by_certificate, "certificate", "artifact"), (score_by_capabilities, "api", "behaviour")],
)
def test_reliance_identifies_only_concept_read(model, concept, conclusion):
    summary = dehusk.audit(make_planted_table(), model, runs=1).summary
    assert summary.reliance[concept] >= 0.9
    assert max(value for other, value in summary.reliance.items() if other != concept) <= 0.02
    assert summary.conclusion == conclusion


def test_conclusion_ignores_proxy_that_leads_surrogate():
    table = make_planted_table()
    table[CERTIFICATE[0]] = (score_by_capabilities(table) < 0.5) * 1
    summary = dehusk.audit(table, score_by_capabilities, runs=1).summary
    assert summary.concepts["certificate"] == pytest.approx(1)
    assert (summary.reliance["certificate"], summary.conclusion) == (0, "behaviour")


def test_inspect_classifies_import_associated_with_packing():
    table = make_planted_table()
    table["imp_virtualprotect"] = table.packed
    table["imp_createremotethread"] = 1 - table.packed
    found = dehusk.inspect(["imp_virtualprotect", "imp_createremotethread", CAPABILITIES[1]], data=table)
    assert [finding.concept for finding in found] == ["packing", "packing", "api"]


def test_unknown_column_inherits_concept_of_proxy():
    table = make_planted_table()
    assert dehusk.inspect(UNKNOWN_NGRAM, data=table)[0].verdict == "unknown"
    (finding,) = dehusk.inspect(UNKNOWN_NGRAM, data=table.assign(**{UNKNOWN_NGRAM: table[CERTIFICATE[0]]}))
    assert (finding.concept, finding.grade) == ("certificate", "measured")


def test_unknown_columns_give_undecided_conclusion():
    table = make_planted_table()
    table[UNKNOWN_NGRAM] = table.label ^ (np.random.default_rng(1).random(len(table)) < 0.2)
    result = dehusk.audit(table, lambda rows: rows[UNKNOWN_NGRAM] * 1.0, runs=1, max_artifact_reliance=0.5)
    assert (result.summary.conclusion, result.limit.outcome) == ("undecided", "uncertain")


def test_sentence_reports_missing_behavioural_columns():
    result = dehusk.audit(
        make_planted_table()[["label", *CERTIFICATE, ENTROPY]], max_artifact_reliance=0.5, **FAST_OPTIONS
    )
    assert result.summary.sentence.startswith("The table offers no behavioural columns")
    assert result.limit.outcome == "exceeded"
    assert result.summary.robustness.worst_category == "untested"


@pytest.mark.parametrize("scores", [lambda rows: np.full(len(rows), 0.7), lambda rows: rows.CheckSum / 2**32])
def test_constant_or_random_model_gets_no_conclusion(scores):
    summary = dehusk.audit(make_planted_table(), scores, runs=1).summary
    assert (summary.conclusion, "chance" in summary.unsupported) == ("undecided", True)
    assert summary.robustness.worst_error.value > 0.45
    assert summary.robustness.swapped_accuracy.value < 0.55


def test_audit_scores_all_rows_without_refitting():
    table = make_planted_table()
    model = LogisticRegression().fit(table[CAPABILITIES], table.label)
    weights = model.coef_.copy()
    run = dehusk.audit(pd.concat([table, table[:50]], ignore_index=True), model, runs=1).runs[0]
    assert np.sum(run.confusion) == len(table) + 50
    assert (model.coef_ == weights).all()


def test_audit_uses_tuned_threshold_of_estimator():
    table = make_planted_table()
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.8).fit(table[CAPABILITIES], table.label)
    point = dehusk.audit(table, model, runs=1).summary.operating_point
    assert (point.threshold, point.origin) == (0.8, "model")


def test_override_changes_shares_reversibly(tmp_path):
    result = dehusk.audit(make_planted_table(), score_by_certificate, runs=1)
    verdicts = tmp_path / "verdicts.toml"
    entries = (
        f"[[verdict]]\nfeature = '''{name}'''\nconcept = 'indicator'\nreason = 'A key.'\n" for name in CERTIFICATE
    )
    verdicts.write_text("".join(entries))
    changed = dehusk.rejudge(result, verdicts)
    assert (changed.summary.share["behaviour"], changed.findings[0].grade) == (pytest.approx(1), "analyst")
    assert ("reliance" in changed.summary.stale, changed.summary.basis) == (True, "surrogate")
    assert (
        dehusk.audit(make_planted_table(), score_by_certificate, runs=1, verdicts=verdicts).summary.reliance[
            "indicator"
        ]
        >= 0.9
    )
    verdicts.write_text("")
    assert dehusk.rejudge(changed, verdicts) == result


def test_compare_separates_regression_from_sampling_error():
    good, again, bad = (
        dehusk.audit(make_planted_table(seed=seed), model, runs=1)
        for seed, model in enumerate([score_by_capabilities, score_by_capabilities, score_by_certificate])
    )
    assert {change.outcome for change in dehusk.compare(good, again).changes} == {"within noise"}
    worse = dehusk.compare(good, bad)
    assert worse.regressed
    assert {item.figure: item.outcome for item in worse.changes}["decisions from artifacts and leaks"] == "worse"


def test_biased_clamp_mix_raises_error_on_absent_categories(shared):
    result = dehusk.audit(shared / "data/clamp/ClaMP_Integrated-5184.csv", mix="5:0:0:5", runs=1, ablations=0)
    statistics, errors = result.datasets[0], result.summary.errors
    assert (statistics.label, statistics.counts) == ("class", {"UB": 2144, "PB": 344, "UM": 2251, "PM": 471})
    assert "packer_type" in statistics.left_out
    assert min(errors["PB"].value, errors["UM"].value) > max(errors["UB"].value, errors["PM"].value)


def test_unflagged_rows_give_leading_concept_without_conclusion():
    summary = dehusk.audit(
        make_planted_table().query("label == 0"), lambda rows: 0.4 * score_by_certificate(rows), runs=1
    ).summary
    assert (summary.conclusion, summary.leading_concept) == ("undecided", "certificate")
    assert "flags 0 of" in summary.unsupported


def test_concurrent_runs_accept_setting_aliases_and_reject_unknown_names():
    params = {"n_estimators": 3, "eta": 0.3, "reg_lambda": 2, "alpha": 0.1, "random_state": 1, "n_jobs": 1}
    params |= {"tree_method": "hist", "max_bin": 64, "scale_pos_weight": 1.5, "booster": "gbtree", "gamma": 0.1}
    assert len(dehusk.audit(make_planted_table(300), runs=2, ablations=0, params=params).runs) == 2
    with pytest.raises(dehusk.InputError, match="max_dept"):
        dehusk.audit(make_planted_table(300), runs=2, params={"max_dept": 3})
