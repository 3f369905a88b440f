"""Section and address allocation for a synthetic PE file."""

from dataclasses import dataclass, field
from enum import IntEnum

SECTION_ALIGNMENT = 0x1000
FILE_ALIGNMENT = 0x200

CODE, INITIALISED, UNINITIALISED = 0x20, 0x40, 0x80
DISCARD, EXECUTE, READ, WRITE = 1 << 25, 1 << 29, 1 << 30, 1 << 31


class Directory(IntEnum):
    EXPORT = 0
    IMPORT = 1
    RESOURCE = 2
    EXCEPTION = 3
    CERTIFICATE = 4
    RELOCATION = 5
    DEBUG = 6
    IMPORT_SLOTS = 12


def align_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment


def pad_bytes(content: bytes, alignment: int) -> bytes:
    return content.ljust(align_up(len(content), alignment), b"\0")


@dataclass
class Section:
    name: str
    flags: int
    address: int
    offset: int
    content: bytearray = field(default_factory=bytearray)
    reserved: int = 0  # memory with no bytes in the file

    @property
    def end(self) -> int:
        return self.address + len(self.content)

    @property
    def raw_size(self) -> int:
        return align_up(len(self.content), FILE_ALIGNMENT)

    @property
    def virtual_size(self) -> int:
        return len(self.content) + self.reserved

    def append_bytes(self, content: bytes, alignment: int = 4) -> int:
        """Append `content` at a multiple of `alignment`, and return its RVA."""
        self.content += bytes(-len(self.content) % alignment)
        self.content += content
        return self.end - len(content)

    def append_string(self, text: str) -> int:
        """Append `text` as a NUL-terminated ASCII string, and return its RVA."""
        return self.append_bytes(text.encode("ascii") + b"\0")

    def overwrite_bytes(self, address: int, content: bytes) -> None:
        """Replace the bytes at RVA `address` with `content`."""
        start = address - self.address
        self.content[start : start + len(content)] = content


@dataclass
class Layout:
    """The sections and directories of a file under construction.

    A section must be complete before the next is added.
    """

    header_size: int
    sections: list[Section] = field(default_factory=list)
    directories: dict[int, tuple[int, int]] = field(default_factory=dict)  # address and size
    entry: int = 0

    @property
    def memory_size(self) -> int:
        used = (section.address + section.virtual_size for section in self.sections)
        return align_up(max(used, default=self.header_size), SECTION_ALIGNMENT)

    @property
    def file_size(self) -> int:
        return self.header_size + sum(section.raw_size for section in self.sections)

    def add_section(self, name: str, flags: int) -> Section:
        self.sections.append(Section(name, flags, self.memory_size, self.file_size))
        return self.sections[-1]

    def add_directory(self, directory: Directory, section: Section, content: bytes) -> None:
        """Append `content` to `section` and register it as `directory`."""
        self.directories[directory] = (section.append_bytes(content), len(content))
