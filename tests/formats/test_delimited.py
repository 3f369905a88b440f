import csv

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import dehusk
from dehusk import InputError
from dehusk.cli.main import app
from dehusk.formats import delimited
from tests.formats.table_variants import REJECTED_VARIANTS, SUPPORTED_VARIANTS, format_delimited

HASHES = [f"{number:064}" for number in range(6)]
NUMERIC_COLUMNS = {
    "CheckSum": [4294967295, 16777217, 0, 1234, 3000000001, 77],
    "SizeOfCode": [1024, 512, 65536, 4096, 999, 20480],  # in isolation, 1.024 and 1,024 are ambiguous
    "E_text": [6.123, 7.999, 1.001, 5.555, 2.125, 3.375],
    "ratio": [0.5, -0.25, 1234.5, np.nan, 0.001, 12.75],
    "imp_sleep": [1, 0, 0, 1, 1, 0],
}
TEXT_COLUMNS = {
    "linker": ["Visual C", "gcc"] * 3,
    "label": ["benign"] * 3 + ["malicious"] * 3,
    "packed": ["yes", "no"] * 3,
}
COLUMNS = {"sha256": HASHES, **NUMERIC_COLUMNS, **TEXT_COLUMNS}
ROWS = [
    list(COLUMNS),
    *(["" if cell != cell else str(cell) for cell in row] for row in zip(*COLUMNS.values(), strict=True)),
]


@pytest.fixture
def load_text(tmp_path):
    def write_and_load(text, **options):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return dehusk.load(tmp_path / "table.csv", **options)

    return write_and_load


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "MAX_BLOCK_BYTES", 256)


@pytest.mark.parametrize("variant", SUPPORTED_VARIANTS)
def test_load_and_convert_read_every_variant(variant, tmp_path):
    path, output_path = tmp_path / variant, tmp_path / "out.dehusk"
    path.write_bytes(SUPPORTED_VARIANTS[variant](ROWS))
    assert "Wrote 6 rows" in CliRunner().invoke(app, ["convert", str(path), "--out", str(output_path)]).output
    for data in map(dehusk.load, (path, output_path)):
        assert data.feature_names == [*NUMERIC_COLUMNS, "linker"]
        np.testing.assert_array_equal(data.to_numpy().T, [*NUMERIC_COLUMNS.values(), [0, 1] * 3])
        assert data.to_pandas()["linker"].tolist() == TEXT_COLUMNS["linker"]
        assert data.labels.tolist() == [0, 0, 0, 1, 1, 1]
        assert data.attributes["packed"].values.tolist() == [1, 0] * 3
        assert data.ids == HASHES


@pytest.mark.parametrize("variant", REJECTED_VARIANTS)
def test_convert_rejects_invalid_variant_without_output(variant, tmp_path):
    encode, message = REJECTED_VARIANTS[variant]
    (tmp_path / variant).write_bytes(encode(ROWS))
    with pytest.raises(InputError, match=message):
        dehusk.convert(tmp_path / variant, tmp_path / "out.dehusk")
    assert [path.name for path in tmp_path.iterdir()] == [variant]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0x14C", "0XFFFFFFFF", "12"], [332, 4294967295, 12]),
        (["0xFFFFFFFFFFFFFFFF", "1"], [2**64 - 1, 1]),
        (["9007199254740993", "-1"], [2**53 + 1, -1]),
        (["inf", "-Infinity", "1e3"], [np.inf, -np.inf, 1000]),
        (["TRUE", "false"], [True, False]),
        (["1.234", "5.678"], [1.234, 5.678]),
        (["3", "?", "None", "#N/A", "-"], [3, np.nan, np.nan, np.nan, np.nan]),
    ],
)
def test_reader_parses_number_notations(load_text, cells, expected):
    data = load_text(format_delimited([["x", "label"], *([cell, 1] for cell in cells)]))
    np.testing.assert_equal(data.to_pandas()["x"].tolist(), expected)


@pytest.mark.parametrize(
    ("delimiter", "cells", "reported_cell"),
    [
        (",", ["1,234", "5,678"], "1,234"),
        (";", ["1,234", "5,678"], "1,234"),
        (";", ["12", "1.234"], "1.234"),
        (";", ["1,5", "2.5"], "1,5"),
        (",", ["12%", "5%"], "12%"),
        (",", ["(5)", "3", "(4)"], r"\(5\)"),
        (",", [*map(str, range(40)), "#DIV/0!"], "#DIV/0!' in row 41"),
        (",", [*map(str, range(20)), *["error"] * 30], "error' in row 21"),
    ],
)
def test_load_rejects_ambiguous_numbers(load_text, delimiter, cells, reported_cell):
    text = format_delimited([["x", "label"], *([cell, 1] for cell in cells)], delimiter=delimiter)
    with pytest.raises(InputError, match=f"Column 'x' is numeric, but '{reported_cell}"):
        load_text(text)
    assert load_text(text, keep="x").to_pandas()["x"].tolist() == cells


@pytest.mark.parametrize(
    ("first_cell", "last_cell", "expected"),
    [
        ("1.234", "1.234.567", [1234, 1234567]),
        ("1,234", "0,5", [1.234, 0.5]),
        ("1,234", "0.5", [1234, 0.5]),
        ("1", "4294967295", [1, 4294967295]),
        ("?", "2.5", [np.nan, 2.5]),
        ("none", "upx", ["none", "upx"]),
        ("07", "upx", ["07", "upx"]),
    ],
)
def test_reader_reparses_earlier_blocks(load_text, small_blocks, first_cell, last_cell, expected):
    data = load_text("x;label\n" + f"{first_cell};0\n" * 200 + f"{last_cell};1\n" * 200, keep="x")
    np.testing.assert_equal(data.to_pandas()["x"].tolist(), [value for value in expected for _ in range(200)])


def test_reader_preserves_quoted_names(load_text):
    names = ["a,b", "c;d\te", 'q"uote', " padded ", "<b>[x]\x1b[0m", "名前", "ngram_b'\\x00,'", "7", "NA", "x" * 5000]
    names += [f"line\r\n{number}" for number in range(60)]
    data = load_text(format_delimited([names, *[range(len(names))] * 2], quoting=csv.QUOTE_NONNUMERIC))
    assert data.feature_names == names


def test_reader_deduplicates_names_like_pandas(load_text):
    data = load_text("a,a,a.1,a\n1,2,3,4\n")
    assert data.to_pandas().iloc[0].to_dict() == {"a": 1, "a.2": 2, "a.1": 3, "a.3": 4}


def test_reader_accepts_multiline_cell(load_text):
    assert load_text('a,b,note\n1,2,"one,\ntwo"\n').to_pandas()["note"].tolist() == ["one,\ntwo"]


@pytest.mark.parametrize("row", ["1,2.5,0", "abc,0,0,1,malware"])
def test_reader_rejects_missing_header(load_text, row):
    with pytest.raises(InputError, match="has no header"):
        load_text(f"{row}\n" * 3)


def test_reader_accepts_integer_column_names(load_text):
    assert load_text(",0,1,2,label\n0,5,6,7,1\n").feature_names == ["0", "1", "2"]


def test_multi_block_read_matches_pandas(load_text, small_blocks):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"flag": rng.integers(0, 2, 700), "digit": rng.integers(0, 10, 700), "x": rng.normal(size=700)}
    )
    frame["wide"] = np.sort(rng.integers(0, 2 ** rng.integers(1, 33, 700)))
    pd.testing.assert_frame_equal(load_text(frame.to_csv(index=False)).to_pandas(), frame, check_exact=True)
