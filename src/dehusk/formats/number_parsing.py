"""Parse text columns as numbers, with locale-dependent decimal and thousands separators."""

import re

import pyarrow as pa
import pyarrow.compute as pc

MISSING_VALUES = ["", " ", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "#N/A", "<NA>"]
# These are missing values only in a column that is otherwise numeric.
NUMERIC_MISSING_VALUES = pa.array(
    [*map(str.lower, MISSING_VALUES), "none", "missing", "unknown", "?", ".", "-", "--", "\u2013"]
)
BOOLEAN_LITERALS = pa.array(["false", "true"])
POINT, COMMA = ".", ","

_GROUPED_TEMPLATE = r"[-+]?[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+(?:{decimal}\d+)?"
_SPACE_PATTERN = "[ '\u2019\u00a0\u2009\u202f]"
SPACE_GROUPED_PATTERN = "^" + _GROUPED_TEMPLATE.format(thousands=_SPACE_PATTERN, decimal="[.,]") + "$"
COMMA_GROUPED_PATTERN = "^" + _GROUPED_TEMPLATE.format(thousands=",", decimal=r"\.") + "$"
DECIMAL_COMMA_PATTERN = (
    "^(?:" + _GROUPED_TEMPLATE.format(thousands=r"\.", decimal=",") + r"|[-+]?\d*,\d+(?:e[-+]?\d+)?|[^.,]*)$"
)
AMBIGUOUS_PATTERN = r"^(?:[-+]?[1-9]\d{0,2}[.,]\d{3}|[^.,]*)$"  # cells such as 1,234 and 12 identify no decimal mark


class NumberParser:
    """Parses the columns of one file block by block, and detects each column's decimal mark."""

    def __init__(self) -> None:
        self._decimal_marks: dict[str, str] = {}
        # By column, the punctuation in ambiguous cells such as 1,234, provisionally parsed with a decimal point.
        self._ambiguous_marks: dict[str, set[str]] = {}

    def parse_column(self, name: str, cells: pa.Array) -> pa.Array | None:
        """Return one block of the text column `name` as numbers or booleans, or None if any cell is neither."""
        if (numbers := _cast_to_numbers(cells)) is None:
            cells = _normalise_cells(cells)
            if (booleans := pc.index_in(cells, BOOLEAN_LITERALS)).null_count == cells.null_count:
                return booleans.cast(pa.bool_())
            numbers = _cast_to_numbers(cells)
        if numbers is not None and not pa.types.is_floating(numbers.type):
            return numbers
        if name not in self._decimal_marks:
            self._detect_decimal_mark(name, cells)
        if self._decimal_marks.get(name) == COMMA:
            return _parse_decimal_commas(pc.utf8_lower(cells))
        return _cast_to_numbers(_remove_separators(cells, COMMA_GROUPED_PATTERN, ",")) if numbers is None else numbers

    def resolve_decimal_marks(self, text_columns: set[str], delimiter: str) -> tuple[set[str], set[str]]:
        """After the last block, assign each ambiguous column the decimal mark that the other columns agree on.

        Args:
            text_columns: The names of the non-numeric columns, whose marks are ignored.
            delimiter: The file's field delimiter. With a semicolon, a point is not assumed to be decimal.

        Returns:
            The names of the columns that must be parsed again, and the subset whose mark is still ambiguous.
        """
        detected_marks = {mark for name, mark in self._decimal_marks.items() if name not in text_columns}
        ambiguous_marks, self._ambiguous_marks = self._ambiguous_marks, {}
        for name in ambiguous_marks.keys() - self._decimal_marks.keys():
            if len(detected_marks) == 1:
                (self._decimal_marks[name],) = detected_marks
            elif not detected_marks and ambiguous_marks[name] == {POINT} and delimiter != ";":
                self._decimal_marks[name] = POINT
        misparsed_columns = {name for name in ambiguous_marks if self._decimal_marks.get(name) != POINT}
        return misparsed_columns, ambiguous_marks.keys() - self._decimal_marks.keys()

    def _detect_decimal_mark(self, name: str, cells: pa.Array) -> None:
        first_cells = cells[:8].to_pylist()
        unambiguous_cell = next((cell for cell in first_cells if cell and not re.match(AMBIGUOUS_PATTERN, cell)), None)
        if unambiguous_cell is None:
            index = pc.index(pc.match_substring_regex(cells, AMBIGUOUS_PATTERN), False).as_py()
            unambiguous_cell = cells[index].as_py() if index >= 0 else None
        if unambiguous_cell:
            self._decimal_marks[name] = COMMA if re.match(DECIMAL_COMMA_PATTERN, unambiguous_cell.lower()) else POINT
        elif marks := {mark for mark in (POINT, COMMA) if pc.any(pc.match_substring(cells, mark)).as_py()}:
            self._ambiguous_marks.setdefault(name, set()).update(marks)


def parse_numbers(cells: pa.Array) -> pa.Array | None:
    """Parse one complete text column. Return None if any cell is not a number or the decimal mark is ambiguous."""
    parser = NumberParser()
    numbers = parser.parse_column("", cells)
    _, ambiguous_columns = parser.resolve_decimal_marks(set(), ",")
    return None if ambiguous_columns else numbers


def _cast_to_numbers(cells: pa.Array) -> pa.Array | None:
    if cells.null_count == len(cells):
        return pa.nulls(len(cells))
    # uint64 is tried first because int64 overflows silently on 64-bit hexadecimal literals.
    for arrow_type in (pa.uint64(), pa.int64(), pa.float64()):
        try:
            cells.slice(0, 16).cast(arrow_type)  # fail early: a failing cast still scans every cell
            numbers = cells.cast(arrow_type)
        except pa.ArrowInvalid:
            continue
        if arrow_type == pa.uint64() and pc.max(numbers).as_py() < 1 << 63:
            return numbers.view(pa.int64())
        return numbers
    return None


def _normalise_cells(cells: pa.Array) -> pa.Array:
    # The CSV parser leaves the quotes in a cell that follows a padded delimiter.
    cells = pc.utf8_lower(pc.utf8_trim(pc.utf8_trim_whitespace(cells), '"'))
    cells = pc.if_else(pc.is_in(cells, NUMERIC_MISSING_VALUES), None, cells)
    return _remove_separators(pc.replace_substring(cells, "\u2212", "-"), SPACE_GROUPED_PATTERN, _SPACE_PATTERN)


def _parse_decimal_commas(cells: pa.Array) -> pa.Array | None:
    if not pc.all(pc.match_substring_regex(cells, DECIMAL_COMMA_PATTERN), min_count=0).as_py():
        return None
    return _cast_to_numbers(pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", "."))


def _remove_separators(cells: pa.Array, cell_pattern: str, separator_pattern: str) -> pa.Array:
    """Delete the matches of `separator_pattern` from the cells that match `cell_pattern`."""
    is_match = pc.match_substring_regex(cells, cell_pattern)
    if not is_match.true_count:
        return cells
    return pc.if_else(is_match, pc.replace_substring_regex(cells, separator_pattern, ""), cells)
