"""Spans of the headers, sections and overlay, and of a packer's stub and payload.

Packer spans are derived from the entry point, never from section names.
"""

from collections.abc import Iterator

from dehusk.pe.certificate import find_signatures
from dehusk.pe.image import CERTIFICATE_TABLE, RESOURCE_TABLE, SECTION_HEADER_BYTES, Image
from dehusk.pe.packing import MIN_COMPRESSED_ENTROPY
from dehusk.pe.regions.clr import is_managed_only
from dehusk.pe.regions.spans import Region, Span
from dehusk.pe.rich import DOS_HEADER_BYTES, read_rich_header

COFF_SYMBOL_BYTES = 18
DWARF_NAMES = (".debug", ".zdebug", ".stab")

MAX_TRAILING_STUB_BYTES = 0x4000  # UPX's longest, for LZMA, is about 3 KB


def get_section_table_span(image: Image) -> Span:
    coff = image.pe.FILE_HEADER
    start = image.pe.OPTIONAL_HEADER.get_file_offset() + coff.SizeOfOptionalHeader
    return Span(start, start + SECTION_HEADER_BYTES * coff.NumberOfSections, Region.SECTION_TABLE)


def iter_header_spans(image: Image) -> Iterator[Span]:
    """Yield the spans of the DOS header and stub, the Rich header, the NT headers and the section table."""
    nt_headers, table = image.pe.DOS_HEADER.e_lfanew, get_section_table_span(image)
    yield Span(0, DOS_HEADER_BYTES, Region.DOS_HEADER)
    # A crafted file may put its PE header after its sections, which must not be mapped as the DOS stub.
    first_section = min((section.offset for section in image.sections if section.size), default=nt_headers)
    rich = read_rich_header(image)
    yield Span(DOS_HEADER_BYTES, min(rich.offset if rich else nt_headers, first_section), Region.DOS_STUB)
    if rich:
        yield Span(rich.offset, rich.offset + rich.size, Region.RICH_HEADER)
    yield Span(nt_headers, table.start, Region.HEADERS)
    yield table


def iter_section_spans(image: Image) -> Iterator[Span]:
    """Yield one span for each section. Trailing zeros beyond its virtual size are excluded, and so map to padding."""
    string_table_offset = _locate_symbol_table(image)[1]
    for section in image.sections:
        name = section.name
        if (
            string_table_offset and name.startswith("/") and name[1:].isdecimal()
        ):  # a long name, in the COFF string table
            name = image.read_name(string_table_offset + int(name[1:]))
        if name.startswith(DWARF_NAMES) and not section.is_executable:
            region = Region.DEBUG
        elif name.startswith(".eh_fram"):
            region = Region.EXCEPTIONS
        elif (section.is_executable or section is image.entry_section) and not is_managed_only(image):
            region = Region.CODE
        else:
            region = Region.DATA
        slack = bytes(section.data[section.virtual_size or section.size :])
        yield Span(section.offset, section.offset + section.size - len(slack) + len(slack.rstrip(b"\0")), region)


def iter_overlay_spans(image: Image) -> Iterator[Span]:
    """Yield the spans of the overlay, the COFF symbols and the signatures."""
    ends = (section.offset + section.size for section in image.sections if section.size)
    start = max(ends, default=get_section_table_span(image).stop)
    yield Span(start, len(image.data), Region.OVERLAY)
    symbols_offset, string_table_offset = _locate_symbol_table(image)
    if symbols_offset >= start and string_table_offset:  # a packer may keep the pointer after removing the symbols
        yield Span(
            symbols_offset,
            string_table_offset + int.from_bytes(image.data[string_table_offset : string_table_offset + 4], "little"),
            Region.COFF_SYMBOLS,
        )
    if image.is_signed and (table := image.get_directory(CERTIFICATE_TABLE)):
        # Installers store data after the signature, within the table's declared size.
        length = int.from_bytes(image.data[table.offset : table.offset + 4], "little")
        yield Span(table.offset, table.offset + min((length + 7) // 8 * 8, table.size), Region.CERTIFICATE)
    for signature in find_signatures(image.data):
        yield Span(*signature, Region.CERTIFICATE)


def _locate_symbol_table(image: Image) -> tuple[int, int]:
    """Return the file offsets of the COFF symbol table and string table, or (0, 0) if the file has none."""
    coff = image.pe.FILE_HEADER
    string_table_offset = coff.PointerToSymbolTable + COFF_SYMBOL_BYTES * coff.NumberOfSymbols
    length = int.from_bytes(image.data[string_table_offset : string_table_offset + 4], "little")
    if not coff.PointerToSymbolTable or length < 4 or string_table_offset + length > len(image.data):
        return 0, 0
    return coff.PointerToSymbolTable, string_table_offset


def find_packed_payload(image: Image) -> range:
    """Return the file offsets of the packed payload, or an empty range.

    If a short stub ends its section, as UPX's does, everything before the stub is payload, whatever its entropy.
    """
    section, entry = image.entry_section, image.rva_to_offset(image.entry_rva)
    if section is None or entry is None:
        return range(0)
    payload, resources = range(section.offset, entry), image.get_directory(RESOURCE_TABLE)
    stub_length = len(image.data[entry : section.offset + section.size].rstrip(b"\0"))
    is_trailing = stub_length <= min(MAX_TRAILING_STUB_BYTES, 2 * len(payload))
    return payload if is_trailing and not (resources and resources.offset in payload) else range(0)


def iter_packer_spans(image: Image, payload: range) -> Iterator[Span]:
    """Yield the spans of `payload`, the stub, other compressed sections, and the packer's header entries."""
    yield Span(payload.start, payload.stop, Region.COMPRESSED)
    for section in image.sections:
        if section is image.entry_section:
            stop = section.offset + len(bytes(section.data).rstrip(b"\0"))
            yield Span(max(section.offset, payload.stop), stop, Region.STUB)
        elif section.is_executable and section.entropy >= MIN_COMPRESSED_ENTROPY:
            yield Span(section.offset, section.offset + section.size, Region.COMPRESSED)
        if section is image.entry_section or (section.is_executable and section.is_writable):
            entry = section.header.get_file_offset()
            yield Span(entry, entry + SECTION_HEADER_BYTES, Region.PACKER_SECTION_ENTRY)

    # Linkers zero the rest of the headers; packers record their version and sizes there.
    start = get_section_table_span(image).stop
    slack = image.data[start : min((section.offset for section in image.sections if section.size), default=0)]
    yield Span(start + len(slack) - len(slack.lstrip(b"\0")), start + len(slack.rstrip(b"\0")), Region.PACKER_HEADER)
