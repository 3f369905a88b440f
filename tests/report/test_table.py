import pytest

from dehusk.report.table import Category, Column, Missing, Table, format_cell, format_percent
from dehusk.schema.base import Estimate


@pytest.mark.parametrize(
    ("share", "expected"), [(0, "0%"), (1e-5, "<0.1%"), (0.1234, "12.3%"), (0.99999, ">99.9%"), (1, "100%")]
)
def test_format_percent_never_rounds_to_zero_or_one(share, expected):
    assert format_percent(share) == expected


def test_missing_metric_displays_reason_and_exports_null():
    rows = [
        (Category("PB", inferred=True), Missing("untested")),
        (Category("B"), Estimate(value=0.2, low=0.1, high=0.3)),
    ]
    table = Table("", [Column("Category"), Column("Error", "bar")], rows)
    assert [[format_cell(cell, "bar") for cell in row] for row in rows] == [
        ["PB packed benign (inferred)", "untested"],
        ["benign", "20.0% (10.0% to 30.0%)"],
    ]
    assert table.to_plain_columns() == {
        "category": ["PB", "B"],
        "packing_inferred": [True, False],
        "error": [None, 0.2],
        "error_low": [None, 0.1],
        "error_high": [None, 0.3],
    }
