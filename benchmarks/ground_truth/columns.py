"""Column names of each concept, spelled as real tables spell them. They are not taken from dehusk's rules."""

import numpy as np


def _make_ngram_names(content: bytes, step: int = 1) -> list[str]:
    return [f"ngram_{content[start : start + 6]!r}" for start in range(0, len(content) - 5, step)]


def _make_string_names(*texts: str) -> list[str]:
    return [f"string_{text.encode()!r}" for text in texts]


def _make_import_names(names: str) -> list[str]:
    return [f"imp_{name.lower()}" for name in names.split()]


FLAG_COLUMNS = {
    "certificate": _make_ngram_names(
        bytes.fromhex("300d06092a864886f70d01010b0500 060a2b060104018237020104 06082b06010505070303")
    ),
    "toolchain": [
        *_make_string_names(
            "SVWj", "QQSVW", "__CxxFrameHandler3", ".?AVtype_info@@", "!This program cannot be run in DOS mode."
        ),
        *_make_import_names(
            "_initterm __getmainargs _except_handler4_common __set_app_type _controlfp __vbaStrCopy _CorExeMain"
        ),
    ],
    "text": _make_ngram_names("FileDescription LegalCopyright".encode("utf-16-le"), 4),
    "layout": [
        *(f"ngram_{bytes([byte]) * 6!r}" for byte in (0, 0xCC, 0xFF, 0x90)),
        *_make_ngram_names(bytes.fromhex("10304000203040003030400040304000"), 4),
        *_make_ngram_names(bytes(range(1, 20)), 4),
    ],
    "api": _make_import_names(
        "CreateRemoteThread WriteProcessMemory SetWindowsHookExW URLDownloadToFileW GetAsyncKeyState InternetOpenUrlA "
        "CryptEncrypt RegSetValueExW CreateServiceW AdjustTokenPrivileges OpenProcess WinExec ShellExecuteW "
        "HttpSendRequestA Process32NextW GetClipboardData BitBlt NetUserAdd QueueUserAPC SetThreadContext "
        "CreateToolhelp32Snapshot CryptUnprotectData StartServiceW DeleteFileW"
    ),
    "indicator": _make_string_names(
        r"Software\Microsoft\Windows\CurrentVersion\Run",
        "vssadmin delete shadows /all /quiet",
        "cmd.exe /c ping 127.0.0.1 & del",
        "powershell -nop -w hidden -enc",
        "Your files have been encrypted",
        "schtasks /create /sc minute",
        "bcdedit /set {default} recoveryenabled no",
        "wallet.dat",
        "netsh advfirewall set allprofiles state off",
    ),
    "dynamic": [
        *(f"cape_signature:{name}" for name in ("injection_runpe", "ransomware_files", "infostealer_browser")),
        *(f"cape_api:{name}" for name in ("ntwritevirtualmemory", "ntresumethread", "connect", "regsetvalueexa")),
    ],
    "code": [
        "capa:collection/screenshot:capture screenshot",
        "capa:host-interaction/process/inject:inject thread",
        "capa:communication/http/client:send http request",
        "capa:persistence/service:persist via windows service",
        "capa:data-manipulation/encryption/aes:encrypt data using aes",
    ],
}
NUMERIC_COLUMNS = {
    "packing": [f"pesection_{number}_entropy" for number in range(1, 6)] + ["pesectionProcessed_sectionsMaxEntropy"],
    "metadata": ["TimeDateStamp", "CheckSum", "SizeOfStackReserve", "MajorImageVersion", "SizeOfImage", "ImageBase"],
}
NAMES = {concept: list(dict.fromkeys(names)) for concept, names in (FLAG_COLUMNS | NUMERIC_COLUMNS).items()}
ARTIFACTS = ("certificate", "toolchain", "packing", "metadata", "text", "layout")
BEHAVIOURS = ("api", "indicator", "dynamic", "code")


def make_random_ngram_names(count: int, rng: np.random.Generator) -> list[str]:
    return [f"ngram_{rng.bytes(6)!r}" for _ in range(count)]
