import random
import struct

import numpy as np
import pytest

from dehusk.features.ember.parser.full_parse import FullParse
from dehusk.kernels.entropy import count_bytes
from dehusk.pe.image import Image, MalformedFileError, read_headers
from tests.pe.mutations import ReferencePE, build_full_sample, find_mutation_targets, mutate_sample


def complete_parse(headers):
    return FullParse(headers, count_bytes(np.frombuffer(headers.__data__, np.uint8)))


def parse_with_fast_paths(data):
    try:
        parse = complete_parse(read_headers(data))
    except MalformedFileError:
        return None
    flags = parse.has_relocations, parse.pe.has_dynamic_relocs(), parse.pe.get_overlay_data_start_offset()
    return parse.warnings, parse.libraries, parse.exports, parse.rich_values, flags


def parse_with_pefile(data):
    try:
        pe = ReferencePE(data=data)
    except Exception:
        return None
    libraries = [
        (
            entry.dll.decode(),
            [symbol.ordinal if symbol.import_by_ordinal else symbol.name.decode() for symbol in entry.imports],
        )
        for entry in getattr(pe, "DIRECTORY_ENTRY_IMPORT", ())
    ]
    symbols = pe.DIRECTORY_ENTRY_EXPORT.symbols if hasattr(pe, "DIRECTORY_ENTRY_EXPORT") else ()
    exports = [entry.name.decode() if entry.name else entry.ordinal for entry in symbols]
    flags = pe.has_relocs(), pe.has_dynamic_relocs(), pe.get_overlay_data_start_offset()
    return pe.get_warnings(), libraries, exports, pe.RICH_HEADER.values if pe.RICH_HEADER else [], flags


def test_well_formed_file_uses_every_fast_path():
    data = build_full_sample(True)
    parse = complete_parse(read_headers(data))
    assert parse.fallback_directories == ["DEBUG"]
    assert any("Chained function entry cannot be changed" in warning for warning in parse.warnings)
    assert parse_with_fast_paths(data) == parse_with_pefile(data)


def test_full_parse_preserves_image():
    image = Image(build_full_sample(True))
    before = list(image.pe.get_warnings())
    assert complete_parse(image.pe).warnings == complete_parse(image.pe).warnings != before
    assert image.pe.get_warnings() == before


@pytest.mark.parametrize("is_64", [False, True])
def test_full_parse_matches_pefile_on_malformed_files(is_64):
    data, rng, warning_prefixes = build_full_sample(is_64), random.Random(is_64), set()
    kinds = find_mutation_targets(data)
    for number in range(1000):
        variant = mutate_sample(data, kinds, rng)
        expected = parse_with_pefile(variant)
        assert parse_with_fast_paths(variant) == expected, f"variant {number}"
        warning_prefixes |= {tuple(warning.split()[:3]) for warning in expected[0]} if expected else set()
    assert len(warning_prefixes) >= 25


@pytest.mark.parametrize("count", [2045, 2046, 2047, 4093, 4094, 4095, 4096])
def test_import_limit_includes_delay_imports(count):
    data = build_full_sample(False, imports={"a.dll": [f"f{index}" for index in range(count)]})
    assert parse_with_fast_paths(data) == parse_with_pefile(data)


@pytest.mark.parametrize(("count", "warning_count"), [(8192, 0), (8193, 1), (16_384, 1), (16_385, 2)])
def test_export_limits_match_pefile(count, warning_count):
    data = bytearray(build_full_sample(False, exports=[f"f{index}" for index in range(count)]))
    pe = ReferencePE(data=bytes(data), fast_load=True)
    table = pe.get_offset_from_rva(pe.get_dword_at_rva(pe.OPTIONAL_HEADER.DATA_DIRECTORY[0].VirtualAddress + 28))
    struct.pack_into(f"<{count}I", data, table, *range(0x4000_0000, 0x4000_0000 + count))
    parse = complete_parse(read_headers(bytes(data)))
    assert "EXPORT" not in parse.fallback_directories
    assert sum("more than 8192" in warning for warning in parse.warnings) == warning_count
    assert parse_with_fast_paths(bytes(data)) == parse_with_pefile(bytes(data))


@pytest.mark.parametrize("name_count", [0, 9, 10])
def test_repeated_export_addresses_match_pefile(name_count):
    data = bytearray(build_full_sample(False, exports=[f"f{index}" for index in range(130)]))
    pe = ReferencePE(data=bytes(data))
    header = pe.DIRECTORY_ENTRY_EXPORT.struct
    struct.pack_into("<I", data, header.get_field_absolute_offset("NumberOfNames"), name_count)
    struct.pack_into("<130I", data, pe.get_offset_from_rva(header.AddressOfFunctions), *[0x1000] * 130)
    assert parse_with_fast_paths(bytes(data)) == parse_with_pefile(bytes(data))
    assert any("repeated ordinal" in warning for warning in parse_with_fast_paths(bytes(data))[0]) == (name_count < 10)


def test_name_truncation_matches_pefile():
    names = ["a" * 511, "b" * 512, "c" * 513]
    data = build_full_sample(True, imports={"a.dll": names}, exports=names)
    assert parse_with_fast_paths(data) == parse_with_pefile(data)


@pytest.mark.parametrize("section", [".text", ".data"])
def test_early_import_parse_for_writable_page_section_matches_pefile(section):
    data = bytearray(build_full_sample(False, section_names={section: "PAGE"}))
    struct.pack_into("<I", data, data.index(b"PAGE") + 36, 0xE000_0020)
    assert parse_with_fast_paths(bytes(data)) == parse_with_pefile(bytes(data))
