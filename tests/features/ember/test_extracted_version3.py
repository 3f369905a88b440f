import csv
import os
import random
import struct
from pathlib import Path

import numpy as np
import pefile
import pytest

from dehusk.core.errors import InputError
from dehusk.features.ember.columns import get_column_indices
from dehusk.features.ember.extraction.extractor import EmberExtractor, extract_file, extract_record
from dehusk.features.ember.pefile_warnings import WARNINGS, list_warning_keys
from dehusk.features.ember.vectors import vectorise_records
from dehusk.pe.image import Image, MalformedFileError
from tests.pe.mutations import ReferencePE, build_full_sample, find_mutation_targets, mutate_sample
from tests.pe.samples import GENERATED, LAUNCHERS, build_sample, load_sample

COLUMN_INDICES = get_column_indices(3)
FIRST_WARNING = COLUMN_INDICES[f"warning_{WARNINGS[0].name}"]


def get_set_flags(header, prefix):
    return {key.removeprefix(prefix) for key, is_set in vars(header).items() if key.startswith(prefix) and is_set}


def assert_record_matches_pefile(record, pe):
    for actual, section in zip(record["section"]["sections"], pe.sections, strict=True):
        assert actual["entropy"] == pytest.approx(section.get_entropy(), abs=1e-9)
        assert set(actual["props"]) == get_set_flags(section, "IMAGE_SCN_")
    overlay = pe.get_overlay() or b""
    assert record["section"]["overlay"]["size"] == len(overlay)
    assert set(record["header"]["coff"]["characteristics"]) == get_set_flags(pe.FILE_HEADER, "IMAGE_FILE_")
    dll_flags = record["header"]["optional"]["dll_characteristics"]
    assert set(dll_flags) == get_set_flags(pe.OPTIONAL_HEADER, "IMAGE_DLLCHARACTERISTICS_")
    assert record["imports"] == {
        (dll := library.dll.decode()): [
            entry.name.decode() if entry.name else f"{dll}:ordinal{entry.ordinal}" for entry in library.imports
        ]
        for library in getattr(pe, "DIRECTORY_ENTRY_IMPORT", ())
    }
    assert record["pefilewarnings"] == list_warning_keys(pe.get_warnings())


@pytest.mark.parametrize("name", [*GENERATED, *LAUNCHERS])
def test_bytes_image_and_batch_give_identical_vectors(name):
    data, extractor = load_sample(name), EmberExtractor(3)
    vector, record = extract_file(data, 3)
    assert_record_matches_pefile(record, ReferencePE(data=data))
    assert extract_file(Image(data), 3).record == record
    ((_, batch),) = extractor.decode_columns([extractor.extract_row(Image(data))])
    assert np.array_equal(batch, [vector])


@pytest.mark.parametrize("is_64", [False, True])
def test_warning_columns_match_pefile_on_malformed_files(is_64):
    data, rng = build_full_sample(is_64), random.Random(10 + is_64)
    kinds, records, expected = find_mutation_targets(data), [], []
    for _ in range(300):
        variant = mutate_sample(data, kinds, rng)
        records.append(extract_record(variant, 3))
        try:
            pe = ReferencePE(data=variant)
        except Exception:
            assert not records[-1]["general"]["is_pe"]
            expected.append([])
            continue
        assert_record_matches_pefile(records[-1], pe)
        expected.append(list_warning_keys(pe.get_warnings()))
    columns = vectorise_records(records, 3)[:, FIRST_WARNING:]
    assert columns.tolist() == [[*(kind.key in keys for kind in WARNINGS), len(keys)] for keys in expected]
    assert columns[:, :-1].any(axis=0).sum() >= 25


def test_unknown_magic_sets_warning_column():
    data = bytearray(build_sample())
    struct.pack_into("<H", data, ReferencePE(data=bytes(data)).OPTIONAL_HEADER.get_file_offset(), 0x107)
    assert extract_file(bytes(data), 3).vector[COLUMN_INDICES["warning_bad_optional_header_magic"]] == 1


def test_imports_reproduce_reference_quirks():
    record = extract_record(build_sample(imports={"WS2_32.dll": [23, 4000], "A.dll": [7]}), 3)
    assert record["imports"] == {"WS2_32.dll": ["socket", "ord4000"], "A.dll": ["A.dll:ordinal7"]}
    repeated = build_sample(imports={"a.dll": ["First"], "b.dll": ["Second"]}).replace(b"b.dll\0", b"a.dll\0")
    assert extract_record(repeated, 3)["imports"] == {"a.dll": ["Second"]}


def test_overlay_includes_signature():
    data = load_sample("signed64")
    table = pefile.PE(data=data, fast_load=True).OPTIONAL_HEADER.DATA_DIRECTORY[4]
    assert extract_file(data, 3).vector[COLUMN_INDICES["overlay_size"]] == table.Size > 0


@pytest.mark.parametrize("data", [b"M", b"MZ", b"%PDF-1.7 and some text"])
def test_non_pe_bytes_give_byte_features_only(data):
    vector, _ = extract_file(data, 3)
    assert (vector[COLUMN_INDICES["general_size"]], vector[COLUMN_INDICES["general_is_pe"]]) == (len(data), 0)
    assert not vector[COLUMN_INDICES["header_timestamp"] :].any()


def test_extraction_rejects_invalid_arguments():
    with pytest.raises(MalformedFileError, match="empty"):
        extract_file(b"", 3)
    with pytest.raises(InputError, match="versions 2 and 3"):
        extract_file(build_sample(), 1)
    with pytest.raises(InputError, match="patched"):
        EmberExtractor(2, "whole")


@pytest.mark.skipif("DEHUSK_CORPUS" not in os.environ, reason="DEHUSK_CORPUS does not name the harmless corpus")
def test_reference_files_give_reference_vectors(shared):
    corpus_directory = Path(os.environ["DEHUSK_CORPUS"])
    with (corpus_directory / "manifest.csv").open() as manifest:
        paths = {row["sha256"]: corpus_directory / row["path"] for row in csv.DictReader(manifest)}
    with np.load(shared / "data/ember2024/reference.npz") as reference:
        actual = vectorise_records([extract_record(paths[sha256].read_bytes(), 3) for sha256 in reference["sha256"]], 3)
        np.testing.assert_allclose(actual, reference["vectors"], rtol=2e-7)
