"""Determine the role of bytes in a code section, and which code calls an import."""

import re
import struct
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.features.windows_api import load_api_catalogue
from dehusk.kernels.control_flow import NO_TARGET
from dehusk.pe.call_graph import CallGraph
from dehusk.pe.code_origin import CodeOrigins, Origin
from dehusk.pe.disassembly import INVALID_MNEMONIC, PADDING_MNEMONICS, Instruction, disassemble_range
from dehusk.pe.image import ARM64, I386, Image
from dehusk.pe.imports import Import
from dehusk.rules.locations import HitRole

MAX_RESYNC_BYTES = 64  # a linear sweep that data has misaligned resynchronises well within this distance
DATA_WINDOW_INSTRUCTIONS = 8  # examined before and after a hit, to detect data in a code section
MAX_FRAME_INSTRUCTIONS = 16
MIN_TABLE_ENTRIES = 4
ADDRESS_BYTES = 4

# Compilers almost never emit these, and data often decodes to them.
_UNUSUAL_MNEMONICS = {
    INVALID_MNEMONIC, "aaa", "aad", "aam", "aas", "arpl", "bound", "cli", "daa", "das", "enter", "hlt", "in", "insb",
    "insd", "int1", "into", "iretd", "lcall", "lds", "les", "ljmp", "loope", "loopne", "out", "outsb", "outsd", "retf",
    "salc", "sti", "udf", "xlatb",
}  # fmt: skip
# 8-bit arithmetic and segment pushes, which is how small integers decode.
_UNUSUAL_OPCODES = b"\x00\x02\x06\x07\x0e\x10\x12\x14\x16\x17\x1e\x1f"
_PUSH_POP = r"(?:push|pop) [er][a-z0-9]{1,2}"
_STACK_OPERAND = r"\w+ ptr \[(?:[er]sp|r11|rax)(?: [-+] \w+)?\]"
_CALLEE_SAVED = r"(?:r(?:bx|bp|si|di|1[2-5])|xmm(?:[6-9]|1\d))"
_BOUNDARY = r"(?:bnd |repz )?ret\w*(?: \w+)?|leave|int3|mov (?:[er]bp, [er]sp|[er]sp, [er]bp)|(?:pac|aut)i\w+"
_FRAME_PATTERN = re.compile(
    rf"""{_PUSH_POP}|{_BOUNDARY}|nop.*|endbr\d+|mov edi, edi|(?:sub|add|and) [er]sp, \w+|push -1
    |mov\w* {_STACK_OPERAND}, (?:{_CALLEE_SAVED}|[er](?:cx|dx)|r[89]d?)
    |mov\w* {_CALLEE_SAVED}, {_STACK_OPERAND}|mov (?:rax|r11), rsp|mov rsp, r11
    |lea (?:[er]bp|r11|[er]sp), \[(?:[er]sp|[er]bp|rax|r11).*|xor [er][ac]x, [er][sb]p|.*fs:\[0\].*
    |(?:st|ld)[rp] (?:x(?:19|2\d|30)|d(?:[89]|1[0-5])|fp|lr),.*\[sp.*|(?:mov|add) (?:x29|fp), sp.*|(?:add|sub) sp, sp.*
    """.replace("\n    ", "")
)
_BOUNDARY_PATTERN = re.compile(_BOUNDARY)
_PUSH_POP_PATTERN = re.compile(_PUSH_POP)
_CODE_ROLES = {
    Origin.PROGRAM: HitRole.PROGRAM_CODE,
    Origin.UNDETERMINED: HitRole.POSSIBLE_RUNTIME_CODE,
    Origin.LIBRARY: HitRole.LIBRARY_CODE,
    Origin.RUNTIME: HitRole.RUNTIME_CODE,
    Origin.STARTUP: HitRole.STARTUP_CODE,
}
# In order of precedence, for an import with several callers.
IMPORT_ROLES = {
    Origin.PROGRAM: HitRole.PROGRAM_IMPORT,
    Origin.UNDETERMINED: HitRole.POSSIBLE_RUNTIME_IMPORT,
    Origin.LIBRARY: HitRole.LIBRARY_IMPORT,
    Origin.RUNTIME: HitRole.RUNTIME_IMPORT,
    Origin.STARTUP: HitRole.STARTUP_IMPORT,
}


class ImportUsage(NamedTuple):
    role: HitRole
    call_offset: int | None  # the file offset of one call with that role


class CodeAnalyzer:
    """The analysis of one file's code. It is computed lazily, because most files have no hit in code."""

    def __init__(self, image: Image, library_fingerprints: Array | None = None) -> None:
        self.image = image
        self._library_fingerprints = library_fingerprints
        self._instructions: dict[int, Instruction] = {}
        self._import_usages: dict[Import, ImportUsage] = {}

    @cached_property
    def call_graph(self) -> CallGraph:
        return CallGraph(self.image)

    @cached_property
    def origins(self) -> CodeOrigins:
        return CodeOrigins(self.call_graph, _get_api_group, self._library_fingerprints)

    def disassemble_hit(self, offset: int, length: int, context_count: int = 0) -> list[Instruction]:
        """Return the instructions that overlap the hit, with `context_count` more before and after them.

        Decoding starts at a nearby known function start if the linear sweep is not aligned with it.
        """
        graph, stop = self.call_graph, offset + length
        first_index, last_index = (graph.sweep.find_instruction_index(bound) for bound in (offset, stop - 1))
        start = self._find_function_start(offset)
        if start is not None and offset - start <= MAX_RESYNC_BYTES and not self._is_sweep_boundary(start):
            decoded = disassemble_range(self.image, start, stop - start + 8 * context_count)
            before_count = sum(instruction.offset + instruction.size <= offset for instruction in decoded)
            after_count = sum(instruction.offset >= stop for instruction in decoded)
            return decoded[max(before_count - context_count, 0) : len(decoded) - max(after_count - context_count, 0)]
        if first_index is None or last_index is None:
            return []
        stop_index = min(last_index + context_count + 1, len(graph.offsets) - 1)
        return [self._get_instruction(index) for index in range(max(first_index - context_count, 0), stop_index)]

    def find_hit_role(self, offset: int, length: int) -> HitRole:
        """Return the role of the `length` bytes at the file offset `offset`, which is in a code section."""
        if not len(self.call_graph.offsets):
            return HitRole.POSSIBLE_RUNTIME_CODE  # an architecture that is not disassembled
        instructions = self.disassemble_hit(offset, length)
        if not instructions or self._is_data(offset, length):
            return HitRole.DATA_AS_CODE
        if all(instruction.mnemonic in PADDING_MNEMONICS for instruction in instructions):
            return HitRole.CODE_PADDING
        if self._is_thunk_table(instructions):
            return HitRole.THUNK
        if self._is_stack_frame(instructions, offset, length):
            return HitRole.STACK_FRAME
        return self.get_origin_role(offset)

    def get_origin_role(self, offset: int) -> HitRole:
        """Return whether the code at the file offset `offset` is the program's, a runtime's or a library's."""
        return _CODE_ROLES[self.origins.get_code_origin(offset)]

    def is_mostly_address(self, offset: int, length: int) -> bool:
        """Whether at least half of the hit is address operands, which change with every build."""
        graph, stop = self.call_graph, offset + length
        first_index, stop_index = np.searchsorted(graph.offsets, (offset + 1, stop)).tolist()
        address_bytes = 0
        for index in range(max(first_index - 1, 0), min(stop_index, len(graph.offsets) - 1)):
            start, end = graph.offsets[index : index + 2].tolist()
            is_in_image = 0 < graph.operand_rvas[index] < self.image.pe.OPTIONAL_HEADER.SizeOfImage
            if end - start > ADDRESS_BYTES and (is_in_image or graph.branch_targets[index] != NO_TARGET):
                address_bytes += max(min(end, stop) - max(end - ADDRESS_BYTES, offset), 0)
        return 2 * address_bytes >= length

    def find_import_usage(self, entry: Import) -> ImportUsage:
        """Return which code calls the import `entry`. A call from the program's code takes precedence."""
        if entry not in self._import_usages:
            call_offsets: dict[Origin, int] = {}
            for call_offset in self.call_graph.list_call_sites(entry):
                call_offsets.setdefault(self.origins.get_call_origin(entry, call_offset), call_offset)
                if Origin.PROGRAM in call_offsets:
                    break
            usages = (
                ImportUsage(role, call_offsets[origin])
                for origin, role in IMPORT_ROLES.items()
                if origin in call_offsets
            )
            # Some runtimes, such as Go's, call their imports only through pointers.
            uncalled_role = HitRole.RUNTIME_IMPORT if self.origins.is_runtime_import(entry) else HitRole.UNCALLED_IMPORT
            self._import_usages[entry] = next(usages, ImportUsage(uncalled_role, None))
        return self._import_usages[entry]

    def _get_instruction(self, index: int) -> Instruction:
        if index not in self._instructions:
            self._instructions[index] = disassemble_range(self.image, int(self.call_graph.offsets[index]), 1)[0]
        return self._instructions[index]

    def _find_function_start(self, offset: int) -> int | None:
        """Return the last known function start at or before `offset`."""
        starts = self.call_graph.function_starts
        index = int(np.searchsorted(starts, offset, "right"))
        return int(starts[index - 1]) if index else None

    def _is_sweep_boundary(self, offset: int) -> bool:
        index = self.call_graph.sweep.find_instruction_index(offset)
        return index is not None and self.call_graph.offsets[index] == offset

    def _is_data(self, offset: int, length: int) -> bool:
        """Requires unusual instructions both before and after the hit: code next to a table has them on one side."""
        graph, data = self.call_graph, self.image.data
        first_index, stop_index = np.searchsorted(graph.offsets, (offset + 1, offset + length)).tolist()
        window_start = max(first_index - 1 - DATA_WINDOW_INSTRUCTIONS, 0)
        window_stop = min(stop_index + DATA_WINDOW_INSTRUCTIONS, len(graph.offsets) - 1)
        mnemonics = graph.sweep.get_mnemonics(window_start, window_stop)
        starts = graph.offsets[window_start:window_stop].tolist()
        is_x86 = self.image.machine != ARM64
        unusual_indices = [
            index
            for index, (mnemonic, start) in enumerate(zip(mnemonics, starts, strict=True), window_start)
            if mnemonic in _UNUSUAL_MNEMONICS or (is_x86 and start < len(data) and data[start] in _UNUSUAL_OPCODES)
        ]
        return len(unusual_indices) >= 3 and unusual_indices[0] < stop_index and unusual_indices[-1] >= first_index - 1

    def _is_thunk_table(self, instructions: list[Instruction]) -> bool:
        jumps = [instruction for instruction in instructions if instruction.mnemonic not in PADDING_MNEMONICS]
        if not jumps or any(jump.mnemonic != "jmp" or jump.size < 5 for jump in jumps):
            return False
        mnemonics = [neighbour.mnemonic for neighbour in self.disassemble_hit(instructions[0].offset, 1, 3)]
        return sum(mnemonic == "jmp" or mnemonic in PADDING_MNEMONICS for mnemonic in mnemonics) >= len(mnemonics) - 2

    def _is_stack_frame(self, instructions: list[Instruction], offset: int, length: int) -> bool:
        """Whether the hit is a prologue or epilogue, which the compiler emits regardless of the function's purpose."""
        if all(_PUSH_POP_PATTERN.fullmatch(instruction.text) for instruction in instructions):
            return True
        frame = [instruction for instruction in instructions if _FRAME_PATTERN.fullmatch(instruction.text)]
        frame_bytes = sum(
            min(instruction.offset + instruction.size, offset + length) - max(instruction.offset, offset)
            for instruction in frame
        )
        if 3 * frame_bytes < 2 * length and 4 * len(frame) < 3 * len(instructions):
            return False
        if any(_BOUNDARY_PATTERN.fullmatch(instruction.text) for instruction in frame):
            return True
        return self._is_next_to_boundary(frame[0].offset, -1) or self._is_next_to_boundary(frame[-1].offset, 1)

    def _is_next_to_boundary(self, offset: int, step: int) -> bool:
        """Whether only frame instructions lie between `offset` and a function boundary, in the direction `step`."""
        first_index = self.call_graph.sweep.find_instruction_index(offset)
        if first_index is None:
            return False
        for index in range(first_index, first_index + step * MAX_FRAME_INSTRUCTIONS, step):
            if not 0 <= index < len(self.call_graph.offsets) - 1:
                return True
            instruction = self._get_instruction(index)
            if not _FRAME_PATTERN.fullmatch(instruction.text):
                return False
            if _BOUNDARY_PATTERN.fullmatch(instruction.text):
                return True
            if self._find_function_start(instruction.offset) == instruction.offset:
                return True
        return False


@lru_cache(1 << 14)
def _get_api_group(name: str) -> str:
    api = load_api_catalogue().get(name.lower())
    return api.group if api else ""


def is_address_table(image: Image, offset: int) -> bool:
    """Whether the file offset `offset` is in a run of MIN_TABLE_ENTRIES aligned addresses or RVAs within `image`."""
    image_size = image.pe.OPTIONAL_HEADER.SizeOfImage
    min_rva = max(image.sections[0].rva, 1) if image.sections else image_size
    entry_formats = [("I", image.image_base)] if image.machine == I386 else [("Q", image.image_base), ("I", 0)]
    entry_count = 2 * MIN_TABLE_ENTRIES - 1
    for format_code, base in entry_formats:
        width = struct.calcsize(format_code)
        start = offset // width * width - width * (MIN_TABLE_ENTRIES - 1)
        if start >= 0 and start + width * entry_count <= len(image.data):
            values = struct.unpack_from(f"<{entry_count}{format_code}", image.data, start)
            if b"\1" * MIN_TABLE_ENTRIES in bytes(min_rva <= value - base < image_size for value in values):
                return True
    return False
