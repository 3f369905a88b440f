"""Convert workbooks and ARFF files to TSV, so that one reader handles headers, missing values and numbers."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import IO, Any

from dehusk.core.errors import InputError
from dehusk.formats.text_encoding import open_as_utf8

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".arff")
MAX_WORKBOOK_BYTES = 1 << 30  # decompressed
MAX_CELLS = 100_000_000

_ARFF_VALUE = r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^,\s'"{}]+)"""
ARFF_ATTRIBUTE_PATTERN = re.compile(
    rf"\s*@attribute\s+(?P<name>{_ARFF_VALUE})\s*"
    rf"(?:(?P<choices>\{{\s*{_ARFF_VALUE}(?:\s*,\s*{_ARFF_VALUE})*\s*\}})"
    r"|(?<=\s)(?:numeric|integer|real|string|date)\b)",
    re.IGNORECASE,
)
UNEVALUATED_FORMULA_PATTERN = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')

type Rows = Iterable[Sequence[Any]]


def convert_to_tsv(stream: IO[bytes], suffix: str, file_name: str) -> bytes:
    """Return the table in `stream` as UTF-8 TSV.

    Args:
        stream: The decompressed file content.
        suffix: One of SPREADSHEET_SUFFIXES; selects the parser.
        file_name: Used in error messages.
    """
    is_arff = suffix == ".arff"
    try:
        rows, column_count = _read_arff(stream, file_name) if is_arff else _read_workbook(stream, file_name)
        text = io.StringIO()
        writer = csv.writer(text, delimiter="\t")
        for row_number, row in enumerate(rows, 1):
            _check_cell_count(row_number * column_count, file_name)
            writer.writerow([*map(_convert_integral_float, row), *[None] * (column_count - len(row))])
        return text.getvalue().encode()
    except InputError, MemoryError:
        raise
    except Exception as error:  # both libraries raise arbitrary exception types on malformed files
        raise InputError(f"Cannot read {file_name} as {'ARFF' if is_arff else 'a workbook'}: {error}") from error


def _read_arff(stream: IO[bytes], file_name: str) -> tuple[Rows, int]:
    """Return the rows, header first, and the column count.

    The `arff` library truncates INTEGER values, rounds long numbers, and rejects dates, tabs and repeated names. The
    attribute declarations are therefore rewritten as nominal or string, which makes it return every value verbatim.
    """
    import arff

    names: list[str] = []
    line_number = 0

    def rewrite_declarations() -> Iterator[str]:
        nonlocal line_number
        for line in _read_arff_lines(stream, file_name):
            line_number += 1
            keyword = line.lstrip()[:10].lower()
            if keyword == "@attribute":
                if not (match := ARFF_ATTRIBUTE_PATTERN.match(line)):
                    raise InputError(
                        f"Line {line_number} of {file_name} is not a numeric, nominal, string or date attribute."
                    )
                names.append(_unquote_name(match["name"]))
                yield f"@attribute a{len(names)} {match['choices'] or 'string'}"
            else:
                yield "@relation table" if keyword.startswith("@relation") else line

    def iter_rows() -> Iterator[Sequence[Any]]:
        try:
            yield from content["data"]
        except arff.ArffException as error:  # it has no line number, and str() fails on a value that contains "%"
            problem = "an undeclared nominal value" if isinstance(error, arff.BadNominalValue) else "a malformed row"
            raise InputError(
                f"Line {line_number} of {file_name} holds {problem}; there are {len(names)} attributes."
            ) from None

    content = arff.load(rewrite_declarations(), return_type=arff.DENSE_GEN)
    return chain([names], iter_rows()), len(names)


def _read_arff_lines(stream: IO[bytes], file_name: str) -> list[str]:
    """Return every line, after checking the cell count: a small sparse file can declare far more than MAX_CELLS."""
    lines, attribute_count, row_count = [], 0, 0
    for line in io.TextIOWrapper(open_as_utf8(stream), "utf-8-sig"):
        lines.append(line)
        keyword = line.lstrip()[:10].lower()
        attribute_count += keyword == "@attribute"
        row_count += keyword[:1] not in ("", "@", "%")
        _check_cell_count(attribute_count * row_count, file_name)
    return lines


def _unquote_name(name: str) -> str:
    return re.sub(r"\\(.)", r"\1", name[1:-1]) if name[0] in "'\"" else name


def _read_workbook(stream: IO[bytes], file_name: str) -> tuple[Rows, int]:
    """Return the rows and the column count of the only visible sheet that holds a table."""
    import openpyxl

    file = io.BytesIO(stream.read())
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise InputError(
                f"{file_name} exceeds the limit of {MAX_WORKBOOK_BYTES >> 30} GiB when decompressed. Save it as CSV."
            )
        for member in archive.namelist():  # openpyxl would report an unevaluated formula as an empty cell
            if match := UNEVALUATED_FORMULA_PATTERN.search(archive.read(member)):
                raise InputError(
                    f"{file_name} has a formula with no result in {match[1].decode()}. "
                    "Open it in a spreadsheet application and save it."
                )
    tables = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # openpyxl warns about styles and extensions, which hold no values
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            if sheet.sheet_state == "visible" and (rows := list(_iter_nonempty_rows(sheet, file_name))):
                tables[sheet.title] = _drop_empty_columns(rows, file_name)
    # A single-column sheet is assumed to hold notes, unless there is no other.
    tables = {title: table for title, table in tables.items() if table[1] > 1} or tables
    if len(tables) > 1:
        raise InputError(f"{file_name} has tables on the sheets {', '.join(tables)}. Save one as a separate file.")
    return next(iter(tables.values()), ([], 0))


def _iter_nonempty_rows(sheet: Any, file_name: str) -> Iterator[dict[int, Any]]:
    """Yield the rows of `sheet` that have a value, each as its values by column index."""
    sheet.reset_dimensions()  # the declared dimensions are often wrong
    cell_count = 0
    for row in filter(None, sheet.values):
        cell_count += len(row)
        _check_cell_count(cell_count, file_name)
        if values := {index: value for index, value in enumerate(row) if value is not None}:
            yield values


def _drop_empty_columns(rows: list[dict[int, Any]], file_name: str) -> tuple[Rows, int]:
    """Return dense rows and their column count. Otherwise one distant cell would add thousands of empty columns."""
    indices = sorted({index for row in rows for index in row})
    _check_cell_count(len(rows) * len(indices), file_name)
    return ([row.get(index) for index in indices] for row in rows), len(indices)


def _check_cell_count(cell_count: int, file_name: str) -> None:
    if cell_count > MAX_CELLS:
        raise InputError(f"{file_name} exceeds the limit of {MAX_CELLS:,} cells. Save it as CSV or Parquet.")


def _convert_integral_float(cell: Any) -> Any:
    """Return `cell` as an int if it is a float that represents an integer exactly, else unchanged."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1 << 53 else cell
