"""Export of a result's tables as DataFrames and CSV."""

import csv
import io
from collections.abc import Mapping
from typing import TYPE_CHECKING

from dehusk.core.text import escape_formula, escape_unprintable
from dehusk.report.blocks import Section, find_blocks
from dehusk.report.sections import build_sections
from dehusk.report.table import Table
from dehusk.report.view import ResultView
from dehusk.schema.result import ResultDocument

if TYPE_CHECKING:
    import pandas as pd


def build_dataframes(result: ResultDocument) -> dict[str, pd.DataFrame]:
    """Return a DataFrame for each named table of `result`, by name."""
    import pandas as pd

    return {
        table.name: pd.DataFrame(table.to_plain_columns())
        for table in find_named_tables(build_sections(ResultView(result)))
    }


def find_named_tables(sections: Mapping[str, Section]) -> list[Table]:
    return [table for table in find_blocks(Table, list(sections.values())) if table.name]


def get_csv_path(table: Table) -> str:
    return "files.csv" if table.name == "files" else f"tables/{table.name}.csv"


def render_csv(table: Table) -> str:
    columns = table.to_plain_columns()
    escaped_columns = (
        [escape_formula(escape_unprintable(value)) if isinstance(value, str) else value for value in values]
        for values in columns.values()
    )
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [[escape_formula(escape_unprintable(name)) for name in columns], *zip(*escaped_columns, strict=True)]
    )
    return text.getvalue()
