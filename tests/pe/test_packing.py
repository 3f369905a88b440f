import shutil
import struct
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from dehusk.pe.image import Image
from dehusk.pe.packing import Packing, assess_packing, load_packers
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec, Signature

RANDOM_BYTES = np.random.default_rng(0).bytes(200_000)
UNPACKED = PeSpec(
    code=bytes.fromhex("558bec 8b4508 03c1 5dc3") * 3000,
    imports={"KERNEL32.dll": ["LoadLibraryA", "GetProcAddress", *(f"Function{number}" for number in range(20))]},
    relocations=True,
)
PACKED = replace(UNPACKED, packed=True)
STANDARD_NAMES = {"UPX0": ".text", "UPX1": ".data", "UPX2": ".rsrc"}


def assess_spec(spec, **overrides):
    return assess_packing(Image(build_pe(replace(spec, **overrides))))


def assess_patched_spec(spec, edit):
    pe = Image(build_pe(spec)).pe
    edit(pe)
    return assess_packing(Image(bytes(pe.write())))


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"is_64": True},
        {"signature": Signature()},
        {"raw_resource": RANDOM_BYTES},
        {"overlay": RANDOM_BYTES},
        {"data": RANDOM_BYTES},
    ],
    ids=lambda overrides: next(iter(overrides), "bare"),
)
def test_packing_ignores_compressed_data_outside_code(overrides):
    assert assess_spec(UNPACKED, **overrides) == Packing(False, None, ())


def test_resource_only_library_is_unpacked():
    def remove_code(pe):
        pe.OPTIONAL_HEADER.AddressOfEntryPoint = 0
        pe.sections[0].Characteristics = 0x4000_0040

    assert assess_patched_spec(PeSpec(dll=True, raw_resource=RANDOM_BYTES), remove_code) == Packing(False, None, ())


def test_packing_ignores_code_entropy_of_dotnet_assembly():
    def add_clr_header(pe):
        pe.OPTIONAL_HEADER.DATA_DIRECTORY[14].VirtualAddress = 0x1010

    spec = PeSpec(code=RANDOM_BYTES, imports={"mscoree.dll": ["_CorExeMain"]})
    assert assess_patched_spec(spec, add_clr_header).packed is False
    assert assess_spec(spec) == Packing(None, None, ("compressed code",))


def test_weak_signs_give_unpacked_for_one_and_unknown_for_two():
    def make_writable(pe):
        pe.sections[0].Characteristics |= 1 << 31

    loader = replace(UNPACKED, imports={"KERNEL32.dll": ["LoadLibraryW", "GetProcAddress"]})
    assert assess_spec(loader) == Packing(False, None, ("loader imports only",))
    assert assess_patched_spec(UNPACKED, make_writable) == Packing(False, None, ("writable entry",))
    assert assess_patched_spec(loader, make_writable).packed is None


def test_packing_ignores_incremental_linking_section():
    assert assess_spec(PACKED, section_names={"UPX0": ".textbss"}).signs == (
        "packer's name",
        "compressed code",
        "writable entry",
        "loader imports only",
    )


@pytest.mark.parametrize("is_64", [False, True])
def test_structural_signs_detect_packing_without_names(is_64):
    packing = assess_spec(PACKED, is_64=is_64, section_names=STANDARD_NAMES, signature=Signature())
    assert (packing.packed, packing.packer, len(packing.signs)) == (True, None, 5)


@pytest.mark.parametrize("packer", load_packers(), ids=lambda packer: packer.name)
def test_section_name_identifies_packer_without_deciding_label(packer):
    for name in packer.sections:
        assert assess_spec(PACKED, section_names={**STANDARD_NAMES, "UPX1": name}).packer == packer.name
        assert assess_spec(UNPACKED, section_names={".text": name}) == Packing(None, None, ("packer's name",))


def test_entry_point_outside_file_gives_one_sign():
    content = bytearray(build_pe(UNPACKED))
    struct.pack_into("<I", content, 0x80 + 40, 0x7FFF_0000)
    assert assess_packing(Image(bytes(content))).signs == ("displaced entry",)


@pytest.mark.skipif(not shutil.which("upx"), reason="upx is not installed")
@pytest.mark.parametrize("mode", ["-1", "--lzma"])
@pytest.mark.parametrize("is_64", [False, True])
@pytest.mark.parametrize("dll", [False, True])
def test_stub_identifies_real_upx_with_renamed_sections(tmp_path, mode, is_64, dll):
    path = tmp_path / "inert.exe"
    path.write_bytes(build_pe(replace(UNPACKED, is_64=is_64, dll=dll)))
    subprocess.run(["upx", mode, path], check=True, capture_output=True)
    packing = assess_packing(Image(path.read_bytes().replace(b"UPX", b"abc")))
    assert (packing.packed, packing.packer) == (True, "UPX")
    assert "packer's name" not in packing.signs
