"""Each run's metrics, its surrogate tree, TRUSTEE's trust report, and the agreement between runs."""

from collections.abc import Iterator
from typing import Any

from dehusk.report.blocks import (
    Axis,
    Block,
    Chart,
    DefinitionList,
    Note,
    Paragraph,
    Section,
    Series,
    SideBySide,
    Tree,
    build_share_axis,
)
from dehusk.report.sections.data import format_settings
from dehusk.report.table import Column, Highlight, Table, fill_missing, format_cell, format_percent
from dehusk.report.view import ResultView
from dehusk.schema.runs import Run, SurrogateReport

PRUNING_LABELS = {"top_k": "top branches", "cost_complexity": "cost", "depth": "depth", "leaves": "leaves"}
TOP_FEATURE_COUNT = 10


def build_trees_section(view: ResultView) -> Section | None:
    if not view.result.runs:
        return None
    introduction = (
        "Each tree imitates one run's model. A bar shows how the model divides the rows that reach a node: "
        "benign hollow, malicious filled. A feature's name opens its finding."
    )
    return Section(
        "Surrogate trees",
        [Paragraph(introduction), *view.group_by_run(_build_tree_blocks, open_first=True)],
        implies_verdict=True,
    )


def _build_tree_blocks(run: Run) -> list[Block]:
    if run.surrogate is None:
        return [Note("No tree", run.undefined.get("surrogate", "None could be grown."))]
    fidelity = format_percent(run.surrogate.fidelity.value)
    return [
        Paragraph(f"{run.surrogate.leaves} leaves. It agrees with the model on {fidelity} of held-out rows."),
        Tree(run),
    ]


def build_trust_section(view: ResultView) -> Section | None:
    if not view.result.runs:
        return None
    introduction = (
        "Accuracy, F1 and AUC are the model's, on each run's test rows. Fidelity is how often the tree gives the "
        "model's prediction, on held-out rows."
    )
    reports = view.group_by_run(lambda run: list(_build_run_blocks(view, run)))
    return Section(
        "Runs and trust reports",
        [Paragraph(introduction), _build_run_table(view), *reports, _build_run_feature_table(view)],
    )


def _build_run_table(view: ResultView) -> Table:
    columns = [*view.build_cell_columns(), Column("Run", "count")]
    columns += [Column(heading, "share") for heading in ("Accuracy", "F1", "AUC", "Fidelity")]
    columns += [
        Column("Tree's top concept", export_name="leading_concept"),
        Column("Minimum accuracy", export_name="accuracy_gate", visible=any(run.gate for run in view.result.runs)),
        Column("Seed", visible=False),
    ]
    rows = [
        (
            *(run.dataset, run.model, run.composition, run.number),
            *(fill_missing(metric, "undefined") for metric in (run.accuracy, run.f1, run.auc, run.fidelity)),
            run.leading_concept,
            run.gate and (Highlight(f"under {run.gate:.0%}") if run.under_gate else f"meets {run.gate:.0%}"),
            run.seed,
        )
        for run in view.result.runs
    ]
    reasons = dict.fromkeys(reason for run in view.result.runs for reason in run.undefined.values())
    return Table("", columns, rows, "runs", " ".join(["Undefined:", *reasons]) if reasons else "")


def _build_run_feature_table(view: ResultView) -> Table:
    columns = [
        *view.build_cell_columns(),
        Column("Run"),
        Column("Feature"),
        Column("Importance"),
        Column("Own importance"),
    ]
    rows = [
        (
            *(run.dataset, run.model, run.composition, run.number),
            *(
                view.get_feature_name(run.dataset, feature.name),
                feature.importance,
                run.own_importances.get(feature.name),
            ),
        )
        for run in view.result.runs
        for feature in run.features
    ]
    return Table("", columns, rows, "run_features", max_visible_rows=0)


def _build_run_blocks(view: ResultView, run: Run) -> Iterator[Block]:
    if run.under_gate and run.gate and run.accuracy is not None:
        yield Note(
            "Below minimum accuracy",
            f"Its accuracy is {format_percent(run.accuracy)}; the paper requires {run.gate:.0%}.",
        )
    cohort = [category for category in view.list_categories(run.counts, run.dataset) if run.counts[category.code]]
    yield DefinitionList(
        {
            "Cohort": ", ".join(f"{run.counts[category.code]:,} {category.short_label}" for category in cohort),
            "Split": ", ".join(f"{rows:,} {part}" for part, rows in run.split.items()),
            "Settings": format_settings(run.settings),
            **(_describe_surrogate(run.surrogate) if run.surrogate else {}),
        }
    )
    if (tree := run.surrogate) is None:
        yield _build_confusion_table("Model against labels", "Label", "Model predicts", run.confusion)
        return
    yield SideBySide(
        [
            _build_confusion_table("Model against labels", "Label", "Model predicts", run.confusion),
            _build_confusion_table("Tree against model", "Model predicts", "Tree predicts", tree.confusion),
        ]
    )
    yield _build_feature_table(view, run, tree)
    yield _build_node_table(view, run, tree)
    yield _build_branch_table(view, run, tree)
    yield _build_size_chart(tree)
    if tree.ablations:
        columns = [Column("Also removed"), *(Column(heading, "share") for heading in ("Accuracy", "F1", "Fidelity"))]
        rows = [
            (
                *(
                    view.get_feature_name(run.dataset, ablation.removed),
                    ablation.accuracy,
                    ablation.f1,
                    ablation.fidelity,
                ),
                ablation.next_feature and view.get_feature_name(run.dataset, ablation.next_feature),
            )
            for ablation in tree.ablations
        ]
        yield Table("Trained again without the top features", [*columns, Column("Next top feature")], rows)


def _describe_surrogate(tree: SurrogateReport) -> dict[str, str | None]:
    return {
        "Search": f"{tree.method}: {tree.students:,} students on a pool of {tree.pool_rows:,} rows",
        "Tree": f"{tree.leaves} leaves, depth {tree.depth}",
        "Fidelity": f"{format_cell(tree.fidelity, 'share')} on {tree.untouched_rows:,} held-out rows; "
        f"balanced {format_percent(tree.balanced_fidelity)}",
        "Before pruning": f"{tree.full_leaves} leaves, fidelity {format_percent(tree.full_fidelity)}",
        "Agreement": f"{format_percent(tree.agreement)} with the other rounds' trees",
        "Tree's accuracy": None if tree.accuracy is None else f"{format_percent(tree.accuracy)} against the labels",
    }


def _build_confusion_table(
    title: str, row_heading: str, column_heading: str, counts: tuple[tuple[int, int], tuple[int, int]]
) -> Table:
    columns = [
        Column(row_heading),
        Column("benign", "count", column_heading),
        Column("malicious", "count", column_heading),
    ]
    return Table(title, columns, [("benign", *counts[0]), ("malicious", *counts[1])])


def _build_feature_table(view: ResultView, run: Run, tree: SurrogateReport) -> Table:
    uses = {use.name: (use.nodes, use.rows) for use in tree.top_features}
    importances = {feature.name: feature.importance for feature in run.features}
    names = dict.fromkeys([*list(importances)[:TOP_FEATURE_COUNT], *list(run.own_importances)[:TOP_FEATURE_COUNT]])
    columns = [
        Column("Feature"),
        Column("In the tree", "bar"),
        Column("In the model", "grey bar", visible=bool(run.own_importances)),
        Column("Splits", "count"),
        Column("Rows reaching them", "count"),
    ]
    rows = [
        (
            view.get_feature_name(run.dataset, name),
            importances.get(name),
            run.own_importances.get(name),
            *uses.get(name, (0, 0)),
        )
        for name in names
    ]
    return Table("Top features", columns, rows)


def _build_node_table(view: ResultView, run: Run, tree: SurrogateReport) -> Table:
    columns = [Column("Feature"), Column("Split condition"), Column("Importance", "bar")]
    columns += [Column(prediction, "count", "Rows predicted") for prediction in ("benign", "malicious")]
    nodes = tree.top_splits or [tree.nodes[index] for index in tree.top_nodes]
    rows = [
        (view.get_feature_name(run.dataset, node.feature or ""), node.question, node.importance, *node.rows)
        for node in nodes
    ]
    return Table("Top splits" + " of the unpruned tree" * bool(tree.top_splits), columns, rows)


def _build_branch_table(view: ResultView, run: Run, tree: SurrogateReport) -> Table:
    def format_step(index: int, is_true: bool) -> str:
        node = tree.nodes[index]
        return f"{view.get_feature_name(run.dataset, node.feature or '').label} {'not ' * (not is_true)}{node.question}"

    columns = [Column("If"), Column("Then"), Column("Rows", "count"), Column("Purity", "share")]
    rows: list[tuple[Any, ...]] = [
        (
            "; ".join(format_step(*step) for step in branch.steps) or "always",
            "malicious" if branch.malicious else "benign",
            *(branch.rows, branch.purity, branch.coverage[branch.malicious]),
        )
        for branch in tree.branches
    ]
    return Table("Largest branches", [*columns, Column("Of that class", "share")], rows)


def _build_size_chart(tree: SurrogateReport) -> Chart:
    series = [
        Series(
            f"pruned by {PRUNING_LABELS.get(name, name)}", [(point.leaves, point.fidelity) for point in curve], style
        )
        for style, (name, curve) in enumerate(tree.size_curves.items())
    ]
    points = [point for curve in series for point in curve.points]
    step = -(-max((leaves for leaves, _ in points), default=1) // 4)
    leaves = Axis("Leaves", [(step * index, f"{step * index:.0f}") for index in range(5)])
    floor = 0.5 if all(fidelity >= 0.5 for _, fidelity in points) else 0
    return Chart("Fidelity against size", leaves, build_share_axis("Fidelity", floor), series)


def build_stability_section(view: ResultView) -> Section | None:
    stability, overlap = view.summary.stability, view.summary.overlap
    if view.result.study or stability is None:
        return None
    introduction = (
        "The importance that two runs share. Columns can be proxies of each other, so the top column can change "
        "from run to run while the concept does not."
    )
    rows = [
        ("By column", stability.by_column),
        ("By proxy group", stability.by_group),
        ("By concept", stability.by_concept),
        ("Runs whose trees have the same top concept", stability.same_leading_concept),
    ]
    note = "" if overlap is None else f"Two runs share {format_percent(overlap)} of their rows, on average."
    table = Table("", [Column("Measure"), Column("Agreement", "bar")], rows, "stability", note)
    return Section("Stability", [Paragraph(introduction), table], implies_verdict=True)
