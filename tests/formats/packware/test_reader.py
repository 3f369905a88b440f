import gzip
import pickle
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest

from dehusk.core.errors import InputError
from dehusk.formats.packware import pickle_parser
from dehusk.formats.packware.dataframe import read_frame
from dehusk.formats.packware.reader import read_packware_pickle
from tests.formats.packware.legacy_pickle import (
    PickledCall,
    dump_pickle,
    make_consolidated_frame,
    make_legacy_frame,
    make_raw_array,
)

COLUMNS = {
    "sample_sha1": ["a", "b", "c", "d"],
    "malicious": np.array([False, False, True, True]),
    "header_ImageBase": np.array([2**53 + 1, 0, -1, 4]),
    "source": ["wild", "lab-v3", "wild-ember", "wild"],
    "packed": np.array([False, True, True, True]),
    "similarity": np.array([0.1, 0.2, np.nan, 0.4]),
    'string_b"Ft\'~<"': np.array([True, True, False, True]),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "wild.pickle"


def read_dataframe(path):
    table = read_packware_pickle(path).table
    return table.to_dataframe(range(len(table.columns)))


def assert_frames_equal(actual, expected):
    expected = expected.reset_index(drop=True)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_column_type=False, check_exact=True)


@pytest.mark.parametrize("version", ["0.23.4", "0.24.2", "0.25.3"])
def test_reader_matches_pandas_on_legacy_pickles(shared, version):
    path = shared / "data" / "old-pickles" / f"old_{version}.pickle"
    with warnings.catch_warnings(action="ignore"):
        expected = pd.read_pickle(path)
    assert_frames_equal(read_dataframe(path), expected)


@pytest.mark.parametrize("protocol", [3, 4])
def test_reader_keeps_wild_rows_and_drops_index(path, protocol):
    source = read_packware_pickle(dump_pickle(make_consolidated_frame(COLUMNS), path, protocol))
    assert_frames_equal(read_dataframe(path), pd.DataFrame(COLUMNS).iloc[[0, 2, 3]])
    assert "3 of 4 rows" in source.notes[0]
    assert "1 UB + 2 PM rows" in source.notes[1]


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_reader_accepts_current_pandas_pickles(path, protocol):
    row_major = pd.DataFrame(np.arange(12.0).reshape(4, 3), columns=["x", "y", "z"], copy=False)
    strings = pd.DataFrame(np.array([list("ab"), list("cd"), list("ef"), list("gh")], object), dtype=object, copy=False)
    frame = pd.concat(
        [pd.DataFrame({**COLUMNS, "gaps": ["é", None, "", "x"]}), row_major, strings.add_prefix("w")], axis=1
    )
    frame.iloc[1:].to_pickle(path, protocol=protocol)
    assert_frames_equal(read_dataframe(path), frame.iloc[2:].infer_objects())
    row_major.to_pickle(path, protocol=protocol)
    assert_frames_equal(read_dataframe(path), row_major)


def test_reader_accepts_any_memory_and_byte_order(path):
    numbers = np.arange(6, dtype=">i8").reshape(3, 2).T
    strings = np.array([list("ab"), list("cd"), list("ef")], object).T
    dump_pickle(make_legacy_frame(list("wxyz"), [(slice(2, None, -2), numbers), (slice(1, 5, 2), strings)], 3), path)
    assert read_dataframe(path).to_dict("list") == {"w": [1, 3, 5], "x": list("ace"), "y": [0, 2, 4], "z": list("bdf")}


def test_reader_converts_object_cells(path):
    columns = {
        "filled": [True, -1, False],
        "gap": [True, float("nan"), False],
        "scalars": [np.int64(7), np.bool_(True), np.float64(0.5)],
        "name": [np.str_(".text"), b"\xff", -1],
    }
    actual = read_dataframe(dump_pickle(make_consolidated_frame(columns), path)).fillna(9).to_dict("list")
    assert actual == {
        "filled": [1, -1, 0],
        "gap": [1, 9, 0],
        "scalars": [7, 1, 0.5],
        "name": [".text", r"b'\xff'", "-1"],
    }


@pytest.mark.parametrize("label", ["malicious", "benign"])
def test_reader_notes_only_unpublished_counts(path, label):
    category = np.repeat([0, 1, 3], [4396, 12647, 33681])
    columns = {label: (category >= 2) == (label == "malicious"), "packed": category % 2 == 1}
    assert read_packware_pickle(dump_pickle(make_consolidated_frame(columns), path)).notes == ()
    columns["packed"][0] = True
    assert "4,395 UB + 12,648 PB" in read_packware_pickle(dump_pickle(make_consolidated_frame(columns), path)).notes[0]


def test_reader_keeps_all_rows_without_wild_source(path):
    source = read_packware_pickle(dump_pickle(make_consolidated_frame({"source": ["mine", "yours"]}), path))
    assert source.table.n_rows == 2
    assert "all rows were kept" in source.notes[0]
    assert "not checked" in source.notes[1]


def test_read_frame_maps_large_blocks(path):
    dump_pickle(make_legacy_frame(list("abcd"), [(slice(0, 4, 1), np.ones((4, 1 << 22), bool))], 1), path)
    tracemalloc.start()
    frame = read_frame(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert frame.get_column("d").sum() == 1 << 22
    assert peak < 1 << 20


def make_marker_pickles(marker):
    """Return, by technique, pickles that create the directory `marker` when `pickle.loads` evaluates them."""
    target = f"{marker}\n".encode()

    def encode_text(value):
        return pickle.BINUNICODE + len(value.encode()).to_bytes(4, "little") + value.encode()

    call = encode_text(str(marker)) + pickle.TUPLE1 + pickle.REDUCE + pickle.STOP
    return {
        "GLOBAL": b"cos\nmkdir\n(V" + target + b"tR.",
        "INST": b"(V" + target + b"ios\nmkdir\n.",
        "OBJ": b"(cos\nmkdir\nV" + target + b"o.",
        "STACK_GLOBAL": b"\x80\x04" + encode_text("os") + encode_text("mkdir") + b"\x93" + call,
        "memo overwritten": b"\x80\x04]("
        + (
            encode_text("numpy")
            + b"q\0"
            + encode_text("dtype")
            + b"q\1"
            + encode_text("os")
            + b"q\0"
            + encode_text("mkdir")
            + b"q\1"
        )
        + (b"eh\0h\1\x93" + call),
        "allowed name popped": b"\x80\x04"
        + encode_text("os")
        + encode_text("mkdir")
        + encode_text("numpy")
        + encode_text("dtype")
        + b"00\x93"
        + call,
        "dotted": b"\x80\x04" + encode_text("pathlib") + encode_text("os.mkdir") + b"\x93" + call,
    }


@pytest.mark.parametrize("technique", make_marker_pickles(""))
def test_reader_rejects_disallowed_global_without_executing_it(path, tmp_path, technique):
    marker = tmp_path / "marker"
    path.write_bytes(make_marker_pickles(marker)[technique])
    with pytest.raises(InputError, match="rejected"):
        read_packware_pickle(path)
    assert not marker.exists()
    pickle.loads(path.read_bytes())
    assert marker.exists()


def test_reader_rejects_nested_or_trailing_disallowed_global(path, tmp_path):
    frame = make_consolidated_frame(COLUMNS)
    frame.state["_metadata"].append(PickledCall("os.mkdir", str(tmp_path / "marker")))
    with pytest.raises(InputError, match=r"wild\.pickle.*'os\.mkdir'.*allow-list"):
        read_packware_pickle(dump_pickle(frame, path))
    path.write_bytes(
        dump_pickle(make_consolidated_frame(COLUMNS), path).read_bytes()
        + make_marker_pickles(tmp_path / "marker")["GLOBAL"]
    )
    with pytest.raises(InputError, match="more data follows"):
        read_packware_pickle(path)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (make_raw_array((1, 2), np.dtype(object), b"\x41" * 16), "do not match"),
        (make_raw_array((1, 2), np.dtype(bool), b"\1"), "do not match"),
        (make_raw_array((1, 2**30), np.dtype(bool), b"\1"), "more data than the file"),
        (make_raw_array((1, -1), np.dtype(bool), b"\1"), "shape"),
        (make_raw_array((1, 1), np.dtype([("pointer", object)]), b"\x41" * 8), "neither text"),
        (make_raw_array((1, 1), np.dtype(object), [[1]]), "neither text"),
        (
            make_raw_array(
                (1, 1), np.dtype(object), [PickledCall("numpy.core.multiarray.scalar", np.dtype("O"), b"A" * 8)]
            ),
            "cell",
        ),
        (PickledCall("numpy.ndarray", (2**40,)), "unsupported type"),
        (np.array([["x" * 100_000] * 1000], object), "more data than the file"),
        (np.ones((2, 2)), "malformed"),
        (np.ones((1, 0)), "empty"),
    ],
)
def test_reader_rejects_invalid_arguments_of_allowed_globals(path, values, message):
    with pytest.raises(InputError, match=message):
        read_packware_pickle(dump_pickle(make_legacy_frame(["a"], [(slice(0, 1, 1), values)], 2), path))


def test_reader_limits_repeated_array_references(path):
    block = np.ones((1, 100_000), bool)
    frame = make_legacy_frame([f"c{n}" for n in range(50)], [(slice(n, n + 1, 1), block) for n in range(50)], 1)
    with pytest.raises(InputError, match="more data than the file"):
        read_packware_pickle(dump_pickle(frame, path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (gzip.compress(pickle.dumps([1])), "decompress"),
        (pickle.dumps([1]), "DataFrame"),
        (pickle.dumps(pd.DataFrame([[1, 2]], columns=["a", "a"])), "more than one column"),
        (b"\x80\x04})" + b"\x85" * 500 + b"Ns.", "tuple where"),
        (b"\x80\x04" + b"]" * 2000 + b".", "objects"),
        (b"\x80\x04\x8e" + b"\xff" * 8 + b".", "truncated"),
    ],
)
def test_reader_rejects_non_table_content(path, monkeypatch, content, message):
    monkeypatch.setattr(pickle_parser, "MAX_OBJECTS", 1000)
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_packware_pickle(path)


def test_reader_reports_missing_file(path):
    with pytest.raises(InputError, match=r"wild\.pickle: No such file"):
        read_packware_pickle(path)


@pytest.mark.parametrize("layout", ["legacy", "current"])
def test_corrupted_pickle_raises_only_input_error(tmp_path, path, layout):
    original = (
        dump_pickle(make_consolidated_frame(COLUMNS), path).read_bytes()
        if layout == "legacy"
        else pickle.dumps(pd.DataFrame(COLUMNS), 5)
    )
    rng, rejected_count = np.random.default_rng(0), 0
    for attempt in range(1000):
        corrupted = bytearray(original[: rng.integers(len(original))] if attempt % 10 == 0 else original)
        if attempt % 10:
            corrupted[rng.integers(len(corrupted))] = rng.integers(256)
        (tmp_path / f"{attempt}.pickle").write_bytes(corrupted)
        try:
            read_packware_pickle(tmp_path / f"{attempt}.pickle")
        except InputError:
            rejected_count += 1
    assert 100 < rejected_count < 1000
