"""The fast path for the exception directory of an x64 file."""

import numpy as np

from dehusk.core.arrays import Array
from dehusk.features.ember.parser.addresses import UNRESOLVED, read_integer, resolve_rva
from dehusk.kernels.compiling import compile_kernel

ENTRY_BYTES = 12
CHAINED = 4
ALLOCATE_LARGE, EPILOG = 1, 6
_SLOTS_OF_OPERATION = np.array([1, 2, 1, 1, 2, 3, 1, 0, 2, 3, 1, 0, 0, 0, 0, 0])  # 0: pefile does not know it


def list_unwind_warnings(data: Array, spans: Array, rva: int, size: int) -> list[str] | None:
    """Return pefile's warnings for the directory at `rva`, or None to fall back to pefile.

    Compilers emit chained entries that pefile warns about, so those two warnings are reproduced here.
    """
    entry_count = size // ENTRY_BYTES
    chains = np.empty((min(entry_count, len(data) // ENTRY_BYTES), 3), np.int64)
    table, chain_count = _walk_function_entries(data, spans, rva, entry_count, chains)
    if table == UNRESOLVED:
        return None
    if not chain_count:
        return []
    offsets, records, targets = chains[:chain_count].T
    has_targets = np.isin(targets, data[table : table + entry_count * ENTRY_BYTES].view("<u4")[::3])
    warnings, chained = [], set()
    for offset, record, has_target in zip(offsets.tolist(), records.tolist(), has_targets.tolist(), strict=True):
        if not has_target:
            warnings.append(f"FunctionEntry of UNWIND_INFO at {offset:x} points to an entry that does not exist")
        elif record in chained:
            warnings.append(
                f"Failed parsing FunctionEntry of UNWIND_INFO at {offset:x}: 'Chained function entry cannot be changed'"
            )
        chained.add(record)
    return warnings


@compile_kernel(_nrt=False)
def _walk_function_entries(data: Array, spans: Array, rva: int, count: int, chains: Array) -> tuple[int, int]:
    """Write each chained entry's offset, record RVA and target RVA to `chains`.

    Returns the table's file offset, or UNRESOLVED if it is irregular, and the number of chained entries.
    """
    table, chain_count = resolve_rva(spans, rva, count * ENTRY_BYTES), 0
    if table == UNRESOLVED:
        return UNRESOLVED, 0
    for offset in range(table, table + count * ENTRY_BYTES, ENTRY_BYTES):
        record = read_integer(data, offset + 8, 4)
        if record & 1:
            continue
        record_offset = resolve_rva(spans, record, 4)
        if record_offset == UNRESOLVED:
            return UNRESOLVED, 0
        version, flags, slot_count = (
            data[record_offset] & 7,
            data[record_offset] >> 3,
            np.int64(data[record_offset + 2]),
        )
        tail = 4 + 2 * (slot_count + slot_count % 2)
        if not 1 <= version <= 2 or resolve_rva(spans, record, tail + (4 if flags else 0)) == UNRESOLVED:
            return UNRESOLVED, 0
        if not _has_regular_codes(data, record_offset + 4, slot_count):
            return UNRESOLVED, 0
        if flags & CHAINED:
            chains[chain_count, 0], chains[chain_count, 1] = offset, record
            chains[chain_count, 2] = read_integer(data, record_offset + tail, 4)
            chain_count += 1
    return table, chain_count


@compile_kernel(is_internal=True)
def _has_regular_codes(data: Array, offset: int, slot_count: int) -> bool:
    slot, has_epilog = 0, False
    while slot < slot_count:
        operation, detail = data[offset + 2 * slot + 1] & 15, data[offset + 2 * slot + 1] >> 4
        if not _SLOTS_OF_OPERATION[operation]:
            return False
        slot += _SLOTS_OF_OPERATION[operation]
        if (operation == ALLOCATE_LARGE and detail) or (operation == EPILOG and not has_epilog and not detail & 1):
            slot += 1
        has_epilog |= operation == EPILOG
    return slot == slot_count
