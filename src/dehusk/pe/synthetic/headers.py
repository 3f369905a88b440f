"""The DOS, Rich and NT headers and the section table of a synthetic PE file."""

from collections.abc import Sequence
from struct import pack

from dehusk.pe.synthetic.layout import (
    CODE,
    FILE_ALIGNMENT,
    INITIALISED,
    SECTION_ALIGNMENT,
    UNINITIALISED,
    Directory,
    Layout,
    align_up,
)
from dehusk.pe.synthetic.spec import PeSpec, RichEntry

DOS_HEADER = pack("<2s12H", b"MZ", 0x90, 3, 0, 4, 0, 0xFFFF, 0, 0xB8, 0, 0, 0, 0x40).ljust(0x3C, b"\0")
DOS_STUB = bytes.fromhex("0e1fba0e00b409cd21b8014ccd21") + b"This program cannot be run in DOS mode.\r\r\n$"
RICH_OFFSET = 0x80
NT_HEADERS_RESERVED_BYTES = 0x200
I386, AMD64 = 0x14C, 0x8664
RELOCATIONS_STRIPPED, EXECUTABLE, LARGE_ADDRESSES, MACHINE_32BIT, DLL = 0x1, 0x2, 0x20, 0x100, 0x2000
DYNAMIC_BASE, NO_EXECUTE = 0x40, 0x100
WINDOWS_GUI = 2


def _build_dos_prefix(rich: Sequence[RichEntry]) -> bytes:
    """Return the DOS header, the DOS stub and, if `rich` has entries, the Rich header."""
    prefix = (DOS_HEADER + bytes(4) + DOS_STUB).ljust(RICH_OFFSET, b"\0")
    stub_and_rich = prefix[0x40:] + (_build_rich_header(prefix, rich) if rich else b"")
    return DOS_HEADER + pack("<I", 0x40 + len(stub_and_rich)) + stub_and_rich


def compute_header_size(spec: PeSpec) -> int:
    return align_up(len(_build_dos_prefix(spec.rich)) + NT_HEADERS_RESERVED_BYTES, FILE_ALIGNMENT)


def build_headers(spec: PeSpec, layout: Layout) -> bytes:
    """Return all bytes before the first section, for the completed `layout`."""
    optional = _build_optional_header(spec, layout)
    flags = EXECUTABLE | (LARGE_ADDRESSES if spec.is_64 else MACHINE_32BIT) | (DLL if spec.dll else 0)
    flags |= 0 if Directory.RELOCATION in layout.directories else RELOCATIONS_STRIPPED
    machine = AMD64 if spec.is_64 else I386
    coff = pack("<4sHHI8xHH", b"PE", machine, len(layout.sections), spec.timestamp, len(optional), flags)
    table = b"".join(
        pack("<8s", spec.section_names.get(section.name, section.name).encode())
        + pack("<4I12xI", section.virtual_size, section.address, section.raw_size, section.offset, section.flags)
        for section in layout.sections
    )
    return (_build_dos_prefix(spec.rich) + coff + optional + table).ljust(layout.header_size, b"\0")


def _build_optional_header(spec: PeSpec, layout: Layout) -> bytes:
    sizes = (
        sum(section.raw_size + section.reserved for section in layout.sections if section.flags & kind)
        for kind in (CODE, INITIALISED, UNINITIALISED)
    )
    first = next(index for index, section in enumerate(layout.sections) if section.content)
    code_base, data_base = (section.address for section in layout.sections[first : first + 2])
    protections = NO_EXECUTE | (DYNAMIC_BASE if Directory.RELOCATION in layout.directories else 0)
    return b"".join(
        [
            pack("<HBB5I", 0x20B if spec.is_64 else 0x10B, *spec.linker, *sizes, layout.entry, code_base),
            pack("<Q", spec.image_base) if spec.is_64 else pack("<II", data_base, spec.image_base),
            pack("<II6H4x", SECTION_ALIGNMENT, FILE_ALIGNMENT, 6, 0, 0, 0, 6, 0),
            pack("<II4xHH", layout.memory_size, layout.header_size, WINDOWS_GUI, protections),
            pack("<4Q4xI" if spec.is_64 else "<4I4xI", 0x100000, 0x1000, 0x100000, 0x1000, 16),
            *(pack("<II", *layout.directories.get(index, (0, 0))) for index in range(16)),
        ]
    )


def _build_rich_header(prefix: bytes, entries: Sequence[RichEntry]) -> bytes:
    """Return the Rich header that follows `prefix`, in which e_lfanew must be zero because the checksum excludes it."""
    pairs = [(entry.product << 16 | entry.build, entry.uses) for entry in entries]
    rotated = [*((byte, offset) for offset, byte in enumerate(prefix)), *pairs]
    key = (
        len(prefix) + sum(value << rotation % 32 | value >> 32 - rotation % 32 for value, rotation in rotated)
    ) & 0xFFFFFFFF
    words = [int.from_bytes(b"DanS", "little"), 0, 0, 0, *(word for pair in pairs for word in pair)]
    return pack(f"<{len(words)}I4sI8x", *(word ^ key for word in words), b"Rich", key)
