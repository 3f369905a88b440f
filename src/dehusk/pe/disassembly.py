"""The linear sweep on which opcode n-grams are defined, and disassembly for display. Mnemonics are Capstone's."""

import ctypes
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import capstone
import numpy as np

from dehusk.core.arrays import Array
from dehusk.kernels import opcodes
from dehusk.kernels.control_flow import CALL, JUMP, PADDING, RETURN, TERMINATOR, look_up_kinds
from dehusk.pe.image import AMD64, ARM64, I386, Image, cache_by_image

INVALID_MNEMONIC = "(bad)"  # marks undecodable bytes; no n-gram spans it
MAX_SWEPT_BYTES = 32 << 20
PADDING_MNEMONICS = ("int3", "nop", "udf")
_RETURN_MNEMONICS = ("ret", "bnd ret", "repz ret", "retab")
_MNEMONICS_BY_KIND = {
    CALL: ("call", "bnd call", "bl"),
    JUMP: ("call", "bnd call", "bl", "jmp", "bnd jmp", "b"),  # unconditional, and possibly direct
    TERMINATOR: (*_RETURN_MNEMONICS, "jmp", "bnd jmp", "notrack jmp", "int3", "ud2", "b", "br", "brk"),
    PADDING: PADDING_MNEMONICS,
    RETURN: _RETURN_MNEMONICS,
}
_MODES = {
    I386: (capstone.CS_ARCH_X86, capstone.CS_MODE_32, opcodes.X86_32),
    AMD64: (capstone.CS_ARCH_X86, capstone.CS_MODE_64, opcodes.X86_64),
    ARM64: (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM, opcodes.FIXED_WIDTH),
}


class Instruction(NamedTuple):
    offset: int
    size: int
    address: int  # virtual, image base included
    mnemonic: str  # with its prefixes, as in "rep stosd"
    operands: str

    @property
    def text(self) -> str:
        return f"{self.mnemonic} {self.operands}".strip()


@dataclass(frozen=True)
class LinearSweep:
    """Instruction i spans `offsets[i]` to `offsets[i + 1]`. Each section ends with one INVALID_MNEMONIC entry."""

    machine: int
    offsets: Array  # (instructions,) uint32 file offsets, ascending
    codes: Array  # (instructions,) uint32: `encode_mnemonic` of each, or opcodes.INVALID

    @cached_property
    def kinds(self) -> Array:
        """(instructions,) uint8, with the bits of `kernels.control_flow`. Undecodable bytes are a TERMINATOR."""
        kinds = np.empty(len(self.codes), np.uint8)
        look_up_kinds(self.codes, *_build_kind_table(), kinds)
        return kinds

    def get_mnemonics(self, start: int = 0, stop: int | None = None) -> list[str]:
        """Return the mnemonics of the instructions from index `start` to `stop`."""
        return [_get_decoder(self.machine).get_mnemonic(code) for code in self.codes[start:stop].tolist()]

    def find_instruction_index(self, offset: int) -> int | None:
        """Return the index of the instruction that contains file `offset`; None outside swept code or on undecodable
        bytes.
        """
        if not len(self.offsets) or not self.offsets[0] <= offset < self.offsets[-1]:
            return None
        index = int(self.offsets.searchsorted(np.uint32(offset), "right")) - 1
        return index if self.codes[index] != opcodes.INVALID else None


class _Decoder:
    """A Capstone handle for one machine type, with its memo table."""

    def __init__(self, machine: int) -> None:
        architecture, mode, self._mode = _MODES[machine]
        self._capstone = capstone.Cs(architecture, mode)
        self._lock = threading.Lock()
        layout = capstone._cs_insn
        function = ctypes.cast(capstone._cs.cs_disasm_iter, ctypes.c_void_p).value or 0
        self._binding = (function, self._capstone.csh.value, layout.size.offset, layout.mnemonic.offset)
        self._instruction = np.zeros(ctypes.sizeof(layout), np.uint8)
        self._memo = np.zeros((1 << opcodes.MEMO_BITS, 2), np.int64)
        self._name_codes = np.zeros(opcodes.NAME_SLOTS, np.uint32)
        self._names = np.zeros((opcodes.NAME_SLOTS, opcodes.NAME_BYTES), np.uint8)
        self._mnemonics = {opcodes.INVALID: INVALID_MNEMONIC}

    def sweep_code(self, code: memoryview, starts: Array, codes: Array) -> int:
        with self._lock:
            state = self._instruction, np.zeros(3, np.int64), self._memo, self._name_codes, self._names
            return opcodes.sweep_code(np.frombuffer(code, np.uint8), self._mode, self._binding, *state, starts, codes)

    def get_mnemonic(self, code: int) -> str:
        if code not in self._mnemonics:
            self._mnemonics[code] = self._names[self._name_codes == code].tobytes().partition(b"\0")[0].decode()
        return self._mnemonics[code]

    def decode_instruction(self, code: bytes, address: int) -> tuple[int, str, str]:
        """Return the size, mnemonic and operands of the first instruction in `code`, located at `address`."""
        with self._lock:
            for _, size, mnemonic, operands in self._capstone.disasm_lite(code, address, 1):
                return size, mnemonic, operands
        return min(len(code), 4 if self._mode == opcodes.FIXED_WIDTH else 1), INVALID_MNEMONIC, ""


_get_decoder = cache(_Decoder)


@cache
def encode_mnemonic(mnemonic: str) -> int:
    """Return the code that represents `mnemonic` in `LinearSweep.codes`."""
    return opcodes.hash_mnemonic(np.frombuffer(mnemonic.encode(errors="replace"), np.uint8))


@cache
def _build_kind_table() -> tuple[Array, Array]:
    """Return the code and the kind of each mnemonic that has one, indexed by the low 16 bits of the code."""
    codes, kinds = np.zeros(1 << 16, np.uint32), np.zeros(1 << 16, np.uint8)
    kinds[opcodes.INVALID] = TERMINATOR
    for kind, mnemonics in _MNEMONICS_BY_KIND.items():
        for code in map(encode_mnemonic, mnemonics):
            codes[code & 0xFFFF] = code
            kinds[code & 0xFFFF] |= kind
    return codes, kinds


def iter_code_spans(image: Image) -> Iterator[tuple[int, int]]:
    """Yield disjoint (start, end) file offsets of the executable and entry sections, up to MAX_SWEPT_BYTES."""
    entry_section, previous_end, remaining_bytes = image.entry_section, 0, MAX_SWEPT_BYTES
    for section in sorted(image.sections, key=lambda section: section.offset):
        if image.machine in _MODES and (section.is_executable or section is entry_section):
            start = max(section.offset, previous_end)
            end = min(section.offset + section.size, start + remaining_bytes)
            if start < end:
                yield start, end
                previous_end, remaining_bytes = end, remaining_bytes - (end - start)


@cache_by_image
def sweep_image(image: Image) -> LinearSweep:
    """Decode every code span of `image` linearly, skipping undecodable bytes."""
    spans = list(iter_code_spans(image))
    offsets, codes = np.empty((2, sum(end - start + 1 for start, end in spans)), np.uint32)
    entry_count = 0
    for start, end in spans:
        count = _get_decoder(image.machine).sweep_code(
            memoryview(image.data)[start:end], offsets[entry_count:], codes[entry_count:]
        )
        offsets[entry_count : entry_count + count] += start
        entry_count += count + 1
        offsets[entry_count - 1], codes[entry_count - 1] = end, opcodes.INVALID
    return LinearSweep(image.machine, offsets[:entry_count], codes[:entry_count])


def disassemble_range(image: Image, offset: int, length: int) -> list[Instruction]:
    """Decode from exactly `offset` the instructions that start within `length` bytes; [] for unsupported machines."""
    instructions: list[Instruction] = []
    end = min(offset + length, len(image.data))
    while image.machine in _MODES and 0 <= offset < end:
        address = (image.image_base + (image.offset_to_rva(offset) or offset)) % 2**64
        size, mnemonic, operands = _get_decoder(image.machine).decode_instruction(
            image.data[offset : offset + opcodes.MAX_INSTRUCTION_BYTES], address
        )
        instructions.append(Instruction(offset, size, address, mnemonic, operands))
        offset += size
    return instructions
