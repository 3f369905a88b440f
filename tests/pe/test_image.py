import gc
import struct
import weakref

import pytest

from benchmarks import naive_extraction
from dehusk.pe import imports, resources
from dehusk.pe.image import CERTIFICATE_TABLE, IMPORT_TABLE, RESOURCE_TABLE, Image, MalformedFileError
from tests.pe.samples import GENERATED, LAUNCHERS, build_sample, load_sample, patch_bytes, patch_header_field


@pytest.mark.parametrize("name", LAUNCHERS + GENERATED)
def test_tables_match_pefile(name):
    image, pe = Image(load_sample(name)), naive_extraction.parse_pe(load_sample(name))
    assert [(item.dll.encode(), item.ordinal, item.name_offset, item.slot_address) for item in image.imports] == [
        (library.dll, item.ordinal, item.name_offset, item.address)
        for library in pe.DIRECTORY_ENTRY_IMPORT
        for item in library.imports
    ]
    exports = pe.DIRECTORY_ENTRY_EXPORT.symbols if hasattr(pe, "DIRECTORY_ENTRY_EXPORT") else []
    assert list(image.exports) == [
        (item.name.decode(), item.ordinal, item.address, item.name_offset) for item in exports
    ]
    assert [(item.offset, item.size) for item in image.resources] == [
        (pe.get_offset_from_rva(leaf.OffsetToData), leaf.Size)
        for leaf in naive_extraction.iterate_resource_leaves(pe.DIRECTORY_ENTRY_RESOURCE)
    ]
    assert {item.type for item in image.resources} >= {16, 24}
    for section, expected_section in zip(image.sections, pe.sections, strict=True):
        assert section.entropy == pytest.approx(expected_section.get_entropy())
        if section.size:
            assert image.rva_to_offset(section.rva + 5) == pe.get_offset_from_rva(section.rva + 5)
            assert image.offset_to_rva(section.offset + 5) == section.rva + 5
    assert image.entry_section.rva == naive_extraction.find_entry_section(pe).VirtualAddress


def test_imports_name_only_known_ordinals():
    named = {entry.ordinal: entry.name for entry in Image(load_sample("plain32")).imports if entry.ordinal}
    assert named == {23: "socket", 4000: None}


def test_rva_to_offset_returns_none_for_unmapped_address():
    image = Image(load_sample("packed32"))
    assert image.sections[0].size == 0
    assert image.rva_to_offset(image.sections[0].rva) is None
    assert image.rva_to_offset(0xFFFF_FFFF) is None
    assert image.rva_to_offset(0x3C) == 0x3C


def test_certificate_directory_uses_file_offset():
    image = Image(load_sample("signed64"))
    table = image.get_directory(CERTIFICATE_TABLE)
    assert image.is_signed
    assert table.offset + table.size == len(image.data)
    assert not Image(load_sample("plain32")).is_signed


def test_image_ignores_stale_certificate_entry():
    data = load_sample("signed64")
    assert not Image(data[: Image(data).get_directory(CERTIFICATE_TABLE).offset]).is_signed


@pytest.mark.parametrize("data", [b"", b"\x7fELF" + bytes(500), b"MZ", b"MZ" + bytes(500), b"MZ" + b"\xff" * 500])
def test_image_rejects_non_pe_data(data):
    with pytest.raises(MalformedFileError, match="not a PE file"):
        Image(data)


def test_image_rejects_truncated_headers_sections_or_signature():
    data = load_sample("signed64")
    last = Image(data).sections[-1]
    for end in (*range(2, 1024, 7), *range(1024, last.offset + last.virtual_size, 97), len(data) - 100):
        with pytest.raises(MalformedFileError, match="truncated"):
            Image(data[:end])


def test_section_size_excludes_missing_padding():
    data = load_sample("plain32")
    last = Image(data).sections[-1]
    assert Image(data[: last.offset + last.virtual_size]).sections[-1].size == last.virtual_size < last.size


def test_import_parser_bounds_unterminated_table():
    thunk = struct.pack("<I", 0x8000_0007)
    data = build_sample(data=thunk * 3 * imports.MAX_IMPORTS)
    image = Image(data)
    unterminated_rva = image.offset_to_rva(data.index(thunk * 100))
    assert (
        len(Image(patch_bytes(data, image.get_directory(IMPORT_TABLE).offset, "<I", unterminated_rva)).imports)
        == imports.MAX_IMPORTS
    )


def test_resource_parser_skips_cycle():
    data = load_sample("plain32")
    root = Image(data).get_directory(RESOURCE_TABLE).offset
    assert [leaf.type for leaf in Image(patch_bytes(data, root + 20, "<I", resources.INDIRECT)).resources] == [24]


def test_image_ignores_directory_outside_file():
    image = Image(load_sample("plain32"))
    entry = image.pe.OPTIONAL_HEADER.DATA_DIRECTORY[IMPORT_TABLE]
    assert Image(patch_header_field(image.data, entry, "VirtualAddress", 0x7000_0000)).imports == ()


def test_image_has_no_reference_cycle():
    gc.disable()
    try:
        headers = weakref.ref(Image(load_sample("plain32")).pe)  # pytest's assert rewriting would hold a reference
        assert headers() is None
    finally:
        gc.enable()
