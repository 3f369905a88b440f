"""Listing of the samples in a directory or manifest."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PureWindowsPath

import numpy as np
import pyarrow as pa

from dehusk.core.dataset import UNKNOWN, Source
from dehusk.core.errors import InputError
from dehusk.core.sample import Sample
from dehusk.data.label_checks import can_hint_at_class, check_label_polarity, describe_label_reading
from dehusk.data.labels import (
    BENIGN_VALUES,
    MALICIOUS_VALUES,
    MISSING_VALUES,
    encode_cells,
    normalise_value,
    parse_labels,
    parse_packed_labels,
)
from dehusk.data.roles import LABEL_KINDS, resolve_column_name
from dehusk.features.bookkeeping import get_bookkeeping_kind, normalise_name
from dehusk.features.names import parse_feature
from dehusk.formats.delimited import detect_file_dialect, read_text_columns
from dehusk.formats.ember.lines import find_record_files
from dehusk.formats.extra_columns import add_columns
from dehusk.formats.number_parsing import parse_numbers
from dehusk.formats.spreadsheets import SPREADSHEET_SUFFIXES
from dehusk.formats.streams import get_inner_suffix
from dehusk.runtime.directories import list_files

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", *SPREADSHEET_SUFFIXES)
MAX_COLUMNS = 30
MAX_SCORE_COLUMNS = 3  # a table with more unrecognised numeric columns is a feature table
ANNOTATION_COLUMNS = ("size", "signed")  # feature names that are also common in manifests
POWERSHELL_COLUMNS = {"PSPath", "FullName"}  # identify a whole `Get-ChildItem | Export-Csv`, which has over 30 columns
POWERSHELL_IGNORED_PATTERN = re.compile(r"PS[A-Z]\w+|Target|(?:Link|Resolved)Target|Directory(?:Name)?|VersionInfo")
DIRECTORY_LABELS = {word: word in MALICIOUS_VALUES for word in BENIGN_VALUES | MALICIOUS_VALUES if len(word) > 1}


def is_manifest(path: Path) -> bool:
    """Return whether `path` is a table that lists files, rather than a feature table that has a path column."""
    if not path.is_file() or (get_inner_suffix(path) not in MANIFEST_SUFFIXES and path.suffix.lower() != ".zip"):
        return False
    if find_record_files(path):  # EMBER records are also distributed as ZIP archives
        return False
    names = detect_file_dialect(path).names
    path_columns = [name for name in names if get_bookkeeping_kind(name) == "path"]
    if POWERSHELL_COLUMNS.issubset(names):
        return True
    if (
        not path_columns
        or len(names) > MAX_COLUMNS
        or any(parse_feature(name).is_static for name in names if normalise_name(name) not in ANNOTATION_COLUMNS)
    ):
        return False
    if not (unrecognised := [name for name in names if not get_bookkeeping_kind(name)]):
        return True
    columns = read_text_columns(path)
    n_numeric = sum(parse_numbers(pa.array(columns[name], pa.string())) is not None for name in unrecognised)
    raw_paths = [cell for cell in columns[path_columns[0]][:100] if cell]
    return not n_numeric or (
        n_numeric <= MAX_SCORE_COLUMNS and any(map(os.path.isfile, _resolve_paths(path, raw_paths)))
    )


def add_score_column(source: Source, manifest: Path, name: str) -> Source:
    """Return `source`, a table extracted from `manifest`, with the manifest's numeric column `name` appended."""
    if manifest.is_dir():
        raise InputError(f"--scores names a column of a manifest, and {manifest} is a directory.")
    columns = read_text_columns(manifest)
    name = resolve_column_name(list(columns), name, "--scores")
    if (numbers := parse_numbers(pa.array(columns[name], pa.string()))) is None or name in source.table.column_index:
        raise InputError(f"The column {name!r} of {manifest.name} does not contain a detector's scores.")
    scores_by_file = dict(
        zip(
            _build_sample_names(columns[_detect_role_column(columns, manifest, "path") or ""]),
            numbers.to_pylist(),
            strict=True,
        )
    )
    files, codes = source.table.factorize_column(source.table.column_index["path"])
    values = np.array([scores_by_file[files[code]] for code in codes], np.float64)
    return replace(source, table=add_columns(source.table, {name: values}))


def list_samples(source: Path, malicious: str | None = None, **role_columns: str) -> list[Sample]:
    """Return the samples in `source`, a directory or a manifest. Raise InputError if there are none.

    `malicious` is the manifest's label value for the malicious class. `role_columns` may name its `label`, `packed`
    and `group` columns.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    samples = _list_directory(source) if source.is_dir() else _read_manifest(source, malicious, role_columns)
    if not samples:
        raise InputError(f"{source} contains no files.")
    return samples


def add_date_columns(source: Source, samples: Sequence[Sample]) -> Source:
    """Return `source`, a table extracted from `samples`, with their manifest's date columns appended."""
    names = [name for name in samples[0].cells if get_bookkeeping_kind(name) == "date"]
    if not names:
        return source
    cells = {sample.name: sample.cells for sample in samples}
    files, codes = source.table.factorize_column(source.table.column_index["path"])
    dates = {name: np.array([cells[files[code]][name] for code in codes], object) for name in names}
    return replace(source, table=add_columns(source.table, dates))


def describe_sample_labels(samples: Sequence[Sample]) -> str:
    """Return the sentence that states how `list_samples` read the labels of `samples`."""
    counts = Counter((sample.label_cell or ("", ""), sample.malicious) for sample in samples)
    column = max(column for (column, _), _ in counts)
    return describe_label_reading(
        f"the manifest's column {column!r}" if column else "the directory names",
        [(text, UNKNOWN if label is None else int(label), count) for ((_, text), label), count in counts.items()],
        "file",
    )


def _list_directory(directory: Path) -> list[Sample]:
    """List `directory` recursively. Labels come from top-level subdirectories such as benign/ and malicious/.

    A subdirectory that cannot be listed becomes a sample that cannot be read, so every command reports it as skipped.
    """

    def get_label(subdirectory: Path) -> bool | None:
        return DIRECTORY_LABELS.get(next(iter(subdirectory.relative_to(directory).parts), "").lower())

    samples = []
    for path in list_files(directory, get_label):
        if path == directory:
            raise InputError(f"Cannot list the directory {directory}. Check its permissions.")
        name = path.relative_to(directory)
        label = get_label(path.parent)
        text = name.as_posix().encode(errors="backslashreplace").decode()
        samples.append(Sample(path, text, label, label_cell=None if label is None else ("", name.parts[0])))
    return samples


def _read_manifest(manifest: Path, malicious: str | None, role_columns: dict[str, str]) -> list[Sample]:
    columns = read_text_columns(manifest)
    n_rows = len(next(iter(columns.values())))
    if POWERSHELL_COLUMNS.issubset(columns):  # `Target` is a link's target, and the other columns repeat the path
        columns = {name: cells for name, cells in columns.items() if not POWERSHELL_IGNORED_PATTERN.fullmatch(name)}

    def find_column(role: str) -> str | None:
        if role in role_columns:
            return resolve_column_name(list(columns), role_columns[role], f"--{role}")
        label_columns = [name for name in columns if role == "label" and get_bookkeeping_kind(name) in LABEL_KINDS]
        with suppress(InputError):  # several label columns are accepted if they agree
            if len({tuple(parse_column(name, parse_label)) for name in label_columns}) == 1:
                return label_columns[0]
        return _detect_role_column(columns, manifest, role)

    def parse_column(name: str | None, parse: Callable[[str, list[str]], list[int]]) -> list[bool | None]:
        if name is None:
            return [None] * n_rows
        values = sorted({cell or "" for cell in columns[name]})
        mapping = dict(zip(values, parse(name, values), strict=True))
        return [None if mapping[cell or ""] == UNKNOWN else bool(mapping[cell or ""]) for cell in columns[name]]

    def parse_label(name: str, values: list[str]) -> list[int]:
        return parse_labels(name, values, inverted=get_bookkeeping_kind(name) == "benign", malicious=malicious)

    if (path_column := find_column("path")) is None:
        raise InputError(f"{manifest.name} is not a manifest: it has no column 'path'.")
    label_column = find_column("label")
    labels, packed = parse_column(label_column, parse_label), parse_column(find_column("packed"), parse_packed_labels)
    if label_column and malicious is None:
        check_label_polarity(
            encode_cells(label_column, columns[label_column]),
            np.array([UNKNOWN if label is None else label for label in labels], np.int8),
            (encode_cells(name, columns[name]) for name in columns if can_hint_at_class(name)),
        )
    label_cells = [(label_column, cell or "") for cell in columns[label_column]] if label_column else [None] * n_rows
    cells = columns[group] if (group := find_column("group")) else [None] * n_rows
    groups = [
        None if normalise_value(cell or "") in MISSING_VALUES else unicodedata.normalize("NFC", cell or "")
        for cell in cells
    ]
    if None in columns[path_column]:
        raise InputError(f"Row {columns[path_column].index(None) + 1} of {manifest.name} has no path.")
    raw_paths = [cell or "" for cell in columns[path_column]]
    if invalid_paths := [cell for cell in raw_paths if "\0" in cell]:
        raise InputError(f"{manifest.name} lists {invalid_paths[0]!r}, which cannot be a path.")
    resolved_paths = _resolve_paths(manifest, raw_paths)
    if raw_paths and all(map(_is_foreign_windows_path, raw_paths)) and not any(map(os.path.isfile, resolved_paths)):
        raise InputError(
            f"{manifest.name} lists paths on a Windows drive, such as {raw_paths[0]}, and no file was found "
            "relative to it. Write the paths relative to the manifest."
        )
    names = _build_sample_names(columns[path_column])
    row_cells = [{name: columns[name][row] for name in columns if name != path_column} for row in range(n_rows)]
    rows = zip(resolved_paths, names, labels, packed, groups, label_cells, row_cells, strict=True)
    return [Sample(*fields) for fields in rows]


def _detect_role_column(columns: Iterable[str], manifest: Path, role: str) -> str | None:
    matches = [name for name in columns if get_bookkeeping_kind(name) in (LABEL_KINDS if role == "label" else (role,))]
    if role != "label":  # label columns may disagree, so an exact name gets no priority
        matches = [name for name in matches if name.lower() == role] or matches
    if len(matches) > 1:
        raise InputError(
            f"{manifest.name} has several {role} columns ({', '.join(matches)}). Choose one with --{role}."
        )
    return next(iter(matches), None)


def _resolve_paths(manifest: Path, raw_paths: list[str]) -> list[Path]:
    """Resolve `raw_paths` relative to `manifest`.

    If all are absolute Windows paths on another operating system, the directory was probably copied here, so common
    leading components are stripped until a file is found.
    """
    paths = [PureWindowsPath(cell) for cell in raw_paths]  # accepts both separators
    if paths and all(map(_is_foreign_windows_path, raw_paths)):
        for depth in range(1, _count_common_directories(paths) + 1):
            if any(
                map(os.path.isfile, resolved_paths := [manifest.parent.joinpath(*path.parts[depth:]) for path in paths])
            ):
                return resolved_paths
    return [_find_existing_form(manifest.parent, path.as_posix()) for path in paths]


def _find_existing_form(directory: Path, relative_path: str) -> Path:
    """Return `relative_path` in the Unicode form that exists in `directory`: macOS decomposes accented letters."""
    if relative_path.isascii():
        return directory / relative_path
    forms = (relative_path, unicodedata.normalize("NFC", relative_path), unicodedata.normalize("NFD", relative_path))
    return directory / next((form for form in forms if os.path.lexists(directory / form)), relative_path)


def _is_foreign_windows_path(raw_path: str) -> bool:
    return os.name != "nt" and bool(PureWindowsPath(raw_path).drive) and not raw_path.startswith("//")


def _count_common_directories(paths: list[PureWindowsPath]) -> int:
    levels = zip(*(path.parent.parts for path in paths if path.anchor), strict=False)
    return len(list(takewhile(lambda directories: len(set(directories)) == 1, levels)))


def _build_sample_names(cells: list[str | None]) -> list[str]:
    """Return the stored name of each path. Results get shared, so absolute paths lose their common directories."""
    paths = [PureWindowsPath(cell or "") for cell in cells]
    common_depth = _count_common_directories(paths)
    return ["/".join(path.parts[max(1, common_depth) if path.anchor else 0 :]) for path in paths]
