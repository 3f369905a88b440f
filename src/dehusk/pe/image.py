"""A parsed PE file. pefile reads the headers; tables are parsed on first access, within fixed limits."""

import struct
import weakref
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import NamedTuple

import pefile

from dehusk.core.errors import InputError
from dehusk.kernels.entropy import compute_entropy
from dehusk.pe.exports import Export, read_exports
from dehusk.pe.imports import Import, Library, read_libraries
from dehusk.pe.resources import Resource, read_resources, read_unstored_sizes

I386, AMD64, ARM64 = 0x14C, 0x8664, 0xAA64
ARM64_RETURN, MAX_BYTES_PER_ARM64_RETURN = bytes.fromhex("c0035fd6"), 16_384  # ARM64 code has far more returns
EXPORT_TABLE, IMPORT_TABLE, RESOURCE_TABLE, CERTIFICATE_TABLE, CLR_HEADER = 0, 1, 2, 4, 14
CONTAINS_CODE, EXECUTABLE, WRITABLE = 0x20, 0x2000_0000, 0x8000_0000
SECTION_HEADER_BYTES = 40
MAX_NAME_BYTES = 512
MAX_OVERLAP = 16  # maximum ratio of the total section size to the file size


class MalformedFileError(InputError):
    """The input is not a complete PE file."""

    @property
    def reason(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Section:
    name: str  # without trailing zeros; the repr of its 8 bytes where they are not UTF-8
    offset: int  # file offset, aligned as the loader aligns it
    size: int  # clipped to the file
    rva: int
    virtual_size: int
    flags: int
    header: pefile.SectionStructure = field(repr=False, compare=False)  # the raw header fields
    data: memoryview = field(repr=False, compare=False)

    @cached_property
    def entropy(self) -> float:
        return compute_entropy(self.data)

    @property
    def is_executable(self) -> bool:
        return bool(self.flags & (EXECUTABLE | CONTAINS_CODE))

    @property
    def is_writable(self) -> bool:
        return bool(self.flags & WRITABLE)


class Directory(NamedTuple):
    rva: int  # the raw field: for the certificate table, a file offset
    offset: int
    size: int  # clipped to the file


class _Headers(pefile.PE):  # type: ignore[misc]
    def close(self) -> None:
        """Do nothing: no file is open, and pefile would run a full garbage collection for every rejected file."""


class Image:
    """The PE file in `data`.

    Raises MalformedFileError if `data` is not PE or is truncated. A malformed table only yields fewer entries.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.pe: pefile.PE = read_headers(data)
        if self.pe.PE_TYPE is None:
            magic = self.pe.OPTIONAL_HEADER.Magic
            raise MalformedFileError(f"not a PE file: optional header magic is {magic:#x}, not 0x10b or 0x20b")
        self.is_64bit: bool = self.pe.PE_TYPE == pefile.OPTIONAL_HEADER_MAGIC_PE_PLUS
        self.address_bytes = 8 if self.is_64bit else 4
        self.image_base: int = self.pe.OPTIONAL_HEADER.ImageBase
        self.entry_rva: int = self.pe.OPTIONAL_HEADER.AddressOfEntryPoint
        self.sections = tuple(self._parse_section(header) for header in self.pe.sections)  # sorted by RVA
        self._section_starts = [section.rva for section in self.sections]
        self._validate_extents()
        self.machine: int = self.pe.FILE_HEADER.Machine or self._infer_machine()

    def find_section(self, rva: int) -> Section | None:
        """Return the section whose address range contains `rva`, or None."""
        index = bisect_right(self._section_starts, rva) - 1
        if index < 0:
            return None
        section = self.sections[index]
        return section if rva - section.rva < max(section.size, section.virtual_size) else None

    def rva_to_offset(self, rva: int) -> int | None:
        """Return the file offset of `rva`, or None if no byte of the file is mapped there."""
        if index := bisect_right(self._section_starts, rva):
            section = self.sections[index - 1]
            if (distance := rva - section.rva) < section.size:
                return section.offset + distance
            if distance < section.virtual_size:
                return None
        return rva if 0 <= rva < self._headers_end else None

    def offset_to_rva(self, offset: int) -> int | None:
        """Return the RVA at which file `offset` is mapped, or None if it is not mapped, as in the overlay."""
        for section in self.sections:
            if 0 <= offset - section.offset < section.size:
                return section.rva + offset - section.offset
        return offset if 0 <= offset < self._headers_end else None

    def get_directory(self, index: int) -> Directory | None:
        """Return data directory `index`, or None if it is absent or outside the file."""
        entries = self.pe.OPTIONAL_HEADER.DATA_DIRECTORY
        if index >= len(entries) or not (rva := entries[index].VirtualAddress):
            return None
        offset = rva if index == CERTIFICATE_TABLE else self.rva_to_offset(rva)
        if offset is None or offset >= len(self.data):
            return None
        return Directory(rva, offset, min(entries[index].Size, len(self.data) - offset))

    def read_name(self, offset: int) -> str:
        """Return the NUL-terminated Latin-1 string at file `offset`, truncated to MAX_NAME_BYTES."""
        end = self.data.find(0, offset, offset + MAX_NAME_BYTES)
        return self.data[offset : end if end >= 0 else offset + MAX_NAME_BYTES].decode("latin-1")

    @property
    def entry_section(self) -> Section | None:
        return self.find_section(self.entry_rva) if self.entry_rva else None

    @property
    def is_dotnet(self) -> bool:
        return self.get_directory(CLR_HEADER) is not None

    @property
    def is_signed(self) -> bool:
        """Whether the certificate table contains an Authenticode blob. The signature is not verified."""
        table = self.get_directory(CERTIFICATE_TABLE)
        return table is not None and table.size > 8 and self.data[table.offset + 6 : table.offset + 8] == b"\2\0"

    @cached_property
    def entropy(self) -> float:
        return compute_entropy(self.data)

    @cached_property
    def libraries(self) -> tuple[Library, ...]:
        """The import descriptors, in file order, excluding delay-loaded libraries."""
        table = self.get_directory(IMPORT_TABLE)
        return tuple(read_libraries(self, table.offset)) if table else ()

    @cached_property
    def imports(self) -> tuple[Import, ...]:
        return tuple(entry for library in self.libraries for entry in library.imports)

    @cached_property
    def exports(self) -> tuple[Export, ...]:
        """The exports that have names."""
        table = self.get_directory(EXPORT_TABLE)
        return tuple(read_exports(self, table.offset)) if table else ()

    @cached_property
    def resources(self) -> tuple[Resource, ...]:
        table = self.get_directory(RESOURCE_TABLE)
        return tuple(read_resources(self, table.rva)) if table else ()

    @cached_property
    def unstored_resource_sizes(self) -> tuple[int, ...]:
        """The declared sizes of the resources whose data is only in memory, such as those that a packer compressed."""
        table = self.get_directory(RESOURCE_TABLE)
        return tuple(read_unstored_sizes(self, table.rva)) if table else ()

    def _infer_machine(self) -> int:
        """Return the processor of a file whose Machine field is 0, as in corpora that disarm their samples."""
        if not self.is_64bit:
            return I386
        section = self.find_section(self.entry_rva)
        code = self.data[section.offset : section.offset + section.size] if section else b""
        return ARM64 if code.count(ARM64_RETURN) * MAX_BYTES_PER_ARM64_RETURN > len(code) else AMD64

    @cached_property
    def _headers_end(self) -> int:
        return min([len(self.data), *(section.offset for section in self.sections if section.size)])

    def _parse_section(self, header: pefile.SectionStructure) -> Section:
        try:
            name = header.Name.rstrip(b"\0").decode()
        except UnicodeDecodeError:
            name = repr(header.Name)
        offset = min(header.get_PointerToRawData_adj(), len(self.data))
        end = header.PointerToRawData + header.SizeOfRawData if header.PointerToRawData and header.SizeOfRawData else 0
        data = memoryview(self.data)[offset:end]
        rva = header.get_VirtualAddress_adj()
        return Section(name, offset, len(data), rva, header.Misc_VirtualSize, header.Characteristics, header, data)

    def _validate_extents(self) -> None:
        def require_bytes(end: int, structure: str) -> None:
            if end > len(self.data):
                raise MalformedFileError(
                    f"truncated: {structure} ends at byte {end:,}, but the file has {len(self.data):,}"
                )

        coff = self.pe.FILE_HEADER
        table_offset = self.pe.OPTIONAL_HEADER.get_file_offset() + coff.SizeOfOptionalHeader
        require_bytes(table_offset + SECTION_HEADER_BYTES * coff.NumberOfSections, "the section table")
        for number, header in enumerate(self.pe.sections, 1):
            # Packers drop the padding after a section's last loaded byte, so only loaded bytes are required.
            loaded_size = min(header.SizeOfRawData, header.Misc_VirtualSize or header.SizeOfRawData)
            if loaded_size and header.PointerToRawData:
                require_bytes(header.get_PointerToRawData_adj() + loaded_size, f"section {number}")
        if self.is_signed and (signature := self.get_directory(CERTIFICATE_TABLE)):
            (length,) = struct.unpack_from("<I", self.data, signature.offset)
            if length <= self.pe.OPTIONAL_HEADER.DATA_DIRECTORY[CERTIFICATE_TABLE].Size:
                require_bytes(signature.offset + length, "the signature")
        if sum(section.size for section in self.sections) > MAX_OVERLAP * len(self.data):
            raise MalformedFileError(f"malformed: its sections cover the file more than {MAX_OVERLAP} times over")


def cache_by_image[R](function: Callable[[Image], R]) -> Callable[[Image], R]:
    """Keep the result of `function` for as long as its image exists. The result must not refer to the image."""
    results = weakref.WeakKeyDictionary[Image, R]()

    @wraps(function)
    def get_result(image: Image) -> R:
        if image not in results:
            results[image] = function(image)
        return results[image]

    return get_result


def _cache_flag_lists(list_flags: Callable[[dict[str, int], str], object]) -> Callable[[dict[str, int], str], object]:
    lists: dict[tuple[int, str], object] = {}

    def get_flags(table: dict[str, int], prefix: str) -> object:
        if (id(table), prefix) not in lists:
            lists[id(table), prefix] = list_flags(table, prefix)
        return lists[id(table), prefix]

    return get_flags


# pefile filters its constant tables again for every header and section, which is a third of the time to read them.
pefile.retrieve_flags = _cache_flag_lists(pefile.retrieve_flags)


def read_headers(data: bytes) -> pefile.PE:
    """Parse the headers of `data` with pefile's fast load. Raises MalformedFileError only if pefile rejects them."""
    if not data.startswith(b"MZ"):
        raise MalformedFileError("not a PE file: " + ("it does not start with MZ" if data else "it is empty"))
    try:
        pe = _Headers(data=data, fast_load=True)
    except pefile.PEFormatError as error:
        raise MalformedFileError(f"not a PE file, or truncated: {error.value}") from error
    except (AttributeError, IndexError, struct.error) as error:  # raised inside pefile by truncated headers
        raise MalformedFileError("not a PE file, or truncated: its headers cannot be read") from error
    for header in pe.__structures__:
        if isinstance(header, pefile.SectionStructure):
            header.pe = weakref.proxy(pe)  # breaks a reference cycle, so the file's bytes are freed promptly
    return pe
