"""Detection of duplicate rows, and of the groups of rows that no split may divide."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from dehusk.core.arrays import BATCH_BYTES, Array, split_into_batches
from dehusk.core.table import BITS, Table
from dehusk.data.labels import MISSING_VALUES, normalise_value
from dehusk.kernels.bit_matrix import add_column_weights
from dehusk.kernels.hashing import add_row_hashes
from dehusk.runtime.threads import get_thread_count, map_in_threads

MISSING_GROUP_VALUES = MISSING_VALUES | {"-1", "none"}

MAX_REFERENCE_ROWS = 2048  # distinct rows from which the frequency of each value is estimated
MIN_LARGE_SET_ROWS = 11
LARGE_SET_SHARE = 0.01  # of the rows
MAX_LARGE_SET_COINCIDENCES = 1e-9  # far below 1, because correlated columns make the estimate too low
DOMINANT_SET_SHARE = 0.1
COLUMN_BATCH_SIZE = 256


def find_duplicate_sets(table: Table, columns: Array) -> Array:
    """Return (rows,) ids from 0, equal for rows that are identical in the table columns with indices `columns`.

    Rows are compared by a 64-bit hash. A collision can only merge two sets, never separate duplicates.
    """
    if table.n_rows == 1:
        return np.zeros(1, np.int64)
    rng = np.random.default_rng(0)
    descriptors = [table.columns[index] for index in columns.tolist()]
    is_flag = np.array([column.is_flag for column in descriptors], bool)
    positions = np.array([column.position for column in descriptors], np.int64)
    weights = rng.integers(0, 1 << 64, len(columns), np.uint64) | np.uint64(1)
    flag_positions, flag_weights = positions[is_flag], weights[is_flag]

    def hash_flags(batch: Array) -> Array:
        totals = np.zeros(table.n_rows, np.uint64)
        if len(batch):
            add_column_weights(np.asarray(table.blocks[BITS]), flag_positions[batch], flag_weights[batch], totals)
        return totals

    hashes = np.sum(
        map_in_threads(hash_flags, np.array_split(np.arange(is_flag.sum()), 4 * get_thread_count())), axis=0
    )
    # Float blocks are hashed without copying; a memory-mapped vector file is row-major on disk.
    block_names = np.array([column.block if column.missing is None else BITS for column in descriptors], str)
    float_block_names = [name for name, block in table.blocks.items() if block.dtype.kind == "f"]
    float_blocks = [(np.asarray(table.blocks[name]), block_names == name) for name in float_block_names]
    needs_conversion = ~is_flag & ~np.isin(block_names, float_block_names)

    def hash_numbers(rows: slice) -> None:
        for block, in_block in float_blocks:
            add_row_hashes(block[:, rows], positions[in_block], weights[in_block], hashes[rows])
        numbers = table.read_numbers(columns[needs_conversion], np.arange(rows.start, rows.stop))
        add_row_hashes(numbers, np.arange(len(numbers)), weights[needs_conversion], hashes[rows])

    map_in_threads(hash_numbers, split_into_batches(table.n_rows, 8 * int((~is_flag).sum())))
    return np.unique(hashes, return_inverse=True)[1]


def split_coincidental_sets(table: Table, columns: Array, duplicate_ids: Array) -> Array:
    """Return (rows,) ids from 0, equal only for those duplicates whose equal inputs are evidence of a copy.

    `duplicate_ids` (rows,) comes from `find_duplicate_sets` on `columns`. The evidence for a set is the number of other
    rows expected to match it by chance, with each value's frequency estimated from the other distinct rows. A small
    set is kept if that is below 1. A large set would distort a split, so it needs MAX_LARGE_SET_COINCIDENCES, and one
    above DOMINANT_SET_SHARE needs a value of its own in a column that tells most distinct rows apart.
    """
    _, representatives, sizes = np.unique(duplicate_ids, return_index=True, return_counts=True)
    sets = np.flatnonzero(sizes > 1)
    if not len(sets):
        return duplicate_ids
    reference = np.sort(np.random.default_rng(0).permutation(representatives)[:MAX_REFERENCE_ROWS])
    rows, is_large = representatives[sets], sizes[sets] >= max(MIN_LARGE_SET_ROWS, LARGE_SET_SHARE * table.n_rows)
    # The log of (expected coincidences / the limit), which falls as columns are read.
    log_ratios = np.log((table.n_rows - 1) / np.where(is_large, MAX_LARGE_SET_COINCIDENCES, 1))
    needs_identifier = is_large & (sizes[sets] > DOMINANT_SET_SHARE * table.n_rows)
    is_flag = np.array([table.columns[index].is_flag for index in columns.tolist()], bool)
    for selected, are_flags in (columns[~is_flag], False), (columns[is_flag], True):  # numbers decide most sets
        start = 0
        while start < len(selected):
            is_undecided = (log_ratios >= 0) & ~needs_identifier if are_flags else (log_ratios >= 0) | needs_identifier
            if not len(undecided := np.flatnonzero(is_undecided)):
                break
            stop = start + min(COLUMN_BATCH_SIZE, max(1, BATCH_BYTES // (32 * len(undecided))))
            reference_values = table.read_numbers(selected[start:stop], reference)
            matches = _count_matches(reference_values, table.read_numbers(selected[start:stop], rows[undecided]))
            in_reference = np.isin(rows[undecided], reference)
            matches, other_count = matches - in_reference, len(reference) - in_reference
            log_ratios[undecided] += np.log((matches + 0.5) / (other_count + 0.5)).sum(axis=0)
            if needs_identifier.any() and not are_flags:
                value_counts = np.array([len(np.unique(values)) for values in reference_values])
                identifying = undecided[(matches[value_counts > max(10, len(reference) / 2)] == 0).any(axis=0)]
                log_ratios[identifying[needs_identifier[identifying]]] = -np.inf
                needs_identifier[identifying] = False
            start = stop
    is_coincidental = np.isin(duplicate_ids, sets[(log_ratios >= 0) | needs_identifier])
    copy_ids = np.where(is_coincidental, len(sizes) + np.arange(table.n_rows), duplicate_ids)
    return np.unique(copy_ids, return_inverse=True)[1]


def _count_matches(reference_values: Array, values: Array) -> Array:
    """Return how often each of `values` (columns, sets) occurs in its column of `reference_values`. NaN equals NaN."""
    return np.array(
        [
            np.searchsorted(ordered, queries, "right") - np.searchsorted(ordered, queries, "left")
            for ordered, queries in zip(np.sort(reference_values, axis=1), values, strict=True)
        ]
    )


def assign_groups(table: Table, duplicates: Array, keys: Sequence[str]) -> Array:
    """Return (rows,) group ids from 0: the connected components of rows that share a duplicate id or a key value.

    `duplicates` (rows,) comes from `split_coincidental_sets`, and `keys` are column names. All key columns share one
    namespace, so a packed copy that records its original's hash is linked to that row.
    """
    n_rows = table.n_rows
    rows, nodes = [np.arange(n_rows)], [n_rows + duplicates]
    key_ids: dict[str, int] = {}
    for key in keys:
        values, codes = table.factorize_column(table.column_index[key])
        key_values = map(normalise_value, values)
        lookup = np.array(
            [
                *(
                    -1 if value in MISSING_GROUP_VALUES else key_ids.setdefault(value, len(key_ids))
                    for value in key_values
                ),
                -1,
            ]
        )
        rows.append(np.flatnonzero(lookup[codes] >= 0))
        nodes.append(2 * n_rows + lookup[codes][rows[-1]])
    node_count = 2 * n_rows + len(key_ids)
    edges = np.concatenate(rows), np.concatenate(nodes)
    graph = coo_matrix((np.ones(len(edges[0]), bool), edges), shape=(node_count, node_count))
    return np.unique(connected_components(graph, directed=False)[1][:n_rows], return_inverse=True)[1]
