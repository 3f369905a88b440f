"""The structures to which a byte of a PE file can belong."""

from enum import StrEnum
from typing import NamedTuple


class Region(StrEnum):
    """A kind of structure.

    Members are ordered from general to specific; where two overlap, the later takes precedence.
    """

    PADDING = "padding"
    OVERLAY = "overlay"
    DATA = "data"
    CODE = "code"
    MANAGED_CODE = "managed code"
    STUB = "unpacking stub"
    COMPRESSED = "compressed data"
    PACKER_HEADER = "packer header"
    COFF_SYMBOLS = "COFF symbols"
    RESOURCE_TREE = "resource directory"
    RESOURCE = "resource"
    RELOCATIONS = "relocation table"
    EXCEPTIONS = "exception table"
    EXPORTS = "export table"
    IMPORTS = "import table"
    DEBUG = "debug information"
    TLS = "TLS table"
    LOAD_CONFIG = "load configuration"
    CLR_METADATA = "CLR metadata"
    CERTIFICATE = "certificate"
    DOS_STUB = "DOS stub"
    RICH_HEADER = "Rich header"
    HEADERS = "PE headers"
    SECTION_TABLE = "section table"
    PACKER_SECTION_ENTRY = "packer's section entry"
    DOS_HEADER = "DOS header"


class RegionLabel(NamedTuple):
    """A region and its subtype."""

    region: Region
    detail: str = ""  # a resource's type or a CLR stream, always from a fixed list

    @property
    def label(self) -> str:
        return f"{self.region} ({self.detail})" if self.detail else str(self.region)


class Span(NamedTuple):
    """A range of file offsets in one region. The offsets are untrusted: they may be out of bounds or reversed."""

    start: int
    stop: int
    region: Region
    detail: str = ""
