"""Build TRUSTEE's trust report: the tree, its top features, nodes and branches, and fidelity against size."""

from collections import Counter
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.condition import SplitCondition
from dehusk.core.matrix import MatrixLayout
from dehusk.core.table import Table
from dehusk.kernels.cart import NO_INDEX
from dehusk.schema.runs import FeatureUsage, SurrogateReport, TreeBranch, TreeNode, TreeSizePoint
from dehusk.stats.intervals import estimate_rate
from dehusk.stats.metrics import compute_confusion_matrix
from dehusk.surrogate.explanation import Explanation
from dehusk.surrogate.tree import Tree

SIZE_LIMITS = (1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 48, 64, 128)
COST_ALPHAS = (0.1, 0.03, 0.01, 0.003, 0.001, 0.0003, 0.0)


def get_split_conditions(explanation: Explanation) -> dict[int, SplitCondition]:
    """Return each split's condition on a table column, by node, in descending order of gain."""
    return _get_conditions(explanation.selection.tree, explanation.builder.matrix.layout)


def _get_conditions(tree: Tree, layout: MatrixLayout) -> dict[int, SplitCondition]:
    return {
        node: SplitCondition(
            int(layout.sources[tree.columns[node]]),
            int(layout.levels[tree.columns[node]]),
            float(tree.thresholds[node]),
            bool(tree.missing_left[node]),
        )
        for node in tree.splits[np.argsort(-tree.compute_gains(), kind="stable")].tolist()
    }


def build_trust_report(
    explanation: Explanation, table: Table, groups: Array, labels: Array | None = None
) -> SurrogateReport:
    """Describe `explanation` with the column names of `table`.

    `groups` and `labels` have one entry for each row of the explained matrix; a negative label is unknown.
    """
    builder, selection, rows = explanation.builder, explanation.selection, explanation.test_rows
    tree, expected = selection.tree, builder.predictions[rows]
    predicted = tree.predict(builder.matrix, rows)
    confusion = compute_confusion_matrix(expected, predicted)
    is_labelled = np.zeros(len(rows), bool) if labels is None else labels[rows] >= 0
    nodes, full_nodes = (
        _describe_nodes(source, builder.matrix.layout, table) for source in (tree, selection.full_tree)
    )
    top_k = explanation.settings.top_k
    node_counts, row_counts = Counter[str](), Counter[str]()
    for node in nodes:
        if node.feature is not None:
            node_counts[node.feature] += 1
            row_counts[node.feature] += sum(node.rows)
    return SurrogateReport(
        method=explanation.settings.method,
        students=selection.student_count,
        pool_rows=len(explanation.pool_rows),
        untouched_rows=len(rows),
        leaves=tree.n_leaves,
        depth=tree.depths.max(),
        fidelity=estimate_rate(predicted == expected, groups[rows]),
        balanced_fidelity=fmean([row[label] / sum(row) for label, row in enumerate(confusion) if sum(row)]),
        confusion=confusion,
        accuracy=np.mean(predicted[is_labelled] == labels[rows][is_labelled])
        if labels is not None and is_labelled.any()
        else None,
        full_leaves=selection.full_tree.n_leaves,
        full_fidelity=builder.compute_fidelity(selection.full_tree, rows),
        agreement=selection.agreement,
        agreements=tuple(selection.agreements),
        nodes=nodes,
        top_features=tuple(
            FeatureUsage(name=name, nodes=node_counts[name], rows=count) for name, count in row_counts.most_common()
        ),
        top_nodes=tuple(tree.rank_splits()[:top_k].tolist()),
        top_splits=tuple(
            full_nodes[node].replace_fields(no=None, yes=None) for node in selection.full_tree.rank_splits()[:top_k]
        ),
        branches=tuple(_describe_branch(tree, leaf) for leaf in tree.find_largest_leaves(top_k).tolist()),
        size_curves=_compute_size_curves(explanation),
    )


def _describe_nodes(tree: Tree, layout: MatrixLayout, table: Table) -> tuple[TreeNode, ...]:
    gains, conditions = tree.compute_gains(), _get_conditions(tree, layout)
    shares = dict(zip(tree.splits.tolist(), gains / (gains.sum() or 1), strict=True))
    nodes = []
    for node, (child, rows) in enumerate(zip(tree.children.tolist(), tree.counts.tolist(), strict=True)):
        if child == NO_INDEX:
            nodes.append(TreeNode(rows=rows))
            continue
        condition = conditions[node]
        split = TreeNode(
            rows=rows,
            feature=table.columns[condition.column].name,
            question=condition.format_text(table),
            no=child,
            yes=child + 1,
            missing="no" if condition.missing_is_false or condition.level >= 0 else "yes",
            importance=shares[node],
        )
        nodes.append(split)
    return tuple(nodes)


def _describe_branch(tree: Tree, leaf: int) -> TreeBranch:
    path = tree.get_path(leaf)
    counts = tree.counts[leaf]
    return TreeBranch(
        steps=tuple(
            (node, bool(child != tree.children[node])) for node, child in zip(path, [*path[1:], leaf], strict=False)
        ),
        leaf=leaf,
        malicious=bool(tree.classes[leaf]),
        rows=counts.sum(),
        purity=counts.max() / counts.sum(),
        coverage=tuple(counts / np.maximum(tree.counts[0], 1)),
    )


def _compute_size_curves(explanation: Explanation) -> dict[str, tuple[TreeSizePoint, ...]]:
    full_tree = explanation.selection.full_tree

    def compute_curve(limits: Iterable[float], prune: Callable[[Any], Tree]) -> tuple[TreeSizePoint, ...]:
        points: list[TreeSizePoint] = []
        for limit in limits:
            tree = prune(limit)
            if not points or tree.n_leaves != points[-1].leaves:
                fidelity = explanation.builder.compute_fidelity(tree, explanation.test_rows)
                points.append(
                    TreeSizePoint(limit=limit, leaves=tree.n_leaves, depth=tree.depths.max(), fidelity=fidelity)
                )
        return tuple(points)

    return {
        "top_k": compute_curve(SIZE_LIMITS, full_tree.prune_to_top_branches),
        "cost_complexity": compute_curve(COST_ALPHAS, full_tree.prune_by_cost),
        "depth": compute_curve(SIZE_LIMITS, full_tree.prune_to_depth),
        "leaves": compute_curve(SIZE_LIMITS, full_tree.prune_to_leaf_count),
    }
