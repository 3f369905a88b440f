"""Locate Go's runtime and standard library from the function table (pclntab) that every Go program keeps."""

import re
import struct

from dehusk.pe.image import Image

MAX_FUNCTIONS = 1 << 20
# The magic of Go 1.18 or of 1.20 and later, two zeros, the instruction alignment and the pointer size.
_HEADER_PATTERN = re.compile(rb"[\xf0\xf1]\xff\xff\xff\0\0[\x01\x02\x04][\x04\x08]")
# The first element of a standard package's path; symbols that the compiler generates start with "go:" or "type:".
_STANDARD_PATTERN = re.compile(
    rb"(?:archive|bufio|bytes|cmp|compress|container|context|crypto|database|debug|embed|encoding|errors|flag|fmt|go"
    rb"|hash|html|image|internal|io|iter|log|maps|math|mime|net|os|path|reflect|regexp|runtime|slices|sort|strconv"
    rb"|strings|sync|syscall|text|time|type|unicode|unique|vendor|weak)[./:]|[^./]*\Z"
)


def find_go_library_ranges(image: Image) -> list[range]:
    """Return the file offsets of the functions of Go's standard packages; empty without a table of Go 1.18 or later."""
    text = image.entry_section
    for match in _HEADER_PATTERN.finditer(image.data):
        try:
            if text is not None:
                return _read_standard_ranges(image, match.start(), text.offset)
        except struct.error:  # the pattern matched other data
            continue
    return []


def _read_standard_ranges(image: Image, header: int, section_offset: int) -> list[range]:
    data = image.data
    word = "Q" if data[header + 7] == 8 else "I"
    count, _, text_address, names, _, _, _, functions = struct.unpack_from(f"<8{word}", data, header + 8)
    if not 0 < count <= MAX_FUNCTIONS or max(names, functions) > len(data):
        raise struct.error("implausible pclntab header")
    text_offset = image.rva_to_offset(text_address - image.image_base) or section_offset  # the field may be zero
    table = struct.unpack_from(f"<{2 * count + 1}I", data, header + functions)
    ranges: list[range] = []
    for start, record, stop in zip(table[:-1:2], table[1::2], table[2::2], strict=True):
        (name,) = struct.unpack_from("<I", data, header + functions + record + 4)
        if _STANDARD_PATTERN.match(image.read_name(header + names + name).encode("latin-1")):
            is_adjacent = ranges and ranges[-1].stop == text_offset + start
            ranges.append(range(ranges.pop().start if is_adjacent else text_offset + start, text_offset + stop))
    return ranges
