"""A comparison as Markdown that is also legible in a terminal."""

import re
from collections.abc import Sequence

from dehusk.core.text import escape_unprintable
from dehusk.schema.base import Estimate
from dehusk.schema.comparison import Comparison, PairedErrors

MAX_LISTED_ROWS = 50
NEW_ERROR_HEADINGS = {"false positives": "Newly flagged", "false negatives": "Newly missed"}


def format_comparison(comparison: Comparison) -> str:
    """Return the verdict, the changes in the last step, the new errors by name, and the trend of a longer series."""
    changes = [("metric", "before", "after", "change"), ("conclusion", *comparison.conclusions[-2:], "")]
    changes += [
        (change.figure, _format_estimate(change.before), _format_estimate(change.after), change.outcome)
        for change in comparison.changes
    ]
    blocks = [_escape_cell(comparison.sentence), _format_table(changes)]
    if comparison.paired:
        paired = [("row by row", "shared rows", "new", "fixed", "change")]
        paired += [
            (errors.kind, f"{errors.rows:,}", f"{errors.new:,}", f"{errors.fixed:,}", errors.outcome)
            for errors in comparison.paired
        ]
        blocks += [
            _format_table(paired),
            *(_list_new_errors(errors) for errors in comparison.paired if errors.new_rows),
        ]
    if comparison.trends:
        audits = [f"audit {number}" for number in range(1, len(comparison.conclusions) + 1)]
        trends = [("trend", *audits), ("conclusion", *comparison.conclusions)]
        trends += [
            (trend.figure, *(f"{estimate.value:z.1%}" if estimate else "" for estimate in trend.values))
            for trend in comparison.trends
        ]
        blocks.append(_format_table(trends))
    return "\n\n".join([*blocks, *map(_escape_cell, comparison.notes)])


def _list_new_errors(errors: PairedErrors) -> str:
    """Names are untrusted, so they go in an indented code block, where Markdown interprets nothing."""
    names = errors.new_rows[:MAX_LISTED_ROWS]
    remainder = f", the first {len(names)} of {errors.new:,} (--json lists more)" if errors.new > len(names) else ""
    return f"{NEW_ERROR_HEADINGS[errors.kind]}{remainder}:\n\n" + "\n".join(
        f"    {escape_unprintable(name)}" for name in names
    )


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[_escape_cell(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |" for row in cells]
    lines.insert(1, f"| {' | '.join('-' * width for width in widths)} |")
    return "\n".join(lines)


def _escape_cell(text: str) -> str:
    """A metric's name can hold a wrapper's name from a manifest."""
    return re.sub(r"[\\`*_\[\]<>|&@#~]", r"\\\g<0>", escape_unprintable(text))


def _format_estimate(estimate: Estimate) -> str:
    return f"{estimate.value:z.1%} ({estimate.low:z.1%} to {estimate.high:.1%})"
