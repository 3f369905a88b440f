"""A binary classification tree in flat arrays, and its pruning methods."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.matrix import Matrix
from dehusk.kernels.cart import NO_INDEX, find_leaf_indices


@dataclass(frozen=True)
class Tree:
    """Node 0 is the root, and parents come before children. A row goes left when its value is at most the threshold."""

    columns: Array  # (nodes,) the matrix column that a split reads
    thresholds: Array
    missing_left: Array
    children: Array  # (nodes,) the left child, with the right one after it; NO_INDEX for a leaf
    counts: Array  # (nodes, 2) rows of each class

    @cached_property
    def splits(self) -> Array:
        """The internal nodes, in the order in which they were split."""
        nodes = np.flatnonzero(self.children != NO_INDEX)
        return nodes[np.argsort(self.children[nodes])]

    @property
    def n_leaves(self) -> int:
        return len(self.splits) + 1

    @cached_property
    def parents(self) -> Array:
        return np.concatenate([[NO_INDEX], np.repeat(self.splits, 2)])

    @cached_property
    def depths(self) -> Array:
        depths = np.zeros(len(self.children), np.int64)
        for node in range(1, len(depths)):
            depths[node] = depths[self.parents[node]] + 1
        return depths

    @property
    def classes(self) -> Array:
        return (self.counts[:, 1] > self.counts[:, 0]).astype(np.uint8)

    def get_path(self, node: int) -> list[int]:
        """Return the ancestors of `node`, starting at the root."""
        ancestors = []
        while (node := int(self.parents[node])) != NO_INDEX:
            ancestors.append(node)
        return ancestors[::-1]

    def find_leaves(self, matrix: Matrix, rows: Array | None = None) -> Array:
        """Return (rows,): the leaf that each of `rows` of `matrix` reaches. None selects all rows."""
        rows = np.arange(matrix.n_rows) if rows is None else rows
        splits = self.columns, self.thresholds, self.missing_left, self.children
        return find_leaf_indices(*splits, matrix.bits, matrix.numbers, rows)

    def predict(self, matrix: Matrix, rows: Array | None = None) -> Array:
        """Return (rows,) uint8: the class of each of `rows` of `matrix`. None selects all rows."""
        return self.classes[self.find_leaves(matrix, rows)]

    def compute_gains(self, leaf_counts: Array | None = None) -> Array:
        """Return (..., splits): each split's decrease in Gini impurity, weighted by its row count.

        `leaf_counts`, (..., nodes, 2), replaces the training counts with class counts at the leaves.
        """
        impurity = _compute_weighted_impurity(
            self.counts if leaf_counts is None else self._accumulate_counts(leaf_counts)
        )
        left = self.children[self.splits]
        return np.maximum(impurity[..., self.splits] - impurity[..., left] - impurity[..., left + 1], 0)

    def _accumulate_counts(self, leaf_counts: Array) -> Array:
        counts = leaf_counts.copy()
        for node in self.splits[::-1]:
            counts[..., node, :] = counts[..., self.children[node], :] + counts[..., self.children[node] + 1, :]
        return counts

    def compute_importances(self, n_columns: int) -> Array:
        """Return (n_columns,): each column's share of the impurity decrease; all zero if the tree has no split."""
        gains = np.bincount(self.columns[self.splits], self.compute_gains(), minlength=n_columns).astype(np.float64)
        return gains / gains.sum() if gains.any() else gains

    def keep_splits(self, splits: Array) -> Tree:
        """Return the subtree that keeps each node in `splits` whose ancestors are all in `splits` too."""
        retained, new_indices = set(splits.tolist()), {0: 0}
        children = np.full(len(self.children), NO_INDEX)
        for node in self.splits.tolist():
            if node in retained and node in new_indices:
                left, children[node] = int(self.children[node]), len(new_indices)
                new_indices |= {left: len(new_indices), left + 1: len(new_indices) + 1}
        old_indices = np.array(list(new_indices))
        return Tree(
            self.columns[old_indices],
            self.thresholds[old_indices],
            self.missing_left[old_indices],
            children[old_indices],
            self.counts[old_indices],
        )

    def prune_to_leaf_count(self, n_leaves: int) -> Tree:
        """Return the tree as it was when it had `n_leaves` leaves."""
        return self.keep_splits(self.splits[: n_leaves - 1])

    def prune_to_depth(self, depth: int) -> Tree:
        return self.keep_splits(self.splits[self.depths[self.splits] < depth])

    def find_largest_leaves(self, k: int) -> Array:
        """Return the `k` leaves with the most training rows, largest first."""
        leaves = np.flatnonzero(self.children == NO_INDEX)
        return leaves[np.argsort(-self.counts[leaves].sum(axis=1), kind="stable")[:k]]

    def rank_splits(self) -> Array:
        """Return the splits in TRUSTEE's order: descending row count times the Gini difference of the two children."""
        row_counts, left = self.counts.sum(axis=1), self.children[self.splits]
        impurity = _compute_weighted_impurity(self.counts) / np.maximum(row_counts, 1)
        keys = row_counts[self.splits] * np.abs(impurity[left] - impurity[left + 1])
        return self.splits[np.argsort(-keys, kind="stable")]

    def prune_to_top_branches(self, k: int, min_impurity: float = 0.1) -> Tree:
        """Apply TRUSTEE's pruning: keep the `k` largest leaves' ancestors with impurity above `min_impurity`."""
        on_paths = np.array([node for leaf in self.find_largest_leaves(k) for node in self.get_path(leaf)], np.int64)
        impurity = _compute_weighted_impurity(self.counts) / self.counts.sum(axis=1)
        return self.keep_splits(on_paths[impurity[on_paths] > min_impurity])

    def prune_by_cost(self, alpha: float) -> Tree:
        """Apply cost-complexity pruning: return the subtree that minimises impurity plus `alpha` per leaf."""
        cost = _compute_weighted_impurity(self.counts) / self.counts[0].sum() + alpha
        retained = []
        for node in self.splits[::-1]:
            if (subtree_cost := cost[self.children[node]] + cost[self.children[node] + 1]) < cost[node]:
                cost[node] = subtree_cost
                retained.append(node)
        return self.keep_splits(np.array(retained, np.int64))

    def remove_redundant_splits(self) -> Tree:
        """Return the tree without the splits whose leaves all predict the same class."""
        lowest, highest = self.classes, self.classes
        for node in self.splits[::-1]:
            pair = slice(self.children[node], self.children[node] + 2)
            lowest[node], highest[node] = lowest[pair].min(), highest[pair].max()
        return self.keep_splits(np.flatnonzero(lowest != highest))

    def raise_subtrees(self, matrix: Matrix, rows: Array, targets: Array) -> Tree:
        """Replace a node with one of its children wherever that adds no error on `rows` of `matrix`.

        `targets` has one class for each of `rows`. A greedy tree may first split on a column that only correlates with
        the target, and then repeat the causal splits in both branches. That first split changes no prediction, but
        would get the highest importance.
        """

        def count_errors(tree: Tree) -> tuple[int, Array]:
            cells = 2 * tree.find_leaves(matrix, rows) + targets
            counts = np.bincount(cells, minlength=tree.counts.size).reshape(-1, 2)
            return int(counts.min(axis=1).sum()), counts

        max_errors = count_errors(self)[0]
        for node in self.splits:
            for child in (self.children[node], self.children[node] + 1):
                source_nodes = np.arange(len(self.children))
                source_nodes[node] = child
                raised = Tree(
                    self.columns[source_nodes],
                    self.thresholds[source_nodes],
                    self.missing_left[source_nodes],
                    self.children[source_nodes],
                    self.counts,
                )
                error_count, counts = count_errors(raised)
                if error_count <= max_errors:
                    tree = replace(raised, counts=counts).keep_splits(raised.splits)
                    return replace(tree, counts=tree._accumulate_counts(tree.counts)).raise_subtrees(
                        matrix, rows, targets
                    )
        return self


def _compute_weighted_impurity(counts: Array) -> Array:
    return 2 * counts[..., 0] * counts[..., 1] / np.maximum(counts.sum(axis=-1), 1e-300)
