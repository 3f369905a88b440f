"""Assign EMBER's column names to anonymous columns whose count equals an EMBER vector's width."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from dehusk.core.dataset import Source
from dehusk.core.table import Table
from dehusk.features.bookkeeping import get_bookkeeping_kind
from dehusk.features.ember.columns import WIDTHS, get_version_by_width, list_column_names
from dehusk.formats.ember.metadata import format_packing_note, scan_vectors
from dehusk.formats.extra_columns import add_columns

_ANONYMOUS_NAME_PATTERN = re.compile(
    r"((?:[fvxc]|col(?:umn)?|feat(?:ure)?s?|var|ember)?[_ .-]?)(\d{1,4})", re.IGNORECASE | re.ASCII
)


def assign_ember_names(source: Source) -> Source:
    """Return `source` with its anonymous EMBER columns renamed, or unchanged if it has none.

    Packing and signing columns are inferred from the vectors, unless the table already has them.
    """
    table = source.table
    if (match := _find_anonymous_columns(table)) is None:
        return source
    version, indices = match
    names = list_column_names(version)
    if not table.column_index.keys().isdisjoint(names):
        return source
    original_names = {name: table.columns[index].name for name, index in zip(names, indices, strict=True)}
    columns = list(table.columns)
    for name, index in zip(names, indices, strict=True):
        columns[index] = columns[index]._replace(name=name)
    metadata = scan_vectors(
        lambda rows: table.read_numbers(indices, np.arange(rows.start, rows.stop)).T, table.n_rows, version
    )
    notes = [
        f"The {len(names):,} columns {original_names[names[0]]} to {original_names[names[-1]]} are as many as EMBER "
        f"version {version} has, and were given its names.",
        *metadata.iter_notes(version),
    ]
    for is_invalid, problem in (
        (metadata.is_all_zero, "are all zeros, as an interrupted run leaves them"),
        (metadata.is_non_pe, "are not PE"),
    ):
        if is_invalid.any():
            notes.append(
                f"{is_invalid.sum():,} rows {problem}. They were kept, with their labels; consider removing them."
            )

    inferred = {name: values for name, values in metadata.build_columns().items() if name not in table.column_index}
    if _has_packing_label(table, set(indices)):
        inferred = {name: values for name, values in inferred.items() if not name.startswith("packed")}
    elif "packed" in inferred:
        notes.append(format_packing_note(metadata.packed, "vector"))
    return replace(
        source,
        table=add_columns(Table(columns, table.blocks, table.n_rows), inferred),
        notes=(*source.notes, *notes),
        original_names=original_names,
        derived=(*source.derived, *inferred),
    )


def _find_anonymous_columns(table: Table) -> tuple[int, list[int]] | None:
    """Return the EMBER version and the column indices in vector order, or None if no version matches.

    The columns must share a prefix and be numbered consecutively from 0 or 1.
    """
    if len(table.columns) < min(WIDTHS.values()):
        return None
    columns_by_prefix: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for index, column in enumerate(table.columns):
        if match := _ANONYMOUS_NAME_PATTERN.fullmatch(column.name.strip()):
            columns_by_prefix[match[1]].append((int(match[2]), index))
    if not columns_by_prefix:
        return None
    numbered_columns = max(columns_by_prefix.values(), key=len)
    numbered_columns.sort()
    version, numbers = get_version_by_width(len(numbered_columns)), [number for number, _ in numbered_columns]
    if version is None or numbers[0] > 1 or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        return None
    return version, [index for _, index in numbered_columns]


def _has_packing_label(table: Table, feature_indices: set[int]) -> bool:
    other_names = {column.name for index, column in enumerate(table.columns) if index not in feature_indices}
    # In a table with EMBER2024's keys, `packer` is an antivirus tag that benign files never have.
    if other_names & {"detection_ratio", "file_property", "family_confidence"}:
        other_names.discard("packer")
    return any(get_bookkeeping_kind(name) == "packed" for name in other_names)
