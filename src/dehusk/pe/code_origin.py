"""Decide whether a piece of code, or a call to an import, is the program's or came from a runtime or library."""

from bisect import bisect_right
from enum import Enum, auto
from functools import cached_property, lru_cache

import numpy as np

from dehusk.core.arrays import Array, sort_unique
from dehusk.kernels.control_flow import NO_TARGET, PADDING
from dehusk.pe.call_graph import CallGraph
from dehusk.pe.disassembly import encode_mnemonic
from dehusk.pe.go_symbols import find_go_library_ranges
from dehusk.pe.imports import Import
from dehusk.pe.recurrence import CodeChunks, find_recurring_ranges, fingerprint_code
from dehusk.pe.signatures import Runtime, load_runtimes
from dehusk.pe.startup import (
    ENTRY_OBJECT_BYTES,
    RUNTIME_GROUPS,
    ApiGroupLookup,
    RuntimeCode,
    find_runtime_code,
    is_possible_runtime_import,
)
from dehusk.pe.toolchain import identify_compiler

FUNCTION_ALIGNMENT = 16
MAX_LIBRARY_GAP_BYTES = 0x1000  # between two functions of a runtime, for the code between them to be the runtime's
MAX_CALL_DEPTH = 32


class Origin(Enum):
    """Where code came from, in order of precedence for an import that has several callers."""

    PROGRAM = auto()
    UNDETERMINED = auto()
    LIBRARY = auto()  # it recurs in unrelated benign files
    RUNTIME = auto()  # a statically linked runtime
    STARTUP = auto()  # the part of a runtime that the entry point reaches


class CodeOrigins:
    """The origins of one file's code, computed on first use.

    `library_fingerprints` is a result of `select_library_fingerprints`, or None. Offsets are file offsets.
    """

    def __init__(
        self, call_graph: CallGraph, get_api_group: ApiGroupLookup, library_fingerprints: Array | None = None
    ) -> None:
        self._graph = call_graph
        self._image = call_graph.image
        self._get_api_group = get_api_group
        self._library_fingerprints = library_fingerprints

    @cached_property
    def runtimes(self) -> list[Runtime]:
        """The runtimes that the file's imports or compiler show to be linked."""
        return [
            runtime
            for runtime in load_runtimes()
            if runtime.compiler == self._compiler or self._has_required_imports(runtime)
        ]

    def is_runtime_import(self, entry: Import) -> bool:
        """Whether a linked runtime lists `entry`, so that the import alone says nothing about the program."""
        return entry.name in self._runtime_import_names or self._is_from_runtime_library(entry)

    def get_code_origin(self, offset: int) -> Origin:
        startup = self._startup_code
        if offset in startup.main:
            return Origin.PROGRAM
        if startup.is_certain(offset):
            return Origin.STARTUP
        if _contains(self._runtime_ranges, offset):
            return Origin.RUNTIME
        if _contains(self._library_ranges, offset):
            return Origin.LIBRARY
        return Origin.UNDETERMINED if startup.is_possible(offset) else Origin.PROGRAM

    def list_linked_ranges(self) -> list[range]:
        """Return the offsets of all start-up, runtime and library code. The ranges may overlap."""
        return [*self._startup_code.certain, *self._runtime_ranges, *self._library_ranges]

    def get_call_origin(self, entry: Import, offset: int) -> Origin:
        """Return the origin of the call to `entry` at `offset`. A call that may be a runtime's is never PROGRAM."""
        origin = self.get_code_origin(offset)
        if origin not in (Origin.PROGRAM, Origin.UNDETERMINED):
            return origin
        if self._is_from_runtime_library(entry):
            return Origin.RUNTIME
        if offset in self._startup_code.main:
            return origin
        is_located = origin is Origin.PROGRAM and not self._startup_code.is_unlocated
        if self.is_runtime_import(entry):
            is_interleaved = any(runtime.interleaved and entry.name in runtime.imports for runtime in self.runtimes)
            if self._has_program_imports[self._find_segment(offset)]:
                return Origin.PROGRAM
            is_program = is_located and not is_interleaved and not self._is_runtime_callback(offset)
            return Origin.PROGRAM if is_program else Origin.RUNTIME
        # An unidentified runtime may call any function of the kernel; an identified one calls only those it lists.
        is_runtime_unknown = not any(self._has_required_imports(runtime) for runtime in self.runtimes)
        if not is_located and is_runtime_unknown and is_possible_runtime_import(entry, self._get_api_group):
            return Origin.UNDETERMINED
        return Origin.PROGRAM

    def _has_required_imports(self, runtime: Runtime) -> bool:
        return any(required <= self._import_names for required in runtime.required_imports)

    def _is_runtime_callback(self, offset: int) -> bool:
        """Whether `offset` is next to a runtime's located code, in a function that nothing calls directly."""
        is_before_runtime = any(0 < span.start - offset <= MAX_LIBRARY_GAP_BYTES for span in self._runtime_ranges)
        if not is_before_runtime and offset not in self._startup_code.entry_object:
            return False
        starts = self._graph.function_starts
        preceding = starts[: np.searchsorted(starts, offset, "right")][-1:].tolist()
        return not any((function := self._graph.get_function(start)) and offset < function.stop for start in preceding)

    def _is_from_runtime_library(self, entry: Import) -> bool:
        """A Windows function does the same whichever library exports it, so the library does not decide for one."""
        if not entry.dll.lower().startswith(self._runtime_libraries):
            return False
        group = self._get_api_group(entry.name or "")
        return not group or group.startswith(RUNTIME_GROUPS)

    @cached_property
    def _runtime_libraries(self) -> tuple[str, ...]:
        return tuple(prefix for runtime in self.runtimes for prefix in runtime.libraries)

    @cached_property
    def _import_names(self) -> set[str | None]:
        return {entry.name for entry in self._image.imports}

    @cached_property
    def _compiler(self) -> str:
        return identify_compiler(self._image)

    @cached_property
    def _runtime_import_names(self) -> frozenset[str]:
        return frozenset[str]().union(*(runtime.imports for runtime in self.runtimes))

    @cached_property
    def _startup_code(self) -> RuntimeCode:
        return find_runtime_code(self._graph, self._get_api_group)

    @cached_property
    def _library_ranges(self) -> list[range]:
        if self._library_fingerprints is None or not len(self._library_fingerprints):
            return []
        # Known runtime code recurs too, and must not make the program's adjacent functions part of a long run.
        chunks, startup = fingerprint_code(self._image), self._startup_code
        is_runtime = _contains_each([*startup.certain, *self._runtime_ranges], chunks.starts)
        fingerprints = np.where(is_runtime, np.uint64(0), chunks.fingerprints)
        return find_recurring_ranges(CodeChunks(fingerprints, *chunks[1:]), self._library_fingerprints)

    @cached_property
    def _segment_starts(self) -> Array:
        """Sorted offsets that cut the code at every probable function start; a cut inside a function is harmless."""
        graph = self._graph
        is_padding = graph.sweep.kinds & PADDING != 0
        indices = np.flatnonzero((graph.is_terminator | is_padding)[:-1] & ~is_padding[1:]) + 1
        offsets = graph.offsets[indices]
        is_after_return = graph.sweep.codes[indices - 1] == encode_mnemonic("ret")
        return sort_unique(
            np.concatenate([graph.function_starts, [0], offsets[is_after_return | (offsets % FUNCTION_ALIGNMENT == 0)]])
        )

    def _find_segment(self, offset: int) -> int:
        return int(self._segment_starts.searchsorted(offset, "right")) - 1

    @cached_property
    def _has_program_imports(self) -> Array:
        """(segments,) whether a segment calls a system function that no linked runtime lists."""
        flags = np.zeros(len(self._segment_starts), bool)
        offsets: list[int] = []
        for library in self._image.libraries:
            for entry in () if _is_language_library(library.name) else library.imports:
                offsets += () if self.is_runtime_import(entry) else self._graph.list_call_sites(entry)
        flags[np.searchsorted(self._segment_starts, np.sort(np.array(offsets, np.int64)), "right") - 1] = True
        return flags

    @cached_property
    def _runtime_ranges(self) -> list[range]:
        """The code of the linked runtimes: their characteristic calls, and everything that those functions call.

        Only start-up code calls the program directly, so following all other calls cannot leave the libraries.
        """
        if self._compiler == "Go" and (ranges := find_go_library_ranges(self._image)):
            return ranges
        if not (anchor_calls := self._find_anchor_calls()):
            return []
        graph, starts, startup = self._graph, self._segment_starts, self._startup_code
        is_runtime = np.zeros(len(starts), bool)
        is_runtime[[self._find_segment(offset) for offset in anchor_calls]] = True
        # The entry point's object file precedes the program, and must not be joined to the libraries across it.
        is_excluded = self._has_program_imports | _contains_each([startup.main, startup.entry_object], starts)
        is_runtime &= ~is_excluded
        if not is_runtime.any():
            return []

        branches = np.flatnonzero(graph.branch_targets != NO_TARGET)
        targets = graph.branch_targets[branches]
        callers, callees = (np.searchsorted(starts, ends, "right") - 1 for ends in (graph.offsets[branches], targets))
        is_edge = (starts[callees] == targets) & (callers != callees) & ~is_excluded[callees]
        entry = self._image.rva_to_offset(self._image.entry_rva) or 0
        may_call_main = [*startup.certain, range(entry - ENTRY_OBJECT_BYTES, entry + ENTRY_OBJECT_BYTES)]
        is_edge &= ~_contains_each(may_call_main, starts)[callers]
        callers, callees = callers[is_edge], callees[is_edge]
        stops = np.append(starts[1:], max(starts[-1], graph.offsets[-1]))
        for _ in range(MAX_CALL_DEPTH):
            previous_count = is_runtime.sum()
            is_runtime[callees[is_runtime[callers]]] = True
            _fill_gaps(is_runtime, is_excluded, starts, stops)
            if is_runtime.sum() == previous_count:
                break
        bounds = np.flatnonzero(np.diff(is_runtime, prepend=False, append=False)).reshape(-1, 2).tolist()
        return [range(starts[first], stops[stop - 1]) for first, stop in bounds]

    def _find_anchor_calls(self) -> list[int]:
        """Return one call for each import of a complete `required_imports` set: the one furthest from the program.

        Linkers place libraries after the program, except Delphi's, which places them before it.
        """
        entries = {entry.name: entry for entry in self._image.imports if not _is_language_library(entry.dll)}
        anchors = []
        for runtime in self.runtimes:
            if runtime.libraries:
                continue  # its code is in a DLL
            for required in runtime.required_imports:
                for name in required & entries.keys() if required <= self._import_names else ():
                    calls = self._graph.list_call_sites(entries[name])
                    offsets = sorted(offset for offset in calls if offset not in self._startup_code.main)
                    anchors += offsets[:1] if self._compiler == "Delphi" else offsets[-1:]
        return anchors


@lru_cache(1 << 10)
def _is_language_library(dll: str) -> bool:
    """Whether `dll` is the C or C++ library, which both programs and runtimes call."""
    return dll.lower().startswith(("msvcr", "msvcp", "ucrtbase", "vcruntime", "api-ms-win-crt"))


def _fill_gaps(is_runtime: Array, is_excluded: Array, starts: Array, stops: Array) -> None:
    """Mark the segments between two runtime segments, if they are short in total and none is excluded."""
    marked = np.flatnonzero(is_runtime)
    left, right = marked[:-1], marked[1:]
    excluded_counts = np.cumsum(is_excluded)
    is_filled = (right > left + 1) & (starts[right] - stops[left] <= MAX_LIBRARY_GAP_BYTES)
    is_filled &= excluded_counts[left] == excluded_counts[right]
    for first, last in zip(left[is_filled].tolist(), right[is_filled].tolist(), strict=True):
        is_runtime[first:last] = True


def _contains(sorted_ranges: list[range], offset: int) -> bool:
    index = bisect_right(sorted_ranges, offset, key=lambda span: span.start) - 1
    return index >= 0 and offset in sorted_ranges[index]


def _contains_each(ranges: list[range], sorted_offsets: Array) -> Array:
    flags = np.zeros(len(sorted_offsets), bool)
    for span in ranges:
        flags[slice(*np.searchsorted(sorted_offsets, (span.start, span.stop)))] = True
    return flags
