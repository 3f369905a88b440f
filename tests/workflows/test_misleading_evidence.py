"""Audits in which the surrogate or the score reliance points to the wrong verdict."""

import numpy as np
import pytest

import dehusk
from tests.planted import (
    CAPABILITIES,
    CERTIFICATE,
    ENTROPY,
    make_planted_table,
    score_by_capabilities,
    score_by_certificate,
)


def get_conclusion_and_outcome(table, model=None, **options):
    result = dehusk.audit(table, model, runs=1, max_artifact_reliance=0.3, **options)
    return result.summary.conclusion, result.limit.outcome


def test_absent_imports_require_packing_labels():
    table, rng = make_planted_table(), np.random.default_rng(1)
    table["packed"] = (rng.random(len(table)) < np.where(table.label, 0.85, 0.15)) * 1
    table[CAPABILITIES] = (rng.random((len(table), 4)) < 0.7) * (1 - table[["packed"]].to_numpy())

    def flags_absence(rows):
        return 1.0 - rows[CAPABILITIES].max(axis=1)

    assert get_conclusion_and_outcome(table, flags_absence) == ("artifact", "exceeded")
    assert get_conclusion_and_outcome(table.drop(columns="packed"), flags_absence) == ("undecided", "uncertain")
    assert get_conclusion_and_outcome(make_planted_table().drop(columns="packed"), score_by_capabilities) == (
        "behaviour",
        "within",
    )


@pytest.mark.parametrize(
    ("model", "conclusion"), [(score_by_certificate, "artifact"), (score_by_capabilities, "behaviour")]
)
def test_stored_scores_give_conclusion_when_explained(model, conclusion):
    table = make_planted_table(3000)
    assert get_conclusion_and_outcome(table.assign(score=model(table)), scores="score")[0] == conclusion


def test_unexplained_scores_give_no_conclusion():
    table = make_planted_table(3000)
    score = 1 / (1 + np.exp(np.random.default_rng(1).normal(np.where(table.label, -3, 3), 1.5)))
    assert get_conclusion_and_outcome(table.assign(score=score), scores="score") == ("undecided", "uncertain")
    assert (
        get_conclusion_and_outcome(table.drop(columns=CAPABILITIES).assign(score=score), scores="score")[0]
        == "undecided"
    )


def test_within_class_check_rejects_correlated_artifact():
    table, rng = make_planted_table(3000), np.random.default_rng(1)
    calls = rng.random((len(table), 4)) * 0.9 + 0.45 * table[["label"]].to_numpy()
    table[CAPABILITIES], table[CERTIFICATE[0]] = calls, table.label ^ (rng.random(len(table)) < 0.03)
    result = dehusk.audit(table.assign(score=calls.mean(axis=1)), scores="score", threshold=0.675, runs=1)
    assert result.summary.share["artifact"] > 0.6
    assert (result.summary.conclusion, "follows behaviour" in result.summary.sentence) == ("undecided", True)


def test_audit_counts_artifact_that_decides_at_threshold():
    table = make_planted_table()
    table[ENTROPY] = 5.5 + 2 * (np.random.default_rng(1).random(len(table)) < np.where(table.label, 0.8, 0.02))

    def score_rows(rows):
        return 0.85 * (rows[CAPABILITIES].sum(axis=1) > 0) + 0.14 * (rows[ENTROPY] > 7)

    assert get_conclusion_and_outcome(table, score_rows, threshold=0.9) == ("artifact", "exceeded")


def test_label_dependent_missing_values_are_unknown():
    table = make_planted_table()[["label", "packed", *CAPABILITIES, "CheckSum"]].astype(float)
    table.loc[(table.label == 0) & (np.random.default_rng(1).random(len(table)) < 0.9), CAPABILITIES] = np.nan
    result = dehusk.audit(table, lambda rows: rows[CAPABILITIES[0]].notna() * 1.0, runs=1)
    assert (result.summary.conclusion, result.findings[0].verdict) == ("undecided", "unknown")
    assert "missing in 9" in result.findings[0].reason


def test_surrogate_requires_enough_test_rows():
    table = make_planted_table(70)
    assert get_conclusion_and_outcome(table.assign(score=score_by_certificate(table)), scores="score") == (
        "undecided",
        "uncertain",
    )


def test_model_without_behaviour_exceeds_limit():
    from sklearn.linear_model import LogisticRegression

    table = make_planted_table()
    result = dehusk.audit(
        table, LogisticRegression().fit(table[CERTIFICATE], table.label), runs=1, max_artifact_reliance=0.3
    )
    assert (result.limit.outcome, result.summary.sentence[:19]) == ("exceeded", "The model reads no ")


def test_override_within_verdict_keeps_conclusion(tmp_path):
    table = make_planted_table()
    table[CERTIFICATE[0]] = (score_by_capabilities(table) < 0.5) * 1
    result, verdicts = dehusk.audit(table, score_by_capabilities, runs=1), tmp_path / "verdicts.toml"
    entry = "[[verdict]]\nfeature = '''{}'''\nconcept = '{}'\nreason = 'Seen.'\n"
    verdicts.write_text(entry.format(CERTIFICATE[0], "toolchain") + entry.format("imp_misspelt", "api"))
    changed = dehusk.rejudge(result, verdicts)
    assert (changed.summary.conclusion, changed.summary.basis) == ("behaviour", "model")
    assert changed.idle_verdicts == ("imp_misspelt",)
    verdicts.write_text(entry.format(CERTIFICATE[0], "indicator"))
    assert dehusk.rejudge(result, verdicts).summary.evidence == "decisions"  # the model does not read that column
    verdicts.write_text(entry.format(CAPABILITIES[0], "toolchain"))
    assert dehusk.rejudge(result, verdicts).summary.conclusion == "undecided"
