import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk import InputError
from dehusk.data.loading import open_dataset
from dehusk.data.slice_columns import read_slice_columns
from dehusk.evaluation.settings import AuditSettings
from dehusk.evaluation.slices import summarise_months
from dehusk.schema.base import Rate
from dehusk.schema.slices import Slice
from tests.pe.samples import GENERATED, load_sample

ROW_COUNT = 600


@pytest.fixture(scope="module")
def table():
    """The model flags an import, and also linker version 2, which half of the MinGW files have."""
    rng = np.random.default_rng(0)
    labels, toolchains = np.arange(ROW_COUNT) % 2, rng.choice(["MSVC", "MinGW", "Go"], ROW_COUNT)
    return pd.DataFrame(
        {
            "imp_createremotethread": labels ^ (rng.random(ROW_COUNT) < 0.03),
            "MajorLinkerVersion": np.where((toolchains == "MinGW") & (rng.random(ROW_COUNT) < 0.5), 2, 14),
            "SizeOfCode": rng.integers(1, 1 << 20, ROW_COUNT),
            "toolchain_name": toolchains,
            "attribute_signed": rng.integers(0, 2, ROW_COUNT),
            "first_seen": [f"{2021 + row // 300}-{row // 25 % 12 + 1:02}-15" for row in range(ROW_COUNT)],
            "source": rng.choice(["feed", "customer", None], ROW_COUNT),
            "label": labels,
        }
    )


def predict_rows(rows):
    return ((rows["imp_createremotethread"] == 1) | (rows["MajorLinkerVersion"] == 2)) * 1.0


def test_audit_finds_worst_slice_and_its_concept(table):
    summary = dehusk.audit(table, predict_rows, runs=1).summary
    (worst,) = summary.worst_slices
    assert (worst.column, worst.value, worst.kind) == ("toolchain", "MinGW", "false positives")
    assert worst.leading_concept == summary.slices["toolchain"]["MinGW"].leading_concept == "toolchain"
    assert "toolchain 'MinGW'" in summary.advice[0]
    assert {name: set(values) for name, values in summary.slices.items()} == {
        "toolchain": {"MSVC", "MinGW", "Go"},
        "signed": {"yes", "no"},
    }


def test_slice_that_shares_its_errors_is_marked_as_confounded(table):
    is_affected = table["MajorLinkerVersion"] == 2
    table = table.assign(source=np.where(is_affected, None, "feed"))
    summary = dehusk.audit(table, predict_rows, runs=1, swaps=False, by=["source", "toolchain"]).summary
    assert [(worst.value, worst.confounded_with) for worst in summary.worst_slices] == [
        ("MinGW", None),
        ("(unknown)", 0),
    ]


def test_worst_slice_is_worse_in_the_reported_rates():
    """Each group has an original and three copies. Copy 'c' is worse than the originals, but not than the rest."""
    tools = np.tile(["none", "a", "b", "c"], 100)
    flagged = np.isin(tools, ["a", "b"]) | ((tools == "c") & (np.arange(400) < 200))
    table = pd.DataFrame({"SizeOfCode": flagged * 1000, "wrapper": tools, "group": np.arange(400) // 4, "label": 0})
    summary = dehusk.audit(table, lambda rows: (rows["SizeOfCode"] > 0) * 1.0, runs=1, swaps=False).summary
    assert {worst.value for worst in summary.worst_slices} == {"a", "b"}
    assert "100% with 'a', 100% with 'b', 50% with 'c'" in summary.advice[0]


def test_slice_errors_equal_direct_counts(table):
    slices = dehusk.audit(table, predict_rows, runs=1, swaps=False, by=["Source", "SizeOfCode"]).summary.slices
    errors = (predict_rows(table) != table["label"]).groupby(table["source"].fillna("(unknown)"))
    assert {value: item.rows for value, item in slices["source"].items()} == errors.size().to_dict()
    assert {value: item.errors.value for value, item in slices["source"].items()} == pytest.approx(
        errors.mean().to_dict()
    )
    assert [item.rows for item in slices["SizeOfCode"].values()] == [ROW_COUNT // 10] * 10


def test_by_month_splits_by_time_and_gives_curve(table):
    summary = dehusk.audit(table, by="month", runs=1, ablations=0).summary
    months = summary.slices["month"]
    assert list(months) == sorted(months)
    assert "2022-01" < summary.over_time.first_month < summary.over_time.last_month == "2022-12"
    assert summary.over_time.follows_training
    errors = [item.errors.value for item in months.values()]
    assert summary.over_time.aut_error == pytest.approx(np.convolve(errors, [0.5, 0.5], "valid").mean())
    assert next(iter(months["2022-12"].concepts)) == "api"


def test_area_under_time_interpolates_missing_months():
    slices = {
        month: Slice(rows=1, errors=Rate(value=error, low=0, high=1, rows=1))
        for month, error in {"2023-11": 0.0, "2023-12": 0.2, "2024-03": 0.2, "(unknown)": 1.0}.items()
    }
    assert summarise_months(slices, None).aut_error == pytest.approx((0.1 + 3 * 0.2) / 4)


@pytest.mark.parametrize(("name", "message"), [("sorce", "Did you mean 'source'"), ("wrapper", "needs files")])
def test_audit_rejects_unavailable_slice_column(table, name, message):
    with pytest.raises(InputError, match=message):
        dehusk.audit(table, by=name)


def test_manifest_columns_align_with_rows_after_skipped_file(tmp_path):
    for name in GENERATED:
        (tmp_path / name).write_bytes(load_sample(name))
    manifest = {
        "path": ["absent", *GENERATED],
        "wrapper": ["x", "none", "nsis", None],
        "date": [f"2024-0{month}-01" for month in (9, 3, 2, 1)],
    }
    pd.DataFrame(manifest).to_csv(tmp_path / "manifest.csv", index=False)
    loaded = open_dataset(tmp_path / "manifest.csv", {}, AuditSettings(workers=1), vocabulary=["imp_sleep"])
    assert [
        [column.values[code] for code in column.codes] for column in read_slice_columns(loaded, ["wrapper", "month"])
    ] == [
        ["none", "nsis", "(unknown)"],
        ["2024-03", "2024-02", "2024-01"],
    ]
