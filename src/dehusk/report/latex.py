"""A table as LaTeX, for the packages booktabs and graphicx."""

from collections.abc import Iterator
from dataclasses import replace

from dehusk.core.text import truncate_text
from dehusk.report.table import TEXT_KINDS, FeatureName, Table, format_cell

_TEXT_COMMANDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_ESCAPES = str.maketrans(
    {character: rf"\text{command}{{}}" for character, command in _TEXT_COMMANDS.items()}
    | {character: "\\" + character for character in "&%$#_{}"}
    | {
        character: f"{{{character}}}" for character in "[]*-`'"
    }  # else read as an option of `\\`, or joined in a ligature
    | {'"': r"\texttt{\char34}"}
)


def render_latex(table: Table, remark: str = "") -> str:
    """Return a `table` environment with all rows of `table`; `remark` ends its caption."""
    table = replace(table, max_visible_rows=len(table.rows)).select_visible()
    alignment = "".join("l" if column.kind in TEXT_KINDS else "r" for column in table.columns)
    headings = [column.heading for column in table.columns]
    rows = [
        [
            cell.feature if isinstance(cell, FeatureName) else format_cell(cell, column.kind)
            for cell, column in zip(row, table.columns, strict=True)
        ]
        for row in table.rows
    ]
    head, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in (headings, *rows))
    caption = " ".join(filter(None, (f"{table.title}.", table.note, remark)))
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table}\centering",
        rf"\caption{{{escape_latex(caption, 2000)}}}\smallskip",
        rf"\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", *_render_group_headings(table), head, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _render_group_headings(table: Table) -> Iterator[str]:
    if groups := table.list_column_groups():
        yield " & ".join(rf"\multicolumn{{{width}}}{{c}}{{{escape_latex(name)}}}" for name, width in groups) + r" \\"
    first = 1
    for name, width in groups:
        if name:
            yield rf"\cmidrule(lr){{{first}-{first + width - 1}}}"
        first += width


def escape_latex(text: str, max_length: int = 120) -> str:
    return escape_to_ascii(text, max_length).translate(_ESCAPES)


def escape_to_ascii(text: str, max_length: int) -> str:
    """Return `text` with non-ASCII characters escaped, as a font may lack them, truncated to `max_length`."""
    return truncate_text(text.encode("ascii", "backslashreplace").decode(), max_length)
