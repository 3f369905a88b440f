import numpy as np
import pytest

from benchmarks import naive_extraction
from dehusk.pe.disassembly import INVALID_MNEMONIC, disassemble_range, encode_mnemonic, iter_code_spans, sweep_image
from dehusk.pe.image import Image
from tests.pe.samples import LAUNCHERS, build_sample, load_sample, patch_bytes

PREFIXES_AND_ESCAPES = list(bytes.fromhex("0f0f0f0f6667f2f3f02e3e48414c383ac4c5628f040525c2e1e2e3f17d7908"))


def assert_sweep_matches_capstone(image):
    expected = []
    for start, end in iter_code_spans(image):
        expected += [*naive_extraction.disassemble_code(image.machine, image.data[start:end], start), (end, ".byte")]
    sweep = sweep_image(image)
    assert len(expected) > 1000
    assert list(zip(sweep.offsets.tolist(), sweep.get_mnemonics(), strict=True)) == [
        (offset, INVALID_MNEMONIC if mnemonic == ".byte" else mnemonic) for offset, mnemonic in expected
    ]
    mnemonics = set(sweep.get_mnemonics()) - {INVALID_MNEMONIC}
    assert {encode_mnemonic(mnemonic) for mnemonic in mnemonics} == set(sweep.codes.tolist()) - {0}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_sweep_matches_capstone_on_real_code(name):
    assert_sweep_matches_capstone(Image(load_sample(name)))


@pytest.mark.parametrize("is_64", [False, True])
@pytest.mark.parametrize("prefix_fraction", [0, 0.6])
def test_sweep_matches_capstone_on_random_bytes(is_64, prefix_fraction):
    rng = np.random.default_rng(0)
    size = 200_000
    code = np.where(
        rng.random(size) < prefix_fraction, rng.choice(PREFIXES_AND_ESCAPES, size), rng.integers(0, 256, size)
    )
    assert_sweep_matches_capstone(Image(build_sample(code=code.astype(np.uint8).tobytes(), is_64=is_64)))


def test_disassemble_range_starts_at_exact_offset():
    image = Image(build_sample(code=b"\x90" * 16 + b"\xb8QQSV\x90\xf3\xab"))
    operand_offset = image.data.index(b"QQSV")
    assert [instruction.text for instruction in disassemble_range(image, operand_offset, 4)] == [
        "push ecx",
        "push ecx",
        "push ebx",
        "push esi",
    ]
    instructions = disassemble_range(image, operand_offset - 3, 10)
    assert [instruction.mnemonic for instruction in instructions] == ["nop", "nop", "mov", "nop", "rep stosd"]
    assert instructions[2].address == image.image_base + image.offset_to_rva(operand_offset - 1)


def test_unsupported_machine_yields_no_instructions():
    data = load_sample("plain32")
    image = Image(patch_bytes(data, Image(data).pe.FILE_HEADER.get_file_offset(), "<H", 0x200))
    assert sweep_image(image).get_mnemonics() == disassemble_range(image, image.sections[0].offset, 8) == []
