"""summary.md: a summary short enough for a pull request comment."""

import re
from typing import Any

from dehusk.core.text import escape_unprintable
from dehusk.report.blocks import Note, QuestionAnswer
from dehusk.report.summary import build_headline, build_summary_blocks, define_summary_terms
from dehusk.report.table import TEXT_KINDS, Column, FeatureName, Table, format_cell
from dehusk.report.view import ResultView

MAX_NAME_LENGTH = 120
# GitHub and GitLab would turn these into a mention, a link or an emoji.
_AUTOLINKED = re.compile(r"(\S*(?:@|://|www\.|#\d|:\w+:)\S*?)(?=[.,]?(?:\s|$))")
_MARKUP_CHARACTERS = re.compile(r"[\\`*_\[\]<>|&~$#!]|^[-+=]")


def render_markdown(view: ResultView) -> str:
    headline, blocks = build_headline(view), list(build_summary_blocks(view))
    title = _escape_text(headline.conclusion) + " (provisional)" * headline.is_provisional
    parts = [f"## dehusk {headline.kind.lower()}: {title}", _escape_text(headline.subject)]
    parts += [f"> {_render_note(headline.synthetic)}"] if headline.synthetic else []
    parts += [f"**{_escape_text(headline.sentence)}**", _escape_text(headline.certainty)]
    notes = [*(limit.note for limit in headline.limits), *headline.alerts, *headline.caveats]
    parts.append("\n".join(f"- {_render_note(note)}" for note in notes))
    if steps := headline.advice.steps:
        lines = (f"{number}. {_render_advice(step)}" for number, step in enumerate(steps, 1))
        parts += ["### What to do next", "\n".join(lines)]
    for block in blocks:
        match block:
            case Table():
                title = _escape_text(block.title) + " (stale)" * block.stale
                parts += [f"### {title}", _render_table(block), _escape_text(block.note)]
            case QuestionAnswer():
                parts += [f"### {_escape_text(block.question)}", _render_note(Note(block.answer, block.text))]
                parts.append("\n".join(f"- {_escape_text(detail)}" for detail in block.details))
            case Note():
                parts.append(_render_note(block))
    parts.append(
        "`report.html` has the full evidence" + ", and why each file got its score" * bool(view.result.files) + "."
    )
    if terms := define_summary_terms(headline, blocks):
        parts += ["### Terms", "\n".join(f"- **{term}:** {_render_advice(text)}" for term, text in terms.items())]
    return "\n\n".join(filter(None, parts)) + "\n"


def _render_table(table: Table) -> str:
    table = table.select_visible()
    lines = [
        [_escape_text(column.heading) for column in table.columns],
        ["---" if column.kind in TEXT_KINDS else "--:" for column in table.columns],
        *([_render_cell(cell, column) for cell, column in zip(row, table.columns, strict=True)] for row in table.rows),
    ]
    # Table rows are split into cells before code spans are parsed, so pipes in code need escaping too.
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _render_cell(cell: Any, column: Column) -> str:
    text = format_cell(cell, column.kind)
    is_code = isinstance(cell, FeatureName) or (column.kind == "code" and text)
    return _render_code(text[:MAX_NAME_LENGTH]) if is_code else _escape_text(text)


def _render_note(note: Note) -> str:
    return f"**{_escape_text(note.label)}.** {_escape_text(note.text)}"


def _render_advice(line: str) -> str:
    return "".join(
        _render_code(part) if index % 2 else _escape_text(part) for index, part in enumerate(line.split("`"))
    )


def _escape_text(text: str) -> str:
    parts = _AUTOLINKED.split(escape_unprintable(text))
    return "".join(
        _render_code(part) if index % 2 else _MARKUP_CHARACTERS.sub(_escape_character, part)
        for index, part in enumerate(parts)
    )


def _escape_character(match: re.Match[str]) -> str:
    return "&#124;" if match[0] == "|" else "\\" + match[0]


def _render_code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * (len(fence) > 1 or text != text.strip())
    return f"{fence}{padding}{escape_unprintable(text)}{padding}{fence}"
