import json

import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.core.feature import Family
from dehusk.features.names import parse_feature
from dehusk.formats import list_columns

IMPORTS = [["CreateFileW", "ReadFile"], ["ReadFile", "VirtualAlloc", "OwnHelper"], []]
EXPECTED = {
    "imp_createfilew": [1, 0, 0],
    "imp_ownhelper": [0, 1, 0],
    "imp_readfile": [1, 1, 0],
    "imp_virtualalloc": [0, 1, 0],
}


def read_inputs(data, **options):
    return dehusk.load(data, **options).to_pandas().to_dict("list")


@pytest.mark.parametrize("encode", [list, repr, json.dumps, " ".join, ",".join, "; ".join, "|".join, "\n".join])
@pytest.mark.parametrize("suffix", [None, ".parquet"])
def test_import_lists_become_presence_columns(encode, suffix, tmp_path):
    data = pd.DataFrame({"ImportedSymbols": list(map(encode, IMPORTS)), "label": [0, 1, 1]})
    if suffix:
        data.to_parquet(data := tmp_path / f"t{suffix}")
    assert read_inputs(data) == EXPECTED


def test_library_lists_become_dll_and_import_columns():
    cells = ["KERNEL32.dll:Sleep user32.dll!GetDC", "{'kernel32.dll': ['Sleep', 'ExitProcess']}"]
    inputs = read_inputs(pd.DataFrame({"functions": cells, "libs": ["a.dll b.DLL", "b.dll c.ocx"]}))
    assert {name: values for name, values in inputs.items() if values != [1, 1]} == {
        **{name: [1, 0] for name in ("dll_user32.dll", "imp_getdc", "dll_a.dll")},
        **{name: [0, 1] for name in ("imp_exitprocess", "dll_c.ocx")},
    }
    assert {parse_feature(name).family for name in inputs} == {Family.IMPORT, Family.DLL}


@pytest.mark.parametrize("template", ["{}", "t_{}", "API{}"])
def test_numbered_call_columns_become_trace_columns(template):
    rows = [
        ["ReadFile", "WriteFile", "ReadFile", "Private", None],
        ["CreateFileW", "CreateFileW", "WriteFile", None, None],
    ]
    inputs = read_inputs(pd.DataFrame(rows, columns=map(template.format, range(5))))
    expected = {"createfilew": [0, 1], "private": [1, 0], "readfile": [1, 0], "writefile": [1, 1]}
    assert inputs == {f"cape_api:{name}": values for name, values in expected.items()}
    assert {parse_feature(name).family for name in inputs} == {Family.SANDBOX}


def test_repeated_calls_in_one_cell_are_read_as_trace():
    inputs = read_inputs(pd.DataFrame({"api": ["ReadFile ReadFile WriteFile ReadFile", "WriteFile WriteFile"]}))
    assert inputs == {"cape_api:readfile": [1, 0], "cape_api:writefile": [1, 1]}


def test_other_text_columns_stay_categorical():
    frame = pd.DataFrame(
        {
            "CompanyName": ["Acme Software Inc", "Open Time System"],
            "first_import": ["CreateFileW", "ReadFile"],
            "exports": ["CreateFileW ReadFile", "WriteFile ReadFile"],
        }
    )
    assert dehusk.load(frame).feature_names == list(frame)


def test_expansion_keeps_most_frequent_names_and_matches_naive_reference(monkeypatch):
    monkeypatch.setattr(list_columns, "MAX_COLUMNS_PER_LIST", 3)
    rng, names = np.random.default_rng(0), np.array(["CreateFileW", "ReadFile", "WriteFile", "VirtualAlloc", "GetDC"])
    presence = rng.random((2100, 5)) < [0.9, 0.7, 0.5, 0.3, 0.1]
    dataset = dehusk.load(pd.DataFrame({"imports": [" ".join(names[row]) for row in presence]}))
    assert np.array_equal(dataset.to_numpy(), presence[:, :3])
    assert "The 3 most frequent of 5 names" in dataset.source.notes[0]


@pytest.mark.parametrize("suffix", [".dehusk", ".parquet", ".csv"])
def test_converted_table_has_same_inputs(suffix, tmp_path):
    dehusk.convert(pd.DataFrame({"imports": IMPORTS, "label": [0, 1, 1]}), path := tmp_path / f"t{suffix}")
    assert read_inputs(path) == EXPECTED
    assert "presence columns" in dehusk.load(path).left_out["imports"]
    assert "imports" in dehusk.load(path, keep="imports").feature_names
