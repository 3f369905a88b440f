"""Terminal output. Rich receives only `Text` objects, so no feature name is parsed as markup."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text as StyledText

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.core.text import escape_unprintable
from dehusk.report import excerpt
from dehusk.report.blocks import Block, Collapsible, DefinitionList, Group, Note, Paragraph, QuestionAnswer, SideBySide
from dehusk.report.finding import build_finding_blocks
from dehusk.report.summary import build_headline, build_summary_blocks, define_summary_terms
from dehusk.report.table import TEXT_KINDS, Column, Table, find_row_verdict, format_cell
from dehusk.report.view import ResultView
from dehusk.schema.base import Estimate
from dehusk.schema.findings import Finding
from dehusk.schema.observations import Excerpt
from dehusk.schema.result import ResultDocument

COLOURS: dict[str | None, str] = {Verdict.ARTIFACT: "dark_orange", Verdict.BEHAVIOUR: "dodger_blue1", "leak": "orchid"}
MAX_WIDTH = 110
BAR_WIDTH = 10


def print_result(result: ResultDocument) -> None:
    view, printer = ResultView(result), _TerminalPrinter()
    headline = build_headline(view)
    printer.print_line(f"{headline.kind} of {headline.subject}", "dim")
    printer.print_blocks([headline.synthetic])
    remark = "provisional" if headline.is_provisional else headline.evidence
    printer.print_line()
    printer.print_line(
        headline.conclusion.upper() + f" ({remark})" * bool(remark),
        _get_bold_style(headline.tone),
    )
    printer.print_line(headline.sentence, "bold")
    printer.print_line(headline.certainty)
    if notes := [*(limit.note for limit in headline.limits), *headline.alerts, *headline.caveats]:
        printer.print_line()
        printer.print_blocks(notes)
    blocks = list(build_summary_blocks(view))
    printer.print_blocks(blocks)
    if terms := define_summary_terms(headline, blocks):
        printer.print_line()
        for term, definition in terms.items():
            printer.print_line(f"{term}: {definition}", "dim")
    if steps := headline.advice.steps:
        printer.print_line()
        printer.print_line("What to do next", "bold")
        printer.print_blocks([DefinitionList({f"{index}.": step for index, step in enumerate(steps, 1)})])


def print_findings(findings: Sequence[Finding]) -> None:
    printer = _TerminalPrinter()
    for index, finding in enumerate(findings):
        if index:
            printer.print_line()
        printer.print_line(finding.feature + f"  ({finding.label})" * (finding.label != finding.feature), "bold")
        printer.print_line(
            " / ".join(dict.fromkeys((finding.verdict, finding.concept))), _get_bold_style(finding.verdict)
        )
        printer.print_blocks(build_finding_blocks(finding))


def _get_bold_style(tone: str) -> str:
    return f"bold {COLOURS.get(tone, '')}"


class _TerminalPrinter:
    def __init__(self) -> None:
        self.console = Console(highlight=False)
        # When output is redirected, sentences are not wrapped, so that they can be searched for.
        self.console.width = min(self.console.width, MAX_WIDTH) if self.console.is_terminal else MAX_WIDTH

    def style_text(self, text: str, style: str = "") -> StyledText:
        encoding = self.console.encoding
        return StyledText(escape_unprintable(text).encode(encoding, "backslashreplace").decode(encoding), style)

    def print_line(self, text: str = "", style: str = "") -> None:
        self._print_parts(self.style_text(text, style))

    def _print_parts(self, *parts: StyledText) -> None:
        self.console.print(StyledText.assemble(*parts), soft_wrap=not self.console.is_terminal)

    def print_blocks(self, blocks: Iterable[Block | None]) -> None:
        """Print `blocks`, skipping charts and collapsibles."""
        for block in blocks:
            match block:
                case Paragraph():
                    self.print_line(block.text)
                case Note():
                    self._print_parts(self.style_text(f"{block.label}: ", "bold yellow"), self.style_text(block.text))
                case QuestionAnswer():
                    self.print_line()
                    self.print_line(block.question, "dim")
                    self._print_parts(
                        self.style_text(f"{block.answer}. ", _get_bold_style(block.tone)), self.style_text(block.text)
                    )
                    for detail in block.details:
                        self.print_line(f"- {detail}")
                case DefinitionList():
                    for name, value in block.definitions.items():
                        if value:
                            self._print_parts(
                                self.style_text(name + ":" * name[-1].isalpha(), "dim"), self.style_text(f" {value}")
                            )
                case Table():
                    self._print_table(block.select_visible())
                case Excerpt():
                    self._print_excerpt(block)
                case Group() if not isinstance(block, Collapsible):
                    self.print_line()
                    self.print_line(block.title, "bold")
                    self.print_blocks(block.blocks)
                case SideBySide():
                    self.print_blocks(block.blocks)

    def _print_table(self, table: Table) -> None:
        self.print_line()
        self.print_line(table.title + " (stale)" * table.stale, "bold")
        grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
        for column in table.columns:
            is_left_aligned = column.kind in (*TEXT_KINDS, "bar")
            grid.add_column(
                self.style_text(column.heading),
                justify="left" if is_left_aligned else "right",
                overflow="fold",
                no_wrap=column.kind == "bar" and self.console.width >= MAX_WIDTH,
            )
        for row in table.rows:
            colour = COLOURS.get(find_row_verdict(row), "")
            grid.add_row(*(self._style_cell(*pair, colour) for pair in zip(row, table.columns, strict=True)))
        self.console.print(grid)
        if table.note:
            self.print_line(table.note.strip(), "dim")

    def _style_cell(self, cell: Any, column: Column, colour: str) -> StyledText:
        text = self.style_text(format_cell(cell, column.kind), colour * isinstance(cell, Concept | Verdict))
        value = cell.value if isinstance(cell, Estimate) else cell
        if column.kind != "bar" or not isinstance(value, float) or self.console.options.ascii_only:
            return text
        filled = min(max(round(BAR_WIDTH * value), 0), BAR_WIDTH)
        return StyledText.assemble(("█" * filled, colour), ("·" * (BAR_WIDTH - filled) + " ", "dim"), text)

    def _print_excerpt(self, hit: Excerpt) -> None:
        self.print_line()
        self.print_line(f"{hit.file} ({hit.category}), {excerpt.format_location(hit)}", "bold")
        for line in excerpt.build_hex_dump(hit):
            parts = [self.style_text("> " if line.text[1] else "  "), self.style_text(line.offset, "dim")]
            for before, marked, after in (line.hex, line.text):
                parts += [self.style_text(f"  {before}"), self.style_text(marked, "reverse"), self.style_text(after)]
            self._print_parts(*parts)
        for instruction in hit.disassembly:
            marker = ">" if instruction.in_hit else " "
            self.print_line(
                f"{marker} {instruction.offset:08x}  {instruction.hex:<20} {instruction.text}",
                "bold" * instruction.in_hit,
            )
        self.print_blocks([DefinitionList(excerpt.list_decoded_fields(hit))])
