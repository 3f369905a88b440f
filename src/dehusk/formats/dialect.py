"""Detect the delimiter and the header row of a delimited text file."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import IO

from dehusk.core.errors import InputError
from dehusk.core.text import unescape_formula
from dehusk.features.bookkeeping import get_bookkeeping_kind
from dehusk.formats.builder import deduplicate_names
from dehusk.formats.summary_rows import is_totals_row, is_units_row

DELIMITERS = "\t;|,"  # earlier ones win ties, because a comma is the most likely to occur inside a value
MAX_LINE_BYTES = 64 << 20
SAMPLE_ROWS = 40
MIN_SAMPLE_ROWS = 5  # read even if they exceed SAMPLE_BYTES
SAMPLE_BYTES = 4 << 20
MAX_SAMPLE_LINES = 100_000
MAX_NARROW_TABLE_COLUMNS = 30
POWERSHELL_TYPE_PATTERN = re.compile(r"#TYPE \S")  # the first line that Export-Csv writes in Windows PowerShell
QUOTED_FIELD_PATTERN = re.compile(r'"((?:[^"]|"")*+)"')


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    names: list[str]  # unique column names
    data_offset: int  # in bytes; the first line after the header and any units or totals below it
    max_line_bytes: int  # among the sampled lines after the header; 0 if there are none
    skipped_row_count: int  # rows of units or totals between the header and `data_offset`

    def contains_rows(self, cell_lines: list[str]) -> bool:
        """Return whether the lines of one multi-line cell contain enough delimiters to be complete rows."""
        row_count = sum(bool(line.strip()) for line in cell_lines[1:])
        return sum(line.count(self.delimiter) for line in cell_lines) >= row_count * (len(self.names) - 1)


def detect_dialect(stream: IO[bytes], file_name: str) -> Dialect:
    """Return the dialect of `stream`, detected from its first lines. `file_name` is used in error messages."""
    raw_lines = _read_sample_lines(stream, file_name)
    lines = _decode_lines(raw_lines, file_name)
    if lines and POWERSHELL_TYPE_PATTERN.match(lines[0]):
        lines[0] = "\n"
    try:
        records_by_delimiter = {delimiter: _parse_records(lines, delimiter) for delimiter in DELIMITERS}
    except csv.Error as error:
        raise InputError(f"{file_name} is not a text table: {error}.") from None
    if not all(records_by_delimiter.values()):
        raise InputError(f"{file_name} is empty.")
    delimiter = max(DELIMITERS, key=lambda candidate: _count_regular_records(records_by_delimiter[candidate].values()))
    field_count = _find_modal_field_count(records_by_delimiter[delimiter].values())
    if field_count == 1:
        delimiter = ","
    records = records_by_delimiter[delimiter]
    header_line = _find_header_line(records, field_count)
    header, row_lines = records[header_line], [line for line in records if line > header_line]
    rows = [records[line] for line in row_lines]
    skipped_row_count = _count_leading_summary_rows(rows)
    data_line, rows = [header_line, *row_lines][skipped_row_count], rows[skipped_row_count:]
    if _is_data_row(header):
        raise InputError(f"{file_name} has no header: its first row holds numbers. Add a row of column names.")
    # Allow trailing delimiters in only the header, or in only the rows.
    if rows and all(_count_trimmed_fields(cells) <= min(len(header), len(rows[0])) for cells in (header, *rows)):
        header = (header + [""] * len(rows[0]))[: len(rows[0])]
    quoted_names = {text.replace('""', '"') for text in QUOTED_FIELD_PATTERN.findall("".join(lines[:header_line]))}
    names = [
        unescape_formula(cell if cell in quoted_names else cell.strip()) or f"Unnamed: {index}"
        for index, cell in enumerate(header)
    ]
    return Dialect(
        delimiter,
        deduplicate_names(names),
        data_offset=sum(map(len, raw_lines[:data_line])),
        max_line_bytes=max(map(len, raw_lines[data_line:]), default=0),
        skipped_row_count=skipped_row_count,
    )


def _read_sample_lines(stream: IO[bytes], file_name: str) -> list[bytes]:
    lines: list[bytes] = []
    row_count = byte_count = quote_count = 0
    while (
        row_count < SAMPLE_ROWS
        and (byte_count < SAMPLE_BYTES or row_count < MIN_SAMPLE_ROWS)
        and (text := stream.readline(MAX_LINE_BYTES))
    ):
        byte_count += len(text)
        if len(text) == MAX_LINE_BYTES or byte_count > 2 * MAX_LINE_BYTES or len(lines) > MAX_SAMPLE_LINES:
            raise InputError(
                f"{file_name} is not a table: the limits are {MAX_LINE_BYTES >> 20} MiB per line and "
                f"{MAX_SAMPLE_LINES:,} blank lines before the first rows."
            )
        for line in text.splitlines(keepends=True)[:MAX_SAMPLE_LINES]:  # readline does not split at a bare CR
            lines.append(line)
            quote_count += line.count(b'"')
            is_in_quotes = quote_count % 2 and byte_count < SAMPLE_BYTES and len(lines) < MAX_SAMPLE_LINES // 2
            row_count += bool(line.strip(b" \t\r\n,;")) and not is_in_quotes
    return lines


def _decode_lines(raw_lines: list[bytes], file_name: str) -> list[str]:
    message = f'{file_name} is not text in one encoding. Save it as UTF-8 (in Excel, "CSV UTF-8"), or as Parquet.'
    try:
        lines = [line.decode("utf-8-sig") for line in raw_lines]
    except UnicodeDecodeError:
        raise InputError(message) from None
    # UTF-32 and some binary files decode without an error, with a high proportion of NUL characters.
    if 4 * sum(line.count("\0") for line in lines) > sum(map(len, lines)):
        raise InputError(message)
    return lines


def _parse_records(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """Return the non-blank records, keyed by the 1-based number of their last line."""
    csv.field_size_limit(MAX_LINE_BYTES)  # with the wrong delimiter, an entire line is one field
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return {reader.line_num: cells for cells in reader if any(map(str.strip, cells))}  # noqa: B035


def _find_modal_field_count(records: Iterable[list[str]]) -> int:
    frequencies = Counter(map(len, records))
    return max(frequencies, key=lambda field_count: (frequencies[field_count], field_count))


def _count_regular_records(records: Iterable[list[str]]) -> int:
    """Return the number of records that have the modal field count, or 0 if that count is 1."""
    records = list(records)
    field_count = _find_modal_field_count(records)
    return sum(len(cells) == field_count for cells in records) if field_count > 1 else 0


def _find_header_line(records: dict[int, list[str]], field_count: int) -> int:
    """Return the header's key in `records`, skipping title rows, whose fields are mostly empty or absent."""
    candidates = [
        line for line, cells in records.items() if 2 * sum(bool(cell.strip()) for cell in cells) > field_count
    ]
    # In a narrow table a title can fill most fields, so prefer a row that names a label or path column.
    if field_count <= MAX_NARROW_TABLE_COLUMNS:
        for line in takewhile(lambda line: not any(map(_is_number, records[line])), candidates):
            if any(len(cell.strip()) > 1 and get_bookkeeping_kind(cell) in ("label", "path") for cell in records[line]):
                return line
    return next(iter(candidates or records))


def _count_leading_summary_rows(rows: list[list[str]]) -> int:
    """Return how many of the first two `rows` hold units or totals."""
    for count in (2, 1):
        samples = rows[count:]
        if samples and all(is_units_row(row, samples) or is_totals_row(row, samples) for row in rows[:count]):
            return count
    return 0


def _is_data_row(header: list[str]) -> bool:
    """Return whether `header` holds values. Numbers count as names if they are unique integers, as pandas writes."""
    numbers = [cell.strip() for cell in header if _is_number(cell)]
    if len(numbers) == len(header):
        return numbers != [str(index) for index in range(len(header))]
    are_names = all(map(str.isdigit, numbers)) and len(set(numbers)) == len(numbers)
    return 2 * len(numbers) > len(header) and not are_names


def _count_trimmed_fields(cells: list[str]) -> int:
    """Return the length of `cells` without trailing blank fields."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)


def _is_number(text: str) -> bool:
    try:
        float(text.replace(",", "."))
    except ValueError:
        return False
    return True
