"""Read and write delimited text such as CSV, in blocks of rows. `streams` supplies workbooks and ARFF as such text."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dehusk.core.arrays import Array
from dehusk.core.dataset import Source
from dehusk.core.errors import InputError
from dehusk.core.table import Table
from dehusk.core.text import escape_formula, format_count, unescape_formula
from dehusk.features.bookkeeping import get_bookkeeping_kind
from dehusk.formats.arrow_conversion import build_arrow_schema, iter_record_batches
from dehusk.formats.builder import TableBuilder
from dehusk.formats.dialect import Dialect, detect_dialect
from dehusk.formats.number_parsing import MISSING_VALUES, NumberParser
from dehusk.formats.spreadsheets import SPREADSHEET_SUFFIXES
from dehusk.formats.streams import ARROW_CODECS, get_inner_suffix, open_table_stream
from dehusk.formats.summary_rows import MAX_SUMMARY_ROWS, is_totals_row
from dehusk.formats.table_format import TableFormat, TableWriter
from dehusk.runtime.progress import track_progress

MIN_BLOCK_BYTES = 16 << 20
MAX_BLOCK_BYTES = 128 << 20
TARGET_BLOCK_ROWS = 512
DELIMITERS_BY_SUFFIX = {".csv": ",", ".tsv": "\t"}  # for writing; reading detects the delimiter


def read_delimited(path: Path) -> TableBuilder:
    """Return a builder that holds every column of the file at `path`, as numbers where every cell is one."""
    dialect = detect_file_dialect(path)
    # Hashes and file names are always text, so that all-digit values keep their leading zeros.
    text_columns = {name for name in dialect.names if get_bookkeeping_kind(name) in ("hash", "path")}
    parser = NumberParser()
    while (builder := _try_read_table(path, dialect, text_columns, parser)) is None:
        pass
    return builder


def read_text_columns(path: Path) -> dict[str, list[str | None]]:
    """Return the cells of a small file, such as a manifest, by column name and unparsed. Blank cells are None."""
    dialect = detect_file_dialect(path)
    columns: dict[str, list[str | None]] = {name: [] for name in dialect.names}
    for block in _drop_totals(_iter_blocks(path, dialect, missing_values=["", " "]), notes=[]):
        for name, cells in zip(dialect.names, block, strict=True):
            columns[name] += _normalise_text(cells, dialect, path).to_pylist()
    return columns


def detect_file_dialect(path: Path) -> Dialect:
    """Return the delimiter and column names of the file at `path`, reading only its first lines."""
    with open_table_stream(path) as stream:
        return detect_dialect(stream, path.name)


def write_delimited(source: Source, path: Path) -> None:
    """Write the table of `source` with formulas escaped. The suffix of `path` selects the delimiter and codec."""
    columns = [
        column._replace(
            name=escape_formula(column.name),
            categories=column.categories and tuple(map(escape_formula, column.categories)),
            # A float32's shortest decimal form would be read back as a different float64.
            dtype="float64" if "float" in column.dtype else column.dtype,
        )
        for column in source.table.columns
    ]
    table = Table(columns, source.table.blocks, source.table.n_rows)
    schema = build_arrow_schema(table)
    options = csv.WriteOptions(delimiter=DELIMITERS_BY_SUFFIX[get_inner_suffix(path)])
    codec = ARROW_CODECS.get(path.suffix.lower())
    with pa.output_stream(path, codec) as stream, csv.CSVWriter(stream, schema, write_options=options) as writer:
        for batch in iter_record_batches(table, schema):
            writer.write_batch(batch)


def _try_read_table(path: Path, dialect: Dialect, text_columns: set[str], parser: NumberParser) -> TableBuilder | None:
    """Read the file once, adding the names of non-numeric columns to `text_columns`.

    Returns None if a later block showed that a column already parsed as numbers is text or has decimal commas. The
    caller then retries with the updated `text_columns` and `parser`.
    """
    builder = TableBuilder(dialect.names)
    names = np.array(dialect.names, object)
    numeric_columns: set[str] = set()
    if dialect.skipped_row_count:
        builder.notes.append(
            f"Skipped {format_count(dialect.skipped_row_count, 'row')} of units or totals below the header."
        )
    blocks = _drop_totals(_iter_blocks(path, dialect, MISSING_VALUES), builder.notes)
    for block in track_progress(blocks, f"Reading {path.name}"):
        digits, is_single_digit = _parse_single_digits(block)
        is_single_digit &= [name not in text_columns for name in dialect.names]
        builder.append_array(names[is_single_digit].tolist(), digits[is_single_digit].T, source_dtype="int64")
        numeric_columns.update(names[is_single_digit])
        for index in np.flatnonzero(~is_single_digit).tolist():
            name, cells = names[index], block[index]
            numbers = None if name in text_columns else parser.parse_column(name, cells)
            if numbers is None:
                text_columns.add(name)
            elif cells.null_count < len(numbers):
                numeric_columns.add(name)
            builder.append_column(name, _normalise_text(cells, dialect, path) if numbers is None else numbers)
    misparsed_columns, ambiguous_columns = parser.resolve_decimal_marks(text_columns, dialect.delimiter)
    is_consistent = not numeric_columns & text_columns and not misparsed_columns - text_columns
    text_columns |= ambiguous_columns
    return builder if is_consistent else None


def _parse_single_digits(block: list[pa.Array]) -> tuple[Array, Array]:
    """Parse directly from their buffers the columns whose cells are all one digit, which is most of a wide table.

    Returns (columns, rows) uint8 values, and a (columns,) mask of the columns for which they are valid.
    """
    row_count = len(block[0])
    digits = np.full((len(block), row_count), 255, np.uint8)
    for index, cells in enumerate(block):
        _, _, content = cells.buffers()
        # Empty cells are null, so without nulls row_count bytes means one byte per cell.
        if content is not None and content.size == row_count and not cells.null_count:
            digits[index] = memoryview(content).cast("B")
    digits -= ord("0")
    return digits, np.asarray((digits <= 9).all(axis=1))


def _normalise_text(cells: pa.Array, dialect: Dialect, path: Path) -> pa.Array:
    """Remove padding, leftover quotes and formula escapes from `cells`. Empty cells become null."""
    encoded = pc.replace_substring_regex(cells, r'^\s+"(.*)"\s*$', r"\1").dictionary_encode()
    values = [value.strip() for value in encoded.dictionary.to_pylist()]
    for value in values:
        # An unterminated quote makes the following rows part of its cell.
        if len(lines := value.split("\n")) > 1 and dialect.contains_rows(lines):
            raise InputError(f"{path.name} has an unterminated quote before {lines[0][:60]!r}.")
    return pa.array([unescape_formula(value) or None for value in values], pa.string()).take(encoded.indices)


def _drop_totals(blocks: Iterator[list[pa.Array]], notes: list[str]) -> Iterator[list[pa.Array]]:
    """Yield `blocks` without the rows of totals that end the table, and append a note to `notes` if there are any."""
    last_block = next(blocks, None)
    if last_block is None:
        return
    for block in blocks:
        if len(block[0]) <= 2 * MAX_SUMMARY_ROWS:  # the totals may begin in the previous block
            block = [pa.concat_arrays(pair) for pair in zip(last_block, block, strict=True)]
        else:
            yield last_block
        last_block = block
    row_count = len(last_block[0])
    # The last row is tested alone first, because converting many rows of a wide table to Python is slow.
    if is_totals_row([cells[-1].as_py() for cells in last_block], ()):
        rows = list(zip(*(cells[-4 * MAX_SUMMARY_ROWS :].to_pylist() for cells in last_block), strict=True))
        for count in range(1, min(MAX_SUMMARY_ROWS, len(rows) - 1) + 1):
            if all(is_totals_row(row, rows[:-count]) for row in rows[-count:]):
                notes.append(f"Skipped {format_count(count, 'row')} of totals at the end of the table.")
                last_block = [
                    cells.take(np.arange(row_count - count)) for cells in last_block
                ]  # a slice shares buffers
                break
    yield last_block


def _iter_blocks(path: Path, dialect: Dialect, missing_values: list[str]) -> Iterator[list[pa.Array]]:
    """Yield blocks of non-blank rows, each as one string array per column, with `missing_values` as nulls."""
    ragged_rows = []

    def handle_ragged_row(row: csv.InvalidRow) -> str:
        if not row.text.strip(dialect.delimiter + " \t\x1a"):
            return "skip"
        ragged_rows.append(row)
        return "error"

    keys = [str(index) for index in range(len(dialect.names))]
    # A row with values only under blank header cells is a remark beside the table, and counts as blank.
    named_indices = [index for index, name in enumerate(dialect.names) if not name.startswith("Unnamed: ")]
    named_indices = named_indices or list(range(len(keys)))
    block_bytes = min(max(MIN_BLOCK_BYTES, TARGET_BLOCK_ROWS * dialect.max_line_bytes), MAX_BLOCK_BYTES)
    options = (
        csv.ReadOptions(column_names=keys, block_size=block_bytes, use_threads=False),
        csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True, invalid_row_handler=handle_ragged_row),
        csv.ConvertOptions(
            column_types=dict.fromkeys(keys, pa.string()), null_values=missing_values, strings_can_be_null=True
        ),
    )
    if not dialect.max_line_bytes:
        raise InputError(f"{path.name} has a header but no rows.")
    with open_table_stream(path) as stream:
        stream.read(dialect.data_offset)
        try:
            for batch in csv.open_csv(stream, *options):
                block = batch.columns
                named = [block[index] for index in named_indices]
                if all(cells.null_count for cells in named):
                    has_value = np.any([cells.is_valid().to_numpy(zero_copy_only=False) for cells in named], axis=0)
                    block = batch.filter(has_value).columns
                if len(block[0]):
                    yield block
        except pa.ArrowInvalid as error:
            if not ragged_rows:
                raise InputError(f"Cannot read {path.name} as a text table in one encoding: {error}") from None
            row = ragged_rows[0]
            raise InputError(
                f"{path.name} has ragged rows: row {row.number + dialect.skipped_row_count} below the header has "
                f"{row.actual_columns} fields, and the header has {row.expected_columns}. It begins {row.text[:60]!r}."
            ) from None


DELIMITED_TEXT = TableFormat(
    matches=lambda _request: True,  # text has no magic number
    read=lambda request: read_delimited(request.path),
    reserved_suffixes=SPREADSHEET_SUFFIXES,
    writer=TableWriter(
        tuple(suffix + codec_suffix for suffix in DELIMITERS_BY_SUFFIX for codec_suffix in ("", *ARROW_CODECS)),
        write_delimited,
    ),
)
