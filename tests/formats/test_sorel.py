"""Files written in SOREL-20M's layout. No published file is used."""

import sqlite3
import zlib
from contextlib import closing

import lmdb
import msgspec
import numpy as np
import pytest

import dehusk
from dehusk import InputError
from dehusk.data.dates import compute_date_ranks
from dehusk.data.loading import is_sample_listing
from dehusk.features.ember.columns import list_column_names
from dehusk.features.ember.vectors import vectorise_records
from dehusk.formats import sorel
from tests.features.ember.records import make_record
from tests.pe.samples import GENERATED

# (is_malware, rl_fs_t, packed tag). The second row has no vector.
ROWS = [(0, 1_547_279_640, 0), (1, 1_500_000_000, 0), (1, 1_543_542_570, 3), (1, 1_547_279_639, 0)]


@pytest.fixture(scope="module")
def vectors():
    return vectorise_records([make_record(name, 2) for name in GENERATED], 2)


def write_sorel(directory, values, rows=ROWS):
    with closing(sqlite3.connect(directory / "meta.db")) as connection, connection:
        connection.execute("CREATE TABLE meta (sha256, is_malware, rl_fs_t, packed, rl_ls_const_positives)")
        records = [(f"{number:064x}", *row, 9 * bool(row[0])) for number, row in enumerate(rows)]
        connection.executemany("INSERT INTO meta VALUES (?, ?, ?, ?, ?)", records)
    with lmdb.open(str(directory / "ember_features")) as environment, environment.begin(write=True) as transaction:
        for number, value in zip((0, 2, 3), values, strict=True):
            is_encoded = isinstance(value, bytes)
            content = value if is_encoded else zlib.compress(msgspec.msgpack.encode({0: value.tolist()}))
            transaction.put(f"{number:064x}".encode(), content)
    (directory / "ember_features/lock.mdb").unlink()
    return directory


def test_reader_joins_vectors_labels_dates_and_splits(tmp_path, vectors, monkeypatch):
    monkeypatch.setattr(sorel, "BATCH_ROWS", 1)
    (directory := tmp_path / "so?rel #1").mkdir()
    files = sorted(write_sorel(directory, vectors).rglob("*"))
    assert not is_sample_listing(directory)
    dehusk.convert(directory, tmp_path / "sorel.dehusk")
    for path in (directory, directory / "meta.db", tmp_path / "sorel.dehusk"):
        dataset = dehusk.load(path)
        assert dataset.feature_names == list_column_names(2)
        assert np.array_equal(dataset.to_numpy(), vectors)
        assert (dataset.labels.tolist(), compute_date_ranks(dataset).tolist()) == ([0, 1, 1], [1, 0, 1])
        subsets = dataset.table.to_dataframe([dataset.table.column_index["subset"]])["subset"]
        assert subsets.tolist() == ["test", "train", "validation"]
        assert dataset.attributes["packed"].values.tolist() == [0, 0, 1]  # inferred, not the antivirus tag
        assert "1 rows have no vector" in " ".join(dataset.source.notes)
    assert sorted(directory.rglob("*")) == files


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (b"not zlib", "is malformed"),
        (zlib.compress(msgspec.msgpack.encode({"a": 1})), "is malformed"),
        (zlib.compress(b"\xdd\x00\x40\x00\x00" + bytes(1 << 22)), "is malformed"),
        (np.zeros(5), r"shape \(5,\); expected \(2381,\)"),
    ],
    ids=["not zlib", "no vector", "decompression bomb", "short"],
)
def test_reader_rejects_malformed_vector(tmp_path, vectors, value, message):
    with pytest.raises(InputError, match=message):
        dehusk.load(write_sorel(tmp_path, [*vectors[:2], value]))


@pytest.mark.parametrize(("row", "message"), [((7, 0, 0), "is_malware = 7"), ((1, "May", 0), "rl_fs_t = 'May'")])
def test_reader_rejects_malformed_metadata(tmp_path, vectors, row, message):
    with pytest.raises(InputError, match=message):
        dehusk.load(write_sorel(tmp_path, vectors, [row]))


@pytest.mark.parametrize("name", ["ember_features/data.mdb", "meta.db"])
def test_reader_rejects_truncated_database(tmp_path, vectors, name):
    path = write_sorel(tmp_path, vectors) / name
    path.write_bytes(path.read_bytes()[:-4096])
    with pytest.raises(InputError, match=path.name):
        dehusk.load(tmp_path)


def test_npz_reader_takes_second_positional_array_as_label(tmp_path, vectors):
    np.savez(tmp_path / "test-features.npz", np.sign(vectors) * np.log1p(np.abs(vectors)), np.array([0.0, 1.0, 1.0]))
    assert dehusk.load(tmp_path / "test-features.npz").labels.tolist() == [0, 1, 1]
