"""Decide whether a file's code is packed, from signs that do not depend on one another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dehusk.kernels.entropy import compute_entropy
from dehusk.pe.image import Image, Section
from dehusk.pe.signatures import PACKER, PROTECTOR, SignatureMatcher, load_signatures

MIN_PACKED_SIGNS = 3
MIN_COMPRESSED_ENTROPY = 7.4  # bits per byte; x86 code stays under 7, and vectorised ARM64 code reaches 7.2
SAMPLE_WINDOWS, WINDOW_BYTES = 32, 1024
PAGE_BYTES = 0x1000
MAX_STUB_IMPORTS = 8  # excluding the one import that a stub keeps for each library
LOADER_CALLS = ("LoadLibrary", "GetModuleHandle", "VirtualProtect", "VirtualAlloc")

NAME, STUB, COMPRESSED = "packer's name", "packer's stub", "compressed code"
STRONG_SIGNS = {NAME, STUB, COMPRESSED}  # any one of these rules out packed=False


class Packer(NamedTuple):
    name: str
    sections: frozenset[str]
    markers: tuple[bytes, ...]


@dataclass(frozen=True)
class Packing:
    packed: bool | None  # None if the signs are inconclusive
    packer: str | None  # only for a packed file
    signs: tuple[str, ...]


def load_packers() -> list[Packer]:
    """Return each packer and protector with the section names and header markers that identify it."""
    return [
        Packer(
            name,
            frozenset(section for conditions in alternatives for section in conditions.get("sections", ())),
            tuple(marker for conditions in alternatives for marker in conditions.get("markers", ())),
        )
        for name, _, alternatives in load_signatures(PACKER, PROTECTOR)
    ]


def assess_packing(image: Image) -> Packing:
    """Classify `image` as packed (at least MIN_PACKED_SIGNS signs), unpacked or unknown.

    Resources, signatures and overlays are ignored, because unpacked programs store compressed data there.
    """
    matcher = SignatureMatcher(image)
    packers = {
        STUB: matcher.find_name(PACKER, PROTECTOR, select=lambda conditions: "stubs" in conditions),
        NAME: matcher.find_name(PACKER, PROTECTOR, select=lambda conditions: "stubs" not in conditions),
    }
    signs = [sign for sign, packer in packers.items() if packer]
    signs += [sign for sign, has_sign in STRUCTURAL_SIGNS.items() if has_sign(image)]
    if len(signs) >= MIN_PACKED_SIGNS:
        return Packing(True, packers[STUB] or packers[NAME], tuple(signs))
    is_unpacked = len(signs) <= 1 and STRONG_SIGNS.isdisjoint(signs)
    return Packing(False if is_unpacked else None, None, tuple(signs))


def _get_code_sections(image: Image) -> list[Section]:
    entry = image.entry_section
    return [section for section in image.sections if section.is_executable or section is entry]


def _has_compressed_code(image: Image) -> bool:
    """Test the entropy of the largest code section. Always False for .NET, which stores resources in that section."""
    largest = max(_get_code_sections(image), key=lambda section: section.size, default=None)
    if largest is None or image.is_dotnet:
        return False
    step = max(WINDOW_BYTES, largest.size // SAMPLE_WINDOWS)
    sample = b"".join(largest.data[start : start + WINDOW_BYTES] for start in range(0, largest.size, step))
    return compute_entropy(sample.rstrip(b"\0")) >= MIN_COMPRESSED_ENTROPY


def _has_virtual_size_excess(image: Image) -> bool:
    """Test for a code section much larger in memory than on disk, other than incremental linking's `.textbss`."""
    return any(
        section.virtual_size - section.size >= max(PAGE_BYTES, section.size // 2) and section.name != ".textbss"
        for section in _get_code_sections(image)
    )


def _has_writable_entry(image: Image) -> bool:
    entry = image.entry_section
    return entry is not None and entry.is_writable


def _has_displaced_entry(image: Image) -> bool:
    """Test for an entry point outside the first code section; packers put their stub after it, or in the headers."""
    if not image.entry_rva:
        return False
    code = [section for section in image.sections if section.is_executable and section.name != ".textbss"]
    return not code or image.entry_section is not code[0]


def _has_only_loader_imports(image: Image) -> bool:
    if sum(len(library.imports) - 1 for library in image.libraries) > MAX_STUB_IMPORTS:
        return False
    names = [entry.name or "" for entry in image.imports]
    return "GetProcAddress" in names and any(name.startswith(LOADER_CALLS) for name in names)


STRUCTURAL_SIGNS: dict[str, Callable[[Image], bool]] = {
    COMPRESSED: _has_compressed_code,
    "room to unpack": _has_virtual_size_excess,
    "writable entry": _has_writable_entry,
    "displaced entry": _has_displaced_entry,
    "loader imports only": _has_only_loader_imports,
}
