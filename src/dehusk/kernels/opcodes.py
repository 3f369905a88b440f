"""A linear sweep that calls Capstone once for each instruction form and memoises the result.

Mnemonics and lengths come from Capstone alone. `_compute_form_key` only identifies the leading bytes of an x86
instruction that determine both; the remaining bytes are displacements and immediates. In ambiguous cases it includes
more bytes or disables memoisation, which affects only speed.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dehusk.core.arrays import Array
from dehusk.kernels.compiling import compile_kernel

X86_32, X86_64, FIXED_WIDTH = 0, 1, 2
MAX_INSTRUCTION_BYTES = 15
MEMO_BITS = 17
NAME_SLOTS, NAME_BYTES = 1 << 13, 32
INVALID = 0  # the mnemonic code of undecodable bytes

_PREFIX, _REX, _ESCAPE, _VECTOR, _NO_MODRM, _MODRM = range(6)
_BYTE_KINDS = np.full(256, _MODRM, np.uint8)
_BYTE_KINDS[[opcode for opcode in range(0x40) if opcode & 4]] = _NO_MODRM
for _first, _last in (0x50, 0x61), (0x68, 0x68), (0x6A, 0x6A), (0x6C, 0x7F), (0x90, 0xBF), (0xC2, 0xC3), (0xE0, 0xEF):
    _BYTE_KINDS[_first : _last + 1] = _NO_MODRM
_BYTE_KINDS[[0xC8, 0xC9, 0xCA, 0xCB, 0xCC, 0xCF, 0xF4, 0xF5, 0xF8, 0xF9, 0xFA, 0xFB, 0xFC, 0xFD]] = _NO_MODRM
_BYTE_KINDS[[0x26, 0x2E, 0x36, 0x3E, 0x64, 0x65, 0x66, 0x67, 0xF0, 0xF2, 0xF3]] = _PREFIX
_BYTE_KINDS[0x40:0x50] = _REX
_BYTE_KINDS[0x0F] = _ESCAPE
_BYTE_KINDS[[0x62, 0x8F, 0xC4, 0xC5]] = _VECTOR
_CANONICAL_MODRM = np.array([byte if byte >= 0xC0 or byte & 7 in (4, 5, 6) else byte & 0xF8 for byte in range(256)])


@intrinsic
def _disassemble_instruction(
    _: Any, function: Any, handle: Any, code: Any, size: Any, address: Any, instruction: Any
) -> Any:
    """Call cs_disasm_iter through its address; unlike a ctypes global, that lets numba cache the caller."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        prototype = ir.FunctionType(ir.IntType(8), [ir.IntType(64)] * 5)
        return builder.call(builder.inttoptr(arguments[0], prototype.as_pointer()), arguments[1:])

    return types.uint8(*[types.int64] * 6), generate_code


@compile_kernel(is_internal=True)
def _compute_form_key(code: Array, start: int, is_64bit: bool) -> int:
    """Return the bytes that determine mnemonic and length as one integer, or 0 if the form cannot be memoised.

    Reads at most MAX_INSTRUCTION_BYTES bytes of `code` from `start`.
    """
    offset = start
    kind = _BYTE_KINDS[code[np.uint64(offset)]]
    while kind == _PREFIX or (is_64bit and kind == _REX):
        offset += 1
        if offset - start > 5:
            return 0
        kind = _BYTE_KINDS[code[np.uint64(offset)]]
    has_modrm = kind != _NO_MODRM and kind != _REX
    if kind == _ESCAPE:
        offset += 1
        if code[offset] in (0x0F, 0xC2):  # 3DNow! and SSE comparisons encode the mnemonic in their last byte
            return 0
        has_modrm = code[offset] >> 4 != 8
        offset += code[offset] in (0x38, 0x3A)
    elif kind == _VECTOR:
        if code[offset] == 0x8F or offset > start:
            return 0
        if is_64bit or code[offset + 1] >= 0xC0:  # otherwise the instruction is bound, les or lds
            offset += 2 if code[offset] == 0xC5 else 3 if code[offset] == 0xC4 else 4
            if code[offset] in (0xC2, 0x1E, 0x1F, 0x3E, 0x3F, 0x44):  # so do vector comparisons
                return 0
    offset += has_modrm
    if offset - start > 5:
        return 0
    form = 1
    for byte_offset in range(start, offset + 1):
        form = form << 8 | code[np.uint64(byte_offset)]
    last_byte = code[np.uint64(offset)]
    if kind == _MODRM:  # packed data contains every form, so forms that differ only in a register share a key
        form ^= last_byte ^ _CANONICAL_MODRM[last_byte]
        form &= ~(3 << 16) if offset - start == 2 and code[start] >> 4 == 4 else -1  # REX.X and REX.B
    # A SIB byte with no base register adds a 4-byte displacement.
    return form << 1 | (has_modrm & (last_byte & 0xC7 == 4) & (code[np.uint64(offset + 1)] & 7 == 5))


@compile_kernel(_nrt=False)
def hash_mnemonic(name: Array) -> int:
    """Return the 32-bit FNV-1a hash of the NUL-terminated uint8 array `name`; it is stable across processes."""
    code = 0x811C9DC5
    for byte in name:
        if not byte:
            break
        code = ((code ^ byte) * 0x01000193) & 0xFFFF_FFFF
    return code


@compile_kernel(_nrt=False)
def sweep_code(
    code: Array,
    mode: int,
    capstone: tuple[int, int, int, int],
    instruction: Array,
    cursor: Array,
    memo: Array,
    name_codes: Array,
    names: Array,
    starts: Array,
    codes: Array,
) -> int:
    """Decode the uint8 array `code` from start to end, and return the number of entries written.

    Args:
        mode: X86_32, X86_64 or FIXED_WIDTH.
        capstone: the address of cs_disasm_iter, the handle, and the offsets of the size and mnemonic in a cs_insn.
        instruction: a uint8 buffer for one cs_insn.
        cursor: a (3,) int64 buffer for the code pointer, remaining size and address, which Capstone advances.
        memo: (2 ** MEMO_BITS, 2) int64; each entry is a form key and `mnemonic code << 8 | length`.
        name_codes, names: (NAME_SLOTS,) and (NAME_SLOTS, NAME_BYTES); a hash table of every decoded mnemonic.
        starts, codes: outputs; the offset and mnemonic code of each instruction or undecodable step.
    """
    function, handle, size_offset, name_offset = capstone
    pointer = np.int64(cursor.ctypes.data)
    offset = count = 0
    while offset < len(code):
        form = 0
        if offset + MAX_INSTRUCTION_BYTES <= len(code):
            if mode == FIXED_WIDTH:
                form = 1 << 32 | code[offset] << 24 | code[offset + 1] << 16 | code[offset + 2] << 8 | code[offset + 3]
            else:
                form = _compute_form_key(code, offset, mode == X86_64)
        slot = (np.uint64(form) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - MEMO_BITS)
        if form and memo[slot, 0] == form:
            decoded = memo[slot, 1]
        else:
            cursor[0], cursor[1], cursor[2] = np.int64(code.ctypes.data) + offset, len(code) - offset, 0
            output = instruction.ctypes.data
            if _disassemble_instruction(function, handle, pointer, pointer + 8, pointer + 16, output) & 1:
                mnemonic = hash_mnemonic(instruction[name_offset : name_offset + NAME_BYTES])
                decoded = mnemonic << 8 | instruction[size_offset]
                for probe in range(mnemonic, mnemonic + NAME_SLOTS):
                    entry = probe % NAME_SLOTS
                    if not name_codes[entry]:
                        name_codes[entry] = mnemonic
                        for index in range(NAME_BYTES):
                            names[entry, index] = instruction[name_offset + index]
                    if name_codes[entry] == mnemonic:
                        break
            else:
                decoded = INVALID << 8 | (4 if mode == FIXED_WIDTH else 1)
            memo[slot, 0], memo[slot, 1] = form, decoded
        starts[np.uint64(count)], codes[np.uint64(count)] = offset, decoded >> 8
        count += 1
        offset += decoded & 0xFF
    return count
