"""EMBER's vector files: `X_*.dat` holds headerless float32 rows, which are memory-mapped, and `y_*.dat` the labels."""

import re
from pathlib import Path

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN, Source
from dehusk.core.errors import InputError
from dehusk.core.table import Column, Table
from dehusk.features.ember.columns import WIDTHS, list_column_names
from dehusk.formats.ember.lines import parse_subset_name
from dehusk.formats.ember.metadata import format_packing_note, iter_unlabelled_notes, mask_unknown, scan_vectors
from dehusk.formats.extra_columns import add_columns

# numpy's alias of float32. No builder uses this block name, so adding a column never copies the mapped vectors.
MAPPED_BLOCK = "single"
_VECTOR_FILE_PATTERN = re.compile(r"X([_.-].*)?\.dat", re.IGNORECASE)
_SUBSET_PRIORITY = ("test", "train", "challenge", None)  # test first: a supplied model was not trained on it


def find_vector_files(path: Path) -> list[Path]:
    """Return the `X*.dat` files at `path`, a file or a directory, with the test subset first."""
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    vector_files = [file for file in candidates if _VECTOR_FILE_PATTERN.fullmatch(file.name) and file.is_file()]
    return sorted(vector_files, key=lambda file: _SUBSET_PRIORITY.index(parse_subset_name(file.name)))


def read_vectors(path: Path) -> Source:
    """Map the vector file at `path`, with the labels of the matching `y*.dat` if that exists.

    Trailing all-zero rows are dropped. Other all-zero rows and non-PE rows are kept as unlabelled.
    """
    label_path = next(filter(Path.is_file, (path.with_name(letter + path.name[1:]) for letter in "yY")), None)
    try:
        version = _detect_version(path, label_path)
        vectors = np.asarray(np.memmap(path, np.float32, "r")).reshape(-1, WIDTHS[version])
        labels = _read_labels(label_path) if label_path else np.full(len(vectors), UNKNOWN, np.int8)
    except OSError as error:
        raise InputError(f"Cannot read {path.name} or its labels: {error.strerror}.") from error
    notes = [f"{path.name} was read in place as EMBER version {version} vectors."]
    if not label_path:
        notes.append(f"Its directory has no y{path.name[1:]}.")

    metadata = scan_vectors(vectors.__getitem__, len(vectors), version)
    if (metadata.is_all_zero | metadata.is_non_pe).all():
        raise InputError(f"{path.name} holds no PE file: every row is all zeros or of another file type.")
    row_count = int(np.flatnonzero(~metadata.is_all_zero)[-1]) + 1
    if dropped_count := len(vectors) - row_count:
        notes.append(
            f"The last {dropped_count:,} rows are all zeros, as an interrupted run leaves them, and were excluded."
        )
    metadata, labels = metadata.truncate_rows(row_count), labels[:row_count]
    for is_invalid, problem in (
        (metadata.is_all_zero, "among the others are all zeros"),
        (metadata.is_non_pe, "are not of PE files"),
    ):
        if is_invalid.any():
            labels[is_invalid] = UNKNOWN
            notes.append(f"{is_invalid.sum():,} rows {problem}. They were kept, and count as unlabelled.")
    notes += iter_unlabelled_notes(labels)
    notes += [*metadata.iter_notes(version), format_packing_note(metadata.packed, "vector")]

    columns = [Column(name, MAPPED_BLOCK, index, "float32") for index, name in enumerate(list_column_names(version))]
    table = Table(columns, {MAPPED_BLOCK: vectors[:row_count].T}, row_count)
    label_column, inferred = {"label": mask_unknown(labels)} if label_path else {}, metadata.build_columns()
    return Source(path.name, add_columns(table, label_column | inferred), notes=tuple(notes), derived=tuple(inferred))


def _detect_version(path: Path, label_path: Path | None) -> int:
    """Return the EMBER version whose row size divides the file size and whose row count equals the label count."""
    size = path.stat().st_size
    row_counts = {version: size // (4 * width) for version, width in WIDTHS.items() if size and not size % (4 * width)}
    if not row_counts:
        raise InputError(
            f"{path.name} has {size:,} bytes, which is not a positive multiple of a float32 row of 2,351, 2,381 or "
            "2,568 columns. It is truncated, or not an EMBER file."
        )
    shapes = " or ".join(f"{count:,} rows of EMBER version {version}" for version, count in row_counts.items())
    if label_path is None:
        if len(row_counts) > 1:
            raise InputError(
                f"{path.name} may be {shapes}. Put y{path.name[1:]} in its directory, so that the label count "
                "identifies the version."
            )
        return next(iter(row_counts))
    label_count = label_path.stat().st_size / 4
    for version, row_count in row_counts.items():
        if row_count == label_count:
            return version
    is_matrix = label_count and any(label_count % row_count == 0 for row_count in row_counts.values())
    hint = "It may be a matrix of tags; vectorise for the binary label." if is_matrix else "The counts must be equal."
    raise InputError(f"{path.name} holds {shapes}, but {label_path.name} holds {label_count:,.0f} values. {hint}")


def _read_labels(path: Path) -> Array:
    """Return (rows,) int8 labels.

    Version 3 writes int32 and earlier versions float32. Only 0 has the same encoding in both, so the values
    identify the type.
    """
    raw_values = np.fromfile(path, np.int32)
    for values in (raw_values, raw_values.view(np.float32)):
        if ((values == 0) | (np.abs(values) == 1)).all():
            return values.astype(np.int8)
    raise InputError(
        f"{path.name} holds values other than 0, 1 and -1, whether read as int32 or float32. "
        "They may be families; vectorise for the benign or malicious label."
    )
