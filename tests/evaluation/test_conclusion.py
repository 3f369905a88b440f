import pytest

from dehusk.core.taxonomy import Concept
from dehusk.evaluation.conclusion import (
    AccuracyProblem,
    InconclusiveReason,
    Reason,
    decide_conclusion,
    find_accuracy_problem,
)
from dehusk.schema.base import Estimate
from tests.evaluation.measurements import (
    build_decisions,
    build_effect,
    build_estimate,
    build_measurements,
    summarise_measurements,
)


def decide_fields(surrogate_concepts=None, test_rows=100, **fields):
    return decide_conclusion(build_measurements(surrogate_concepts, **fields), [], test_rows)


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ({"certificate": 0.56, "api": 0.44}, ("artifact", Reason.MAJORITY, "certificate")),
        ({"certificate": 0.54, "api": 0.46}, ("undecided", Reason.MIXED, None)),
        ({"certificate": 0.44, "api": 0.56}, ("behaviour", Reason.MAJORITY, "api")),
        ({"certificate": 0.45, "packing": 0.36, "api": 0.19}, ("artifact", Reason.MAJORITY, None)),
        ({"certificate": 0.46, "packing": 0.35, "api": 0.19}, ("artifact", Reason.MAJORITY, "certificate")),
        ({"api": 0.42, "certificate": 0.29, "packing": 0.29}, ("artifact", Reason.MAJORITY, None)),
        ({"unknown": 0.6, "api": 0.4}, ("undecided", Reason.UNKNOWN_COLUMNS, "unknown")),
        ({"leak": 0.31, "api": 0.69}, ("leak", Reason.LEAK, "leak")),
        ({"leak": 0.29, "api": 0.71}, ("behaviour", Reason.MAJORITY, "api")),
    ],
)
def test_decision_shares_give_conclusion(shares, expected):
    conclusion = decide_fields(decisions=build_decisions(**shares))
    assert (conclusion.value, conclusion.reason, conclusion.leading_concept) == expected


@pytest.mark.parametrize(
    ("shares", "effect_lower_bound", "expected"),
    [
        (None, 0.1, ("artifact", "intervention")),
        (None, 0.09, ("behaviour", "surrogate")),
        ({"unknown": 0.9, "api": 0.1}, 0.51, ("artifact", "intervention")),
        ({"unknown": 0.9, "api": 0.1}, 0.5, ("undecided", "decisions")),
        ({"certificate": 0.5, "api": 0.5}, 0.8, ("undecided", "decisions")),
        ({"api": 0.9, "certificate": 0.1}, 0.5, ("behaviour", "decisions")),
        ({"api": 0.9, "certificate": 0.1}, 0.51, ("undecided", "decisions")),
    ],
)
def test_file_intervention_enters_conclusion(shares, effect_lower_bound, expected):
    summary = summarise_measurements(
        {"api": 1.0}, decisions=shares and build_decisions(**shares), interventions=(build_effect(effect_lower_bound),)
    )
    assert (summary.conclusion, summary.evidence) == expected


@pytest.mark.parametrize(
    ("concepts", "fields", "expected"),
    [
        ({"packing": 0.56, "api": 0.44}, {}, Reason.MAJORITY),
        ({"packing": 0.54, "api": 0.46}, {}, Reason.MIXED),
        ({"packing": 1.0}, {"balanced_fidelity": 0.75}, Reason.MAJORITY),
        ({"packing": 1.0}, {"balanced_fidelity": 0.74}, Reason.LOW_FIDELITY),
        ({"packing": 0.59, "api": 0.41}, {"stale": ("share_intervals",)}, Reason.MIXED),
        ({"packing": 1.0}, {"unsupported": "Chance."}, Reason.UNSUPPORTED),
        ({"packing": 1.0}, {"offered": {Concept.PACKING: 1}}, Reason.NO_BEHAVIOUR_COLUMNS),
        ({"packing": 1.0}, {"offered": {Concept.PACKING: 1, Concept.UNKNOWN: 1}}, Reason.MAJORITY),
    ],
)
def test_surrogates_give_conclusion_without_decisions(concepts, fields, expected):
    assert decide_fields(concepts, **fields).reason is expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"test_rows": 30}, None),
        ({"test_rows": 29}, InconclusiveReason.FEW_SURROGATE_TEST_ROWS),
        ({"trees_misled": True}, InconclusiveReason.SURROGATE_CONTRADICTED),
        ({"trees_misled": True, "decisions": build_decisions(api=1.0)}, None),
        (
            {"within_class": {"artifact": build_estimate(0.5, 0.05), "behaviour": build_estimate(0.61, 0.05)}},
            InconclusiveReason.SCORE_FOLLOWS_OTHER_VERDICT,
        ),
        ({"within_class": {"artifact": build_estimate(0.5)}, "balanced_fidelity": 0.99}, None),
        ({"within_class": {"artifact": build_estimate(0.56)}, "balanced_fidelity": 0.98}, None),
        (
            {"within_class": {"artifact": build_estimate(0.55)}, "balanced_fidelity": 0.98},
            InconclusiveReason.SCORE_UNEXPLAINED,
        ),
    ],
)
def test_weak_evidence_gives_inconclusive_reason(fields, expected):
    assert decide_fields(**fields).inconclusive_reason is expected
    if "test_rows" not in fields:
        assert (summarise_measurements(**fields).objection is None) == (expected is None)


def test_stale_decisions_are_not_used():
    decisions = build_decisions(api=0.9, certificate=0.1)
    assert decide_fields(decisions=decisions, stale=("decisions",)).evidence == "surrogate"
    conclusion = decide_fields(decisions=decisions, stale=("decisions.concepts",))
    assert (conclusion.value, conclusion.leading_concept) == ("behaviour", None)


@pytest.mark.parametrize(
    ("low", "value", "high", "is_supplied", "expected"),
    [
        (0.56, 0.6, 0.7, False, None),
        (0.55, 0.6, 0.7, False, AccuracyProblem.UNINFORMATIVE_COLUMNS),
        (0.55, 0.6, 0.7, True, AccuracyProblem.WRONG_INPUT),
        (0.5, 0.71, 0.9, True, AccuracyProblem.FEW_ROWS),
        (0.1, 0.2, 0.44, True, AccuracyProblem.INVERTED),
    ],
)
def test_accuracy_near_chance_gives_likely_cause(low, value, high, is_supplied, expected):
    assert find_accuracy_problem(Estimate(value=value, low=low, high=high), is_supplied) is expected
