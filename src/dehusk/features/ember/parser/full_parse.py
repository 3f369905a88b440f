"""Parsing of all data directories in pefile's order, by a fast path where one applies and otherwise by pefile."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import pefile

from dehusk.core.arrays import Array
from dehusk.features.ember.parser.addresses import compute_section_spans
from dehusk.features.ember.parser.exports import read_exports
from dehusk.features.ember.parser.imports import (
    DELAY_IMPORT,
    IMPORT,
    DescriptorLayout,
    Libraries,
    list_import_warnings,
    read_imports,
)
from dehusk.features.ember.parser.relocations import has_regular_relocations
from dehusk.features.ember.parser.resources import has_regular_resources
from dehusk.features.ember.parser.unwinding import list_unwind_warnings
from dehusk.pe.image import AMD64, MalformedFileError

MAX_ZERO_FREQUENCY, MAX_BYTE_FREQUENCY = 0.5, 0.15


class FullParse:
    """Completes the fast load `headers` without modifying it. Raises MalformedFileError where pefile fails.

    `byte_counts` is the file's (256,) byte histogram.
    """

    def __init__(self, headers: pefile.PE, byte_counts: Array) -> None:
        pe = self.pe = copy.copy(headers)
        pe.__structures__ = []
        self.warnings: list[str] = [*_list_frequency_warnings(pe.__data__, byte_counts), *headers.get_warnings()]
        pe._PE__warnings = self.warnings
        self.libraries: Libraries = []
        self.exports: list[str | int] = []  # names, and the ordinals of those without one
        self.has_relocations = False
        self.fallback_directories: list[str] = []  # the directories that pefile had to parse
        self._data = np.frombuffer(pe.__data__, np.uint8)
        self._read_directories()
        self.rich_values: list[int] = (_call_pefile(pe.parse_rich_header) or {}).get("values", [])
        self._copy_pefile_results()

    def _read_directories(self) -> None:
        fast_paths: dict[str, Callable[[Array, int, int], bool] | None] = {
            "IMPORT": self._parse_imports,
            "EXPORT": self._parse_exports,
            "RESOURCE": self._parse_resources,
            "DEBUG": None,
            "BASERELOC": self._parse_relocations,
            "TLS": None,
            "LOAD_CONFIG": None,
            "DELAY_IMPORT": self._parse_delay_imports,
            "BOUND_IMPORT": None,
            "EXCEPTION": self._parse_exceptions,
        }
        entries, spans = self.pe.OPTIONAL_HEADER.DATA_DIRECTORY, compute_section_spans(self.pe)
        for name, fast_path in fast_paths.items():
            index = pefile.DIRECTORY_ENTRY[f"IMAGE_DIRECTORY_ENTRY_{name}"]
            if index >= len(entries):
                break  # as pefile does, although a later directory may have a lower index
            rva, size = entries[index].VirtualAddress, entries[index].Size
            if rva and not (fast_path and spans is not None and fast_path(spans, rva, size)):
                self.fallback_directories.append(name)
                _call_pefile(self.pe.parse_data_directories, [index])

    def _parse_imports(self, spans: Array, rva: int, _: int) -> bool:
        if (libraries := self._read_libraries(spans, rva, IMPORT)) is None:
            return False
        self.libraries = libraries
        self.warnings += list_import_warnings(libraries)
        return True

    def _parse_delay_imports(self, spans: Array, rva: int, _: int) -> bool:
        return self._read_libraries(spans, rva, DELAY_IMPORT) is not None

    def _read_libraries(self, spans: Array, rva: int, descriptor: DescriptorLayout) -> Libraries | None:
        width = 8 if self.pe.PE_TYPE == pefile.OPTIONAL_HEADER_MAGIC_PE_PLUS else 4
        if result := read_imports(self._data, spans, rva, descriptor, width, self.pe._PE__total_import_symbols):
            libraries, self.pe._PE__total_import_symbols = result
            return libraries
        return None

    def _parse_exports(self, spans: Array, rva: int, size: int) -> bool:
        if result := read_exports(self._data, spans, rva, size):
            self.exports, warnings = result
            self.warnings += warnings
        return result is not None

    def _parse_resources(self, spans: Array, rva: int, _: int) -> bool:
        return has_regular_resources(self._data, spans, rva)

    def _parse_relocations(self, spans: Array, rva: int, size: int) -> bool:
        is_regular = has_regular_relocations(self._data, spans, rva, size, self.pe.OPTIONAL_HEADER.SizeOfImage)
        self.has_relocations = is_regular and size > 0
        return is_regular

    def _parse_exceptions(self, spans: Array, rva: int, size: int) -> bool:
        warnings = list_unwind_warnings(self._data, spans, rva, size) if self.pe.FILE_HEADER.Machine == AMD64 else None
        self.warnings += warnings or []
        return warnings is not None

    def _copy_pefile_results(self) -> None:
        if "IMPORT" in self.fallback_directories:
            libraries = getattr(self.pe, "DIRECTORY_ENTRY_IMPORT", ())
            self.libraries = [
                (library.dll.decode(), [symbol.ordinal or symbol.name.decode() for symbol in library.imports])
                for library in libraries
            ]
        if exports := getattr(self.pe, "DIRECTORY_ENTRY_EXPORT", None):
            self.exports = [symbol.name.decode() if symbol.name else symbol.ordinal for symbol in exports.symbols]
        self.has_relocations |= self.pe.has_relocs()


def _call_pefile(method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except MemoryError:
        raise
    except Exception as error:  # pefile raises many exception types on malformed tables
        raise MalformedFileError(f"malformed: pefile fails on its tables, with {type(error).__name__}") from error


def _list_frequency_warnings(data: bytes, counts: Array) -> list[str]:
    common = np.flatnonzero(counts / len(data) > MAX_BYTE_FREQUENCY).tolist()
    return [
        f"Byte {byte:#04x} makes up {100.0 * counts[byte] / len(data):.4f}% of the file's contents."
        " This may indicate truncation / malformation."
        for byte in sorted(common, key=data.find)
        if byte or counts[byte] / len(data) > MAX_ZERO_FREQUENCY
    ]
