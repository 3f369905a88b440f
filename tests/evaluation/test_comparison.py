import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.report.comparison import format_comparison

PATHS = [f"file|{index}.exe" for index in range(100)]


def audit_benign_rows(flagged_indices, order=slice(None), groups=None, **options):
    rows = np.arange(100)
    scores = np.isin(rows, flagged_indices) * 0.8 + 0.1
    table = pd.DataFrame({"path": PATHS, "label": 0, "CheckSum": rows, "SizeOfCode": rows, "score": scores})
    table = table if groups is None else table.assign(group=groups)
    return dehusk.audit(dehusk.load(table[order]), scores="score", runs=1, **options)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (range(20), range(32), (12, 0, "worse")),
        ([], range(12), (12, 0, "worse")),
        (range(20), range(20), (0, 0, "within noise")),
        ([], [], (0, 0, "within noise")),
        (range(20), range(5, 26), (6, 5, "within noise")),
        (range(32), range(20), (0, 12, "better")),
    ],
)
def test_shared_rows_are_compared_by_id(before, after, expected):
    comparison = dehusk.compare(audit_benign_rows(before), audit_benign_rows(after, order=slice(None, None, -1)))
    (errors,) = comparison.paired
    assert (errors.new, errors.fixed, errors.outcome) == expected
    assert sorted(errors.new_rows) == sorted(PATHS[index] for index in set(after) - set(before))
    assert (comparison.regressed, comparison.conclusive) == (expected[2] == "worse", True)


def test_copies_of_one_file_count_once():
    groups = np.maximum(np.arange(100), 11)
    before, after = audit_benign_rows([], groups=groups), audit_benign_rows(range(12), groups=groups)
    assert not dehusk.compare(before, after).regressed


def test_series_shows_trend_and_detects_slow_decline():
    comparison = dehusk.compare(*(audit_benign_rows(range(count)) for count in (10, 14, 18, 22)))
    (trend,) = (trend for trend in comparison.trends if trend.figure == "error on B")
    assert [estimate.value for estimate in trend.values] == pytest.approx([0.10, 0.14, 0.18, 0.22])
    assert (comparison.regressed, comparison.paired[0].outcome) == (True, "within noise")
    assert "\n    file|21.exe" in format_comparison(comparison)


def test_false_positive_limit_passes_without_conclusion():
    result = audit_benign_rows([], max_false_positive_rate=0.05)
    assert (result.summary.unsupported is not None, result.false_positive_limit.outcome) == (True, "within")
