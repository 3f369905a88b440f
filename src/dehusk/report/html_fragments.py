"""Table rows and tree nodes as HTML. A page has thousands, so they are built here and not in a template."""

from collections.abc import Sequence
from html import escape
from typing import Any

from markupsafe import Markup

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.core.text import escape_unprintable, format_count
from dehusk.report.blocks import StackedBar
from dehusk.report.table import (
    Category,
    Column,
    FeatureName,
    FileName,
    Highlight,
    Missing,
    find_row_verdict,
    format_cell,
    format_interval,
    format_percent,
)
from dehusk.report.view import ResultView
from dehusk.schema.base import Estimate
from dehusk.schema.runs import Run

HEAT_LEVELS = 8
MIN_EXPANDED_ROW_SHARE = 0.05  # a subtree with less than this share of the rows starts collapsed
MAX_TREE_DEPTH = 60  # close to the nesting limit of HTML parsers


def render_row(row: Sequence[Any], columns: Sequence[Column]) -> Markup:
    cells = "".join(_render_cell(cell, column) for cell, column in zip(row, columns, strict=True))
    return Markup(f'<tr class="{find_row_verdict(row) or "plain"}">{cells}</tr>')


def render_feature_name(name: FeatureName) -> Markup:
    label = f"<bdi>{_escape_text(name.label)}</bdi>"
    if name.finding is None:
        return Markup(f'<span class="name" title="{_escape_text(name.feature)}">{label}</span>')
    return Markup(
        f'<button class="name" title="{_escape_text(name.feature)}" data-finding="{name.finding}">{label}</button>'
    )


def render_chip(classification: Concept | Verdict) -> Markup:
    verdict = classification.verdict if isinstance(classification, Concept) else classification
    return Markup(f'<span class="chip {verdict}">{classification}</span>')


def render_bar(metric: Estimate | float, scale: float = 1) -> Markup:
    """Return an SVG bar of length `metric / scale`, with error bars if `metric` is an Estimate."""

    def format_position(value: float) -> str:
        return f"{100 * min(max(value / scale, 0), 1):.1f}%"

    if isinstance(metric, Estimate):
        low, high = format_position(metric.low), format_position(metric.high)
        shapes = f'<rect width="{format_position(metric.value)}"/><line x1="{low}" x2="{high}" y1="50%" y2="50%"/>'
        shapes += "".join(f'<line x1="{end}" x2="{end}" y1="10%" y2="90%"/>' for end in (low, high))
    else:
        shapes = f'<rect width="{format_position(metric)}"/>'
    return Markup(f'<svg class="track" aria-hidden="true">{shapes}</svg>')


def render_stacked_bar(bar: StackedBar) -> Markup:
    """Return the positive segments of `bar` as SVG. Each clips its own label, so labels never overlap."""
    segments = [(name, share) for name, share in bar.segments if share > 0]
    total, start, shapes = sum(share for _, share in segments), 0.0, []
    for name, share in segments:
        label = escape(f"{name} {format_percent(share)}")
        text = f'<text x="8" y="50%">{name}</text><text x="8" y="50%" dy="1.2em">{escape(format_percent(share))}</text>'
        width_class = "wide" if share / total >= 0.25 else "medium" if share / total >= 0.085 else "narrow"
        shapes.append(
            f'<svg class="{name.verdict if isinstance(name, Concept) else name} {width_class}" '
            f'x="{start / total:.2%}" width="{share / total:.2%}"><title>{label}</title>'
            f'<rect width="100%" height="100%"/>{text}</svg>'
        )
        start += share
    return Markup(f'<svg class="stack" role="img" aria-label="{escape(bar.title)}">{"".join(shapes)}</svg>')


def _render_cell(cell: Any, column: Column) -> str:
    kind = column.kind.replace("grey bar", "bar grey")
    value = cell.value if isinstance(cell, Estimate) else cell
    if not isinstance(value, int | float) or isinstance(value, bool):
        return f'<td class="{kind}">{_render_text_cell(cell)}</td>'
    interval = f" <small>{escape(format_interval(cell, column.kind))}</small>" if isinstance(cell, Estimate) else ""
    content = f"<span>{escape(format_cell(value, column.kind))}</span>{interval}"
    if kind == "heat":
        kind += f" h{min(int(value * HEAT_LEVELS), HEAT_LEVELS - 1)}"
        content = "<1" if 0 < value < 0.005 else ">99" if 0.995 <= value < 1 else f"{100 * value:.0f}"
        content = escape(content)
    elif kind.startswith("bar"):
        content = f"<div>{render_bar(cell, column.scale)}{content}</div>"
    return f'<td class="{kind}" data-value="{value:.6g}">{content}</td>'


def _render_text_cell(cell: Any) -> str:
    match cell:
        case FeatureName():
            return render_feature_name(cell)
        case FileName():
            return f'<button class="name" data-file="{cell.detail_index}"><bdi>{_escape_text(cell.file)}</bdi></button>'
        case Concept() | Verdict():
            return render_chip(cell)
        case Category():
            return (
                f"<b>{_escape_text(cell.code)}</b> {_escape_text(cell.description)}"
                + ' <i class="mark">inferred</i>' * cell.inferred
            )
        case Missing() | Highlight():
            return f'<i class="mark">{_escape_text(format_cell(cell, "text"))}</i>'
    return _escape_text(format_cell(cell, "text"))


def _escape_text(text: str) -> str:
    return escape(escape_unprintable(text))


def render_tree(view: ResultView, run: Run) -> Markup:
    """Return the surrogate tree of `run` as nested lists, which stay legible at any depth and width."""
    nodes = run.surrogate.nodes if run.surrogate else ()

    def render_node(index: int, branch_label: str, depth: int, in_collapsed_subtree: bool) -> str:
        node = nodes[index]
        rows = sum(node.rows)
        edge = f'<span class="answer">{branch_label}</span>' * bool(branch_label)
        split = f'<span class="split">{render_bar(node.rows[1] / (rows or 1))}{format_count(rows, "row")}</span>'
        if node.feature is None or node.yes is None or node.no is None:
            prediction = "malicious" if node.rows[1] > node.rows[0] else "benign"
            return f'<li><div>{edge}<span class="leaf {prediction}">{prediction}</span>{split}</div></li>'
        name = view.get_feature_name(run.dataset, node.feature)
        split_condition = escape(escape_unprintable(f"{node.question}?"))
        chip = render_chip(name.concept) if name.concept else ""
        missing = f' title="Branch for a missing value: {node.missing}"' * bool(node.missing)
        split_html = (
            f'<span class="question">{render_feature_name(name)} <bdi{missing}>{split_condition}</bdi> {chip}</span>'
        )
        is_collapsed = not in_collapsed_subtree and rows < MIN_EXPANDED_ROW_SHARE * sum(nodes[0].rows)
        if depth < MAX_TREE_DEPTH:
            children = render_node(node.yes, "yes", depth + 1, in_collapsed_subtree or is_collapsed) + render_node(
                node.no, "no", depth + 1, in_collapsed_subtree or is_collapsed
            )
        else:
            children = "<li><div>The rest is in result.json.</div></li>"
        children = f"<ul>{children}</ul>"
        if is_collapsed:
            children = f"<details><summary>subtree</summary>{children}</details>"
        return f"<li><div>{edge}{split_html}{split}</div>{children}</li>"

    return Markup(f'<div class="scroll"><ul class="tree">{render_node(0, "", 0, False)}</ul></div>')
