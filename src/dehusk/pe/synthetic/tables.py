"""The import, export, debug, exception and relocation tables."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from struct import pack

from dehusk.pe.synthetic.layout import Directory, Layout, Section

CODEVIEW = 2
HIGH_LOW, DIR_64 = 3, 10


def add_imports(
    layout: Layout, section: Section, imports: Mapping[str, Sequence[str | int]], is_64: bool
) -> list[tuple[str | int, int]]:
    """Append the import tables to `section`, and return each name or ordinal with the RVA of its slot."""
    if not imports:
        return []
    width = 8 if is_64 else 4

    def create_thunk(function: str | int) -> int:
        if isinstance(function, int):
            return 1 << (8 * width - 1) | function
        return section.append_bytes(b"\0\0" + function.encode("ascii") + b"\0", 2)

    tables = [
        b"".join(value.to_bytes(width, "little") for value in (*map(create_thunk, functions), 0))
        for functions in imports.values()
    ]
    starts = [section.append_bytes(table, width) for table in tables]
    layout.directories[Directory.IMPORT_SLOTS] = (starts[0], section.end - starts[0])
    descriptors = b"".join(
        pack("<I8xII", section.append_bytes(table, width), section.append_string(library), start)
        for library, table, start in zip(imports, tables, starts, strict=True)
    )
    layout.add_directory(Directory.IMPORT, section, descriptors + bytes(20))
    return [
        (function, start + width * index)
        for functions, start in zip(imports.values(), starts, strict=True)
        for index, function in enumerate(functions)
    ]


def add_exports(layout: Layout, section: Section, names: Sequence[str], target: int) -> None:
    """Append an export table to `section`, in which all `names` point at RVA `target`."""
    count = len(names)
    start = section.append_bytes(bytes(40))
    functions = section.append_bytes(pack("<I", target) * count)
    ordinals = section.append_bytes(pack(f"<{count}H", *range(count)))
    pointers = section.append_bytes(pack(f"<{count}I", *map(section.append_string, sorted(names))))
    module = section.append_string("synthetic.dll")
    section.overwrite_bytes(start, pack("<12x7I", module, 1, count, count, functions, pointers, ordinals))
    layout.directories[Directory.EXPORT] = (start, section.end - start)


def add_debug_record(layout: Layout, section: Section, pdb_path: str, guid: bytes, timestamp: int) -> None:
    """Append a CodeView record and its debug directory to `section`."""
    record = b"RSDS" + guid + pack("<I", 1) + pdb_path.encode() + b"\0"
    address = section.append_bytes(record)
    offset = section.offset + address - section.address
    layout.add_directory(Directory.DEBUG, section, pack("<4xI4x4I", timestamp, CODEVIEW, len(record), address, offset))


def add_function_table(layout: Layout, section: Section, functions: Sequence[tuple[int, int]]) -> None:
    """Append the x64 exception table for `functions`, given as (start, end) RVAs, to `section`."""
    no_prologue = section.append_bytes(b"\x01\0\0\0")
    layout.add_directory(Directory.EXCEPTION, section, b"".join(pack("<3I", *span, no_prologue) for span in functions))


def build_relocation_table(addresses: Sequence[int], is_64: bool) -> bytes:
    """Return the base relocation blocks for the RVAs `addresses`."""
    kind = DIR_64 if is_64 else HIGH_LOW
    table = b""
    for page, page_addresses in groupby(sorted(addresses), lambda address: address & ~0xFFF):
        entries = [kind << 12 | address - page for address in page_addresses]
        entries += [0] * (len(entries) % 2)
        table += pack(f"<II{len(entries)}H", page, 8 + 2 * len(entries), *entries)
    return table
