"""Encodings of one table as different programs and locales save it. Every encoder takes text rows, header first."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile

import openpyxl
import pyarrow as pa


def format_delimited(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def _encode_text(rows, preamble="", encoding="utf-8", **options):
    return (preamble + format_delimited(rows, **options)).encode(encoding)


def _map_numbers(rows, convert):
    """Return `rows` with `convert` applied to every numeric cell below the header."""
    return [rows[0], *([convert(cell) if _is_number(cell) else cell for cell in row] for row in rows[1:])]


def _is_number(cell):
    return re.fullmatch(r"-?\d{1,15}(\.\d+)?", cell)


def _parse_number(cell):
    return float(cell) if "." in cell else int(cell)


def _group_digits(rows, thousands, decimal):
    marks = str.maketrans({",": thousands, ".": decimal})
    return _map_numbers(rows, lambda cell: f"{_parse_number(cell):,}".translate(marks))


def _make_summary_row(rows, caption, value):
    """Return a row with `caption` in the first column, and `value` in every other numeric column."""
    return [caption, *(value if _is_number(cell) else "" for cell in rows[1][1:])]


def _encode_zip(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return file.getvalue()


def encode_workbook(rows, **other_sheets):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    for row in _map_numbers(rows, _parse_number):
        workbook.active.append([None if cell == "" else cell for cell in row])
    for title, content in other_sheets.items():
        sheet = workbook.create_sheet(title)
        for row in content:
            sheet.append(row)
    workbook.save(file)
    return file.getvalue()


def encode_arff(rows):
    lines = ["% A comment", "@RELATION a table"]
    for name, *cells in zip(*rows, strict=True):
        attribute_type = "INTEGER" if all(_is_number(cell) for cell in cells if cell) else "string"
        lines.append(f"@ATTRIBUTE\t'{name}' {attribute_type}")
    lines += ["@data", *(",".join(f"'{cell}'" if " " in cell else cell or "?" for cell in row) for row in rows[1:])]
    return "\r\n".join(lines).encode()


# From a file name, whose suffix selects the reader, to its encoder.
SUPPORTED_VARIANTS = {
    "tabs.tsv": lambda rows: _encode_text(rows, delimiter="\t"),
    "bars.txt": lambda rows: _encode_text(rows, delimiter="|"),
    "semicolons.csv": lambda rows: _encode_text(rows, delimiter=";"),
    "decimal commas.csv": lambda rows: _encode_text(_group_digits(rows, "", ","), delimiter=";"),
    "quoted decimal commas.csv": lambda rows: _encode_text(_group_digits(rows, "", ",")),
    "english thousands.csv": lambda rows: _encode_text(_group_digits(rows, ",", ".")),
    "german thousands.csv": lambda rows: _encode_text(_group_digits(rows, ".", ","), delimiter=";"),
    "french thousands.csv": lambda rows: _encode_text(_group_digits(rows, "\u202f", ","), delimiter=";"),
    "swiss thousands.csv": lambda rows: _encode_text(_group_digits(rows, "'", "."), delimiter=";"),
    "exponents.csv": lambda rows: _encode_text(_map_numbers(rows, lambda cell: f"{float(cell):.18e}")),
    "minus signs.csv": lambda rows: _encode_text(_map_numbers(rows, lambda cell: cell.replace("-", "\u2212"))),
    "separator line.csv": lambda rows: _encode_text(rows, "sep=;\n", delimiter=";"),
    "byte-order mark.csv": lambda rows: _encode_text(rows, encoding="utf-8-sig", quoting=csv.QUOTE_ALL),
    "excel unicode.txt": lambda rows: _encode_text(rows, encoding="utf-16", delimiter="\t", lineterminator="\r\n"),
    "utf-16 with no mark.csv": lambda rows: _encode_text(rows, encoding="utf-16-le"),
    "windows-1252.csv": lambda rows: _encode_text(rows, "Café\n", encoding="cp1252"),
    "powershell.csv": lambda rows: _encode_text(rows, "#TYPE Selected.FileInfo\n", "utf-16", quoting=csv.QUOTE_ALL),
    "units.csv": lambda rows: _encode_text([rows[0], _make_summary_row(rows, "", "(bytes)"), *rows[1:]]),
    "no units.csv": lambda rows: _encode_text([rows[0], _make_summary_row(rows, "", "-"), *rows[1:]]),
    "totals.csv": lambda rows: _encode_text([*rows, _make_summary_row(rows, "Total", "77")]),
    "totals first.csv": lambda rows: _encode_text([rows[0], _make_summary_row(rows, "Sum:", "77"), *rows[1:]]),
    "statistics.xlsx": lambda rows: encode_workbook(
        [*rows, [], *(_make_summary_row(rows, caption, "1.5") for caption in ("Grand Total", "Average", "max"))]
    ),
    "crlf.csv": lambda rows: _encode_text(rows, lineterminator="\r\n"),
    "cr.csv": lambda rows: _encode_text(rows, lineterminator="\r"),
    "no last newline.csv": lambda rows: _encode_text(rows)[:-1],
    "titles.csv": lambda rows: _encode_text(rows, "Samples, as collected, by us\n# second line\n\n"),
    "padded titles.csv": lambda rows: _encode_text([["Run", "A", "final"] + [""] * (len(rows[0]) - 3), *rows]),
    "blank rows.csv": lambda rows: _encode_text(
        [[], *rows[:3], [], [""] * len(rows[0]), [" "] * len(rows[0]), *rows[3:], []]
    ),
    "padded cells.csv": lambda rows: _encode_text([[f" {cell}  " for cell in row] for row in rows]),
    "padded quotes.csv": lambda rows: "\n".join(", ".join(f'"{cell}"' for cell in row) for row in rows).encode(),
    "empty columns.csv": lambda rows: _encode_text([[*row, "", ""] for row in rows]),
    "header ends in a comma.csv": lambda rows: _encode_text([[*rows[0], ""], *rows[1:]]),
    "rows end in a comma.csv": lambda rows: _encode_text([rows[0], *([*row, ""] for row in rows[1:])]),
    "pandas index.csv": lambda rows: _encode_text(
        [[index - 1 if index else "", *row] for index, row in enumerate(rows)]
    ),
    "repeated label.csv": lambda rows: _encode_text([[*row, row[rows[0].index("label")]] for row in rows]),
    "upper.CSV.GZ": lambda rows: gzip.compress(_encode_text(rows)),
    "table.csv.bz2": lambda rows: bz2.compress(_encode_text(rows)),
    "table.csv.xz": lambda rows: lzma.compress(_encode_text(rows)),
    "table.csv.zst": lambda rows: pa.compress(_encode_text(rows), "zstd", asbytes=True),
    "table.zip": lambda rows: _encode_zip("directory/table.csv", _encode_text(rows)),
    "table.xlsx": encode_workbook,
    "titles and notes.xlsx": lambda rows: encode_workbook([["Samples"], [], *rows], Notes=[["Collected in May"]]),
    "workbook.zip": lambda rows: _encode_zip("table.xlsx", encode_workbook(rows)),
    "table.arff": encode_arff,
    "utf-16.arff": lambda rows: encode_arff(rows).decode().encode("utf-16"),
    "table.arff.gz": lambda rows: gzip.compress(encode_arff(rows)),
}

# From a file name to its encoder and a pattern that the error message must match.
REJECTED_VARIANTS = {
    "utf-32.csv": (lambda rows: _encode_text(rows, encoding="utf-32"), "not text in"),
    "empty.csv": (lambda rows: b"", "is empty"),
    "blank.csv": (lambda rows: b"\xef\xbb\xbf\r\n \n", "is empty"),
    "header only.csv": (lambda rows: _encode_text(rows[:1]), "a header but no rows"),
    "short row.csv": (lambda rows: _encode_text([*rows[:3], rows[3][:-1], *rows[4:]]), "ragged rows: row 3 "),
    "long row.csv": (lambda rows: _encode_text([*rows, [*rows[1], "1"]]), "ragged rows"),
    "unterminated.csv": (
        lambda rows: _encode_text(rows[:3]) + _encode_text([rows[3][:-1]])[:-1] + b',"' + _encode_text(rows[4:]),
        "unterminated quote",
    ),
    "truncated.csv.gz": (lambda rows: gzip.compress(_encode_text(rows))[:-30], "Cannot read"),
    "text.xlsx": (_encode_text, "as a workbook"),
    "two tables.xlsx": (lambda rows: encode_workbook(rows, Test=rows), "sheets Sheet, Test"),
    "short row.arff": (lambda rows: encode_arff(rows) + b"\n1,2", r"Line \d+ of short row.arff holds a malformed row"),
}
