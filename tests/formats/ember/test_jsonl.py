import bz2
import gc
import gzip
import lzma
import tarfile
import zipfile

import numpy as np
import pytest

import dehusk
from dehusk.core.errors import InputError
from dehusk.data.dates import compute_date_ranks
from dehusk.data.selection import select_usable_rows
from dehusk.features.ember.columns import WIDTHS, list_column_names
from dehusk.features.ember.extraction.extractor import extract_record
from dehusk.features.ember.vectors import vectorise_records
from dehusk.formats.ember import jsonl
from dehusk.formats.reading import is_table_directory
from tests.features.ember.records import encode_jsonl, make_record


def make_records(version=3):
    samples = [("plain32", 0), ("packed32", 1), ("signed64", -1)]
    return [make_record(name, version, number, label=label) for number, (name, label) in enumerate(samples)]


def load_records(directory, records, **options):
    (directory / "records.jsonl").write_bytes(encode_jsonl(records))
    return dehusk.load(directory / "records.jsonl", **options)


def join_notes(dataset):
    return " ".join(dataset.source.notes)


@pytest.mark.parametrize("version", WIDTHS)
def test_reader_vectorises_records_and_infers_packing(tmp_path, monkeypatch, version):
    monkeypatch.setattr(jsonl, "MAX_BATCH_ROWS", 2)
    dataset = load_records(tmp_path, make_records(version))
    assert dataset.feature_names == list_column_names(version)
    assert np.array_equal(dataset.to_numpy(), vectorise_records(make_records(version), version))
    assert (dataset.labels.tolist(), list(dataset.ids)) == ([0, 1, -1], [f"{n:064x}" for n in range(3)])
    packed = dataset.attributes["packed"]
    assert (packed.values.tolist(), packed.inferred) == ([0, 1, 0], True)
    assert dataset.attributes["signed"].values.tolist() == [0, 0, 1]
    assert "1 of the 3 rows have no label" in join_notes(dataset)
    assert dataset.source.tokens.row_counts == (1, 0, 0, 1, 0, 0, 1)


def test_reader_matches_reference_vectors(shared):
    with np.load(shared / "data/ember2024/reference.npz") as reference:
        dataset = dehusk.load(shared / "data/ember2024/reference.jsonl.gz")
        assert np.array_equal(dataset.to_numpy(), reference["vectors"])
    with np.load(shared / "data/ember2017/reference.npz") as reference:
        for hashing in "original", "patched":
            dataset = dehusk.load(shared / "data/ember2017", entry_name=hashing)
            assert np.array_equal(dataset.to_numpy(), reference[hashing])


def test_reader_excludes_metadata_from_inputs(tmp_path):
    tags = {"family": "zbot", "packer": ["upx"], "group": ["apt0"], "behavior": ["worm"], "detection_ratio": "60/70"}
    records = [
        make_record(number=0, label=1, first_submission_date=1_700_000_000, **tags),
        make_record("signed64", number=1, label=0, first_submission_date=1_600_000_000),
    ]
    dataset = load_records(tmp_path, records)
    assert dataset.feature_names == list_column_names(3)
    assert {"date", "family", "packer_name", "threat_group", "behavior", "detection_ratio"} <= dataset.left_out.keys()
    assert dataset.attributes["packed"].values.tolist() == [0, 0]
    assert (dataset.roles.group, compute_date_ranks(dataset).tolist()) == (None, [1, 0])


def test_reader_excludes_duplicates_and_non_pe_records(tmp_path):
    non_pe_records = [extract_record(b"%PDF-1.7", 3) | {"file_type": "PDF"}, extract_record(b"\x7fELF", 3)]
    dataset = load_records(
        tmp_path, [*make_records(), *make_records(), *non_pe_records, extract_record(b"MZ, but malformed", 3)]
    )
    assert len(dataset) == 4
    assert "3 records repeat" in join_notes(dataset)
    assert "1 PDF, 1 of no stated type" in join_notes(dataset)
    with pytest.raises(InputError, match="no PE files"):
        load_records(tmp_path, non_pe_records)


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_reader_accepts_compressed_and_rejects_truncated_file(tmp_path, suffix, codec):
    path, content = (
        tmp_path / f"a.jsonl.{suffix}",
        codec.compress(b"\xef\xbb\xbf" + encode_jsonl(make_records()) + b"\r\n"),
    )
    path.write_bytes(content)
    assert len(dehusk.load(path)) == 3
    path.write_bytes(content[:-40])
    with pytest.raises(InputError, match=path.name):
        dehusk.load(path)


def test_reader_accepts_directory_and_archives(tmp_path):
    directory = tmp_path / "ember2018"
    directory.mkdir()
    (directory / "train_features_0.jsonl").write_bytes(encode_jsonl(make_records(2)[:2]))
    (directory / "test_features.jsonl").write_bytes(encode_jsonl(make_records(2)[2:]))
    with tarfile.open(tmp_path / "ember.tar.bz2", "w:bz2") as tar, zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        tar.add(directory, directory.name)
        for file in directory.iterdir():
            archive.write(file, file.name)
    assert is_table_directory(directory)
    for path in directory, tmp_path / "ember.tar.bz2", tmp_path / "a.zip":
        dataset = dehusk.load(path)
        assert dataset.labels.tolist() == [-1, 0, 1]
        assert "2 train, 1 test" in join_notes(dataset)
    assert select_usable_rows(dataset, directory / "train_features_0.jsonl").tolist() == [0]


def test_is_table_directory_ignores_unrelated_jsonl(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"event": 1}\n')
    assert not is_table_directory(tmp_path)


def test_supplied_packing_replaces_inferred_packing(tmp_path):
    packed = load_records(tmp_path, make_records(), packed=[1, 0, 1]).attributes["packed"]
    assert (packed.values.tolist(), packed.inferred) == ([1, 0, 1], False)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: b"\n", "holds no EMBER records"),
        (lambda text: b'{"a": 1}', "is JSON, but not EMBER"),
        (lambda text: text[:-50], "line 3 .* truncated"),
        (lambda text: text + encode_jsonl(make_records(2)), "line 4 is not an EMBER version 3 record"),
        (lambda text: text.replace(b'"label": 1', b'"label": 7'), "line 2 has the label 7"),
    ],
)
def test_reader_reports_line_of_malformed_record(tmp_path, corrupt, message):
    (tmp_path / "a.jsonl").write_bytes(corrupt(encode_jsonl(make_records())))
    with pytest.raises(InputError, match=message):
        dehusk.load(tmp_path / "a.jsonl")
    assert gc.isenabled()
