"""Sampled contributions, for a model that can only be called.

A path turns a reference row into its paired row one differing column at a time, in a random order that keeps each
group of the hierarchy adjacent. The score change at a step, averaged over orders, is that column's Owen value. Scoring
every step is too slow, so only segments of a path whose end scores differ are bisected, largest change first, within a
budget. Every choice uses the order of the scores and never their size, so that it does not depend on their scale.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix, vstack

from dehusk.core.arrays import Array, pack_bits, split_into_batches, take_bits
from dehusk.core.seeds import create_rng
from dehusk.core.table import BITS, Table
from dehusk.models.detector import Detector

MIN_PATHS = 32  # with fewer pairs than this, each pair gets several orders
ROUND_COUNT = 32  # each calls the model on one batch of bisection points
MIN_SCORED_ROWS, MAX_SCORED_ROWS, MAX_SCORED_CELLS = 6_000, 48_000, 100_000_000
MAX_BATCH_BYTES = 32 << 20
# A nondeterministic model scores each point this many times, and a change counts only if the two ranges are disjoint.
# Noise alone does that with probability 2 / C(14, 7), under 0.1%.
NOISY_REPEAT_COUNT = 7
NOISE_PROBE_ROWS = 64

# Fields of a segment: its path, the number of columns moved at each end, and the indices of those two points.
PATH, START, STOP, START_POINT, STOP_POINT = range(5)
# Fields of a point: statistics of its repeated scores.
LOWEST, MEDIAN, HIGHEST = range(3)


@dataclass(frozen=True)
class _Paths:
    pairs: Array  # (paths,)
    offsets: Array  # (paths + 1,) of each path in `columns`
    columns: Array  # each path's differing columns in order, as indices into `Detector.columns`
    # For each level of the hierarchy, coarsest first: the ascending offsets into `columns` at which a group starts.
    boundaries: list[Array]

    def find_splits(self, paths: Array, starts: Array, stops: Array) -> Array:
        """Return, strictly between each start and stop, the position on the coarsest boundary nearest the middle."""
        starts, stops = starts + self.offsets[paths], stops + self.offsets[paths]
        splits = middles = (starts + stops) // 2
        for boundaries in reversed(self.boundaries):
            if not len(boundaries):
                continue
            indices = boundaries.searchsorted(middles, "right")
            below, above = boundaries.take(indices - 1, mode="clip"), boundaries.take(indices, mode="clip")
            nearest = np.where(np.abs(2 * below - starts - stops) <= np.abs(2 * above - starts - stops), below, above)
            splits = np.where((starts < nearest) & (nearest < stops), nearest, splits)
        return splits - self.offsets[paths]

    def list_columns(self, paths: Array, starts: Array | int, stops: Array) -> tuple[Array, Array]:
        """Return the index into `paths` and the column of every position from each start to its stop."""
        lengths = np.asarray(stops - starts, np.int64)
        indices = np.repeat(np.arange(len(paths)), lengths)
        shifts = self.offsets[paths] + starts - (np.cumsum(lengths) - lengths)
        return indices, self.columns[np.arange(len(indices)) + shifts[indices]]


def sample_contributions(
    detector: Detector, table: Table, rows: Array, reference_rows: Array, hierarchy: Array, seed: int
) -> tuple[csr_matrix, Array, Array]:
    """Return the `values`, `gaps` and `selection_weights` of `contributions.compute_contributions`."""
    n_pairs, n_columns = len(rows), len(detector.columns)
    orders_per_pair = -(-MIN_PATHS // n_pairs)
    paths = _draw_paths(detector.columns, table, rows, reference_rows, hierarchy, orders_per_pair, seed)
    path_count = len(paths.pairs)
    scorer = _PointScorer(detector, table, rows, reference_rows)
    distinct_rows, inverse = np.unique(np.concatenate([reference_rows, rows]), return_inverse=True)
    points = scorer.score_rows(table, distinct_rows)
    end_points = inverse.reshape(2, n_pairs).T
    gaps = points[end_points[:, 1], MEDIAN] - points[end_points[:, 0], MEDIAN]
    whole_paths = np.column_stack(
        [np.arange(path_count), np.zeros(path_count, np.int64), np.diff(paths.offsets), end_points[paths.pairs]]
    )

    row_budget = int(np.clip(MAX_SCORED_CELLS // n_columns, MIN_SCORED_ROWS, MAX_SCORED_ROWS))
    # Changes that cancel within a segment are found only by scoring every step, which is done if the budget allows.
    is_exhaustive = 2 * scorer.repeat_count * whole_paths[:, STOP].sum() <= row_budget
    segments = whole_paths if is_exhaustive else _drop_unchanged(whole_paths, points)
    points_per_round = row_budget // (ROUND_COUNT * scorer.repeat_count)
    for _ in range(ROUND_COUNT):
        lengths = segments[:, STOP] - segments[:, START]
        if not len(candidates := np.flatnonzero(lengths > 1)):
            break
        # The change per remaining bisection, so that a segment is resolved before the budget is spread over others.
        priorities = np.abs(_compute_rank_changes(segments[candidates], points)) / np.log2(lengths[candidates])
        selected = candidates[np.argsort(-priorities, kind="stable")[:points_per_round]]
        first_halves, second_halves = segments[selected], segments[selected]
        splits = paths.find_splits(*first_halves[:, :START_POINT].T)
        first_halves[:, STOP] = second_halves[:, START] = splits
        first_halves[:, STOP_POINT] = second_halves[:, START_POINT] = len(points) + np.arange(len(selected))
        points = np.concatenate([points, scorer.score_steps(paths, first_halves[:, PATH], splits)])
        segments = np.concatenate([np.delete(segments, selected, axis=0), first_halves, second_halves])
        segments = segments if is_exhaustive else _drop_unchanged(segments, points)

    segments = _drop_unchanged(segments, points)
    isolated = segments[segments[:, STOP] - segments[:, START] == 1]
    isolated_columns = paths.list_columns(*isolated[:, :START_POINT].T)[1]
    evidence = np.bincount(isolated_columns, np.abs(_compute_rank_changes(isolated, points)), n_columns)
    if scorer.repeat_count > 1:  # noise hid every change on some paths, which other paths' evidence can still explain
        hidden = np.setdiff1d(whole_paths[:, PATH], segments[:, PATH])
        indices, columns = paths.list_columns(*whole_paths[hidden, :START_POINT].T)
        explained = hidden[np.unique(indices[evidence[columns] > 0])]
        segments = np.concatenate([segments, whole_paths[explained]])
    rank_changes, allocation = _compute_rank_changes(segments, points), _allocate_segments(segments, paths, evidence)
    pairs = paths.pairs[segments[:, PATH]]
    changes = (points[segments[:, STOP_POINT], MEDIAN] - points[segments[:, START_POINT], MEDIAN]) / orders_per_pair
    # With a noisy model, the dropped segments hold part of the gap. The remaining ones share it by their size.
    residuals = gaps - np.bincount(pairs, changes, n_pairs)
    totals = np.bincount(pairs, np.abs(changes), n_pairs)
    changes += residuals[pairs] * np.abs(changes) / np.where(totals > 0, totals, 1)[pairs]
    by_pair = csr_matrix((changes, (pairs, np.arange(len(segments)))), shape=(n_pairs, len(segments)))
    return by_pair @ allocation, gaps, (allocation.T @ rank_changes / path_count).clip(min=0)


def _draw_paths(
    columns: Array, table: Table, rows: Array, reference_rows: Array, hierarchy: Array, orders_per_pair: int, seed: int
) -> _Paths:
    rng, orders = create_rng(seed, "contribution orders"), []
    group_ids = np.array([*(np.unique(ids, return_inverse=True)[1] for ids in hierarchy), np.arange(len(columns))])
    for batch in split_into_batches(len(rows), 16 * len(columns), 2 * MAX_BATCH_BYTES):
        values, references = np.hsplit(table.read_numbers(columns, np.append(rows[batch], reference_rows[batch])), 2)
        is_different = (values != references) & ~(np.isnan(values) & np.isnan(references))
        for mask in is_different.T:
            differing = np.flatnonzero(mask)
            for _ in range(orders_per_pair):
                keys = [rng.random(ids.max(initial=0) + 1)[ids] for ids in group_ids[::-1, differing]]
                orders.append(differing[np.lexsort(keys)].astype(np.int32))
    ordered_columns = np.concatenate(orders)
    boundaries = [np.flatnonzero(np.diff(ids.astype(np.int32)[ordered_columns])) + 1 for ids in group_ids[:-1]]
    pairs = np.repeat(np.arange(len(rows)), orders_per_pair)
    return _Paths(pairs, np.cumsum([0, *map(len, orders)]), ordered_columns, boundaries)


class _PointScorer:
    """Scores points on paths. Each result is (points, 3): the LOWEST, MEDIAN and HIGHEST of the repeated scores."""

    def __init__(self, detector: Detector, table: Table, rows: Array, reference_rows: Array) -> None:
        self._detector, self._table, self._pair_count = detector, table, len(rows)
        probe = np.resize(np.column_stack([rows, reference_rows]), NOISE_PROBE_ROWS)
        is_deterministic = np.array_equal(detector.score(table, probe), detector.score(table, probe))
        self.repeat_count = 1 if is_deterministic else NOISY_REPEAT_COUNT
        # For each block, the detector column that is stored at each position, or -1 for any other column.
        owners = {name: np.full(len(block), -1) for name, block in table.blocks.items()}
        for owner, index in enumerate(detector.columns.tolist()):
            column = table.columns[index]
            owners[column.block][column.position] = owner
            if column.missing is not None:
                owners[BITS][column.missing] = owner
        self._positions = {name: np.flatnonzero(block_owners >= 0) for name, block_owners in owners.items()}
        self._owners = {name: owners[name][positions] for name, positions in self._positions.items()}
        # Only those positions are mixed, since a model may receive a few columns of a wide table.
        end_rows = np.concatenate([rows, reference_rows])
        self._end_blocks = {
            name: _take_cells(name, table.blocks[name], positions, end_rows)
            for name, positions in self._positions.items()
        }
        self._row_bytes = sum(
            2 * len(self._owners[name]) + len(block) // 8 if name == BITS else 24 * len(block)
            for name, block in table.blocks.items()
        )

    def score_rows(self, table: Table, rows: Array) -> Array:
        scores = np.sort([self._detector.score(table, rows) for _ in range(self.repeat_count)], axis=0)
        return scores[[0, self.repeat_count // 2, -1]].T

    def score_steps(self, paths: _Paths, path_indices: Array, positions: Array) -> Array:
        """Score each path's reference row, with its first `position` columns taken from its paired row."""
        results = []
        for batch in split_into_batches(
            len(path_indices), self._row_bytes + 32 * int(positions.mean()), MAX_BATCH_BYTES
        ):
            pairs = paths.pairs[path_indices[batch]]
            is_moved = np.zeros((len(pairs), len(self._detector.columns)), bool)
            is_moved[paths.list_columns(path_indices[batch], 0, positions[batch])] = True
            blocks = {}
            for name, owners in self._owners.items():
                donor, reference = (
                    _take_cells(name, self._end_blocks[name], np.arange(len(owners)), end_indices)
                    for end_indices in (pairs, pairs + self._pair_count)
                )
                mask = is_moved.T[owners]
                blocks[name] = np.zeros((len(self._table.blocks[name]), donor.shape[1]), donor.dtype)
                blocks[name][self._positions[name]] = (
                    reference ^ ((reference ^ donor) & pack_bits(mask))
                    if name == BITS
                    else np.where(mask, donor, reference)
                )
            results.append(self.score_rows(Table(self._table.columns, blocks, len(pairs)), np.arange(len(pairs))))
        return np.concatenate(results)


def _take_cells(block_name: str, block: Array, positions: Array, rows: Array) -> Array:
    """Return the `positions` and `rows` of a table's `block`, in that block's encoding."""
    return take_bits(np.asarray(block), positions, rows) if block_name == BITS else block[np.ix_(positions, rows)]


def _drop_unchanged(segments: Array, points: Array) -> Array:
    """Keep the non-empty `segments` whose end points have disjoint score ranges."""
    start, stop = points[segments[:, START_POINT]], points[segments[:, STOP_POINT]]
    is_changed = (start[:, HIGHEST] < stop[:, LOWEST]) | (stop[:, HIGHEST] < start[:, LOWEST])
    return segments[is_changed & (segments[:, STOP] > segments[:, START])]


def _compute_rank_changes(segments: Array, points: Array) -> Array:
    """Return (segments,): the change in the score's mid-rank among all `points`, from -1 to 1."""
    ordered, scores = np.sort(points[:, MEDIAN]), points[segments[:, [START_POINT, STOP_POINT]], MEDIAN]
    ranks = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return (ranks[:, 1] - ranks[:, 0]) / (2 * len(points))


def _allocate_segments(segments: Array, paths: _Paths, evidence: Array) -> csr_matrix:
    """Return (segments, columns): each column's share of a segment's change. Every row sums to 1.

    A segment that the budget left with several columns is divided by `evidence`, (columns,), the total rank change
    of each column where it was isolated. A column that never changed a score therefore gets nothing, unless none of
    the segment's columns has evidence: the change is then divided equally.
    """
    mean_length = int((segments[:, STOP] - segments[:, START]).sum()) // max(1, len(segments))
    parts = [csr_matrix((0, len(evidence)))]
    for batch in split_into_batches(len(segments), 48 * mean_length, MAX_BATCH_BYTES):
        indices, columns = paths.list_columns(*segments[batch, :START_POINT].T)
        weights = evidence[columns].astype(np.float64)
        weights[(np.bincount(indices, weights) == 0)[indices]] = 1
        shares, is_kept = weights / np.bincount(indices, weights)[indices], weights > 0
        shape = batch.stop - batch.start, len(evidence)
        parts.append(csr_matrix((shares[is_kept], (indices[is_kept], columns[is_kept])), shape=shape))
    return vstack(parts, format="csr")
