"""Build a corpus of real, harmless PE files in which known factors vary independently. No file is ever run.

Each program is copied with a random draw of the factors below, and each copy is also packed with UPX. Because the
factors are independent of the program and of each other, a model that predicts one must read that factor's bytes.
"""

import hashlib
import re
import struct
import subprocess
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pefile

SECURITY_DIRECTORY = pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_SECURITY"]
IMPORT_DIRECTORY = pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_IMPORT"]
APPLICATION_LIBRARY = re.compile(rb"(?i)python3\d+\.dll|qt6core\.dll")  # called by a program's code, not its runtime
RARE_PROGRAM_COUNT = 8
PROXY_NOISE = 0.05


@dataclass(frozen=True)
class Part:
    """A set of cases. Parts share no source file, planted name or seed."""

    name: str
    index: int
    planted_import: str
    proxy_import: str  # present in signed files, with PROXY_NOISE
    rare_import: str
    indicator: str
    model_kinds: tuple[str, ...] = ("lightgbm", "forest", "logistic")
    max_file_bytes: int = 160 << 10
    max_programs_per_source: int = 24


TUNING_PARTS = (
    Part(
        "tuning-1",
        0,
        "CreateRemoteThread",
        "SetWindowsHookExW",
        "URLDownloadToFileW",
        "vssadmin delete shadows",
        model_kinds=("xgboost",),
    ),
    Part("tuning-2", 1, "WriteProcessMemory", "GetAsyncKeyState", "HttpSendRequestA", "schtasks /create /sc minute"),
)
# Few other imports share the EMBER buckets of its planted and its rare import, so that models can learn those labels.
HELD_OUT = Part(
    "held-out",
    2,
    "NtCreateProcessEx",
    "InternetOpenUrlW",
    "BCryptFinishHash",
    "wevtutil cl application",
    max_file_bytes=320 << 10,
    max_programs_per_source=36,
)
PARTS = {part.name: part for part in (*TUNING_PARTS, HELD_OUT)}


def build_corpus(source_manifest: Path, directory: Path, part: Part) -> pd.DataFrame:
    """Write the files of `part` under `directory`, unless they exist, and return one row for each file.

    `source_manifest` lists harmless files in the columns path, sha256, packed and source. `split` is "train" or
    "audit": the same programs, with independent draws of the factors.
    """
    index_path = directory / "factors.csv"
    if index_path.exists():
        return pd.read_csv(index_path)
    directory.mkdir(parents=True, exist_ok=True)
    sources = [_remove_signature(path.read_bytes()) for path in _select_programs(source_manifest, part)]
    programs, signatures = [content for content, _ in sources], [signature for _, signature in sources if signature]
    rng, rows = np.random.default_rng(part.index), []
    for split in ("train", "audit"):
        has_rare_import = rng.permutation(len(programs)) < RARE_PROGRAM_COUNT
        for number, content in enumerate(programs):
            factors = {name: bool(rng.random() < 0.5) for name in ("signed", "import", "indicator", "old_header")}
            factors["proxy_import"] = factors["signed"] ^ bool(rng.random() < PROXY_NOISE)
            factors["rare_import"] = bool(has_rare_import[number])
            original, packed = (directory / f"{split}-{number}{suffix}.dll" for suffix in ("", "-upx"))
            original.write_bytes(_plant_factors(content, factors, part, signatures, rng))
            packed.unlink(missing_ok=True)
            subprocess.run(["upx", "-q", "--force", "-1", "-o", packed, original], capture_output=True, check=True)
            factors["mingw"] = pefile.PE(data=content, fast_load=True).OPTIONAL_HEADER.MajorLinkerVersion == 2
            factors["version_info"] = "ProductName".encode("utf-16-le") in content
            for path in (original, packed):
                identity = {"path": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
                rows.append(identity | {"split": split, "program": number, "packed": path == packed} | factors)
    pd.DataFrame(rows).to_csv(index_path, index=False)
    return pd.read_csv(index_path)


def _select_programs(source_manifest: Path, part: Part) -> list[Path]:
    """Return the source files of `part`. The held-out part selects among those that no tuning part has."""
    manifest = pd.read_csv(source_manifest).query("packed == 0").sort_values("sha256")
    excluded = set()
    if part is HELD_OUT:
        excluded = {path for other in TUNING_PARTS for path in _select_programs(source_manifest, other)}
    else:  # split by file name, so that the 32-bit and 64-bit builds of a program are in the same tuning part
        names = manifest.path.str.extract(r"[0-9a-f]{8}_([^.]+)", expand=False)
        manifest = manifest[[hashlib.sha256(name.encode()).digest()[0] % 2 == part.index for name in names]]
    selected = []
    for _, files in manifest.groupby("source"):
        paths = (source_manifest.parent / name for name in files.path)
        eligible = (path for path in paths if path not in excluded and _can_plant_factors(path, part))
        selected += islice(eligible, part.max_programs_per_source)
    return selected


def _can_plant_factors(path: Path, part: Part) -> bool:
    if path.stat().st_size > part.max_file_bytes:
        return False
    image = _parse_imports(path.read_bytes())
    return len(_find_import_names(image)) >= 3 and bool(_find_messages(image, len(part.indicator)))


def _parse_imports(content: bytes) -> pefile.PE:
    image = pefile.PE(data=content, fast_load=True)
    image.parse_data_directories([IMPORT_DIRECTORY])
    return image


def _remove_signature(content: bytes) -> tuple[bytes, bytes]:
    directory = pefile.PE(data=content, fast_load=True).OPTIONAL_HEADER.DATA_DIRECTORY[SECURITY_DIRECTORY]
    if not directory.Size:
        return content, b""
    unsigned = bytearray(content[: directory.VirtualAddress])
    struct.pack_into("<II", unsigned, directory.get_file_offset(), 0, 0)
    return bytes(unsigned), content[directory.VirtualAddress :]


def _find_import_names(image: pefile.PE) -> list[tuple[int, int]]:
    """Return the (offset, length) of each application import whose name is long enough to be overwritten."""
    return [
        (symbol.name_offset, len(symbol.name))
        for library in getattr(image, "DIRECTORY_ENTRY_IMPORT", ())
        if APPLICATION_LIBRARY.fullmatch(library.dll)
        for symbol in library.imports
        if symbol.name and len(symbol.name) >= 18
    ]


def _find_messages(image: pefile.PE, min_length: int) -> list[tuple[int, int]]:
    """Return the (offset, length) of each message string in .rdata with at least `min_length` characters."""
    return [
        (section.PointerToRawData + match.start(), len(match[0]))
        for section in image.sections
        if section.Name.startswith(b".rdata")
        for match in re.finditer(rb"(?<=\0)[A-Za-z][ -~]{%d,}(?=\0)" % (min_length - 1), section.get_data())
        if b" " in match[0] and not re.search(rb"GCC|Mingw|Virtual|pseudo|Address %p|\.pdb", match[0])
    ]


def _plant_factors(
    content: bytes, factors: dict[str, bool], part: Part, signatures: list[bytes], rng: np.random.Generator
) -> bytes:
    """Return a copy of `content` with `factors` applied. A renamed import keeps its call sites."""
    image, edited = _parse_imports(content), bytearray(content)

    def overwrite_string(location: tuple[int, int], text: str) -> None:
        offset, length = location
        edited[offset : offset + length] = text.encode().ljust(length, b"\0")

    imports = {"import": part.planted_import, "proxy_import": part.proxy_import, "rare_import": part.rare_import}
    for (factor, name), location in zip(imports.items(), rng.permutation(_find_import_names(image)), strict=False):
        if factors[factor]:
            overwrite_string(location, name)
    if factors["indicator"]:
        overwrite_string(rng.permutation(_find_messages(image, len(part.indicator)))[0], part.indicator)
    year, stack_bytes = (2009, 1 << 18) if factors["old_header"] else (2024, 1 << 22)
    timestamp = (year - 1970) * 365 * 86_400 + int(rng.integers(365 * 86_400))
    struct.pack_into("<I", edited, image.FILE_HEADER.get_field_absolute_offset("TimeDateStamp"), timestamp)
    struct.pack_into("<I", edited, image.OPTIONAL_HEADER.get_field_absolute_offset("SizeOfStackReserve"), stack_bytes)
    if factors["signed"]:
        # A real signature of another file: its structure is valid, and no model here verifies its digest.
        signature = signatures[rng.integers(len(signatures))]
        edited += bytes(-len(edited) % 8)
        directory_offset = image.OPTIONAL_HEADER.DATA_DIRECTORY[SECURITY_DIRECTORY].get_file_offset()
        struct.pack_into("<II", edited, directory_offset, len(edited), len(signature))
        edited += signature
    return bytes(edited)
