from dataclasses import replace
from struct import unpack_from

import capstone
import pefile
import pytest
from asn1crypto import cms

from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec, RichEntry, Signature

FULL = PeSpec(
    code=bytes.fromhex("51515356 5e5b5959 c3") * 40,
    imports={"KERNEL32.dll": ["CreateFileW", "Sleep", "CloseHandle"], "EXAMPLE.dll": ["Greet", 7]},
    uncalled=["Sleep"],
    exports=["second", "first"],
    strings=["hello there", "odd"],
    data=bytes(range(256)) * 4,
    rich=[RichEntry(0x104, 30133, 37), RichEntry(0x102, 30133, 1)],
    pdb_path=r"C:\build\example.pdb",
    relocations=True,
    version_info={"CompanyName": "Example", "FileVersion": "1.2"},
    manifest="<assembly/>",
    string_table=[f"line {number}" for number in range(20)],
    raw_resource=b"raw",
    signature=Signature(subject="Somebody", issuer="Nobody"),
    overlay=b"trailing",
)


@pytest.fixture(params=[False, True], ids=["PE32", "PE32+"])
def spec(request):
    return replace(FULL, is_64=request.param)


def parse_spec(spec):
    return pefile.PE(data=build_pe(spec))


def get_imports(pe):
    return {entry.address: entry.name or entry.ordinal for dll in pe.DIRECTORY_ENTRY_IMPORT for entry in dll.imports}


def disassemble_from_entry(pe, is_64):
    """Disassemble from the entry point to the end of its section."""
    header = pe.OPTIONAL_HEADER
    section = pe.get_section_by_rva(header.AddressOfEntryPoint)
    code = section.get_data()[header.AddressOfEntryPoint - section.VirtualAddress : section.Misc_VirtualSize]
    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64 if is_64 else capstone.CS_MODE_32)
    return list(decoder.disasm(code, header.ImageBase + header.AddressOfEntryPoint))


def get_called_imports(pe, is_64):
    calls = [call for call in disassemble_from_entry(pe, is_64) if call.mnemonic == "call"]
    return [get_imports(pe)[unpack_from("<I", call.bytes, 2)[0] + is_64 * (call.address + 6)] for call in calls]


def test_pefile_reports_no_warnings(spec):
    assert parse_spec(spec).get_warnings() == []
    assert parse_spec(replace(spec, dll=True)).get_warnings() == []


def test_empty_spec_builds_valid_file(spec):
    pe = parse_spec(PeSpec(is_64=spec.is_64))
    assert (pe.is_exe(), pe.RICH_HEADER, pe.get_overlay()) == (True, None, None)
    assert all("makes up" in warning for warning in pe.get_warnings())  # it is mostly zeros


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dll", [False, True])
def test_entry_point_returns_immediately(spec, packed, dll):
    pe = parse_spec(replace(spec, packed=packed, dll=dll))
    assert [instruction.mnemonic for instruction in disassemble_from_entry(pe, spec.is_64)[:3]] == [
        "xor",
        "ret",
        "int3",
    ]


def test_calls_use_import_slots(spec):
    pe = parse_spec(spec)
    assert list(get_imports(pe).values()) == [b"CreateFileW", b"Sleep", b"CloseHandle", b"Greet", 7]
    assert get_called_imports(pe, spec.is_64) == [b"CreateFileW", b"CloseHandle", b"Greet", 7]


def test_relocations_cover_every_absolute_address(spec):
    pe = parse_spec(spec)
    fixups = [entry.rva for block in pe.DIRECTORY_ENTRY_BASERELOC for entry in block.entries if entry.type]
    pointers = [(pe.get_qword_at_rva if spec.is_64 else pe.get_dword_at_rva)(address) for address in fixups]
    assert pointers.pop() == spec.image_base + pe.OPTIONAL_HEADER.AddressOfEntryPoint
    assert [get_imports(pe)[pointer] for pointer in pointers] == ([] if spec.is_64 else get_called_imports(pe, False))


def test_tables_match_spec(spec):
    pe = parse_spec(spec)
    exports = [(symbol.name, symbol.address) for symbol in pe.DIRECTORY_ENTRY_EXPORT.symbols]
    assert exports == [(name, pe.OPTIONAL_HEADER.AddressOfEntryPoint) for name in (b"first", b"second")]
    assert pe.DIRECTORY_ENTRY_DEBUG[0].entry.PdbFileName == b"C:\\build\\example.pdb\0"
    assert pe.FileInfo[0][0].StringTable[0].entries == {b"CompanyName": b"Example", b"FileVersion": b"1.2"}
    assert pe.get_resources_strings() == FULL.string_table
    assert [kind.id for kind in pe.DIRECTORY_ENTRY_RESOURCE.entries] == [6, 10, 16, 24]
    assert b"\0hello there\0" in pe.sections[1].get_data()
    assert pe.get_overlay().startswith(b"trailing")


def test_rich_checksum_matches_reference():
    pe = parse_spec(FULL)
    values, total = pe.RICH_HEADER.values, 0x80
    assert values == [0x104 << 16 | 30133, 37, 0x102 << 16 | 30133, 1]
    stub = [(byte, offset) for offset, byte in enumerate(pe.__data__[:0x80]) if not 0x3C <= offset < 0x40]
    for value, rotation in [*stub, *zip(values[::2], values[1::2], strict=True)]:
        bits = f"{value:032b}"
        total += int(bits[rotation % 32 :] + bits[: rotation % 32], 2)
    assert pe.RICH_HEADER.checksum == total % 2**32


@pytest.mark.parametrize("packed", [False, True])
def test_signature_parses_at_end_of_file(spec, packed):
    pe = parse_spec(replace(spec, packed=packed))
    table = pe.OPTIONAL_HEADER.DATA_DIRECTORY[4]
    assert (table.VirtualAddress % 8, table.VirtualAddress + table.Size) == (0, len(pe.__data__))
    signed = cms.ContentInfo.load(pe.__data__[table.VirtualAddress + 8 :])["content"]
    certificates = {
        choice.chosen.extended_key_usage_value.native[0]: choice.chosen for choice in signed["certificates"]
    }
    assert set(certificates) == {"code_signing", "time_stamping"}
    assert certificates["code_signing"].subject.native["common_name"] == "Somebody"
    assert signed["signer_infos"].native[0]["sid"]["issuer"]["common_name"] == "Nobody"


def test_packing_hides_code_and_keeps_resources(spec):
    pe = parse_spec(replace(spec, packed=True))
    assert (pe.sections[0].SizeOfRawData, pe.sections[1].get_entropy() > 7.2) == (0, True)
    assert get_called_imports(pe, spec.is_64) == [b"LoadLibraryA", b"GetProcAddress", b"VirtualProtect", b"ExitProcess"]
    assert not any(hidden in pe.__data__ for hidden in (b"QQSV", b"hello there", b"CreateFileW", b"example.pdb"))
    assert pe.get_resources_strings() == FULL.string_table
    assert all("packed executable" in warning for warning in pe.get_warnings())


def test_seed_determines_file_bytes():
    assert build_pe(FULL) == build_pe(FULL) != build_pe(replace(FULL, seed=1))
