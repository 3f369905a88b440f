"""A boolean condition on one column, as a tree node tests it."""

from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.matrix import NO_LEVEL
from dehusk.core.table import BITS, Table


class SplitCondition(NamedTuple):
    """`value == level` for a text column, and `value > threshold` for any other."""

    column: int  # index of the table column
    level: int = NO_LEVEL  # index into a text column's categories
    threshold: float = 0.5
    missing_is_false: bool = True  # the condition is false for a missing value

    def evaluate_rows(self, table: Table, rows: Array | None = None) -> Array:
        """Return (rows,) bool, true where the condition is met in `rows` of `table` (default: all rows)."""
        values = table.read_numbers([self.column], rows)[0].astype(np.float64)
        if self.level != NO_LEVEL:
            return values == self.level
        return np.where(np.isnan(values), not self.missing_is_false, values > self.threshold)

    def is_nonzero(self, table: Table, rows: Array | None = None) -> Array:
        """Return (rows,) bool, true where the value is not zero or, for a text column, equals `level`."""
        if self.level != NO_LEVEL:
            return self.evaluate_rows(table, rows)
        return np.abs(table.read_numbers([self.column], rows)[0]) > 0

    def format_text(self, table: Table) -> str:
        """Return the condition without the column name: "present", "missing", "> 6.9" or "= .upx0"."""
        column = table.columns[self.column]
        if column.categories is not None:
            return f"= {column.categories[self.level]}"
        if self.threshold == np.inf:
            return "missing"
        if column.block == BITS:
            return "present"
        return f"> {np.floor(self.threshold):,.0f}" if abs(self.threshold) >= 1e4 else f"> {self.threshold:.5g}"
