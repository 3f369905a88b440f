"""Synthetic files that use every directory with a fast path, and seeded mutations of their structures."""

import struct

import pefile

from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec, RichEntry

EXCEPTION, DELAY_IMPORT = 3, 13
BOUNDARY_VALUES = (
    0,
    1,
    2,
    4,
    6,
    8,
    16,
    0x7F,
    0xFF,
    0x200,
    0x1000,
    0xFFFF,
    0x10000,
    0x7FFF_FFFF,
    0x8000_0000,
    0xFFFF_FFFF,
)


class ReferencePE(pefile.PE):
    def close(self):
        """Do nothing: pefile would run a garbage collection for every rejected file."""


def build_full_sample(is_64, **overrides):
    """Build a DLL with imports, delay imports, exports, resources, relocations and unwind records."""
    spec = {
        "is_64": is_64,
        "dll": True,
        "imports": {"KERNEL32.dll": ["LoadLibraryA", "GetProcAddress", "Sleep"], "WS2_32.dll": [3, 999], "a.dll": [7]},
        "exports": ["First", "Second", "Third"],
        "data": bytes(range(256)) * 2,
        "rich": [RichEntry(259, 30000, 4), RichEntry(1, 0, 20)],
        "pdb_path": "example.pdb",
        "relocations": True,
        "version_info": {"CompanyName": "Example", "Comments": "long " * 40},
        "manifest": "<assembly/>",
        "string_table": ["one", "two"],
    }
    data = bytearray(build_pe(PeSpec(**spec | overrides)))
    pe = ReferencePE(data=bytes(data))
    offset = data.index(bytes(range(256)))
    rva, directories = pe.get_rva_from_offset(offset), pe.OPTIONAL_HEADER.DATA_DIRECTORY

    first_descriptor = pe.DIRECTORY_ENTRY_IMPORT[0].struct
    delayed = struct.pack("<8I32x", 1, first_descriptor.Name, 0, rva + 320, rva + 320, 0, 0, 0)
    data[offset + 256 : offset + 320] = delayed
    data[offset + 320 : offset + 344] = pe.get_data(first_descriptor.OriginalFirstThunk, 8).ljust(24, b"\0")
    struct.pack_into("<II", data, directories[DELAY_IMPORT].get_file_offset(), rva + 256, len(delayed))

    records = [
        bytes([1, 4, 5, 0, 4, 0x01, 9, 0, 3, 0x34, 2, 0, 1, 0x50, 0, 0]),
        bytes([2 | 1 << 3, 4, 3, 0, 2, 0x06, 1, 0, 1, 0x06, 0, 0, 0, 16, 0, 0]),
        struct.pack("<4B3I", 1 | 4 << 3, 0, 0, 0, 0x1000, 0x1010, rva + 128),
    ]
    data[offset + 128 : offset + 176] = b"".join(records)
    for index, record in enumerate((0, 1, 2, 2)):
        struct.pack_into(
            "<3I", data, offset + 12 * index, 0x1000 + 16 * index, 0x1010 + 16 * index, rva + 128 + 16 * record
        )
    struct.pack_into("<II", data, directories[EXCEPTION].get_file_offset(), rva, 48)
    return bytes(data)


def find_mutation_targets(data):
    """Return the (offset, size) ranges that pefile reads, grouped by kind so each kind is mutated equally often."""
    pe, ranges_by_kind = ReferencePE(data=data), {}
    for structure in pe.__structures__:
        ranges_by_kind.setdefault(structure.name, []).append(
            (structure.get_file_offset(), min(structure.sizeof(), 256))
        )
    for library in getattr(pe, "DIRECTORY_ENTRY_IMPORT", ()):
        ranges_by_kind.setdefault("names", []).append((pe.get_offset_from_rva(library.struct.Name), 12))
        ranges_by_kind["names"] += [(symbol.name_offset, 8) for symbol in library.imports if symbol.name_offset]
    for symbol in getattr(getattr(pe, "DIRECTORY_ENTRY_EXPORT", None), "symbols", ()):
        if symbol.name:
            ranges = symbol.name_offset, symbol.address_offset, symbol.ordinal_offset
            ranges_by_kind.setdefault("exports", []).extend((field_offset, 4) for field_offset in ranges)
    ranges_by_kind["keys"] = [
        (offset + 6, 32)
        for name in ("VS_VERSIONINFO", "String", "StringFileInfo")
        for offset, _ in ranges_by_kind.get(name, ())
    ]
    ranges_by_kind["rich"] = [(0x80, 64)]
    return [ranges for ranges in ranges_by_kind.values() if ranges]


def mutate_sample(data, targets, rng):
    """Mutate up to four fields of `data` in `targets`, and sometimes truncate it. `rng` is a random.Random."""
    result = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        start, size = rng.choice(rng.choice(targets))
        width = rng.choice((1, 2, 4, 4))
        offset = min(start + rng.randrange(max(1, size)) // width * width, len(data) - 4)
        old_value = int.from_bytes(result[offset : offset + width], "little")
        source_offset = rng.choice(rng.choice(targets))[0] + 4 * rng.randrange(4)
        new_value = rng.choice(
            (
                rng.choice(BOUNDARY_VALUES),
                old_value ^ 1 << rng.randrange(8 * width),
                old_value + rng.choice((-1, 1)) * rng.choice((1, 2, 4, 8, 16, 20, 512)),
                int.from_bytes(result[source_offset : source_offset + width], "little"),
                int.from_bytes(result[max(0, offset - width) : offset], "little"),
                rng.getrandbits(32),
            )
        )
        result[offset : offset + width] = (new_value % (1 << 8 * width)).to_bytes(width, "little")
    if rng.random() < 0.1:
        start, size = rng.choice(rng.choice(targets))
        del result[max(2, start + rng.randrange(size + 1)) :]
    return bytes(result)
