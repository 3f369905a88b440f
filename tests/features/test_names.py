import json
import random

import pytest

from dehusk.core.feature import Family
from dehusk.features.names import parse_feature


def test_parse_feature_round_trips_bytes_repr():
    rng = random.Random(0)
    for _ in range(5000):
        payload = bytes(rng.choices(rng.choice([range(256), b"\\'\"x0af\n\0 _b"]), k=rng.randint(1, 8)))
        for prefix, family in (("ngram", Family.NGRAM), ("string", Family.STRING), ("str", Family.STRING)):
            feature = parse_feature(f"{prefix}_{payload!r}")
            assert (feature.family, feature.payload) == (family, payload)


@pytest.mark.parametrize(
    ("name", "payload"),
    [
        (r"ngram_b'\00a\00c\x09\x20'", b"\0a\0c\t "),
        (r"ngram_b'\x86\f7\r\x01'", b"\x86\xf7\r\x01"),
        ("string_b\u2019QQSV\u2019", b"QQSV"),
        ("string_b\u201cFt\u2019~\u201d", b"Ft'~"),
        ("string_b'cut short", b"cut short"),
        ("string_b'kernel32.dll'", b"kernel32.dll"),
        ("str_Open file", b"Open file"),
        ("ngram_0603550406", b"\x06\x03U\x04\x06"),
    ],
)
def test_parse_feature_recovers_malformed_payloads(name, payload):
    assert parse_feature(name).payload == payload


def test_parse_feature_accepts_both_opcode_separators():
    assert parse_feature("opcode_jmp mov lea").mnemonics == ("jmp", "mov", "lea")
    assert parse_feature("opcode_jmp_mov_lea").mnemonics == ("jmp", "mov", "lea")


@pytest.mark.parametrize(
    ("name", "family", "token"),
    [
        ("imp___vbaLateIdSt", "import", "__vbalateidst"),
        ("imp_odd.dll", "import", "odd.dll"),
        ("exp_DllMain", "export", "dllmain"),
        ("winspool.drv.dll", "dll", "winspool.drv.dll"),
        ("imports.KERNEL32.dll", "dll", "kernel32.dll"),
        ("imports_USER32.dll_18=GetDC", "import", "getdc"),
        ("kernel32.dll:Sleep", "import", "sleep"),
        ("CreateFileW", "import", "createfilew"),
        ("API_VirtualAlloc", "import", "virtualalloc"),
        ("api_import_nb", "generic", "import_count"),
        ("dll_import_nb", "generic", "dll_count"),
        ("rich_pid_20", "rich", "rich_product"),
        ("header_characteristics_bit13", "header", "file_flag"),
        ("pe.OPTIONAL_HEADER.SizeOfCode", "header", "code_size"),
        ("header.optional.sizeof_headers", "header", "headers_size"),
        ("FILE_HEADER.TimeDateStamp", "header", "timestamp"),
        ("pesection_2_rawAddress(pointerToRawData)", "section", "section_offset"),
        ("pesection_3_field7", "section", "field7"),
        ("pesectionProcessed_entrypointSection_name", "section", "section_name"),
        ("section_sections_0_name", "section", "section_name"),
        ("sectionsMaxEntropy", "section", "max_section_entropy"),
        ("pesectionProcessed_resources_nb", "resource", "resource_count"),
        ("generic_fileEntropy", "generic", "file_entropy"),
        ("general.has_signature", "directory", "signature"),
        ("datadirectories_CERTIFICATE_TABLE_size", "directory", "certificate_directory"),
        ("byteentropy_77", "histogram", "byte_entropy"),
        ("strings_urls", "generic", "url_count"),
        ("time", "unrecognised", ""),
        ("f17", "unrecognised", ""),
    ],
)
def test_parse_feature_returns_family_and_token(name, family, token):
    feature = parse_feature(name)
    assert (feature.name, feature.family, feature.token) == (name, family, token)


def test_parse_feature_recognises_public_table_columns():
    names = """
        SectionsNb SectionsMeanRawsize SectionMaxRawsize SectionMaxVirtualsize ImportsNbDLL ImportsNbOrdinal ExportNb
        ResourcesMeanSize LoadConfigurationSize VersionInformationSize SuspiciousNameSection SectionsLength
        SectionMaxPhysical SectionMinPointerData SectionMainChar DirectoryEntryImportSize ImageDirectoryEntryException
        DebugRVA IatVRA MajorOSVersion ResourceSize BitcoinAddresses FormatedTimeDateStamp ImportedDlls
    """
    for name in names.split():
        assert all(parse_feature(variant).is_static for variant in (name, name.upper(), name.lower())), name


def test_parse_feature_recognises_flattened_ember_keys(shared):
    def flatten_keys(value, name):
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from flatten_keys(item, f"{name}_{key}")
        else:
            yield name

    records = [
        json.loads((shared / "data/ember2024/example_row.json").read_text()),
        json.loads((shared / "data/ember2017/train_features_0_head.jsonl").read_text().splitlines()[0]),
    ]
    for record in records:
        feature_keys = [key for key in record if key not in ("caps", "ttps", "mbc", "file_type")]
        names = [name for key in feature_keys for name in flatten_keys(record[key], key)]
        assert [name for name in names if parse_feature(name).family is Family.UNRECOGNISED] == []


def test_parse_feature_accepts_arbitrary_names():
    rng = random.Random(1)
    parts = ["ngram_", "string_", "str_", "opcode_", "imp_", "b'", '"', "\\", "x", "\ud800", "0", "_", "=", ".dll", " "]
    names = ["".join(rng.choices(parts, k=rng.randint(0, 6))) for _ in range(20_000)]
    for name in [*names, "ngram_" + "00" * 10**5 + "z", "opcode_" + "a_" * 10**5 + "!", "a." * 10**5]:
        assert parse_feature(name).name == name
