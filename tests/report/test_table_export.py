import csv

import pandas as pd
import pytest

from dehusk.core.text import escape_unprintable
from dehusk.workflows.result import Result
from tests.report.untrusted_inputs import HTML, LATEX, MARKDOWN, TERMINAL


def test_dataframes_contain_exact_names_and_values(get_result_directory):
    result = Result.read(get_result_directory("audit"))
    tables = result.tables()
    findings, errors = tables["findings"], tables["errors"].set_index("category")
    assert list(zip(findings.feature, findings.importance, findings.concept, strict=True)) == [
        (finding.feature, finding.importance, finding.concept) for finding in result.findings
    ]
    rate = result.summary.errors["PB"]
    assert list(errors.loc["PB", ["error", "error_low", "error_high", "rows"]]) == [
        *(rate.value, rate.low, rate.high, rate.rows)
    ]
    assert tables["shares"].share_of_importance.sum() == pytest.approx(1)


def test_csv_files_match_dataframes(result_directory):
    for name, frame in Result.read(result_directory).tables().items():
        stored = pd.read_csv(result_directory / ("files.csv" if name == "files" else f"tables/{name}.csv"))
        assert (list(stored), len(stored)) == (list(frame), len(frame))
        numbers = frame.select_dtypes("number")
        pd.testing.assert_frame_equal(stored[list(numbers)], numbers, check_dtype=False)


def test_csv_cells_contain_no_formula_or_control_character(get_result_directory):
    with (get_result_directory("audit") / "tables/findings.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["feature"] for row in rows} >= {HTML, LATEX, escape_unprintable(TERMINAL), "'" + MARKDOWN}
    assert not [cell for row in rows for cell in row.values() if cell.startswith("=") or not cell.isprintable()]
