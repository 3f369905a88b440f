"""A format-independent table, rendered by the page, the terminal, Markdown, CSV, LaTeX and DataFrames."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

from dehusk.core.taxonomy import CATEGORY_NAMES, Concept, Verdict
from dehusk.schema.base import Estimate

ColumnKind = Literal[
    "text", "prose", "code", "count", "number", "score", "share", "change", "points", "bar", "grey bar", "heat"
]
TEXT_KINDS = ("text", "prose", "code")


class FeatureName(NamedTuple):
    """A cell that names a feature."""

    feature: str
    label: str
    concept: Concept | None = None
    finding: int | None = None  # index into the result's findings


class FileName(NamedTuple):
    """A cell that names a file. `detail_index` is its position among the files whose details the page holds."""

    file: str
    detail_index: int


class Category(NamedTuple):
    """A cell that names a row category, such as PB. `inferred` says that its packing was inferred."""

    code: str
    inferred: bool = False

    @property
    def short_label(self) -> str:
        return self.code + " (inferred)" * self.inferred

    @property
    def description(self) -> str:
        return CATEGORY_NAMES[self.code]

    def __str__(self) -> str:
        return f"{self.code} " * (len(self.code) > 1) + self.description + " (inferred)" * self.inferred


class Missing(NamedTuple):
    """A null metric, displayed as a short `reason`."""

    reason: str


class Highlight(str):
    """Text that is rendered as a warning."""


def fill_missing(value: Any, reason: str) -> Any:
    """Return `value`, or Missing(reason) if it is None."""
    return Missing(reason) if value is None else value


class Column(NamedTuple):
    heading: str
    kind: ColumnKind = "text"
    group: str = ""  # a heading that spans adjacent columns
    scale: float = 1.0  # the value of a full bar
    visible: bool = True  # if False, it appears only in CSV files and DataFrames
    export_name: str = ""  # its name in CSV files and DataFrames, if that is not derived from the heading

    @property
    def key(self) -> str:
        return self.export_name or re.sub(r"\W+", "_", f"{self.group} {self.heading}").strip("_").lower()


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Any]]
    name: str = ""  # a table with a name is also a CSV file and a DataFrame
    note: str = ""
    max_visible_rows: int = 200
    stale: bool = False
    for_paper: bool = False  # also written as LaTeX, and as a figure if it has heat columns

    def select_columns(self, *headings: str) -> Table:
        """Return the table with only the columns that have one of `headings`."""
        column_indices = [index for index, column in enumerate(self.columns) if column.heading in headings]
        return self._select_column_indices(column_indices)

    def select_visible(self) -> Table:
        """Return the table without its export-only rows and columns."""
        column_indices = [index for index, column in enumerate(self.columns) if column.visible]
        return replace(self, rows=self.rows[: self.max_visible_rows])._select_column_indices(column_indices)

    def list_column_groups(self) -> list[tuple[str, int]]:
        """Return (group heading, column count) for each run of columns, or [] if no column has a group."""
        groups = [(name, len(list(members))) for name, members in groupby(column.group for column in self.columns)]
        return groups if any(name for name, _ in groups) else []

    def _select_column_indices(self, column_indices: Sequence[int]) -> Table:
        rows = [[row[index] for index in column_indices] for row in self.rows]
        return replace(self, columns=[self.columns[index] for index in column_indices], rows=rows)

    def to_plain_columns(self) -> dict[str, list[Any]]:
        """Return full-precision values by column name. An estimate takes three columns; a feature or category, two."""
        plain: dict[str, list[Any]] = {}
        for index, column in enumerate(self.columns):
            plain |= _expand_column(column.key, [row[index] for row in self.rows])
        return plain | ({"stale": [True] * len(self.rows)} if self.stale else {})


def _expand_column(key: str, cells: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    cells = [None if isinstance(cell, Missing) else cell for cell in cells]
    first = next((cell for cell in cells if cell is not None), None)
    if isinstance(first, Estimate):
        fields = {key: "value", f"{key}_low": "low", f"{key}_high": "high"}
    elif isinstance(first, FeatureName):
        fields = {key: "feature", f"{key}_label": "label"}
    elif isinstance(first, FileName):
        fields = {key: "file"}
    elif isinstance(first, Category):
        fields = {key: "code", "packing_inferred": "inferred"}
    else:
        yield key, [str(cell) if isinstance(cell, str) else cell for cell in cells]
        return
    for name, field in fields.items():
        yield name, [None if cell is None else getattr(cell, field) for cell in cells]


def find_row_verdict(row: Sequence[Any]) -> Verdict | None:
    """Return the verdict of the first concept, verdict or feature in `row`, which colours the row's bars."""
    for cell in row:
        classification = cell.concept if isinstance(cell, FeatureName) else cell
        if isinstance(classification, Concept | Verdict):
            return classification.verdict if isinstance(classification, Concept) else classification
    return None


def format_percent(share: float) -> str:
    """Format `share` as a percentage, never rounding to 0% or 100%."""
    if round(share, 9) in (0, 1):
        return f"{abs(share):.0%}"
    return "<0.1%" if 0 < share < 0.0005 else ">99.9%" if 0.9995 <= share < 1 else f"{share:z.1%}"


def format_interval(estimate: Estimate, kind: ColumnKind = "share") -> str:
    """Return "LOW to HIGH", or "" if both bounds of `estimate` format identically."""
    low, high = _format_number(estimate.low, kind), _format_number(estimate.high, kind)
    return f"{low} to {high}" * (low != high)


def format_cell(cell: Any, kind: ColumnKind) -> str:
    """Return the display text of `cell` in a column of `kind`, not escaped for any output format."""
    match cell:
        case None:
            return ""
        case Missing():
            return cell.reason
        case FeatureName():
            return cell.label
        case FileName():
            return cell.file
        case Estimate():
            interval = format_interval(cell, kind)
            return _format_number(cell.value, kind) + f" ({interval})" * bool(interval)
        case bool():
            return "yes" if cell else "no"
        case int() | float() if kind not in TEXT_KINDS:
            return _format_number(cell, kind)
    return str(cell)


def _format_number(number: float, kind: ColumnKind) -> str:
    if kind == "count":
        return f"{number:,.0f}"
    if kind == "number":
        return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.3g}"
    if kind == "score":
        return f"{number:.3f}"
    if kind == "points":
        return f"{100 * number:+z.1f}"
    return f"{number:+z.3f}" if kind == "change" else format_percent(number)
