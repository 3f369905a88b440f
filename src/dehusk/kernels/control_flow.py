"""Loops over the instructions of a linear sweep: their references, function bounds and fingerprints.

`data` is the file as uint8, and `offsets` the int64 file offset of each instruction.
"""

import numpy as np

from dehusk.core.arrays import Array
from dehusk.kernels.compiling import compile_kernel

NO_TARGET = -1
# Bits of an instruction's kind.
CALL, JUMP, TERMINATOR, PADDING, RETURN = 1, 2, 4, 8, 16
MAX_FUNCTION_INSTRUCTIONS = 1500  # start-up functions are far shorter
MAX_LOCAL_BRANCH_BYTES, MAX_LOCAL_JUMP_BYTES = 0x400, 0x80
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@compile_kernel(is_internal=True)
def _read_word(data: Array, offset: int) -> int:
    """Return the unsigned 32-bit integer at `offset`, which is clipped to the file."""
    start, word = np.uint64(max(0, min(offset, len(data) - 4))), 0
    for index in range(4):
        word |= np.int64(data[start + np.uint64(index)]) << 8 * index  # type: ignore[assignment]
    return word


@compile_kernel(_nrt=False)
def look_up_kinds(codes: Array, table_codes: Array, table_kinds: Array, kinds: Array) -> None:
    """Write the kind of each of `codes`, or 0 if it is not in the tables, which are indexed by its low 16 bits."""
    for index in range(len(codes)):
        slot = np.uint16(codes[index])
        kinds[index] = table_kinds[slot] * (table_codes[slot] == codes[index])


@compile_kernel(_nrt=False)
def decode_x86_references(
    data: Array, offsets: Array, kinds: Array, image_base: int, branch_targets: Array, operand_rvas: Array
) -> None:
    """Write each instruction's direct branch target, as a file offset, and the RVA of its memory operand, or NO_TARGET.

    Every relevant instruction ends with its displacement. `image_base` is the low 32 bits of an x86 file's base, or -1
    for x64, where `operand_rvas` must hold the difference between each instruction's RVA and its file offset.
    """
    for index in range(len(offsets)):
        end = offsets[min(index + 1, len(offsets) - 1)]
        size, target, operand = end - offsets[index], NO_TARGET, NO_TARGET
        if size == 2:
            word = _read_word(data, end - 4)
            opcode = word >> 16 & 0xFF
            if opcode == 0xEB or opcode & 0xF0 == 0x70:
                target = end + (word >> 24 ^ 0x80) - 0x80
        elif size >= 5:
            # The bytes before the displacement are read, so that prefixes do not affect the result.
            word, before = _read_word(data, end - 4), _read_word(data, end - 8)
            displacement, opcode, escape = (word ^ 1 << 31) - (1 << 31), before >> 24, before >> 16 & 0xFF
            # After 0xFF, the opcode is an operand's ModRM byte.
            is_jump = (kinds[index] & JUMP != 0) & (opcode | 1 == 0xE9) & ((escape != 0xFF) | (size == 5))
            if is_jump | (size == 6) & (escape == 0x0F) & (opcode & 0xF0 == 0x80):
                target = end + displacement
            elif image_base >= 0:
                operand = word - image_base
            elif opcode & 0xC7 == 0x05:
                operand = end + operand_rvas[index] + displacement
        branch_targets[index], operand_rvas[index] = max(target, NO_TARGET), operand


@compile_kernel(_nrt=False)
def count_function_instructions(
    offsets: Array, kinds: Array, branch_targets: Array, first: int, start: int, limit: int
) -> int:
    """Count the instructions from index `first` to the first terminator that no local branch jumps past.

    `start` is the function's file offset, and `limit` that of the next function.
    """
    max_target, stop = NO_TARGET, min(first + MAX_FUNCTION_INSTRUCTIONS, len(offsets))
    for index in range(first, stop):
        offset, target, is_terminator = offsets[index], branch_targets[index], kinds[index] & TERMINATOR != 0
        if offset >= limit:
            return index - first
        # A long unconditional jump is a tail call.
        max_distance = MAX_LOCAL_JUMP_BYTES * (offset > start) if is_terminator else MAX_LOCAL_BRANCH_BYTES
        if (kinds[index] & CALL == 0) & (target < limit) & (target - offset < max_distance):
            max_target = max(max_target, target)
        if is_terminator and max_target <= offset:
            return index - first + 1
    return stop - first


@compile_kernel(is_internal=True)
def _mix_bits(value: np.uint64) -> np.uint64:
    value = (value ^ value >> np.uint64(31)) * _MULTIPLIER
    return (value ^ value >> np.uint64(29)) * _MULTIPLIER


@compile_kernel(_nrt=False)
def fingerprint_chunks(
    data: Array, offsets: Array, codes: Array, kinds: Array, is_arm64: bool, fingerprints: Array, bounds: Array
) -> None:
    """Cut the instructions after each RETURN, and hash each chunk without its padding and address operands.

    Writes `fingerprints`, (chunks,) uint64, and `bounds`, (3, chunks): start offset, stop offset and instruction count.
    """
    chunk = length = 0
    fingerprint = np.uint64(0)
    for index in range(len(offsets) - 1):
        if chunk == len(fingerprints):
            break
        if kinds[index] & PADDING:
            continue
        start, size = offsets[index], offsets[index + 1] - offsets[index]
        if is_arm64:  # the destination register; the other fields may hold part of an address
            mask = 0 if kinds[index] & JUMP else 0x1F
        else:  # an instruction of five or more bytes may hold an address, from its second byte if it has exactly five
            mask = (1 << 8 * (size if size < 5 else min(size - 4, 2))) - 1
        operands = _read_word(data, start) & mask ^ (size & 15) << 28
        token = _mix_bits(np.uint64(codes[index]) << np.uint64(32) | np.uint64(operands))
        fingerprint += _mix_bits(token + np.uint64(length))
        if not length:
            bounds[0, chunk] = start
        length += 1
        if kinds[index] & RETURN:
            fingerprints[chunk], bounds[1, chunk], bounds[2, chunk] = fingerprint, start + size, length
            chunk, length, fingerprint = chunk + 1, 0, np.uint64(0)
