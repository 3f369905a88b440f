"""Quirks observed in LIEF 0.9.0. benchmarks/ember_extraction.py compares whole corpora with LIEF itself."""

import json

import numpy as np
import pytest

from dehusk.features.ember.columns import get_hash_blocks
from dehusk.features.ember.extraction.extractor import extract_file, extract_record
from dehusk.features.ember.hashing import BlockKind
from dehusk.features.ember.packing import has_stub_imports
from dehusk.pe.image import Image, MalformedFileError
from tests.pe.samples import build_sample, load_sample, patch_bytes


def get_key_structure(value):
    """Return the nested keys of `value`, excluding those under "imports"."""
    if isinstance(value, dict):
        return {key: None if key == "imports" else get_key_structure(child) for key, child in value.items()}
    return get_key_structure(value[0]) if isinstance(value, list) and value and isinstance(value[0], dict) else None


def remove_lookup_tables(data):
    image = Image(data)
    for index in range(len(image.libraries)):
        data = patch_bytes(data, image.get_directory(1).offset + 20 * index, "<I", 0)
    return data


def test_record_keys_match_published_record(shared):
    with (shared / "data/ember2017/train_features_0_head.jsonl").open() as lines:
        published = get_key_structure(json.loads(next(lines)))
    actual = get_key_structure(extract_record(build_sample(), 2))
    assert actual.pop("datadirectories").keys() == {"name", "size", "virtual_address"}
    assert actual == {key: value for key, value in published.items() if key not in ("label", "appeared")}


def test_record_uses_lief_names():
    record = extract_record(build_sample(), 2)
    assert record["header"]["coff"]["machine"] == "I386"
    assert "CHARA_32BIT_MACHINE" in record["header"]["coff"]["characteristics"]
    assert extract_record(load_sample("signed64"), 2)["header"]["optional"]["magic"] == "PE32_PLUS"
    assert record["section"]["sections"][0]["props"] == ["CNT_CODE", "MEM_EXECUTE", "MEM_READ"]
    assert record["imports"]["WS2_32.dll"] == ["ordinal23", "ordinal4000"]
    assert (record["general"]["imports"], record["exports"]) == (4, ["Start", "Stop"])
    assert len(record["datadirectories"]) == 15


def test_entry_section_is_first_executable_section():
    data = load_sample("packed32")
    assert (Image(data).entry_section.name, extract_record(data, 2)["section"]["entry"]) == ("UPX1", "UPX0")


def test_library_without_lookup_table_gives_first_import_only():
    imports = {"KERNEL32.DLL": ["LoadLibraryA", "GetProcAddress", "VirtualProtect"], "USER32.dll": ["GetDC"]}
    vector, record = extract_file(remove_lookup_tables(build_sample(imports=imports)), 2)
    assert record["imports"] == {"KERNEL32.DLL": ["LoadLibraryA"], "USER32.dll": ["GetDC"]}
    assert record["general"]["imports"] == 2
    assert has_stub_imports(vector[None], 2).all()


@pytest.mark.parametrize(("trailing_bytes", "expected"), [(7, 0), (8, 1)])
def test_record_omits_relocations_at_end_of_file(trailing_bytes, expected):
    data = build_sample()
    table = Image(data).get_directory(5)
    assert (
        extract_record(data[: table.offset + table.size + trailing_bytes], 2)["general"]["has_relocations"] == expected
    )


def test_entry_name_option_selects_hashing():
    columns = get_hash_blocks(2)[BlockKind.ENTRY_NAME].columns
    for entry_name, expected in ("original", {3: -1, 9: 1, 39: -2, 43: 1}), ("patched", {41: -1}):
        block = extract_file(build_sample(), 2, entry_name=entry_name).vector[columns]
        assert {bucket: block[bucket] for bucket in np.flatnonzero(block)} == expected


def test_extract_file_rejects_non_pe_bytes():
    with pytest.raises(MalformedFileError, match="not a PE file"):
        extract_file(b"plain text", 2)
