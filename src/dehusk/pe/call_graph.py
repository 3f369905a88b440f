"""Branch targets and memory operands of a file's instructions, and the functions and calls derived from them."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array, sort_unique
from dehusk.kernels.control_flow import (
    CALL,
    NO_TARGET,
    PADDING,
    TERMINATOR,
    count_function_instructions,
    decode_x86_references,
)
from dehusk.pe.disassembly import sweep_image
from dehusk.pe.image import AMD64, ARM64, Image
from dehusk.pe.imports import Import

MAX_ADRP_DISTANCE = 6  # instructions between an ARM64 `adrp` and the load that completes it
DELPHI_THUNK_PADDING = 0xC08B  # mov eax, eax


class Function(NamedTuple):
    start: int  # file offsets
    stop: int
    callees: tuple[int, ...]
    imports: tuple[Import, ...]


class CallGraph:
    """Arrays indexed like the linear sweep of `image`. Indirect calls through registers and tables are not followed."""

    def __init__(self, image: Image) -> None:
        self.image, self.sweep = image, sweep_image(image)
        self.offsets = self.sweep.offsets.astype(np.int64)
        self._bytes = np.frombuffer(image.data, np.uint8)
        decode = self._decode_arm64 if image.machine == ARM64 else self._decode_x86
        # (instructions,) the target file offset of a direct branch and the RVA of a memory operand, or NO_TARGET.
        self.branch_targets, self.operand_rvas = decode()
        self.is_call = self.sweep.kinds & CALL != 0
        self.is_terminator = self.sweep.kinds & TERMINATOR != 0
        self._functions: dict[int, Function | None] = {}
        self.slots = {entry.slot_address - image.image_base: entry for entry in image.imports}

    @cached_property
    def function_starts(self) -> Array:
        """Sorted file offsets that are called or exported, or are the entry point."""
        rvas = [self.image.entry_rva, *(export.rva for export in self.image.exports)]
        named = [offset for rva in rvas if rva and (offset := self.image.rva_to_offset(rva)) is not None]
        called = self.branch_targets[self.is_call & (self.branch_targets != NO_TARGET)]
        return sort_unique(np.append(called, np.array(named, np.int64)))

    def get_function(self, offset: int) -> Function | None:
        """Return the function that starts at file `offset`, or None if no instruction is there.

        The result is cached.
        """
        if offset not in self._functions:
            self._functions[offset] = self._read_function(offset)
        return self._functions[offset]

    def _read_function(self, offset: int) -> Function | None:
        """Delimit a function: from `offset` to the first terminator that no local branch jumps past."""
        first = self.sweep.find_instruction_index(offset)
        if first is None:
            return None
        next_index = self.function_starts.searchsorted(offset, "right")
        limit = self.function_starts.item(next_index) if next_index < len(self.function_starts) else len(self._bytes)
        count = count_function_instructions(self.offsets, self.sweep.kinds, self.branch_targets, first, offset, limit)
        stop = self.offsets.item(min(first + count, len(self.offsets) - 1))
        targets = set(self.branch_targets[first : first + count].tolist()) - {NO_TARGET}
        callees = sorted(target for target in targets if not offset <= target < stop)
        operands = self.operand_rvas[first : first + count].tolist()
        return Function(offset, stop, tuple(callees), tuple(self.slots[rva] for rva in operands if rva in self.slots))

    def list_direct_calls(self, function: Function) -> list[int]:
        """Return the target file offsets of the direct calls in `function`, in the order of its instructions."""
        window = slice(*np.searchsorted(self.offsets, (function.start, function.stop)))
        targets = self.branch_targets[window][self.is_call[window]]
        return targets[targets != NO_TARGET].tolist()

    def list_call_sites(self, entry: Import) -> Sequence[int]:
        """Return the offsets of instructions that reference import `entry`, directly or through a linker thunk."""
        return self._call_sites_by_slot.get(entry.slot_address - self.image.image_base, ())

    def find_direct_references(self, entries: Iterable[Import]) -> Array:
        """Return the file offsets of the instructions that reference any of the imports `entries`, excluding thunks."""
        slots = {entry.slot_address - self.image.image_base for entry in entries}
        is_selected = np.array([rva in slots for rva in self._slot_rvas.tolist()], bool)
        indices, slot_indices = self._references
        indices = indices[is_selected[slot_indices]]
        jumps = np.minimum(indices + (self.image.machine == ARM64), len(self.offsets) - 1)
        return self.offsets[indices[~self.is_terminator[jumps]]]

    @cached_property
    def _slot_rvas(self) -> Array:
        return np.array(sorted(rva for rva in self.slots if 0 <= rva < 2**32), np.int64)

    @cached_property
    def _references(self) -> tuple[Array, Array]:
        """The indices of the instructions that reference an import slot, and of their slots in `_slot_rvas`."""
        return _find_members(self.operand_rvas, self._slot_rvas)

    @cached_property
    def _call_sites_by_slot(self) -> dict[int, list[int]]:
        """By the slot's RVA: the offset of each reference, or for one in a thunk, those of the branches to it."""
        indices, slot_indices = self._references
        starts, is_thunk = self._find_thunks(indices)
        thunks = np.flatnonzero(is_thunk)
        branches, thunk_indices = _find_members(self.branch_targets, starts[thunks])
        direct = np.flatnonzero(~is_thunk)
        positions, sites = np.r_[direct, thunks[thunk_indices]], self.offsets[np.r_[indices[direct], branches]]
        order = np.argsort(slot_indices[positions] * len(indices) + positions, kind="stable")
        bounds = slot_indices[positions[order]].searchsorted(np.arange(len(self._slot_rvas) + 1)).tolist()
        offsets = sites[order].tolist()
        spans = zip(self._slot_rvas.tolist(), pairwise(bounds), strict=True)
        return {rva: offsets[start:stop] for rva, (start, stop) in spans}

    def _find_thunks(self, indices: Array) -> tuple[Array, Array]:
        """For each of the references `indices`: the offset at which its jump thunk starts, and whether it has one."""
        is_arm64 = self.image.machine == ARM64
        firsts, jumps = indices - is_arm64, np.minimum(indices + is_arm64, len(self.offsets) - 1)
        starts, previous_starts = self.offsets[firsts], self.offsets[firsts - 1]
        is_thunk = (firsts >= 0) & (jumps == indices + is_arm64) & self.is_terminator[jumps]
        if not is_arm64:  # import library thunks have no prefix; a compiler's x64 tail call has one
            is_thunk &= self._bytes.take(starts, mode="clip") == 0xFF
        follows_delphi_padding = (starts - previous_starts == 2) & (
            self._read_words(previous_starts) & 0xFFFF == DELPHI_THUNK_PADDING
        )
        is_thunk &= (
            (firsts == 0) | (self.sweep.kinds[firsts - 1] & (TERMINATOR | PADDING) != 0) | follows_delphi_padding
        )
        return starts, is_thunk

    def _read_words(self, offsets: Array) -> Array:
        """Return the signed 32-bit integer at each of `offsets`."""
        words = np.ndarray((len(self._bytes) - 3,), "<i4", self.image.data, strides=(1,))
        return words[np.clip(offsets, 0, len(words) - 1)].astype(np.int64)

    def _compute_rva_deltas(self) -> Array:
        """Return the (instructions,) difference between each instruction's RVA and its file offset."""
        deltas = np.zeros(len(self.offsets), np.int64)
        for section in self.image.sections:
            first, stop = np.searchsorted(self.offsets, (section.offset, section.offset + section.size))
            deltas[first:stop] = section.rva - section.offset
        return deltas

    def _decode_x86(self) -> tuple[Array, Array]:
        """Return branch targets and operand RVAs."""
        branch_targets, operand_rvas = np.empty_like(self.offsets), self._compute_rva_deltas()
        image_base = -1 if self.image.machine == AMD64 else self.image.image_base & 0xFFFF_FFFF
        decode_x86_references(self._bytes, self.offsets, self.sweep.kinds, image_base, branch_targets, operand_rvas)
        return branch_targets, operand_rvas

    def _decode_arm64(self) -> tuple[Array, Array]:
        """Return branch targets and operand RVAs.

        An operand is an `adrp` page plus the offset of a later `ldr` or `add`.
        """
        words = self._read_words(self.offsets) & 0xFFFF_FFFF

        def extract_signed_field(shift: int, bits: int) -> Array:
            return ((words >> shift & (1 << bits) - 1) ^ 1 << bits - 1) - (1 << bits - 1)

        kinds = [
            words & 0x7C00_0000 == 0x1400_0000,  # b, bl
            (words & 0xFF00_0000 == 0x5400_0000) | (words & 0x7E00_0000 == 0x3400_0000),  # b.cond, cbz, cbnz
            words & 0x7E00_0000 == 0x3600_0000,  # tbz, tbnz
        ]
        targets = [self.offsets + 4 * extract_signed_field(*field) for field in ((0, 26), (5, 19), (5, 14))]
        pages = (
            (self.offsets + self._compute_rva_deltas() >> 12) + (extract_signed_field(5, 19) << 2 | words >> 29 & 3)
        ) << 12
        is_adrp = words & 0x9F00_0000 == 0x9000_0000
        scales = np.select([words & 0xFFC0_0000 == 0xF940_0000, words & 0xFFC0_0000 == 0x9100_0000], [8, 1])  # ldr, add
        unpaired = np.flatnonzero(scales)
        operands = np.full(len(words), NO_TARGET, np.int64)
        for distance in range(1, MAX_ADRP_DISTANCE + 1):
            unpaired = unpaired[unpaired >= distance]
            sets_base = words[unpaired - distance] & 31 == words[unpaired] >> 5 & 31
            paired, unpaired = unpaired[sets_base & is_adrp[unpaired - distance]], unpaired[~sets_base]
            operands[paired] = pages[paired - distance] + (words[paired] >> 10 & 0xFFF) * scales[paired]
        return np.maximum(np.select(kinds, targets, NO_TARGET), NO_TARGET), operands


def _find_members(values: Array, members: Array) -> tuple[Array, Array]:
    """Return the indices of the `values` that are among the ascending `members`, and their indices in `members`."""
    if not len(members):
        return members, members
    indices = np.flatnonzero((values >= members[0]) & (values <= members[-1]))
    member_indices = members.searchsorted(values[indices])
    is_member = members[member_indices] == values[indices]
    return indices[is_member], member_indices[is_member]
