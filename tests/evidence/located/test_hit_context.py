import random
import struct
from pathlib import Path

import pip
import pytest

from dehusk.core.sample import Sample
from dehusk.evidence.located.excerpts import create_hit_excerpts
from dehusk.evidence.located.hit_context import HitContextResolver, find_enclosing_string
from dehusk.evidence.located.search import FileSearcher
from dehusk.features.names import parse_feature
from dehusk.features.packware.locator import PresenceLocator
from dehusk.pe.image import Image, MalformedFileError
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec, Signature
from dehusk.rules.locations import HitRole

LAUNCHERS = Path(pip.__file__).parent / "_vendor" / "distlib"
BODY = bytes.fromhex("8b4508 03450c 3b4510 0fafc1")  # mov, add, cmp, imul
POINTERS = struct.pack("<8I", *range(0x401040, 0x401048))


def find_hit_roles(data, name):
    image, feature = Image(data), parse_feature(name)
    resolver = HitContextResolver(image)
    return {resolver.resolve_hit(feature, *hit).role for hit in PresenceLocator([feature]).find_hits(image)[name]}


@pytest.mark.parametrize(
    ("code", "name", "role"),
    [
        ("558bec 51515356" + BODY.hex(), "string_b'QQSV'", HitRole.STACK_FRAME),
        ("558bec 83ec20 5356" + BODY.hex(), r"ngram_b'\x8b\xec\x83\xec SV'", HitRole.STACK_FRAME),
        (BODY.hex() + "5f5e 83c420 c3", "opcode_pop_pop_add_ret", HitRole.STACK_FRAME),
        (
            BODY.hex() + "83c420 50" + BODY.hex(),
            r"ngram_b'\x83\xc4 P'",
            HitRole.PROGRAM_CODE,
        ),  # the same bytes, inside a function
        (BODY.hex() * 3, "opcode_add_cmp_imul", HitRole.PROGRAM_CODE),
        (BODY.hex() + "c3909090" + POINTERS.hex(), "opcode_inc_adc_inc", HitRole.DATA_AS_CODE),
        (BODY.hex() + "c3909090" + POINTERS.hex(), r"ngram_b'@\x00C\x10@\x00'", HitRole.NUMBER_TABLE),
        ("0001020002" * 8, "opcode_add_add_add", HitRole.DATA_AS_CODE),
        ("c3" + b"some text in code".hex() + "00", "ngram_b'text i'", HitRole.READABLE_STRING),
        (BODY.hex() + "a1 d4204000" + BODY.hex(), r"ngram_b'\xa1\xd4 @\x00\x8b'", HitRole.ADDRESS_OPERAND),
        ("ff2500204000" * 8, "opcode_jmp_jmp_jmp", HitRole.THUNK),
    ],
)
def test_resolver_assigns_role_to_code_section_hit(code, name, role):
    assert role in find_hit_roles(build_pe(PeSpec(code=bytes.fromhex(code))), name)


def test_disassembly_starts_at_call_target_when_sweep_is_misaligned():
    function = bytes.fromhex("558bec 51515356") + BODY
    data = build_pe(
        PeSpec(code=bytes.fromhex("e802000000 c3 b8") + function)
    )  # the b8 opcode consumes the next four bytes
    lines = HitContextResolver(Image(data)).code.disassemble_hit(data.index(b"QQSV"), 4)
    assert [line.text for line in lines] == ["push ecx", "push ecx", "push ebx", "push esi"]


@pytest.mark.parametrize("name", ["t32.exe", "t64.exe", "t64-arm.exe"])
def test_resolver_separates_program_code_from_static_runtime(name):
    data = (LAUNCHERS / name).read_bytes()
    for function in ("createprocessw", "assignprocesstojobobject", "pathcombinew"):
        assert find_hit_roles(data, f"imp_{function}") == {HitRole.PROGRAM_IMPORT}
    for function in ("getsystemtimeasfiletime", "queryperformancecounter", "getcpinfo"):
        assert find_hit_roles(data, f"imp_{function}") == {HitRole.STARTUP_IMPORT}
    image = Image(data)
    assert HitContextResolver(image).code.get_origin_role(image.rva_to_offset(image.entry_rva)) is HitRole.STARTUP_CODE


@pytest.mark.parametrize("is_64", [False, True])
def test_resolver_assigns_import_roles(is_64):
    imports = {"user32.dll": ["GetDC", "EnableWindow"], "ws2_32.dll": [4]}
    unpacked = build_pe(PeSpec(is_64=is_64, imports=imports, uncalled=["EnableWindow"]))
    packed = build_pe(PeSpec(is_64=is_64, imports=imports, packed=True))
    assert (
        find_hit_roles(unpacked, "imp_getdc")
        == find_hit_roles(unpacked, "imp_connect")
        == find_hit_roles(unpacked, "user32.dll")
        == {HitRole.PROGRAM_IMPORT}
    )
    assert find_hit_roles(unpacked, "imp_enablewindow") == {HitRole.UNCALLED_IMPORT}
    assert (
        find_hit_roles(packed, "imp_virtualprotect") == find_hit_roles(packed, "kernel32.dll") == {HitRole.STUB_IMPORT}
    )
    assert find_hit_roles(packed, "imp_getdc") == find_hit_roles(packed, "user32.dll") == {HitRole.PAYLOAD_IMPORT}


def test_searcher_rejects_or_searches_malformed_file(tmp_path):
    names = [
        "opcode_push_mov",
        "opcode_add_add",
        "opcode_ldr_blr",
        "imp_getlasterror",
        "kernel32.dll",
        "ngram_b'ynthet'",
    ]
    searcher = FileSearcher([*map(parse_feature, [*names, r"ngram_b'\0\0\0\0\0\0'"])], ())
    originals = [(LAUNCHERS / name).read_bytes() for name in ("t32.exe", "t64-arm.exe")]
    originals += [
        build_pe(PeSpec(packed=packed, is_64=True, code=BODY, signature=Signature())) for packed in (0, 1)
    ] * 2
    rng, path, searched_count = random.Random(0), tmp_path / "malformed", 0
    for _ in range(120):
        data = bytearray(rng.choice(originals))
        for _ in range(rng.randrange(1, 8)):
            offset = rng.randrange(rng.choice([0x300, len(data) - 4])) // 4 * 4
            data[offset : offset + 4] = struct.pack("<I", rng.choice([0, 1, 0x1000, 2**31, 2**32 - 1]))
        path.write_bytes(data)
        try:
            result = searcher(Sample(path, "malformed"))
        except MalformedFileError:
            continue
        searched_count += 1
        hits = [hit for feature_hits in result.hits.values() for hit in feature_hits.first_hits.values()]
        for excerpt in create_hit_excerpts(None, (Sample(path, "malformed"), hits)):
            assert data[excerpt.context_offset :].startswith(bytes.fromhex(excerpt.hex))
    assert searched_count > 60


def find_string_containing(data, hit):
    string = find_enclosing_string(data, data.index(hit), len(hit))
    return string and string.text


@pytest.mark.parametrize("hit", [b"\0a\0c\0t", b"a\0c\0t\0", b"n\0\0\0\0\0"])
def test_utf16_fragment_resolves_to_string_at_either_alignment(hit):
    assert find_string_containing(b"before\0" + "Transaction".encode("utf-16-le") + bytes(6), hit) == "Transaction"


def test_string_search_decodes_cyrillic_utf16():
    word = "\u041e\u0448\u0438\u0431\u043a\u0430"
    assert find_string_containing(bytes(2) + word.encode("utf-16-le") + bytes(2), b"\x04\x38\x04\x31") == word


def test_short_string_requires_zero_delimiters():
    assert find_string_containing(b"\x01\0open\0\x02", b"open") == "open"
    assert find_string_containing(b"\x01\xf3open\x8b\x02", b"open") is None


def test_string_search_rejects_counter_table():
    assert find_string_containing("".join(map(chr, range(60, 100))).encode("utf-16-le"), b"S\0T\0U\0") is None


def test_readable_text_excludes_printable_machine_code():
    texts = b"cannot open", b"SVWATAUAVAWH", b"t$0H;D$("
    assert [find_enclosing_string(text, 0, 1).is_readable for text in texts] == [True, False, False]
