"""Exact Shapley values of a tree ensemble's output, for one row against one reference row.

Both rows descend each tree together. Where they take different branches on a player that is not yet assigned, the walk
forks: one fork assigns the player to the row, and the other to the reference. A leaf reached with `a` players assigned
to the row and `b` to the reference adds value * (a-1)! b! / (a+b)! to each of the `a`, and subtracts
value * a! (b-1)! / (a+b)! from each of the `b` (Lundberg et al., 2020, interventional TreeSHAP).
"""

import numpy as np

from dehusk.core.arrays import Array
from dehusk.kernels.compiling import compile_kernel

# Fields of a node. A leaf has a negative INPUT.
INPUT, LEFT, RIGHT, FLAGS = range(4)
# Bits of FLAGS.
MISSING_LEFT, ZERO_IS_MISSING, CATEGORICAL = 1, 2, 4
ZERO_TOLERANCE = 1e-35  # LightGBM's kZeroThreshold

_UNASSIGNED, _FROM_ROW, _FROM_REFERENCE = range(3)


@compile_kernel(is_internal=True)
def goes_left(value: float, threshold: float, flags: int, bitsets: Array) -> bool:
    if np.isnan(value) or (flags & ZERO_IS_MISSING and abs(value) <= ZERO_TOLERANCE):
        return flags & MISSING_LEFT != 0
    if flags & CATEGORICAL:
        offset = int(threshold)
        if not 0 <= value < 32 * bitsets[offset]:
            return False
        return (bitsets[offset + 1 + (int(value) >> 5)] >> (int(value) & 31)) & 1 != 0
    return value <= threshold


def compute_tree_shapley(
    roots: Array, nodes: Array, values: Array, bitsets: Array, players: Array, inputs: Array
) -> Array:
    """Return (pairs, players) Shapley values. Each pair's values sum to output(row) - output(reference).

    The first four arguments are the fields of `models.tree_arrays.TreeArrays`. `players`, (inputs,), numbers the player
    of each input from 0; inputs with the same player change together. `inputs` is (inputs, pairs, 2): the
    row's value, and the reference's.
    """
    n_players = players.max() + 1
    result, assignments = np.zeros((n_players, inputs.shape[1])), np.zeros(n_players, np.int8)
    # One frame for each open fork. A path forks at most once per player.
    frames = *np.empty((2, n_players), np.uint32), np.empty(n_players), np.empty((n_players, 2))
    reciprocals = np.append(0, 1 / np.arange(1, n_players + 2))
    walk_pairs(roots, nodes, values, bitsets, players, inputs, reciprocals, assignments, *frames, result)
    return result.T


@compile_kernel(_nrt=False)
def walk_pairs(
    roots: Array, nodes: Array, values: Array, bitsets: Array, players: Array, inputs: Array,
    reciprocals: Array, assignments: Array, fork_players: Array, pending_nodes: Array, fork_weights: Array,
    fork_sums: Array, result: Array,
) -> None:  # fmt: skip
    """The loop of `compute_tree_shapley`, which allocates its buffers."""
    for root in roots:  # the outer loop, so that one tree stays in the CPU cache for all pairs
        for pair in range(np.uint32(inputs.shape[1])):
            node = np.uint32(root)  # unsigned indices need no test for a negative value
            depth = row_count = 0
            weight = 1.0  # a! b! / (a+b)!, with a = row_count and b = depth - row_count
            while True:
                while nodes[node, INPUT] >= 0:
                    column, threshold, flags = np.uint32(nodes[node, INPUT]), values[node], nodes[node, FLAGS]
                    value, reference = inputs[column, pair, 0], inputs[column, pair, 1]
                    if flags > MISSING_LEFT:
                        row_left = goes_left(value, threshold, flags, bitsets)
                        reference_left = goes_left(reference, threshold, flags, bitsets)
                    else:  # the usual split, without a branch that the CPU would mispredict
                        row_left = (value <= threshold) | (np.isnan(value) & (flags == MISSING_LEFT))
                        reference_left = (reference <= threshold) | (np.isnan(reference) & (flags == MISSING_LEFT))
                    child = nodes[node, LEFT] if row_left else nodes[node, RIGHT]
                    if row_left != reference_left:
                        player = np.uint32(players[column])
                        if assignments[player] == _FROM_REFERENCE:
                            child = nodes[node, RIGHT - reference_left]
                        elif assignments[player] == _UNASSIGNED:
                            assignments[player], fork_players[depth] = _FROM_ROW, player
                            pending_nodes[depth] = nodes[node, RIGHT - reference_left]
                            fork_weights[depth] = weight * (depth - row_count + 1) * reciprocals[depth + 1]
                            weight *= (row_count + 1) * reciprocals[depth + 1]
                            depth += 1
                            row_count += 1
                    node = np.uint32(child)
                # What the finished subtree adds to each row player and subtracts from each reference player above it.
                gain = values[node] * weight * reciprocals[row_count]
                loss = values[node] * weight * reciprocals[depth - row_count]
                while depth > 0 and assignments[fork_players[depth - 1]] == _FROM_REFERENCE:
                    depth -= 1
                    result[fork_players[depth], pair] += fork_sums[depth, 0] - loss
                    assignments[fork_players[depth]] = _UNASSIGNED
                    gain += fork_sums[depth, 0]
                    loss += fork_sums[depth, 1]
                if depth == 0:
                    break
                fork_sums[depth - 1, 0], fork_sums[depth - 1, 1] = gain, loss
                assignments[fork_players[depth - 1]] = _FROM_REFERENCE
                node, weight = pending_nodes[depth - 1], fork_weights[depth - 1]
                row_count -= 1
