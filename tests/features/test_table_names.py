"""Column names as published tables write them, alone and in the context of a table."""

import csv
import gzip
import random
import string

import pytest

from dehusk.features.names import parse_feature, parse_features
from dehusk.rules.book import load_rules

IMPORTS = ["GetLastError", "GetProcAddress", "CloseHandle", "CreateFileW", "RegOpenKeyExW", "NtClose"]
TRACED_CALLS = ["NtClose", "NtOpenKey", "NtCreateFile", "LdrLoadDll", "RegOpenKeyExW", "CreateDirectoryW"]
MNEMONICS = ["mov", "push", "xor", "jnz", "lea"]


@pytest.mark.parametrize(
    ("name", "family", "concept"),
    [
        ("RegUnLoadKeyW", "import", "api"),
        ("imp_imagelist_remove", "import", "api"),
        ("imp_system", "import", "api"),
        ("_CorExeMain", "import", "toolchain"),
        ("__vbaStrCopy", "import", "toolchain"),
        ("has_createprocess", "import", "api"),
        ("uses_api_WriteProcessMemory", "import", "api"),
        ("CreateRemoteThread_count", "import", "api"),
        ("user32!GetDC", "import", "api"),
        ("ws2_32_send", "import", "api"),
        ("api-ms-win-crt-heap-l1-1-0.dll:malloc", "import", "toolchain"),
        ("has_wininet", "dll", "api"),
        ("dll_ws2_32.dll", "dll", "api"),
        ("fileopen.dll", "dll", "unknown"),
        ("API:NtClose", "sandbox", "dynamic"),
        ("apistats.GetProcAddress", "sandbox", "dynamic"),
        ("NtOpenKey NtQueryValueKey", "sandbox", "dynamic"),
        (r"REG:READ:HKLM\Software\x", "sandbox", "dynamic"),
        (r"regkey_written_HKCU\Software\x", "sandbox", "dynamic"),
        (r"REG:OPENED:HKEY_CURRENT_USER\Software\Borland\Locales", "sandbox", "toolchain"),
        (r"FILE:WRITTEN:c:\temp\_MEI123\x.pyd", "sandbox", "packing"),
        ("DROP:EXTENSION:exe", "sandbox", "dynamic"),
        ("num_dropped_files", "sandbox", "dynamic"),
        ("SIGNATURE:has_authenticode", "sandbox", "certificate"),
        ("SIGNATURE:antivirus_virustotal", "bookkeeping", "leak"),
        ("STRING:!this program cannot be run in dos mode.", "string", "toolchain"),
        ("STRING:writeprocessmemory", "string", "api"),
        ("STRING:uvwatauavawh", "string", "toolchain"),
        ("STRING:delete", "string", "unknown"),
        ("STRING:connect", "string", "unknown"),
        ("string_b'_MEIPASS2'", "string", "packing"),
        ("SizeImageDirectoryEntrySecurity", "directory", "certificate"),
        ("size_of_data", "section", "metadata"),
        ("log_file_size", "generic", "metadata"),
        ("count_of_imports", "generic", "packing"),
        ("rdtsc", "opcode", "unknown"),
        ("mov", "opcode", "layout"),
        ("op_xor_count", "opcode", "layout"),
        ("op_aesenc_count", "opcode", "unknown"),
        (".edata:", "section", "metadata"),
        ("b'GetDC'", "import", "api"),
        ("MethCallEngine", "import", "toolchain"),
        ("push call mov push", "opcode", "unknown"),
        ("('add', 'add', 'nop')", "opcode", "unknown"),
        ("op_int3_count", "opcode", "layout"),
    ],
)
def test_published_name_gives_family_and_concept(name, family, concept):
    feature = parse_feature(name)
    assert (feature.family, load_rules().judge(feature).concept) == (family, concept)


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "in_out",
        "time",
        "system",
        "Escape",
        "Process",
        "version",
        "file_created_at",
        "domain",
        "score",
        "ff",
        "x",
    ],
)
def test_ordinary_word_is_unrecognised_without_context(name):
    assert parse_feature(name).family == "unrecognised"


@pytest.mark.parametrize(
    ("name", "other_columns", "family"),
    [
        ("RegOpenKeyExA", IMPORTS, "import"),
        ("RegOpenKeyExA", TRACED_CALLS, "sandbox"),
        ("RegOpenKeyExA", ["__exception__"], "sandbox"),
        ("RegOpenKeyExA", ["file_written", "regkey_read"], "sandbox"),
        ("RegOpenKeyExA", ["cape_api:ntclose", "cape_mutex:x"], "import"),
        ("imp_regopenkeyexa", TRACED_CALLS, "import"),
        ("API:RegOpenKeyExA", [f"API:{name}" for name in IMPORTS], "import"),
        ("time", IMPORTS, "import"),
        ("add", MNEMONICS, "opcode"),
        ("movsbl", MNEMONICS, "opcode"),
        ("fildll", MNEMONICS, "opcode"),
        ("esi", MNEMONICS, "opcode"),
        ("rtcShell", IMPORTS, "import"),
        ("ordinal_17", IMPORTS, "import"),
        ("tcp_count", TRACED_CALLS, "sandbox"),
        ("tcp_count", IMPORTS, "unrecognised"),
        ("signatures", TRACED_CALLS, "unrecognised"),
        ("call pop", MNEMONICS, "opcode"),
        ("score", IMPORTS + MNEMONICS, "unrecognised"),
        ("ff", [f"{value:02x}" for value in range(255)], "histogram"),
    ],
)
def test_other_columns_resolve_ambiguous_name(name, other_columns, family):
    assert parse_features([name, *other_columns])[0].family == family


@pytest.mark.parametrize("other_columns", [[], IMPORTS, TRACED_CALLS, MNEMONICS])
@pytest.mark.parametrize("template", ["{}", "has_{}", "{}_count", "API_{}", "STRING:{}"])
def test_invented_names_stay_unknown(template, other_columns):
    rng = random.Random(0)
    names = [template.format("".join(rng.choices(string.ascii_lowercase, k=rng.randint(5, 14)))) for _ in range(400)]
    concepts = [load_rules().judge(feature).concept for feature in parse_features(names + other_columns)[:400]]
    assert concepts.count("unknown") >= 0.99 * len(names)


def test_rules_classify_most_mlran_columns(shared):
    with gzip.open(shared / "data/mlran/mlran.csv.gz", "rt", encoding="utf-8") as lines:
        names = [name for name in next(csv.reader(lines)) if ":" in name]
    concepts = [load_rules().judge(feature).concept for feature in parse_features(names)]
    assert len(names) == 483
    assert concepts.count("unknown") <= 0.2 * len(names)
