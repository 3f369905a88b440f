from dehusk.core.taxonomy import Concept
from dehusk.experiments.cells import find_exclusion_reason
from dehusk.schema.base import Estimate
from dehusk.schema.summary import DecisionShares, Summary

COLUMN_COUNTS = {Concept.CERTIFICATE: 2, Concept.API: 1, Concept.METADATA: 1, Concept.UNKNOWN: 1}


def make_summary(**fields):
    defaults = {"conclusion": "undecided", "basis": "surrogate", "evidence": "surrogate", "leading_concept": None}
    return Summary(**defaults | {"sentence": "", "certainty": ""} | fields)


def test_unfaithful_trees_exclude_cell():
    summary = make_summary(
        share={"artifact": 1, "unknown": 0}, conclusion="artifact", offered=COLUMN_COUNTS, balanced_fidelity=0.9
    )
    assert find_exclusion_reason(summary) is None
    assert "no small tree" in find_exclusion_reason(summary.replace_fields(balanced_fidelity=0.6))


def test_decision_shares_include_cell_despite_unfaithful_trees():
    shares = {"artifact": 0.9, "behaviour": 0.1, "leak": 0, "unknown": 0}
    verdicts = {name: Estimate(value=share, low=share, high=share) for name, share in shares.items()}
    decisions = DecisionShares(
        pairs=100, flagged_rows=50, unflagged_rows=50, verdicts=verdicts, concepts={}, wrapper=verdicts["artifact"]
    )
    summary = make_summary(
        share={"unknown": 1}, conclusion="artifact", offered=COLUMN_COUNTS, balanced_fidelity=0.6, decisions=decisions
    )
    assert find_exclusion_reason(summary) is None
    assert "no small tree" in find_exclusion_reason(summary.replace_fields(stale=("decisions",)))
