"""The Rich header: the XOR-masked list of build tools that Microsoft's linker writes after the DOS stub."""

import struct
from typing import NamedTuple

import numpy as np

from dehusk.pe.image import Image, cache_by_image

DOS_HEADER_BYTES = 64
MAX_SEARCH_BYTES = 4096
START_MAGIC = int.from_bytes(b"DanS", "little")
PRODUCTS = {  # of Visual Studio 2015 and later, which all share these numbers
    255: "resource converter",
    256: "export table",
    257: "import library",
    258: "linker",
    259: "assembler",
    260: "C compiler",
    261: "C++ compiler",
    264: "link-time C compiler",
    265: "link-time C++ compiler",
}


class RichEntry(NamedTuple):
    product: int  # the high 16 bits of the tool's id
    build: int  # the low 16
    uses: int


class RichHeader(NamedTuple):
    offset: int
    size: int  # up to the end of the key that follows "Rich"
    entries: tuple[RichEntry, ...]  # entry i is the 8 bytes at offset + 16 + 8 * i
    stored_checksum: int
    computed_checksum: int


@cache_by_image
def read_rich_header(image: Image) -> RichHeader | None:
    """Return the Rich header of `image`, or None if the first MAX_SEARCH_BYTES bytes contain none."""
    data, end = image.data, min(image.pe.DOS_HEADER.e_lfanew, MAX_SEARCH_BYTES)
    while (end := data.rfind(b"Rich", DOS_HEADER_BYTES, end)) >= 0:
        key = int.from_bytes(data[end + 4 : end + 8], "little")
        start = data.rfind(struct.pack("<I", START_MAGIC ^ key), DOS_HEADER_BYTES, end)
        if start >= 0 and end - start >= 16 and (end - start) % 8 == 0:
            tools = [(tool ^ key, uses ^ key) for tool, uses in struct.iter_unpack("<II", data[start + 16 : end])]
            entries = tuple(RichEntry(tool >> 16, tool & 0xFFFF, uses) for tool, uses in tools)
            return RichHeader(start, end + 8 - start, entries, key, _compute_checksum(data[:start], tools))
    return None


def _compute_checksum(prefix: bytes, tools: list[tuple[int, int]]) -> int:
    values = np.array([*prefix, *(tool for tool, _ in tools)], np.int64)
    values[0x3C:0x40] = 0  # the linker computes the checksum before it sets e_lfanew
    rotations = np.array([*range(len(prefix)), *(uses for _, uses in tools)], np.int64) % 32
    rotated = (values << rotations | values >> (32 - rotations)) & 0xFFFF_FFFF
    return (len(prefix) + int(rotated.sum())) & 0xFFFF_FFFF
