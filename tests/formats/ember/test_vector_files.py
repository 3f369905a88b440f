"""EMBER's vectors as .dat, as .npz and as anonymous columns."""

import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.core.errors import InputError
from dehusk.features.ember.columns import WIDTHS, list_column_names
from dehusk.features.ember.extraction.extractor import extract_record
from dehusk.features.ember.vectors import vectorise_records
from tests.features.ember.records import make_record
from tests.pe.samples import GENERATED

LABELS = np.array([0, -1, 1], np.int32)


def make_vectors(version=3, **options):
    return vectorise_records([make_record(name, version) for name in GENERATED], version, **options)


def write_dat(directory, values, labels=LABELS, subset="test"):
    values.tofile(directory / f"X_{subset}.dat")
    if labels is not None:
        labels.tofile(directory / f"y_{subset}.dat")
    return directory


def join_notes(dataset):
    return " ".join(dataset.source.notes)


def assert_ember_columns(dataset, version):
    assert dataset.feature_names == list_column_names(version)
    assert np.array_equal(dataset.to_numpy(), make_vectors(version))
    packed = dataset.attributes["packed"]
    assert (packed.values.tolist(), packed.inferred) == ([0, 0, 1], True)


@pytest.mark.parametrize(("version", "label_type"), [(1, np.float32), (2, np.float32), (3, np.int32)])
def test_dat_reader_maps_each_version(tmp_path, version, label_type):
    dataset = dehusk.load(write_dat(tmp_path, make_vectors(version), LABELS.astype(label_type)))
    assert_ember_columns(dataset, version)
    assert dataset.labels.tolist() == [0, -1, 1]
    assert not dataset.table.blocks[dataset.table.columns[0].block].flags.writeable


def test_dat_reader_drops_trailing_zero_rows(tmp_path):
    zeros, pdf = np.zeros((2, WIDTHS[3]), np.float32), vectorise_records([extract_record(b"%PDF-1.7", 3)], 3)
    values = np.vstack([zeros[:1], pdf, make_vectors(), zeros])
    dataset = dehusk.load(write_dat(tmp_path, values, np.array([0, 1, 0, 0, 1, 0, 0], np.int32)))
    assert dataset.labels.tolist() == [-1, -1, 0, 0, 1]
    assert "The last 2 rows are all zeros" in join_notes(dataset)
    assert "not of PE files" in join_notes(dataset)


def test_duplicate_vectors_share_group(tmp_path):
    dataset = dehusk.load(write_dat(tmp_path, np.tile(make_vectors(), (2, 1)), np.tile(LABELS, 2)))
    assert dataset.duplicate_count == 3
    assert dataset.groups[:3].tolist() == dataset.groups[3:].tolist()


def test_directory_reader_selects_test_subset(tmp_path):
    write_dat(tmp_path, make_vectors()[:1], None, "train")
    dataset = dehusk.load(write_dat(tmp_path, make_vectors()))
    assert (len(dataset), "also holds X_train.dat" in join_notes(dataset)) == (3, True)
    assert dehusk.load(tmp_path / "X_train.dat").labels.tolist() == [-1]


@pytest.mark.parametrize(
    ("entry_name", "expected_note"), [("original", "a letter at a time"), ("patched", "hashed whole")]
)
def test_dat_reader_detects_entry_name_hashing(tmp_path, entry_name, expected_note):
    assert expected_note in join_notes(dehusk.load(write_dat(tmp_path, make_vectors(2, entry_name=entry_name))))


@pytest.mark.parametrize(
    ("corrupt", "labels", "message"),
    [
        (lambda values: values.ravel()[:-1], LABELS, "truncated"),
        (np.zeros_like, LABELS, "holds no PE file"),
        (np.copy, LABELS[:2], "counts must be equal"),
        (np.copy, np.tile(LABELS, 4), "matrix of tags"),
        (np.copy, LABELS + 5, "may be families"),
    ],
)
def test_dat_reader_rejects_invalid_files(tmp_path, corrupt, labels, message):
    with pytest.raises(InputError, match=message):
        dehusk.load(write_dat(tmp_path, corrupt(make_vectors()), labels))


@pytest.mark.parametrize("order", ["C", "F"])
def test_npz_reader_joins_bodmas_metadata(tmp_path, order):
    np.savez_compressed(
        tmp_path / "bodmas.npz", X=np.asarray(make_vectors(2), order=order), y=[0, 0, 1], other=[3, 1, 2]
    )
    lines = [f"{n:064x},2020-0{n + 1}-01 00:00:00+00:00,{'zbot' * (n == 2)}" for n in range(3)]
    (tmp_path / "bodmas_metadata.csv").write_text("\n".join(["sha,timestamp,family", *lines]))
    dataset = dehusk.load(tmp_path / "bodmas.npz")
    assert_ember_columns(dataset, 2)
    assert (dataset.labels.tolist(), dataset.ids[2]) == ([0, 0, 1], f"{2:064x}")
    assert {"date", "family", "other"} <= dataset.left_out.keys()


def test_npz_reader_never_unpickles_members(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, X=make_vectors(), y=[0, 0, 1], names=np.array(["a", 1, None], object))
    assert "'names' is pickled, and was not read" in join_notes(dehusk.load(path))
    np.savez(path, X=make_vectors().astype(object))
    with pytest.raises(InputError, match="pickles can run code"):
        dehusk.load(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match=r"Cannot read a\.npz"):
        dehusk.load(path)


@pytest.mark.parametrize(
    ("version", "name_template", "first_number"), [(1, "{}", 0), (2, "F{}", 1), (3, "Column_{}", 0)]
)
def test_load_assigns_ember_names_to_anonymous_columns(version, name_template, first_number):
    names = [name_template.format(first_number + number) for number in range(WIDTHS[version])]
    dataset = dehusk.load(pd.DataFrame(make_vectors(version), columns=names), label=[0, 0, 1])
    assert_ember_columns(dataset, version)
    assert dataset.source.original_names[list_column_names(version)[0]] == names[0]


def test_load_assigns_ember_names_to_array_and_keeps_supplied_packing():
    assert_ember_columns(dehusk.load(make_vectors()), 3)
    packed = dehusk.load(make_vectors(), packed=[1, 0, 0]).attributes["packed"]
    assert (packed.values.tolist(), packed.inferred) == ([1, 0, 0], False)


def test_load_keeps_names_of_other_widths_and_notes_scaled_vectors():
    assert not dehusk.load(make_vectors()[:, :-1]).feature_names[0].startswith("ember")
    scaled = dehusk.load(3 * make_vectors())
    assert "packed" not in scaled.attributes
    assert "scaled or not EMBER vectors" in join_notes(scaled)
