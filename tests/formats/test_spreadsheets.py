import datetime

import numpy as np
import pytest

import dehusk
from dehusk import InputError
from dehusk.data.dates import compute_date_ranks
from tests.formats.table_variants import encode_workbook

HEADER = """@relation pe
@attribute count integer
@attribute ImageBase numeric
@attribute 'it\\'s' {1, 0}
@attribute date date "yyyy-MM-dd"
@attribute class{benign,malware} % the label
@data
"""


@pytest.fixture
def load_file(tmp_path):
    def write_and_load(name, content):
        (tmp_path / name).write_bytes(content)
        return dehusk.load(tmp_path / name)

    return write_and_load


def test_arff_reader_preserves_exact_values(load_file):
    data = load_file("t.arff", f"{HEADER}2.75,{2**53 + 1},0,2024-02-01,malware\n?,1,1,2023-02-01,benign".encode())
    np.testing.assert_equal(
        data.to_pandas().to_dict("list"), {"count": [2.75, np.nan], "ImageBase": [2**53 + 1, 1], "it's": [0, 1]}
    )
    assert compute_date_ranks(data).tolist() == [1, 0]


def test_arff_reader_fills_sparse_defaults(load_file):
    data = load_file("t.arff", (HEADER + "{0 5, 2 0, 4 malware}\n{1 7}\n").encode())
    assert data.to_numpy().tolist() == [[5, 0, 0], [0, 7, 1]]
    assert data.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "1,1,1,?,100%", "Line 8 of t.arff holds an undeclared nominal value"),
        ("@relation r\n@attribute bag relational\n@data\n", "Line 2 of t.arff is not a numeric"),
        ("@relation r\n@attribute a {" + "x," * 200 + "y z}\n@data\n", "Line 2"),  # hangs the arff library
        ("a,b\n1,2\n", "as ARFF"),
    ],
)
def test_arff_reader_rejects_malformed_file(load_file, text, message):
    with pytest.raises(InputError, match=message):
        load_file("t.arff", text.encode())


def test_workbook_reader_converts_typed_cells(load_file):
    dates = datetime.datetime(2024, 3, 1), datetime.datetime(2024, 2, 11)
    data = load_file(
        "t.xlsx",
        encode_workbook([[]], Data=[["x", "date", "malicious"], [1.234, dates[0], True], [2.0, dates[1], False]]),
    )
    assert (data.to_numpy().ravel().tolist(), data.labels.tolist()) == ([1.234, 2], [1, 0])
    assert compute_date_ranks(data).tolist() == [1, 0]


def test_workbook_reader_rejects_unevaluated_formula(load_file):
    with pytest.raises(InputError, match="formula with no result in B2"):
        load_file("t.xlsx", encode_workbook([["x", "z"], ["1", "=A2*2"]]))


def test_workbook_cache_detects_modified_file(load_file):
    assert load_file("t.xlsx", encode_workbook([["x", "z"], ["1", "2"]])).to_numpy().tolist() == [[1, 2]]
    assert load_file("t.xlsx", encode_workbook([["x", "z"], ["3", "40000"]])).to_numpy().tolist() == [[3, 40000]]


@pytest.mark.parametrize("name", ["t.xls", "t.ods", "t.json", "t.json.gz"])
def test_load_rejects_unsupported_format(load_file, name):
    with pytest.raises(InputError, match="which dehusk does not read"):
        load_file(name, b"{}")
