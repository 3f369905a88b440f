import bz2

import pyarrow as pa
import pytest
from pyarrow import feather, parquet
from scipy import sparse

import dehusk
from dehusk import InputError
from dehusk.formats import builder, dialect, spreadsheets, streams
from tests.formats.table_variants import encode_arff, encode_workbook, format_delimited

ROWS = [["a", "b"], *[["1", "2"]] * 20]


@pytest.mark.parametrize(
    ("shape", "message"), [((10**9, 2), "limit of 50,000,000 rows"), ((2, 10**9), "limit is 500,000")]
)
def test_load_rejects_oversized_shape_before_reading_values(shape, message):
    with pytest.raises(InputError, match=message):
        dehusk.load(sparse.coo_array(shape))


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
def test_columnar_reader_checks_row_limit_before_reading_values(write, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "MAX_ROWS", 10)
    monkeypatch.delattr(builder.TableBuilder, "append_columns")
    write(pa.table({"a": range(11)}), tmp_path / "t")
    with pytest.raises(InputError, match="limit of 10 rows"):
        dehusk.load(tmp_path / "t")


@pytest.mark.parametrize(
    ("module", "limit", "name", "content", "message"),
    [
        (builder, "MAX_ROWS", "t.csv", format_delimited(ROWS).encode(), "limit of 10 rows"),
        (builder, "MAX_COLUMNS", "t.csv", b"a," * 10 + b"a\n" + b"1," * 10 + b"1\n", "11 columns"),
        (dialect, "MAX_LINE_BYTES", "t.csv", b"a" * 100, "MiB per line"),
        (spreadsheets, "MAX_CELLS", "t.arff", encode_arff(ROWS), "limit of 10 cells"),
        (spreadsheets, "MAX_CELLS", "t.xlsx", encode_workbook(ROWS), "limit of 10 cells"),
        (spreadsheets, "MAX_WORKBOOK_BYTES", "t.xlsx", encode_workbook(ROWS), "when decompressed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_enforces_size_limit(module, limit, name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(module, limit, 10)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        dehusk.load(tmp_path / name)


@pytest.mark.parametrize(("name", "header"), [("t.csv.bz2", b"a,b\n"), ("t.xlsx.bz2", b"")])
def test_load_rejects_decompression_bomb(name, header, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MIN_DECOMPRESSION_LIMIT_BYTES", 1 << 20)
    (tmp_path / name).write_bytes(bz2.compress(header + (b"1" * 500 + b",0\n") * 4000))
    with pytest.raises(InputError, match="compression ratio limit of 500"):
        dehusk.load(tmp_path / name)


def test_load_rejects_excessive_blank_lines(tmp_path):
    (tmp_path / "t.csv").write_bytes(b"\n" * 200_000)
    with pytest.raises(InputError, match="is not a table"):
        dehusk.load(tmp_path / "t.csv")
