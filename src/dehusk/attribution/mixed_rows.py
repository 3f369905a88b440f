"""Score variants of a row that take some of its columns from a second row."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dehusk.core.arrays import Array, pack_bits, split_into_batches
from dehusk.core.table import BITS, Table
from dehusk.kernels.tree_margins import MAX_VARIANTS
from dehusk.models.detector import Detector
from dehusk.models.tree_arrays import BoundTrees

CHECKED_SCORE_COUNT = 16  # of those that come from a model's trees, evenly spaced
SCORE_TOLERANCE = 2e-5  # XGBoost sums its trees in float32


@dataclass(frozen=True)
class RowMixture:
    """Pairs of table rows, and the groups of columns that each variant moves from the target row to the source row."""

    source_rows: Array  # (pairs,)
    target_rows: Array  # (pairs,)
    groups: Array  # (table columns,) indices into the second axis of `is_moved`
    pair_groups: Mapping[int, Array]  # replaces `groups` for some table columns, by (pairs,) indices
    is_moved: Array  # (variants, groups, pairs) bool

    def select_pairs(self, pairs: slice | Array) -> RowMixture:
        pair_groups = {column: groups[pairs] for column, groups in self.pair_groups.items()}
        rows = self.source_rows[pairs], self.target_rows[pairs]
        return RowMixture(*rows, self.groups, pair_groups, self.is_moved[:, :, pairs])


def score_mixture(detector: Detector, table: Table, mixture: RowMixture) -> Array:
    """Return the (variants, pairs) scores of `mixture`.

    A tree ensemble scores all variants of a pair in one traversal. The model itself then scores a sample of them, and
    each one that is near the threshold. If it disagrees with a score, it is called for all.
    """
    trees = detector.load_trees() if detector.load_trees else None
    if trees is None or trees.slope is None or not len(mixture.source_rows):
        return _score_variants(detector, table, mixture)
    scores = _score_with_trees(trees, table, mixture)
    is_near = np.abs(scores - detector.threshold) <= SCORE_TOLERANCE
    is_checked = is_near.copy()
    is_checked.flat[np.linspace(0, scores.size - 1, CHECKED_SCORE_COUNT).astype(np.int64)] = True
    variants, pairs = np.nonzero(is_checked)
    checked = replace(mixture.select_pairs(pairs), is_moved=mixture.is_moved[variants, :, pairs].T[None])
    [expected] = _score_variants(detector, table, checked)
    if not np.allclose(scores[is_checked], expected, rtol=0, atol=SCORE_TOLERANCE):
        return _score_variants(detector, table, mixture)
    scores[is_near] = expected[is_near[is_checked]]
    return scores


def _score_variants(detector: Detector, table: Table, mixture: RowMixture) -> Array:
    scores = np.empty(mixture.is_moved.shape[::2])
    row_bytes = sum(block.nbytes for block in table.blocks.values()) // table.n_rows + 1
    for batch in split_into_batches(scores.shape[1], 4 * row_bytes):
        part = mixture.select_pairs(batch)
        mixer = _RowMixer(table, part, detector.used_columns)
        for variant, is_moved in enumerate(part.is_moved):
            scores[variant, batch] = detector.score(mixer.mix_rows(is_moved), np.arange(len(part.source_rows)))
    return scores


def _score_with_trees(trees: BoundTrees, table: Table, mixture: RowMixture) -> Array:
    input_groups = mixture.groups[trees.sources]
    varying_inputs = np.flatnonzero(np.isin(trees.sources, list(mixture.pair_groups)))
    varying_groups = np.array(
        [mixture.pair_groups[column] for column in trees.sources[varying_inputs].tolist()], np.int8
    )
    varying_groups = varying_groups.reshape(len(varying_inputs), len(mixture.source_rows))

    def sum_batch(inputs: Array, batch: slice) -> Array:
        sums = []
        for first in range(0, len(mixture.is_moved), MAX_VARIANTS):
            is_moved = mixture.is_moved[first : first + MAX_VARIANTS, :, batch]
            group_masks = pack_bits(is_moved.transpose(1, 2, 0))[:, :, 0].astype(np.uint32)
            masks = group_masks[input_groups]
            masks[varying_inputs] = np.take_along_axis(group_masks, varying_groups[:, batch], axis=0)
            sums.append(trees.arrays.sum_leaves(inputs, masks, len(is_moved)).T)
        return np.concatenate(sums)

    sums = trees.map_pairs(sum_batch, table, mixture.source_rows, mixture.target_rows)
    return trees.convert_sums(np.concatenate(sums, axis=1), table)


class _RowMixer:
    """Builds the variants of `mixture` as tables. Only the table columns `columns` are moved."""

    def __init__(self, table: Table, mixture: RowMixture, columns: Array) -> None:
        self._source, self._target = table.take_rows(mixture.source_rows), table.take_rows(mixture.target_rows)
        _, unmoved_group, pair_count = mixture.is_moved.shape
        self._groups = {name: np.full(len(block), unmoved_group) for name, block in table.blocks.items()}
        varying: dict[str, dict[int, Array]] = {}
        for index in columns.tolist():
            column = table.columns[index]
            locations = [(column.block, column.position)]
            if column.missing is not None:
                locations.append((BITS, column.missing))
            for block_name, position in locations:
                self._groups[block_name][position] = mixture.groups[index]
                if index in mixture.pair_groups:
                    varying.setdefault(block_name, {})[position] = mixture.pair_groups[index]
        # By block: the positions whose group depends on the pair, and their cells' flat indices into `is_moved`.
        self._varying = {
            name: (list(groups), np.array(list(groups.values()), np.intp) * pair_count + np.arange(pair_count))
            for name, groups in varying.items()
        }

    def mix_rows(self, is_moved: Array) -> Table:
        """`is_moved` is (groups, pairs) bool: true where the pair takes the group from its target row."""
        blocks, is_moved = {}, np.concatenate([is_moved, np.zeros_like(is_moved[:1])])
        for name, source in self._source.blocks.items():
            encode = pack_bits if name == BITS else np.asarray
            mask = encode(is_moved)[self._groups[name]]
            if name in self._varying:
                positions, flat_indices = self._varying[name]
                mask[positions] = encode(is_moved.take(flat_indices))
            target = self._target.blocks[name]
            blocks[name] = (source & ~mask) | (target & mask) if name == BITS else np.where(mask, target, source)
        return Table(self._source.columns, blocks, self._source.n_rows)
