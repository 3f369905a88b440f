import random
import struct
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pefile
import pip
import pytest

from dehusk.pe.image import Image, MalformedFileError
from dehusk.pe.packing import Packing
from dehusk.pe.regions import RegionMap, map_regions
from dehusk.pe.regions.spans import Region, Span
from dehusk.pe.synthetic import STUB, build_pe
from dehusk.pe.synthetic.spec import PeSpec, RichEntry, Signature

LAUNCHERS = Path(pip.__file__).parent / "_vendor" / "distlib"
RANDOM_BYTES = random.Random(0).randbytes(4096)
SPEC = PeSpec(
    code=b"\x0f\x31\x0f\xa2\xc3",
    imports={"user32.dll": ["MessageBoxA"]},
    exports=["Exported"],
    strings=["a constant"],
    data=RANDOM_BYTES,
    rich=[RichEntry(259, 30133, 4)],
    pdb_path="c:\\build\\program.pdb",
    relocations=True,
    version_info={"CompanyName": "Example"},
    manifest="<assembly manifestVersion='1.0'/>",
    string_table=["A message"],
    signature=Signature(),
    overlay=b"appended by an installer",
)


def get_region_label(data, pattern):
    return map_regions(Image(data)).place_at(data.index(pattern) + len(pattern) // 2).label


def patch_directory(data, index, address, size):
    entry = Image(data).pe.OPTIONAL_HEADER.DATA_DIRECTORY[index].get_file_offset()
    return data[:entry] + struct.pack("<II", address, size) + data[entry + 8 :]


@pytest.mark.parametrize("is_64", [False, True])
def test_map_labels_each_structure_of_unpacked_file(is_64):
    data = build_pe(replace(SPEC, is_64=is_64))
    expected = {
        b"MZ": "DOS header",
        b"DOS mode": "DOS stub",
        b"Rich": "Rich header",
        b"PE\0\0": "PE headers",
        b".rdata": "section table",
        SPEC.code: "code",
        b"a constant": "data",
        RANDOM_BYTES[2000:2006]: "compressed data",
        b"MessageBoxA": "import table",
        b"Exported": "export table",
        b"program.pdb": "debug information",
        "CompanyName".encode("utf-16-le"): "resource (version)",
        "A message".encode("utf-16-le"): "resource (string table)",
        b"manifestVersion": "resource (manifest)",
        b"appended by": "overlay",
        b"Code Signing": "certificate",
        bytes(100): "padding",
    }
    assert {pattern: get_region_label(data, pattern) for pattern in expected} == expected


def test_map_ignores_section_names_of_packed_file():
    data = build_pe(replace(SPEC, packed=True, section_names={"UPX0": ".text", "UPX1": ".data"}))
    payload = Image(data).entry_section.offset
    assert get_region_label(data, data[payload : payload + 8]) == "compressed data"
    assert get_region_label(data, STUB) == "unpacking stub"
    assert get_region_label(data, b".data") == "packer's section entry"
    assert get_region_label(data, b"manifestVersion") == "resource (manifest)"


def test_map_ignores_stale_pointer_into_payload():
    data = build_pe(replace(SPEC, packed=True, is_64=True))
    section = Image(data).entry_section
    data = patch_directory(data, 3, section.rva + 64, section.size)
    assert get_region_label(data, data[section.offset + 100 : section.offset + 108]) == "compressed data"
    assert get_region_label(data, STUB) == "unpacking stub"


def test_map_finds_signature_without_directory_entry():
    assert get_region_label(patch_directory(build_pe(SPEC), 4, 0, 0), b"Code Signing") == "certificate"


def test_map_labels_data_after_signature_as_overlay():
    data = build_pe(SPEC)
    table = Image(data).get_directory(4)
    assert (
        get_region_label(patch_directory(data + b"hidden payload..", 4, table.offset, table.size + 16), b"hidden")
        == "overlay"
    )


def test_map_separates_coff_symbols_from_overlay():
    body = build_pe(PeSpec())
    data = bytearray(body + b"_main".ljust(18, b"\0") + b"\x0e\0\0\0long_name\0" + b"real overlay")
    struct.pack_into(
        "<II", data, Image(body).pe.FILE_HEADER.get_field_absolute_offset("PointerToSymbolTable"), len(body), 1
    )
    labels = [get_region_label(bytes(data), pattern) for pattern in (b"_main", b"long_name", b"real overlay")]
    assert labels == ["COFF symbols", "COFF symbols", "overlay"]


def test_map_labels_clr_structures():
    def build_assembly(rva):
        streams = struct.pack("<II4s", 64, 16, b"#US") + struct.pack("<II12s", 80, 16, b"#Strings")
        root = struct.pack("<4s8xI4s2xH", b"BSJB", 4, b"v4", 2) + streams
        metadata = root.ljust(64, b"\0") + b"literal".ljust(16, b"\0") + b"MethodName".ljust(16, b"\0")
        return struct.pack("<I4xIII52x", 72, rva + 88, len(metadata), 1) + b"method bodies..." + metadata

    draft = build_pe(PeSpec(code=build_assembly(0)))
    rva = Image(draft).offset_to_rva(draft.index(build_assembly(0)))
    data = patch_directory(build_pe(PeSpec(code=build_assembly(rva))), 14, rva, 72)
    assert [get_region_label(data, pattern) for pattern in (b"method bodies", b"BSJB", b"literal", b"MethodName")] == [
        "managed code",
        "CLR metadata (header)",
        "CLR metadata (string literals)",
        "CLR metadata (names)",
    ]


@pytest.mark.parametrize("name", ["t32.exe", "t64.exe", "t64-arm.exe"])
def test_map_matches_pefile_on_real_files(name):
    data = (LAUNCHERS / name).read_bytes()
    regions, pe = map_regions(Image(data)), pefile.PE(data=data)
    expected = {pe.get_offset_from_rva(pe.OPTIONAL_HEADER.AddressOfEntryPoint): Region.CODE}
    for index, region in {3: Region.EXCEPTIONS, 5: Region.RELOCATIONS, 6: Region.DEBUG, 10: Region.LOAD_CONFIG}.items():
        if (entry := pe.OPTIONAL_HEADER.DATA_DIRECTORY[index]).Size:
            expected[pe.get_offset_from_rva(entry.VirtualAddress) + entry.Size - 1] = region
    expected |= {
        symbol.name_offset: Region.IMPORTS for library in pe.DIRECTORY_ENTRY_IMPORT for symbol in library.imports
    }
    for kind in pe.DIRECTORY_ENTRY_RESOURCE.entries:
        leaf = kind.directory.entries[0].directory.entries[0].data.struct
        expected[pe.get_offset_from_rva(leaf.OffsetToData)] = Region.RESOURCE
    assert {offset: regions.place_at(offset).region for offset in expected} == expected


def test_find_span_matches_linear_search():
    image, rng, order = Image(build_pe(PeSpec())), random.Random(1), list(Region)
    spans = [
        Span(start := rng.randrange(-20, 1600), start + rng.randrange(-9, 99), rng.choice(order)) for _ in range(60)
    ]
    regions = RegionMap(image, Packing(False, None, ()), spans)
    for offset in range(len(image.data)):
        enclosing = [span.region for span in spans if 0 <= span.start <= offset < span.stop]
        assert regions.find_span(offset).region is max(enclosing, key=order.index, default=Region.PADDING)


def test_map_covers_every_accepted_mutated_file():
    rng, mapped_count = random.Random(2), 0
    originals = [build_pe(replace(SPEC, is_64=is_64, packed=packed)) for is_64 in (0, 1) for packed in (0, 1)]
    for _ in range(400):
        data = bytearray(rng.choice(originals))
        for _ in range(rng.randrange(1, 12)):
            offset = rng.randrange(rng.choice([0x300, len(data) - 4])) // 4 * 4
            data[offset : offset + 4] = struct.pack("<I", rng.choice([0, 1, 0x1000, 0x2000, 2**31, 2**32 - 1]))
        try:
            spans = list(map_regions(Image(bytes(data))).structures())
        except MalformedFileError:
            continue
        mapped_count += 1
        assert (spans[0].start, spans[-1].stop) == (0, len(data))
        assert all(first.stop == second.start for first, second in pairwise(spans))
    assert mapped_count > 200
