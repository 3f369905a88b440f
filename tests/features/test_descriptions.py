import pytest

from dehusk.features.descriptions import describe_feature
from dehusk.features.names import parse_feature


@pytest.mark.parametrize(
    ("name", "label"),
    [
        (r"ngram_b'\x00a\x00c\x00t'", 'UTF-16 text "act"'),
        (r"ngram_b'a\x00c\x00t\x00'", 'UTF-16 text "act"'),
        (r"ngram_b'\x01\x05\x05\x07\x03\x08'", "bytes 01 05 05 07 03 08"),
        (r"string_b'a\tb\n'", r'string "a\tb\n"'),
        ("imp_virtualalloc", "import VirtualAlloc"),
        ("imp_OwnFunction", "import OwnFunction"),
        ("opcode_inc_add", "opcodes inc add"),
        ("pesectionProcessed_sectionsMaxEntropy", "highest section entropy"),
        ("pesectionProcessed_entrypointSection_characteristics_bit31", "entry section is writable"),
        ("FH_char12", "file header flag DLL"),
        ("OH_DLLchar8", "DLL characteristics flag HIGH_ENTROPY_VA"),
        ("Machine=I386", "machine type = I386"),
        ("MajorOperatingSystemVersion", "major OS version"),
        ("SectionsMeanRawsize", "mean raw size of sections"),
        ("\x1b[31mred", r"\x1b[31mred"),
        ("", "unnamed column"),
    ],
)
def test_describe_feature_returns_decoded_label(name, label):
    assert describe_feature(parse_feature(name)) == label


def test_describe_feature_truncates_long_names():
    for name in ("x" * 500, f"string_b'{'x' * 500}'", f"ngram_{bytes(range(256))!r}"):
        assert len(describe_feature(parse_feature(name))) <= 64
