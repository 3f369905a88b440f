import datetime

import pandas as pd
import pytest

import dehusk
from dehusk import InputError
from dehusk.data.dates import compute_months, rank_dates

DAYS = [datetime.date(2024, 1, 2), datetime.date(2023, 12, 25), datetime.date(2024, 2, 1), datetime.date(2023, 3, 4)]


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y%m%d",
        "%Y-%m",
        "%d.%m.%Y",
        "%d/%m/%y",
        "%m/%d/%Y %H:%M",
        "%d %b %Y",
        "%B %d, %Y",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M:%S UTC",
        "%m/%Y",
    ],
)
def test_rank_dates_parses_date_formats(date_format):
    assert rank_dates("date", [*(day.strftime(date_format) for day in DAYS), "unknown"]).tolist() == [2, 1, 3, 0, -1]


def test_rank_dates_orders_numbers_numerically():
    assert rank_dates("week", ["10", "9", "-1", "10.0"]).tolist() == [1, 0, -1, 1]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024", "03/01/2024"], "order is ambiguous"),
        (["13/02/2024", "02/13/2024"], "order is ambiguous"),
        (["24-02-01", "24-01-15", "23-03-20"], "order is ambiguous"),
        (["Feb-24", "Dec-23"], "invalid date 'Feb-24'"),
        (["2024-02-30"], "invalid date"),
        (["2024-02-01", "45000"], "mixes numbers"),
    ],
)
def test_rank_dates_rejects_ambiguous_and_invalid_dates(values, message):
    with pytest.raises(InputError, match=message):
        rank_dates("date", values)


@pytest.mark.parametrize(
    "dates",
    [
        ["2024-02-29", "1999-12-31T23:00:00Z", None, "2024-02-01"],
        ["2024-02", "1999-12", "unknown", "2024-02"],
        [20240229, 19991231, None, 20240201],
        [202402, 199912, -1, 202402],
        [1709164800, 946600000, None, 1706745600],
        [1709164800000, 946600000000, None, 1706745600000],
    ],
)
def test_compute_months_parses_text_and_numbers(dates):
    months, codes = compute_months(dehusk.load(pd.DataFrame({"x": range(4), "first_seen": dates})))
    assert (months, codes.tolist()) == (["1999-12", "2024-02"], [1, 0, -1, 1])


def test_compute_months_rejects_week_numbers():
    with pytest.raises(InputError, match="needs calendar dates"):
        compute_months(dehusk.load(pd.DataFrame({"x": range(3), "week_id": [1, 2, 52]})))
