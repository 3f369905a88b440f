"""The demo's synthetic corpus: inert files with a planted bias and a planted true signal.

No file is malware, and all vendor and product names are fictional.
"""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dehusk.core.seeds import create_rng, derive_seed
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec, RichEntry, Signature

FILES_PER_CLASS = 300


class PlantedTrait(NamedTuple):
    """The exact fraction of each class that has a trait. Within a class, traits are assigned independently."""

    description: str
    concept: str
    benign: float
    malicious: float


PLANTED = {
    "signed": PlantedTrait("carries a signature", "certificate", benign=0.91, malicious=0.07),
    "msvc": PlantedTrait("looks built by Visual C++, not MinGW", "toolchain", benign=0.72, malicious=0.28),
    "packed": PlantedTrait("is packed, which hides the next two", "packing", benign=0.30, malicious=0.62),
    "injects": PlantedTrait("calls process-injection functions", "api", benign=0.03, malicious=0.55),
    "persists": PlantedTrait("names the Run registry key", "indicator", benign=0.05, malicious=0.40),
}


class Toolchain(NamedTuple):
    linker: tuple[int, int]
    frames: tuple[tuple[str, str], ...]  # each prologue with its epilogue, in hex
    padding: bytes
    runtime: str
    runtime_imports: tuple[str, ...]
    strings: tuple[str, ...]


MSVC = Toolchain(
    linker=(14, 29),
    frames=(("558bec 51515356 8b7508", "5e5b c9c3"), ("8bff 558bec", "5dc3"), ("558bec 83ec10 535657", "5f5e5b c9c3")),
    padding=b"\xcc",
    runtime="VCRUNTIME140.dll",
    runtime_imports=("_except_handler4_common", "__current_exception"),
    strings=("bad allocation", "Unknown exception"),
)
MINGW = Toolchain(
    linker=(2, 38),
    frames=(("5589e5 83ec18", "c9c3"), ("5589e5 575653", "5b5e5f 5dc3"), ("53 83ec28", "83c428 5bc3")),
    padding=b"\x90",
    runtime="msvcrt.dll",
    runtime_imports=("__getmainargs", "__set_app_type"),
    strings=("GCC: (GNU) 12.2.0", "Mingw-w64 runtime failure:"),
)

INJECTION_IMPORTS = ("OpenProcess", "VirtualAllocEx", "WriteProcessMemory", "CreateRemoteThread")
RUN_KEY = r"Software\Microsoft\Windows\CurrentVersion\Run"

COMMON_IMPORTS = {
    "KERNEL32.dll": (
        "CloseHandle", "CreateFileW", "FindClose", "FindFirstFileW", "FormatMessageW", "GetFileSize", "GetLastError",
        "GetLocalTime", "HeapAlloc", "HeapFree", "MultiByteToWideChar", "ReadFile", "SetFilePointer", "WriteFile",
    ),
    "USER32.dll": ("CreateWindowExW", "DispatchMessageW", "EnableWindow", "GetMessageW", "MessageBoxW", "ShowWindow"),
    "GDI32.dll": ("CreateFontW", "SelectObject", "TextOutW"),
    "COMDLG32.dll": ("GetOpenFileNameW", "GetSaveFileNameW"),
}  # fmt: skip
MESSAGES = (
    "Could not open the document", "Save changes before closing?", "Nothing to undo", "Printing page %d of %d",
    "The list is empty", "Choose a folder", "Settings restored", "Ready", "%d items selected", "Check the spelling",
)  # fmt: skip
PRODUCTS = ("Almanac", "Cookbook", "Jigsaw", "Ledger", "Metronome", "Notebook", "Sketchpad", "Stopwatch")
VENDORS = tuple(f"Example {tree} Software" for tree in ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Rowan"))
ISSUERS = tuple(f"Synthetic {point} Signing CA" for point in ("North", "East", "South"))
MANIFEST = (
    '<assembly xmlns="urn:schemas-microsoft-com:asm.v1" manifestVersion="1.0">\r\n'
    '<trustInfo xmlns="urn:schemas-microsoft-com:asm.v3"><security><requestedPrivileges>\r\n'
    '<requestedExecutionLevel level="asInvoker" uiAccess="false"/>\r\n'
    "</requestedPrivileges></security></trustInfo>\r\n</assembly>\r\n"
)
RICH_PRODUCTS = (0x101, 0x103, 0x104, 0x105, 0xFF, 0x102)
RICH_BUILDS = (27412, 29913, 30133)
# Arithmetic on eax, ecx and edx: mov, add, sub, xor, and, cmp, test, inc, shl, lea, imul
ARITHMETIC_INSTRUCTIONS = tuple(
    map(bytes.fromhex, ("8bc1", "03c2", "2bc8", "33d2", "83e00f", "3bc1", "85c0", "40", "c1e102", "8d0411", "0fafc1"))
)


def write_demo_corpus(output_directory: Path, seed: int = 0) -> Path:
    """Write FILES_PER_CLASS files of each class under `output_directory`, and return the path of their manifest."""
    rows = []
    for label, class_name in enumerate(("benign", "malicious")):
        (output_directory / class_name).mkdir(parents=True, exist_ok=True)
        trait_masks = {
            trait: _assign_trait(getattr(planted, class_name), seed, class_name, trait)
            for trait, planted in PLANTED.items()
        }
        for index in range(FILES_PER_CLASS):
            traits = {trait for trait, mask in trait_masks.items() if mask[index]}
            name = f"{class_name}/synthetic_{index:03}.exe"
            (output_directory / name).write_bytes(build_pe(_build_spec(traits, derive_seed(seed, class_name, index))))
            rows.append((name, label, int("packed" in traits)))
    manifest = output_directory / "manifest.csv"
    with manifest.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "packed"), *rows])
    return manifest


def _assign_trait(fraction: float, seed: int, *seed_keys: str) -> list[bool]:
    return (create_rng(seed, *seed_keys).permutation(FILES_PER_CLASS) < round(fraction * FILES_PER_CLASS)).tolist()


def _build_spec(traits: set[str], seed: int) -> PeSpec:
    """Build the specification of one file. It takes no label, so only the planted `traits` distinguish the classes."""
    rng = np.random.default_rng(seed)
    toolchain = MSVC if "msvc" in traits else MINGW
    product, vendor = _choose_item(rng, PRODUCTS), _choose_item(rng, VENDORS)
    imports = {library: _sample_items(rng, names) for library, names in COMMON_IMPORTS.items()}
    imports[toolchain.runtime] = list(toolchain.runtime_imports)
    strings = [*_sample_items(rng, MESSAGES), *toolchain.strings]
    if "injects" in traits:
        imports["KERNEL32.dll"] += INJECTION_IMPORTS
    if "persists" in traits:
        strings.append(RUN_KEY)
    version = f"{rng.integers(1, 10)}.{rng.integers(20)}"
    version_info = {"CompanyName": vendor, "FileDescription": product, "FileVersion": version}
    return PeSpec(
        code=_generate_code(rng, toolchain),
        imports={library: sorted(names) for library, names in imports.items() if names},
        strings=strings,
        data=rng.integers(0, 64, rng.integers(200, 900), np.uint8).tobytes(),
        rich=_generate_rich_entries(rng) if "msvc" in traits else (),
        linker=toolchain.linker,
        timestamp=int(rng.integers(1_400_000_000, 1_600_000_000)),
        pdb_path=rf"C:\build\Release\{product}.pdb" if "msvc" in traits else None,
        relocations=rng.random() < 0.6,
        version_info=version_info if rng.random() < 0.7 else {},
        manifest=MANIFEST if rng.random() < 0.6 else None,
        string_table=_sample_items(rng, MESSAGES) if rng.random() < 0.3 else (),
        signature=_generate_signature(rng, vendor) if "signed" in traits else None,
        packed="packed" in traits,
        seed=seed,
    )


def _choose_item[Item](rng: np.random.Generator, items: Sequence[Item]) -> Item:
    return items[int(rng.integers(len(items)))]


def _sample_items[Item](rng: np.random.Generator, items: Sequence[Item]) -> list[Item]:
    return [item for item in items if rng.random() < 0.55]


def _generate_code(rng: np.random.Generator, toolchain: Toolchain) -> bytes:
    """Return 32-bit functions that only do arithmetic, with the prologues and padding of `toolchain`."""
    functions = []
    for _ in range(rng.integers(50, 100)):
        prologue, epilogue = map(bytes.fromhex, _choose_item(rng, toolchain.frames))
        instruction_indices = rng.integers(len(ARITHMETIC_INSTRUCTIONS), size=(int(rng.integers(3, 16)),)).tolist()
        function = prologue + b"".join([ARITHMETIC_INSTRUCTIONS[step] for step in instruction_indices]) + epilogue
        functions.append(function + toolchain.padding * (-len(function) % 16))
    return b"".join(functions)


def _generate_rich_entries(rng: np.random.Generator) -> list[RichEntry]:
    build = _choose_item(rng, RICH_BUILDS)
    return [RichEntry(product, build, int(rng.integers(1, 40))) for product in RICH_PRODUCTS]


def _generate_signature(rng: np.random.Generator, vendor: str) -> Signature:
    return Signature(vendor, _choose_item(rng, ISSUERS), time_stamped=rng.random() < 0.95)
