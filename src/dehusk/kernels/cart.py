"""CART with the Gini criterion: split search, best-first tree growth and leaf lookup.

For a node with n rows of which p are positive, and l rows on the left of which q are positive, the score of a split is
(q n - p l)^2 / (l (n - l)). Gini impurity decreases by 2 score / n^2, and phi^2 is score / (p (n - p)).

A slot is a row's index within the training sample. A numeric column is stored as sorted uint64 keys: the value's sort
order in the top 44 bits, then the slot, then the label. That keeps 32 mantissa bits, enough to distinguish checksums
and timestamps.
"""

import numpy as np

from dehusk.core.arrays import Array
from dehusk.kernels.bit_matrix import add_bits
from dehusk.kernels.compiling import compile_kernel

ORDER_SHIFT = np.uint64(20)
MAX_SLOTS = 1 << 19
MISSING_ORDER = np.uint64((1 << 44) - 1)
NO_SPLIT = -1.0
ONE = np.uint64(1)

# Field indices of a node. A split's children are CHILD and CHILD + 1; its rows are ROW_COUNT slots from START.
COLUMN, CHILD, ROW_COUNT, POSITIVE_COUNT, MISSING_LEFT, START, CUT = range(7)
NO_INDEX = -1

COUNTED_NODES = 6  # whose flag counts are kept, so that those of the larger child are a difference
SCORED_FLAGS = 64  # at a time, with vector instructions
SCORED_CUTS = 16  # that share one upper bound
SCORE_TOLERANCE = 1e-12  # a multiplication then rejects most splits, without a division


def encode_sort_keys(numbers: Array, rows: Array, labels: Array) -> Array:
    """Return unsorted (columns, len(rows)) keys for `rows` of `numbers` (columns, all rows).

    `labels` is aligned with `rows`.
    """
    keys = np.empty((len(numbers), len(rows)), np.uint64)
    _encode_keys(numbers, rows, labels, keys, keys.view(np.float64))
    return keys


@compile_kernel(_nrt=False)
def _encode_keys(numbers: Array, rows: Array, labels: Array, keys: Array, values: Array) -> None:
    """`values` is a float64 view of `keys`."""
    sign_bit = np.uint64(1 << 63)
    for column in range(len(numbers)):
        for slot in range(len(rows)):
            values[column, slot] = numbers[column, np.uint64(rows[slot])] + 0.0  # normalises -0.0 to 0.0
        for slot in range(len(rows)):
            float_bits = keys[column, slot]
            order = (~float_bits if float_bits & sign_bit else float_bits | sign_bit) >> ORDER_SHIFT
            order = MISSING_ORDER if np.isnan(values[column, slot]) else order
            keys[column, slot] = order << ORDER_SHIFT | np.uint64(2 * slot + labels[slot])


@compile_kernel(is_internal=True)
def decode_slot(key: np.uint64) -> np.uint64:
    return (key >> ONE) & np.uint64(MAX_SLOTS - 1)


@compile_kernel(is_internal=True)
def _count_flags(bits: Array, rows: Array, slots: Array, start: int, stop: int, lanes: Array, counts: Array) -> None:
    """Write the (flags,) int32 `counts` of the rows in `slots[start:stop]`. `lanes` is uint8 zeros, and stays so."""
    for flag in range(len(counts)):
        counts[flag] = 0
    while start < stop:
        for index in range(start, min(start + 255, stop)):
            row = rows[decode_slot(slots[index])]
            for word in range(bits.shape[1]):
                add_bits(lanes, word, bits[row, word])
        for flag in range(len(counts)):
            counts[flag] += lanes[flag]
            lanes[flag] = 0
        start += 255


@compile_kernel(is_internal=True, error_model="numpy")
def _find_best_flag(counts: Array, n: int, p: int, ranks: Array, min_leaf: int) -> tuple[float, int]:
    """Return the best score and its flag, or NO_SPLIT and NO_INDEX. `counts` is (2, flags), by label."""
    best_score, best_flag, best_rank = NO_SPLIT, NO_INDEX, 0.0
    for first in range(0, counts.shape[1], SCORED_FLAGS):
        size, candidate_count = min(SCORED_FLAGS, counts.shape[1] - first), 0
        low, high = best_score * (1 - SCORE_TOLERANCE), best_score * (1 + SCORE_TOLERANCE)
        for index in range(size):
            flag = np.uint64(first + index)
            numerator, denominator = _score_flag(counts[0, flag], counts[1, flag], n, p, min_leaf)
            candidate_count += (denominator > 0) & (
                numerator >= denominator * (low if ranks[flag] < best_rank else high)
            )
        for index in range(first, first + size if candidate_count else 0):
            numerator, denominator = _score_flag(counts[0, index], counts[1, index], n, p, min_leaf)
            score = numerator / denominator
            if denominator > 0 and (score > best_score or (score == best_score and ranks[index] < best_rank)):
                best_score, best_flag, best_rank = score, index, ranks[index]
    return best_score, best_flag


@compile_kernel(is_internal=True)
def _score_flag(negative_count: int, positive_count: int, n: int, p: int, min_leaf: int) -> tuple[float, float]:
    """Return a score's numerator and denominator. The latter is 0 if a child has fewer than `min_leaf` rows."""
    count = float(negative_count) + float(positive_count)
    excess, denominator = float(positive_count) * n - p * count, count * (n - count)
    return excess * excess, denominator if denominator >= float(min_leaf * (n - min_leaf)) else 0.0


@compile_kernel(is_internal=True, error_model="numpy")
def find_best_cut(keys: Array, p: int, min_leaf: int, min_score: float) -> tuple[float, int, bool]:
    """Find the best cut of one numeric column whose score is at least `min_score`.

    `keys` are the node's sorted keys, of which `p` are positive. Returns the score (NO_SPLIT if there is none), the
    number of keys left of the cut, and whether missing values go left.
    """
    n = present_count = len(keys)
    missing_positives = 0
    while present_count and keys[present_count - 1] >> ORDER_SHIFT == MISSING_ORDER:
        present_count -= 1
        missing_positives += np.int64(keys[present_count] & ONE)  # type: ignore[assignment]
    best_score, cut, missing_left = NO_SPLIT, 0, False
    if keys[0] >> ORDER_SHIFT == keys[n - 1] >> ORDER_SHIFT:
        return best_score, cut, missing_left
    score_bound = min_score * (1 - SCORE_TOLERANCE)
    for missing_branch in range(2 if present_count < n else 1):
        left_count, left_positives = missing_branch * (n - present_count), missing_branch * missing_positives
        excess = left_positives * n - p * left_count
        cut_count = min(present_count - missing_branch, n - 1)
        for first in range(0, cut_count, SCORED_CUTS):
            if first + SCORED_CUTS <= cut_count:  # skip the block if no order of its labels could give the best cut
                positives, last_count = 0, left_count + SCORED_CUTS
                for index in range(SCORED_CUTS):
                    positives += np.int64(keys[np.uint64(first + index)] & ONE)  # type: ignore[assignment]
                max_excess = float(max(excess + positives * (n - p), (SCORED_CUTS - positives) * p - excess))
                min_denominator = min((left_count + 1) * (n - left_count - 1), last_count * (n - last_count))
                if max_excess * max_excess < score_bound * min_denominator:
                    left_count, excess = last_count, excess + positives * n - SCORED_CUTS * p
                    continue
            for index in range(first, min(first + SCORED_CUTS, cut_count)):
                key = keys[np.uint64(index)]
                left_count += 1
                excess += np.int64(key & ONE) * n - p  # type: ignore[assignment]
                numerator, denominator = float(excess) * float(excess), float(left_count * (n - left_count))
                if numerator >= score_bound * denominator and key >> ORDER_SHIFT != keys[index + 1] >> ORDER_SHIFT:
                    score = numerator / denominator
                    if score > best_score and min(left_count, n - left_count) >= min_leaf:
                        best_score, cut, missing_left = score, index + 1, missing_branch == 1
                        score_bound = max(score_bound, score * (1 - SCORE_TOLERANCE))
    return best_score, cut, missing_left


def score_numeric_columns(keys: Array, labels: Array, min_leaf: int) -> Array:
    """Return the (columns,) best split score of each column of the sorted `keys` (columns, rows).

    `labels` (rows,) is indexed by slot and replaces the labels stored in the keys.
    """
    scores = np.empty(len(keys))
    score_columns(keys, labels, np.count_nonzero(labels), min_leaf, np.empty(keys.shape[1], np.uint64), scores)
    return scores


@compile_kernel(_nrt=False)
def score_columns(keys: Array, labels: Array, p: int, min_leaf: int, relabelled: Array, scores: Array) -> None:
    """The loop of `score_numeric_columns`. `p` of the `labels` are positive, and `relabelled` is a buffer."""
    for column in range(len(keys)):
        for index in range(len(relabelled)):
            key = keys[column, index]
            relabelled[index] = key & ~ONE | np.uint64(labels[decode_slot(key)])
        scores[column] = find_best_cut(relabelled, p, min_leaf, 0.0)[0]


def grow_tree_nodes(
    bits: Array, rows: Array, keys: Array, labels: Array, is_used: Array, ranks: Array, max_leaves: int, min_leaf: int
) -> tuple[Array, Array]:
    """Grow a tree best-first. Return its (nodes, fields) array, and the used `rows` in the order that START indexes.

    Nodes are in creation order, so the first k splits form the best tree with k + 1 leaves.

    Args:
        bits: (all rows, words) row-packed flags.
        rows: (slots,) indices into `bits`.
        keys: (numeric columns, slots) sorted keys.
        labels: (slots,) binary labels, ascending.
        is_used: (slots,) bool, true for those to fit.
        ranks: (flags + numeric columns,) tie-breakers; among equal scores, the lowest rank is selected.
        max_leaves: maximum number of leaves.
        min_leaf: minimum number of rows in a leaf.
    """
    slots = np.flatnonzero(is_used).astype(np.uint64) << ONE | labels[is_used]  # as keys, for _partition_keys
    row_count, flag_count = len(slots), len(ranks) - len(keys)
    keys, all_keys = np.empty((len(keys), row_count + 1), np.uint64), keys
    _select_keys(all_keys, is_used, keys)
    nodes = np.full((2 * min(max_leaves, row_count) - 1, 7), NO_INDEX, np.int64)
    gains = np.full(len(nodes), NO_SPLIT)
    nodes[0, START], nodes[0, ROW_COUNT], nodes[0, POSITIVE_COUNT] = 0, row_count, np.count_nonzero(labels[is_used])
    counts, owners = np.empty((COUNTED_NODES, 2, flag_count), np.int32), np.zeros((2, COUNTED_NODES), np.int64)
    buffers = np.zeros(64 * bits.shape[1], np.uint8), np.empty(row_count, np.uint64), np.zeros(len(rows), np.uint8)
    node_count = grow_nodes(bits, rows, keys, ranks, min_leaf, nodes, gains, slots, counts, owners, *buffers)
    return nodes[:node_count], rows[slots >> ONE]


@compile_kernel(_nrt=False)
def _select_keys(keys: Array, is_used: Array, selected: Array) -> None:
    """Copy the keys of the used slots to `selected`, which has one spare element in each line."""
    for column in range(len(keys)):
        count = np.uint64(0)
        for index in range(keys.shape[1]):
            key = selected[column, count] = keys[column, index]
            count += np.uint64(is_used[decode_slot(key)])


@compile_kernel(_nrt=False)
def grow_nodes(
    bits: Array, rows: Array, keys: Array, ranks: Array, min_leaf: int, nodes: Array, gains: Array, slots: Array,
    counts: Array, owners: Array, lanes: Array, buffer: Array, goes_right: Array,
) -> int:  # fmt: skip
    """Split `nodes[0]` and its descendants, and return the number of nodes.

    `counts` is (entries, labels, flags). `owners` is (2, entries) zeros: the node of each entry, and its row count,
    or 0 if the entry is free. The last three arguments are buffers.
    """
    node_count, smaller, larger, parent_entry = 1, 0, NO_INDEX, NO_INDEX
    while node_count < len(nodes):
        entry = 0
        for turn in range(1 if larger == NO_INDEX else 2):
            index = larger if turn else smaller
            start, n, p = nodes[index, START], nodes[index, ROW_COUNT], nodes[index, POSITIVE_COUNT]
            can_split = _can_split(nodes[index], min_leaf)
            if turn and parent_entry != NO_INDEX:
                for label in range(2 * can_split):
                    parent_counts, smaller_counts = counts[parent_entry, label], counts[entry, label]
                    for flag in range(len(parent_counts)):
                        parent_counts[flag] -= smaller_counts[flag]
                entry = parent_entry
            elif can_split or (parent_entry != NO_INDEX and _can_split(nodes[larger], min_leaf)):
                entry = int(parent_entry == 0)
                for other in range(len(counts)):  # the entry with the fewest rows is replaced, except the parent's
                    entry = other if other != parent_entry and owners[1, other] < owners[1, entry] else entry
                for label in range(2):
                    first, stop = (start + n - p, start + n) if label else (start, start + n - p)
                    _count_flags(bits, rows, slots, first, stop, lanes, counts[entry, label])
            else:
                continue
            owners[0, entry], owners[1, entry] = index, n * can_split
            if can_split:
                gains[index] = _find_best_split(nodes[index], counts[entry], keys, ranks, min_leaf)
        parent, parent_entry = 0, NO_INDEX
        for index in range(node_count):
            parent = index if gains[index] > gains[parent] else parent
        if gains[parent] == NO_SPLIT:
            break
        gains[parent] = NO_SPLIT
        for entry in range(len(counts)):
            parent_entry = entry if owners[0, entry] == parent and owners[1, entry] else parent_entry
        node, left, right = nodes[parent], nodes[node_count], nodes[node_count + 1]
        start, stop = node[START], node[START] + node[ROW_COUNT]
        right[ROW_COUNT], right[POSITIVE_COUNT] = _assign_rows(
            node, bits, rows, keys, slots, counts.shape[2], goes_right
        )
        left[ROW_COUNT] = node[ROW_COUNT] - right[ROW_COUNT]
        left[POSITIVE_COUNT] = node[POSITIVE_COUNT] - right[POSITIVE_COUNT]
        left[START], right[START], node[CHILD] = start, stop - right[ROW_COUNT], node_count
        is_left_larger = left[ROW_COUNT] > right[ROW_COUNT]
        smaller, larger = node_count + is_left_larger, node_count + 1 - is_left_larger
        node_count += 2
        _partition_keys(slots[start:stop], goes_right, buffer)
        if node_count < len(nodes) and (_can_split(left, min_leaf) or _can_split(right, min_leaf)):
            for column in range(len(keys)):
                if (keys[column, start] ^ keys[column, stop - 1]) >> ORDER_SHIFT:  # a constant is never read again
                    _partition_keys(keys[column, start:stop], goes_right, buffer)
    return node_count


@compile_kernel(is_internal=True)
def _can_split(node: Array, min_leaf: int) -> bool:
    return (node[POSITIVE_COUNT] > 0) & (node[POSITIVE_COUNT] < node[ROW_COUNT]) & (node[ROW_COUNT] >= 2 * min_leaf)


@compile_kernel(is_internal=True)
def _find_best_split(node: Array, counts: Array, keys: Array, ranks: Array, min_leaf: int) -> float:
    """Store the best split in `node` and return its gain, or NO_SPLIT. `counts` is (labels, flags)."""
    start, n, p = node[START], node[ROW_COUNT], node[POSITIVE_COUNT]
    best_score, best_column = _find_best_flag(counts, n, p, ranks, min_leaf)
    for numeric_index in range(len(keys)):
        column = counts.shape[1] + numeric_index
        score, cut, missing_left = find_best_cut(keys[numeric_index, start : start + n], p, min_leaf, best_score)
        if score > best_score or (
            score == best_score and best_column != NO_INDEX and ranks[column] < ranks[best_column]
        ):
            best_score, best_column, node[CUT], node[MISSING_LEFT] = score, column, cut, missing_left
    node[COLUMN] = best_column
    return NO_SPLIT if best_column == NO_INDEX else best_score / n


@compile_kernel(is_internal=True)
def _assign_rows(
    node: Array, bits: Array, rows: Array, keys: Array, slots: Array, flag_count: int, goes_right: Array
) -> tuple[int, int]:
    """Fill `goes_right` for the rows of `node`, and return the row count and positive count of the right child."""
    start, n, column = node[START], node[ROW_COUNT], node[COLUMN]
    ordered = slots[start : start + n] if column < flag_count else keys[column - flag_count, start : start + n]
    right_count = right_positives = missing_count = 0
    for index in range(n):
        slot = decode_slot(ordered[index])
        if column < flag_count:
            is_right = bits[rows[slot], column >> 6] >> np.uint64(column & 63) & ONE == ONE
        elif ordered[index] >> ORDER_SHIFT == MISSING_ORDER:
            is_right = not node[MISSING_LEFT]
            missing_count += 1
        else:
            is_right = index >= node[CUT]
        goes_right[slot] = is_right
        right_count += is_right
        right_positives += is_right * np.int64(ordered[index] & ONE)
    if not missing_count:  # at prediction time, missing values go to the larger child
        node[MISSING_LEFT] = n - right_count > right_count
    return right_count, right_positives


@compile_kernel(is_internal=True)
def _partition_keys(keys: Array, goes_right: Array, buffer: Array) -> None:
    """Stably partition `keys` in place. It is branch-free, because half of the branches would be mispredicted."""
    left = right = np.uint64(0)
    for index in range(len(keys)):
        key = keys[index]
        is_right = np.uint64(goes_right[decode_slot(key)])
        keys[left], buffer[right] = key, key
        left += ONE - is_right
        right += is_right
    for right_index in range(right):
        keys[left + np.uint64(right_index)] = buffer[right_index]


def find_leaf_indices(
    columns: Array, thresholds: Array, missing_left: Array, children: Array, bits: Array, numbers: Array, rows: Array
) -> Array:
    """Return the leaf node index of each of `rows`.

    `columns`, `thresholds`, `missing_left` and `children` are (nodes,). `bits` is (flags, words) and `numbers` is
    (numeric columns, all rows).
    """
    leaves = np.empty(len(rows), np.int64)
    _find_leaves(columns, thresholds, missing_left, children, bits, numbers, rows, leaves)
    return leaves


@compile_kernel(_nrt=False)
def _find_leaves(
    columns: Array, thresholds: Array, missing_left: Array, children: Array, bits: Array, numbers: Array, rows: Array,
    leaves: Array,
) -> None:  # fmt: skip
    for index in range(len(rows)):
        row, node = rows[index], 0
        while children[node] != NO_INDEX:
            column = columns[node]
            if column < len(bits):
                is_right = bits[column, row >> 6] >> np.uint64(row & 63) & ONE == ONE
            else:
                value = np.float64(numbers[column - len(bits), row])
                is_right = not missing_left[node] if np.isnan(value) else value > thresholds[node]
            node = children[node] + is_right
        leaves[index] = node
