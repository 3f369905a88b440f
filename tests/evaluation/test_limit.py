import numpy as np
import pytest

from dehusk.evaluation.limit import check_false_positive_limit, check_limit
from dehusk.stats.intervals import estimate_rate
from tests.evaluation.measurements import build_decisions, build_effect, summarise_measurements


@pytest.mark.parametrize(
    ("shares", "limit", "expected"),
    [
        ({"packing": 0.3, "api": 0.7}, 0.24, "exceeded"),
        ({"packing": 0.3, "api": 0.7}, 0.26, "uncertain"),
        ({"packing": 0.3, "api": 0.7}, 0.34, "uncertain"),
        ({"packing": 0.3, "api": 0.7}, 0.35, "within"),
        ({"packing": 0.2, "leak": 0.2, "api": 0.6}, 0.3, "exceeded"),
        ({"unknown": 0.4, "api": 0.6}, 0.3, "uncertain"),
        ({"packing": 1.0}, 1.0, "within"),
    ],
)
def test_limit_compares_interval_of_decision_share(shares, limit, expected):
    assert check_limit(summarise_measurements(decisions=build_decisions(**shares)), limit).outcome == expected


@pytest.mark.parametrize(("lower_bound", "expected"), [(0.31, "exceeded"), (0.3, "within")])
def test_file_intervention_can_exceed_limit(lower_bound, expected):
    summary = summarise_measurements(decisions=build_decisions(api=1.0), interventions=(build_effect(lower_bound),))
    assert check_limit(summary, 0.3).outcome == expected


@pytest.mark.parametrize(
    ("concepts", "fields", "expected"),
    [
        ({"api": 1.0}, {"fidelity": 0.8}, "within"),
        ({"api": 1.0}, {"fidelity": 0.79}, "uncertain"),
        ({"packing": 1.0}, {}, "exceeded"),
        ({"packing": 1.0}, {"trees_misled": True}, "uncertain"),
        ({"packing": 1.0}, {"balanced_fidelity": 0.7}, "uncertain"),
        ({"api": 1.0}, {"unsupported": "Chance."}, "uncertain"),
    ],
)
def test_limit_uses_surrogates_without_decisions(concepts, fields, expected):
    assert check_limit(summarise_measurements(concepts, **fields), 0.2).outcome == expected


def test_limit_never_contradicts_conclusion():
    rng, conclusions = np.random.default_rng(0), set()
    for _ in range(500):
        shares = dict(zip(["packing", "api", "unknown", "leak"], rng.dirichlet([1, 1, 0.3, 0.1]), strict=True))
        summary = summarise_measurements(
            shares,
            decisions=build_decisions(rng.uniform(0, 0.2), **shares) if rng.random() < 0.6 else None,
            interventions=(build_effect(rng.uniform(0, 0.9)),) if rng.random() < 0.5 else (),
            fidelity=rng.uniform(0.7, 1),
        )
        conclusions.add(summary.conclusion)
        outcome = check_limit(summary, 0.5).outcome
        assert (summary.conclusion, outcome) not in [("artifact", "within"), ("behaviour", "exceeded")]
    assert len(conclusions) == 4


@pytest.mark.parametrize(
    ("flagged_count", "row_count", "is_valid", "expected"),
    [(0, 381, True, "within"), (0, 380, True, "uncertain"), (0, 999, False, "uncertain"), (5, 100, True, "exceeded")],
)
def test_false_positive_limit_needs_enough_rows(flagged_count, row_count, is_valid, expected):
    rate = estimate_rate((np.arange(row_count) < flagged_count) * 1.0, np.arange(row_count))
    assert check_false_positive_limit(rate, 0.01, is_valid=is_valid).outcome == expected
