"""The output of a tree ensemble for many variants of a row, which each take some inputs from a second row.

The variants of a pair descend a tree together, as one bit mask, and separate only where the two rows disagree. Each
node divides its list of pairs without a branch that depends on a pair, so that the CPU overlaps their memory reads.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dehusk.core.arrays import Array
from dehusk.kernels.compiling import compile_kernel
from dehusk.kernels.tree_shapley import CATEGORICAL, FLAGS, INPUT, LEFT, MISSING_LEFT, RIGHT, goes_left

MAX_VARIANTS = 32


def sum_leaves(
    roots: Array, nodes: Array, values: Array, bitsets: Array, inputs: Array, masks: Array, variant_count: int
) -> Array:
    """Return (pairs, `variant_count`): the sum of each variant's leaves, added in the order of the trees.

    The first four arguments are fields of `models.tree_arrays.TreeArrays`. `inputs` is (inputs, pairs, 2) float64.
    `masks` is (inputs, pairs) uint32, with bit i set where variant i reads the second row.
    """
    pair_count, max_depth = inputs.shape[1], int(np.diff(roots, append=len(nodes)).max(initial=0)) // 2
    sums, frames = np.zeros((pair_count, MAX_VARIANTS)), np.empty((max_depth + 1, 2), np.uint64)
    items = np.empty((max_depth + 1, pair_count, 2), np.uint32)
    add_leaves(roots, nodes, values, bitsets, inputs, masks, (1 << variant_count) - 1, frames, items, sums)
    return sums[:, :variant_count]


@intrinsic
def _add_to_lanes(typing_context: Any, sums: Any, row: Any, mask: Any, value: Any) -> Any:
    """Add `value` to each element of `sums[row]` whose bit is set in `mask`, in vector registers."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type = ir.VectorType(ir.DoubleType(), MAX_VARIANTS)
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        pointer = builder.gep(builder.bitcast(data, vector_type.as_pointer()), [arguments[1]])
        first_lane = builder.insert_element(vector_type(ir.Undefined), arguments[3], ir.IntType(32)(0))
        addend = builder.shuffle_vector(first_lane, first_lane, ir.VectorType(ir.IntType(32), MAX_VARIANTS)(None))
        is_set, old = (
            builder.bitcast(arguments[2], ir.VectorType(ir.IntType(1), MAX_VARIANTS)),
            builder.load(pointer, align=8),
        )
        builder.store(builder.select(is_set, builder.fadd(old, addend), old), pointer, align=8)
        return context.get_dummy_value()

    return types.void(sums, types.uint32, types.uint32, types.float64), generate_code


@compile_kernel(_nrt=False)
def add_leaves(
    roots: Array, nodes: Array, values: Array, bitsets: Array, inputs: Array, masks: Array, all_variants: int,
    frames: Array, items: Array, sums: Array,
) -> None:  # fmt: skip
    """The loop of `sum_leaves`. Its stack has a node and a count in `frames`, and that many (pair, mask) `items`."""
    for root in roots:
        for index in range(len(sums)):
            items[0, index, 0], items[0, index, 1] = index, all_variants
        frames[0, 0], frames[0, 1], top = root, len(sums), 0
        while top >= 0:
            node, count = frames[top, 0], frames[top, 1]
            column, threshold, flags = np.uint32(nodes[node, INPUT]), values[node], nodes[node, FLAGS]
            if count == 0 or nodes[node, INPUT] < 0:
                for position in range(count):
                    _add_to_lanes(sums, items[top, position, 0], items[top, position, 1], threshold)
                top -= 1
                continue
            left_items, right_items, column_inputs, column_masks = (
                items[top + 1],
                items[top],
                inputs[column],
                masks[column],
            )
            left_count = right_count = np.uint64(0)
            for position in range(count):
                pair, mask = right_items[position, 0], right_items[position, 1]
                first, second = column_inputs[pair, 0], column_inputs[pair, 1]
                if flags > MISSING_LEFT:
                    if flags & CATEGORICAL:  # LightGBM truncates a category towards zero
                        first, second = np.trunc(first), np.trunc(second)
                    first_left = goes_left(first, threshold, flags, bitsets)
                    second_left = goes_left(second, threshold, flags, bitsets)
                elif flags:  # a comparison with NaN is false
                    first_left, second_left = not first > threshold, not second > threshold
                else:
                    first_left, second_left = first <= threshold, second <= threshold
                left_mask = mask & (-np.int64(first_left) ^ (column_masks[pair] & -np.int64(first_left != second_left)))
                left_items[left_count, 0], left_items[left_count, 1] = pair, left_mask
                right_items[right_count, 0], right_items[right_count, 1] = pair, mask ^ left_mask
                left_count += np.uint64(left_mask != 0)
                right_count += np.uint64(left_mask != mask)
            frames[top, 0], frames[top, 1] = nodes[node, RIGHT], right_count
            top += 1
            frames[top, 0], frames[top, 1] = nodes[node, LEFT], left_count
