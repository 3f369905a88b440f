"""The support of sparsemax over scores that are a low-rank matrix product too wide to materialise.

Sparsemax keeps the scores above a threshold, and the threshold of any subset is a lower bound on that of the whole row.
Scores are therefore computed one tile at a time, and each row retains only those above its running threshold.
"""

import numpy as np

from dehusk.core.arrays import Array
from dehusk.kernels.compiling import compile_kernel

TILE_COLUMNS = 128
TERMS_PER_PASS = 8  # terms of the product that are summed in one pass over a tile


@compile_kernel
def find_sparsemax_support(
    left: Array,
    right: Array,
    scale: Array,
    shift: Array,
    keys: Array,
    factors: Array,
    limit: int,
) -> Array:
    """Return the sorted flat indices, `row * columns + column`, of the support: 1 to `limit` entries for each row.

    The scores are `left @ right.T * scale + shift`, with `left` (rows, k), `right` (columns, k), and `scale` and
    `shift` (columns,). The score at flat index `keys[i]` is then multiplied by `factors[i]`; `keys` is sorted and may
    repeat.
    """
    row_count, column_count, term_count = len(left), len(right), right.shape[1]
    padded = np.zeros((row_count, -(-term_count // TERMS_PER_PASS) * TERMS_PER_PASS), left.dtype)
    padded[:, :term_count] = left
    tile = np.zeros((padded.shape[1], TILE_COLUMNS), left.dtype)
    offsets, scores = np.empty(TILE_COLUMNS, left.dtype), np.empty(TILE_COLUMNS, left.dtype)
    candidate_scores = np.empty((row_count, min(limit, column_count) + TILE_COLUMNS), left.dtype)
    candidate_columns = np.empty(candidate_scores.shape, np.int32)
    counts = np.zeros(row_count, np.int64)
    lower_bounds = np.full(row_count, -np.inf, left.dtype)
    cursors = np.searchsorted(keys, np.arange(row_count) * column_count)

    for start in range(0, column_count, TILE_COLUMNS):
        width = min(TILE_COLUMNS, column_count - start)
        offsets[:] = -np.inf
        for index in range(width):
            offsets[index] = shift[start + index]
            for term in range(term_count):
                tile[term, index] = right[start + index, term] * scale[start + index]
        for row in range(row_count):
            _score_tile(padded, row, tile, offsets, scores)
            first_key = row * column_count + start
            while cursors[row] < len(keys) and keys[cursors[row]] < first_key + width:
                scores[keys[cursors[row]] - first_key] *= factors[cursors[row]]
                cursors[row] += 1
            lower_bound, has_candidate = lower_bounds[row], False
            for index in range(TILE_COLUMNS):
                has_candidate |= scores[index] > lower_bound
            if has_candidate:
                count = counts[row]
                for index in range(width):
                    candidate_scores[row, count], candidate_columns[row, count] = scores[index], start + index
                    count += scores[index] > lower_bound
                counts[row], threshold = _prune_candidates(candidate_scores[row], candidate_columns[row], count, limit)
                lower_bounds[row] = max(lower_bound, threshold)

    support = np.empty(np.maximum(counts, 1).sum(), np.int64)
    support_count = 0
    for row in range(row_count):
        if counts[row] == 0:  # no score was finite
            candidate_columns[row, 0], counts[row] = 0, 1
        for index in range(counts[row]):
            support[support_count] = row * column_count + candidate_columns[row, index]
            support_count += 1
    return support


@compile_kernel(fastmath={"contract"})
def _score_tile(left: Array, row: int, tile: Array, offsets: Array, scores: Array) -> None:
    for index in range(TILE_COLUMNS):
        scores[index] = offsets[index]
    for block in range(len(tile) // TERMS_PER_PASS):
        for index in range(TILE_COLUMNS):
            total = scores[index]
            for step in range(TERMS_PER_PASS):
                term = np.uint64(block * TERMS_PER_PASS + step)
                total += left[row, term] * tile[term, index]
            scores[index] = total


@compile_kernel
def _prune_candidates(scores: Array, columns: Array, count: int, limit: int) -> tuple[int, float]:
    """Move the support of the first `count` scores to the front; return its size and the score that a new entry must
    exceed.
    """
    max_score = -np.inf
    for index in range(count):
        max_score = max(max_score, np.float64(scores[index]))
    # Michelot's iteration, relative to the maximum score so that large scores do not lose precision.
    threshold = -1.0
    while True:
        kept_count, total = 0, 0.0
        for index in range(count):
            difference = np.float64(scores[index]) - max_score
            if difference > threshold:
                scores[kept_count], columns[kept_count] = scores[index], columns[index]
                kept_count, total = kept_count + 1, total + difference
        previous, count = threshold, kept_count
        threshold = (total - 1) / max(kept_count, 1)
        if threshold <= previous:
            break
    if count <= limit:
        return count, max_score + threshold
    top_indices = np.sort(np.argsort(-scores[:count], kind="mergesort")[:limit])
    min_score = np.inf
    for index, source in enumerate(top_indices):
        scores[index], columns[index] = scores[source], columns[source]
        min_score = min(min_score, np.float64(scores[index]))
    return limit, min_score
