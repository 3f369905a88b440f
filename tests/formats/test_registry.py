"""A format that is defined in one module and listed in the registry works through the public functions."""

import json

import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk import InputError
from dehusk.formats import registry
from dehusk.formats.builder import TableBuilder
from dehusk.formats.reading import is_table_directory
from dehusk.formats.table_format import TableFormat, TableWriter

MAGIC = b"TOY1"
FRAME = pd.DataFrame({"CheckSum": [4294967295, 7, 0], "linker": ["gcc", "lld", "gcc"], "label": [0, 1, 1]})


def read_toy_table(request):
    path = request.path / "table.toy" if request.path.is_dir() else request.path
    columns = json.loads(path.read_bytes().removeprefix(MAGIC))
    builder = TableBuilder()
    builder.append_columns(list(columns), list(columns.values()))
    return builder


def write_toy_table(source, path):
    frame = source.table.to_dataframe(range(len(source.table.columns)))
    path.write_bytes(MAGIC + json.dumps(frame.to_dict("list")).encode())


def is_toy_directory(path):
    return (path / "table.toy").is_file()


TOY_FORMAT = TableFormat(
    matches=lambda request: request.file_header.startswith(MAGIC) or is_toy_directory(request.path),
    read=read_toy_table,
    reserved_suffixes=(".toy0",),
    writer=TableWriter((".toy",), write_toy_table, lambda path: path.read_bytes().startswith(MAGIC)),
    is_table_directory=is_toy_directory,
)


@pytest.fixture
def toy_path(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "TABLE_FORMATS", (TOY_FORMAT, *registry.TABLE_FORMATS))
    dehusk.convert(FRAME, tmp_path / "table.toy")
    return tmp_path / "table.toy"


def test_registered_format_round_trips_table(toy_path):
    assert toy_path.read_bytes().startswith(MAGIC)
    dataset = dehusk.load(toy_path.rename(toy_path.with_name("no suffix")), packed=[1, 0, 1])
    pd.testing.assert_frame_equal(dataset.to_pandas(), dehusk.load(FRAME).to_pandas())
    assert (dataset.labels.tolist(), dataset.attributes["packed"].values.tolist()) == ([0, 1, 1], [1, 0, 1])


def test_registered_format_reads_directory(toy_path):
    assert is_table_directory(toy_path.parent)
    assert dehusk.load(toy_path.parent).labels.tolist() == [0, 1, 1]


def test_registered_writer_overwrites_its_output(toy_path):
    dehusk.convert(FRAME[:2], toy_path)
    assert len(dehusk.load(toy_path)) == 2


def test_convert_rejects_reserved_suffix_and_lists_registered_ones(toy_path):
    with pytest.raises(InputError, match=r"does not write table\.toy0.* \.toy, \.dehusk, \.parquet, \.csv"):
        dehusk.convert(FRAME, toy_path.with_suffix(".toy0"))


@pytest.mark.parametrize("name", ["t.pickle", "t.npz", "t.json", "t.csv"])
def test_file_format_never_receives_directory(name, tmp_path):
    (tmp_path / name).mkdir()
    with pytest.raises(InputError, match="is a directory, not a table"):
        dehusk.load(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("t.dehusk", "cannot be added to t.dehusk"), ("t.parquet", "already has a column 'label'")],
)
def test_load_rejects_conflicting_extra_column(name, message, tmp_path):
    dehusk.convert(FRAME, tmp_path / name)
    with pytest.raises(InputError, match=message):
        dehusk.load(tmp_path / name, label=np.array([1, 0, 0]))
