"""A library-independent form of a tree ensemble, from which exact contributions are computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dehusk.core.arrays import Array, sort_unique, split_into_batches
from dehusk.core.errors import InputError
from dehusk.core.table import Table
from dehusk.runtime.threads import get_thread_count, map_in_threads

LEAF = -1
MAX_BATCH_BYTES = 8 << 20  # of the inputs of one thread


class TreeNodes(NamedTuple):
    """One tree, with node 0 as its root. Every array has the shape (nodes,)."""

    inputs: Array  # the input that a split reads, or LEAF
    left: Array
    right: Array
    values: Array  # a leaf's output; or a split's threshold, where value <= threshold goes left
    missing_left: Array
    zero_is_missing: Array | bool = False
    # (node, uint32 bitset) for each categorical split. The categories in the set go left, and all others right.
    category_sets: Sequence[tuple[int, Array]] = ()


@dataclass(frozen=True)
class TreeArrays:
    """An ensemble whose output is a constant plus the sum of its trees' leaves."""

    roots: Array  # (trees,) node indices
    nodes: Array  # (nodes, 4) int32, with the fields of `kernels.tree_shapley`
    values: Array  # (nodes,) float64: a leaf's output, a threshold, or a categorical split's offset in `bitsets`
    bitsets: Array  # uint32: for each categorical split, a word count and then that many words
    input_dtype: type  # the library rounds inputs to this type
    absent_value: float = 0.0  # how the library reads an entry that a sparse matrix omits
    missing_value: float = np.nan  # an input value that the library treats as missing

    @classmethod
    def from_trees(cls, trees: Sequence[TreeNodes], input_dtype: type, **fields: float) -> TreeArrays:
        """Concatenate `trees`. `fields` are `absent_value` and `missing_value`."""
        from dehusk.kernels.tree_shapley import CATEGORICAL, FLAGS, MISSING_LEFT, ZERO_IS_MISSING

        offsets = np.cumsum([0, *(len(tree.inputs) for tree in trees)])
        nodes, values = np.empty((offsets[-1], 4), np.int32), np.empty(offsets[-1])
        bitsets: list[int] = []
        for offset, tree in zip(offsets[:-1].tolist(), trees, strict=True):
            _check_tree(tree)
            span = slice(offset, offset + len(tree.inputs))
            flags = np.where(tree.missing_left, MISSING_LEFT, 0) | np.where(tree.zero_is_missing, ZERO_IS_MISSING, 0)
            nodes[span] = np.column_stack([tree.inputs, tree.left + offset, tree.right + offset, flags])
            values[span] = tree.values
            for node, words in tree.category_sets:
                nodes[offset + node, FLAGS] |= CATEGORICAL
                values[offset + node] = len(bitsets)
                bitsets += [len(words), *words.tolist()]
        return cls(offsets[:-1], nodes, values, np.array(bitsets, np.uint32), input_dtype, **fields)

    @cached_property
    def split_inputs(self) -> Array:
        """Ascending indices of the inputs that some split reads."""
        from dehusk.kernels.tree_shapley import INPUT

        inputs = self.nodes[:, INPUT]
        return sort_unique(inputs[inputs >= 0])

    def check_input_count(self, input_count: int) -> None:
        if (highest := self.split_inputs.max(initial=-1)) >= input_count:
            raise InputError(f"The model is malformed: it has {input_count:,} inputs, and splits on index {highest:,}.")

    def convert_inputs(self, batch: Any) -> Array:
        """Return an array, DataFrame or sparse matrix as the (rows, inputs) values that the splits compare."""
        if hasattr(batch, "tocoo"):
            entries, batch = batch.tocoo(), np.full(batch.shape, self.absent_value)
            batch[entries.row, entries.col] = entries.data
        with np.errstate(over="ignore"):
            values: Array = np.asarray(batch, self.input_dtype)
        return values if np.isnan(self.missing_value) else np.where(values == self.missing_value, np.nan, values)

    def sum_leaves(self, inputs: Array, masks: Array | None = None, variant_count: int = 1) -> Array:
        """Call `kernels.tree_margins.sum_leaves`. Without `masks`, only the first row of each pair is read."""
        from dehusk.kernels.tree_margins import sum_leaves

        self.check_input_count(len(inputs))
        masks = np.zeros(inputs.shape[:2], np.uint32) if masks is None else masks
        return sum_leaves(self.roots, self.nodes, self.values, self.bitsets, inputs, masks, variant_count)


@dataclass(frozen=True)
class BoundTrees:
    """A detector's trees, with the mapping from table columns to their inputs."""

    arrays: TreeArrays
    sources: Array  # (inputs,) the table column from which each input derives
    build_batch: Callable[[Table, Array], Any]  # (table, rows) -> the library's input
    predict_outputs: Callable[[Table, Array], Array]  # (table, rows) -> (rows,) the library's margin or probability
    sign: float = 1.0  # -1 if the leaves are higher for more benign
    slope: float | None = None  # a score is sigmoid(slope * output), or with 0 the output itself; None if unknown

    def __post_init__(self) -> None:
        self.arrays.check_input_count(len(self.sources))

    @cached_property
    def split_columns(self) -> Array:
        """Ascending indices of the table columns that some split reads."""
        return np.unique(self.sources[self.arrays.split_inputs])

    def map_pairs[R](
        self, function: Callable[[Array, slice], R], table: Table, first_rows: Array, second_rows: Array
    ) -> list[R]:
        """Return `function(inputs, batch)` for consecutive batches of pairs of rows of `table`, computed in threads.

        `inputs` is (inputs, pairs, 2) float64.
        """
        pair_rows, pair_bytes = np.c_[first_rows, second_rows], 16 * len(self.sources)
        batch_bytes = min(MAX_BATCH_BYTES, -(-len(pair_rows) // get_thread_count()) * pair_bytes)
        batches = split_into_batches(len(pair_rows), pair_bytes, batch_bytes)
        return map_in_threads(lambda batch: function(self._build_inputs(table, pair_rows[batch]), batch), batches)

    def convert_sums(self, sums: Array, table: Table) -> Array:
        """Return the scores of rows whose leaves have `sums`. The first row of `table` gives the constant term."""
        from scipy.special import expit

        first_sum = self.arrays.sum_leaves(self._build_inputs(table, np.zeros((1, 2), np.int64))).item()
        outputs = self.sign * sums + (self.predict_outputs(table, np.zeros(1, np.int64)).item() - self.sign * first_sum)
        return expit(self.slope * outputs) if self.slope else outputs

    def _build_inputs(self, table: Table, pair_rows: Array) -> Array:
        distinct_rows, indices = np.unique(pair_rows, return_inverse=True)
        values = self.arrays.convert_inputs(self.build_batch(table, distinct_rows))
        return np.ascontiguousarray(values.T, np.float64).take(indices, axis=1)


def _check_tree(tree: TreeNodes) -> None:
    """Raise InputError unless every path from the root ends at a leaf. The kernels do not check their indices."""
    is_split = tree.inputs >= 0
    children = np.concatenate([tree.left[is_split], tree.right[is_split]]).astype(np.int64)
    if len(children) and (children.min() < 1 or children.max() >= len(is_split) or np.bincount(children).max() > 1):
        raise InputError("The model is malformed: a node of one of its trees has no valid child, or two parents.")


def pack_categories(categories: Sequence[int]) -> Array:
    """Return the uint32 bitset that contains `categories`."""
    is_member = np.zeros(32 * (max(categories, default=0) // 32 + 1), bool)
    is_member[list(categories)] = True
    return np.packbits(is_member, bitorder="little").view("<u4")
