import csv

import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk import InputError

FRAME = pd.DataFrame(
    {
        "CheckSum": [4294967295, 16777217, 0],
        "ImageBase": np.array([2**64 - 1, 1, 2], np.uint64),
        "=1+1": np.array([0.1, np.nan, -np.inf], np.float32),
        ' a,"b"\n': pd.array([-5, None, 7], "Int64"),
        "'@name": ["=cmd|calc", "'+x", None],
        "flag": [True, False, True],
        "label": [0, 1, 1],
    }
)


@pytest.mark.parametrize("name", ["t.dehusk", "t.parquet", "t.csv", "t.tsv", "t.csv.gz", "T.TSV.ZST", "t.csv.lz4"])
def test_round_trip_preserves_values(name, tmp_path):
    dehusk.convert(FRAME, tmp_path / name)
    before, after = dehusk.load(FRAME), dehusk.load(tmp_path / name)
    pd.testing.assert_frame_equal(after.to_pandas(), before.to_pandas(), check_dtype=False, check_exact=True)
    assert after.labels.tolist() == [0, 1, 1]


def test_csv_writer_escapes_formulas(tmp_path):
    dehusk.convert(FRAME, tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(newline="") as file:
        header, first, second, _ = csv.reader(file)
    assert (header[2], header[4], first[4], second[4]) == ("'=1+1", "''@name", "'=cmd|calc", "''+x")
    assert first[3] == "-5"


def test_only_dataset_file_stores_roles(tmp_path):
    assert not dehusk.convert(FRAME, tmp_path / "t.dehusk", malicious=0, drop="flag").notes
    data = dehusk.load(tmp_path / "t.dehusk")
    assert (data.labels.tolist(), "flag" in data.left_out) == ([1, 0, 0], True)
    assert "flag" in dehusk.load(tmp_path / "t.dehusk", keep="flag").feature_names
    assert "stores --drop" in dehusk.convert(FRAME, tmp_path / "t.parquet", drop="flag").notes[0]


@pytest.mark.parametrize("name", ["t.dehusk", "t.parquet"])
def test_convert_overwrites_only_dehusk_output(name, tmp_path):
    path = tmp_path / name
    dehusk.convert(FRAME, path)
    dehusk.convert(FRAME[:2], path)
    assert len(dehusk.load(path)) == 2
    FRAME.to_parquet(path)
    with pytest.raises(InputError, match="not known to be dehusk's own"):
        dehusk.convert(FRAME[:1], path)
    assert len(pd.read_parquet(path)) == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("t.xlsx", "does not write"),
        ("t.csv.xz", "does not write"),
        ("t.jsonl", "does not write"),
        ("file/t.csv", "Cannot write"),
    ],
)
def test_convert_rejects_invalid_destination(name, message, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        dehusk.convert(FRAME, tmp_path / name)
