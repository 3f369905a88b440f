"""A study's charts and heatmaps as PDF and PNG, for a paper."""

import io
import itertools
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from dehusk.report.blocks import Block, Chart, find_blocks
from dehusk.report.latex import escape_to_ascii
from dehusk.report.table import FeatureName, Table

# Journals reject Type 3 fonts.
STYLE: dict[Any, Any] = {"font.size": 8, "text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42}
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#000000", "#777777")  # as in page.css
DASHES = ("-", "--", ":", "-.")
MARKERS = "os^Dv"
METADATA = {"pdf": {"CreationDate": None}, "png": {}}  # so that the same result gives the same bytes
WIDTH_INCHES = 7.0  # the width of a two-column page
MAX_LABEL_LENGTH = 52


def render_figures(blocks: Sequence[Block], remark: str) -> dict[str, bytes]:
    """Return PDF and PNG files, by relative path, of the named charts and heatmaps in `blocks`, marked `remark`."""
    files = {}
    with matplotlib.rc_context(STYLE):
        charts = ((chart.name, _draw_chart(chart)) for chart in find_blocks(Chart, blocks) if chart.name)
        heatmaps = (
            (table.name, _draw_heatmap(table))
            for table in find_blocks(Table, blocks)
            if table.for_paper and any(column.kind == "heat" for column in table.columns)
        )
        for name, figure in itertools.chain(charts, heatmaps):
            figure.text(0.99, 0.015, remark, ha="right", va="bottom")
            for extension, metadata in METADATA.items():
                content = io.BytesIO()
                figure.savefig(content, format=extension, dpi=200, metadata=metadata)
                files[f"figures/{name}.{extension}"] = content.getvalue()
    return files


def _draw_chart(chart: Chart) -> Figure:
    figure = Figure((WIDTH_INCHES, 3.2))
    axes = figure.add_axes((0.09, 0.18, 0.72, 0.71))
    for series in chart.series:
        axes.plot(
            *zip(*series.points, strict=True),
            label=escape_to_ascii(series.name, 20),
            color=COLOURS[series.style % len(COLOURS)],
            linestyle=DASHES[series.style % len(DASHES)],
            marker=MARKERS[series.style % len(MARKERS)],
            markersize=4,
            clip_on=False,
        )
        if series.intervals:
            x_values = [x for x, _ in series.points]
            lows, highs = zip(*series.intervals, strict=True)
            axes.vlines(x_values, lows, highs, color=COLOURS[series.style % len(COLOURS)], linewidth=3, alpha=0.35)
    for plot_axis, axis in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        labels = itertools.zip_longest((label for _, label in axis.ticks), axis.sublabels, fillvalue="")
        plot_axis.set_ticks([value for value, _ in axis.ticks], ["\n".join(filter(None, lines)) for lines in labels])
        plot_axis.set_label_text(escape_to_ascii(axis.title, 80))
    axes.set(xlim=(chart.x.ticks[0][0], chart.x.ticks[-1][0]), ylim=(chart.y.ticks[0][0], chart.y.ticks[-1][0]))
    axes.set_title(escape_to_ascii(chart.title, 90), loc="left", pad=8)
    axes.grid(axis="y", color="#dddddd")
    axes.spines[["top", "right"]].set_visible(False)
    if chart.series:
        axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, handlelength=3)
    return figure


def _draw_heatmap(table: Table) -> Figure:
    """The first two columns of `table`, the feature and its condition, label each row."""
    heat_columns = [(index, column) for index, column in enumerate(table.columns) if column.kind == "heat"]
    height = 1.15 + 0.22 * len(table.rows)
    figure = Figure((WIDTH_INCHES, height))
    figure.text(0.01, 1 - 0.18 / height, escape_to_ascii(table.title, 110))
    left, step = 0.41, 0.555 / len(heat_columns)
    for (group, members), colour_map in zip(
        itertools.groupby(heat_columns, lambda entry: entry[1].group), ("Blues", "Oranges"), strict=False
    ):
        column_indices, columns = zip(*members, strict=True)
        values = np.array([[row[index] for index in column_indices] for row in table.rows], float)
        axes = figure.add_axes((left, 0.55 / height, step * len(column_indices), 1 - 1.15 / height))
        axes.pcolormesh(values[::-1], cmap=colour_map, vmin=0, vmax=1, edgecolors="white", linewidth=1)
        for (row, column), value in np.ndenumerate(values[::-1]):
            if not np.isnan(value):
                colour = "white" if round(value, 2) > 0.6 else "black"
                axes.text(column + 0.5, row + 0.5, f"{value:.2f}", ha="center", va="center", color=colour, size=6.5)
        headings = [column.heading.replace(" (", "\n(") for column in columns]
        axes.set_xticks(np.arange(len(column_indices)) + 0.5, headings, size=6 if "\n" in "".join(headings) else 7)
        labels = (
            [_format_row_label(*row[:2]) for row in table.rows[::-1]] if column_indices[0] == heat_columns[0][0] else []
        )
        axes.set_yticks(np.arange(len(labels)) + 0.5, labels, size=7)
        axes.set_title(group, size=8)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        left += step * len(column_indices) + 0.025
    return figure


def _format_row_label(name: FeatureName, condition: str | None) -> str:
    suffix = "" if condition in (None, "present") else escape_to_ascii(f" {condition}", 16)
    suffix += f" ({name.concept})" * bool(name.concept)
    return escape_to_ascii(name.label, MAX_LABEL_LENGTH - len(suffix)) + suffix
