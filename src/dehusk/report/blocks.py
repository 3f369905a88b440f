"""The blocks that sections consist of. A section defines the content, and each output format renders it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.report.table import Table
from dehusk.schema.base import Estimate
from dehusk.schema.observations import Excerpt
from dehusk.schema.runs import Run

MAX_TOP_LEVEL_COLLAPSIBLES = 4  # any more are nested in a single collapsible


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Note:
    """A caveat on the metrics near it."""

    label: str
    text: str


@dataclass(frozen=True)
class QuestionAnswer:
    question: str
    answer: str
    text: str
    tone: str  # a verdict, "undecided" or "plain"
    details: Sequence[str] = ()


@dataclass(frozen=True)
class DefinitionList:
    """Values by term. Terms with an empty value are omitted."""

    definitions: dict[str, str | None]


class Series(NamedTuple):
    name: str
    points: Sequence[tuple[float, float]]
    style: int  # selects colour, dash and marker together, so that colour never carries the meaning alone
    tag: str = ""  # if set, each point is circled and labelled with it
    intervals: Sequence[tuple[float, float]] = ()  # (low, high) of each point's y


class Axis(NamedTuple):
    title: str
    ticks: Sequence[tuple[float, str]]  # (value, label); the first and last are the axis limits
    sublabels: Sequence[str] = ()  # a second line for each tick


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    markers: bool = True
    reference_line: tuple[float, str] | None = None  # (x, label) of a vertical line
    note: str = ""
    name: str = ""  # a chart with a name is also a PDF and a PNG file


@dataclass(frozen=True)
class Tree:
    run: Run


@dataclass(frozen=True)
class FilterableTable:
    """A table with a search box, and a menu for each visible column whose heading is in `filter_headings`."""

    table: Table
    filter_headings: Sequence[str]
    search_hint: str
    loads_overrides: bool = False  # it also offers to load a verdict file


@dataclass(frozen=True)
class StackedBar:
    """Shares of one whole. `segments` are drawn in order, and `totals` are listed below with their intervals."""

    title: str
    segments: Sequence[tuple[Concept | Verdict, float]]
    totals: Mapping[Verdict, Estimate | float]
    stale: bool = False
    note: str = ""


@dataclass(frozen=True)
class Steps:
    """A numbered list. Text between backticks is code."""

    steps: Sequence[str]


@dataclass(frozen=True)
class Group:
    """Blocks under a heading."""

    title: str
    blocks: Sequence[Block | None]


@dataclass(frozen=True)
class Collapsible(Group):
    open: bool = False


@dataclass(frozen=True)
class SideBySide:
    """Blocks in adjacent columns, if the viewport is wide enough."""

    blocks: Sequence[Block | None]


@dataclass(frozen=True)
class Section(Group):
    implies_verdict: bool = False  # if set, it is collapsed when the result supports no conclusion


Block = (
    Paragraph
    | Note
    | QuestionAnswer
    | DefinitionList
    | Table
    | Chart
    | StackedBar
    | Steps
    | Tree
    | Excerpt
    | FilterableTable
    | Group
    | SideBySide
)


def find_blocks[B](block_type: type[B], blocks: Sequence[Block | None]) -> Iterator[B]:
    """Yield every instance of `block_type` in `blocks`, recursively."""
    for block in blocks:
        if isinstance(block, block_type):
            yield block
        elif isinstance(block, FilterableTable):
            yield from find_blocks(block_type, [block.table])
        elif isinstance(block, Group | SideBySide):
            yield from find_blocks(block_type, block.blocks)


def collapse_cells(blocks_by_title: Mapping[str, Sequence[Block]], *, open_first: bool = True) -> list[Block]:
    """Return a Collapsible for each study cell in `blocks_by_title`, or the blocks themselves if there is one cell."""
    if len(blocks_by_title) == 1:
        return list(*blocks_by_title.values())
    collapsibles: list[Block] = [
        Collapsible(*entry, open_first and index == 0) for index, entry in enumerate(blocks_by_title.items())
    ]
    if len(collapsibles) <= MAX_TOP_LEVEL_COLLAPSIBLES:
        return collapsibles
    if open_first:
        return [collapsibles[0], Collapsible(f"The other {len(collapsibles) - 1} models and mixes", collapsibles[1:])]
    return [Collapsible(f"All {len(collapsibles)} models and mixes", collapsibles)]


def round_scale_maximum(largest: float) -> float:
    """Return a round upper limit for an axis of shares that must include `largest`."""
    return next((maximum for maximum in (0.01, 0.02, 0.04, 0.1, 0.2, 0.4, 0.6, 0.8) if largest <= maximum), 1.0)


def build_share_axis(title: str, low: float = 0, high: float = 1) -> Axis:
    """Return an axis from `low` to `high` with five ticks labelled as percentages."""
    ticks = [low + (high - low) * step / 4 for step in range(5)]
    return Axis(title, [(tick, f"{100 * tick:.3g}%") for tick in ticks])
