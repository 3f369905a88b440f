"""Selection of the rows that an audit may use and train on."""

import codecs
import re
from itertools import chain
from pathlib import Path

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN, Dataset
from dehusk.core.errors import InputError
from dehusk.features.bookkeeping import get_bookkeeping_kind
from dehusk.formats.text_encoding import open_as_utf8

DIGEST_PATTERN = re.compile(rb"\b(?:[0-9a-f]{64}|[0-9a-f]{40}|[0-9a-f]{32})\b")
ROW_LIST_HEADER = "# dehusk: row numbers, from 0, of a table with this many rows: "


def select_usable_rows(dataset: Dataset, exclude: Path | None) -> Array:
    """Return the indices of all rows except those in the same group as a row whose hash is in the file `exclude`.

    For a table without hashes, `exclude` may instead be the output of `serialise_row_list`.
    """
    if exclude is None:
        return np.arange(len(dataset))
    try:
        with exclude.open("rb") as file, open_as_utf8(file) as stream:
            first_line = stream.readline().removeprefix(codecs.BOM_UTF8)
            if first_line.startswith(header := ROW_LIST_HEADER.encode()):
                return _apply_row_list(dataset, (first_line.removeprefix(header) + stream.read()).split(), exclude.name)
            lines = chain([first_line], stream)
            excluded_digests = {digest.decode() for line in lines for digest in DIGEST_PATTERN.findall(line.lower())}
    except OSError as error:
        raise InputError(f"Cannot read {exclude}: {error.strerror}.") from None
    except UnicodeError as error:
        raise InputError(f"Cannot read {exclude.name} as a list of hashes: {error}.") from None
    if not excluded_digests:
        raise InputError(f"{exclude.name} contains no SHA-256, SHA-1 or MD5 hashes as plain text.")
    excluded, digest_lengths = np.zeros(len(dataset), bool), set()
    for name in find_columns_of_kind(dataset, "hash"):
        values, codes = dataset.table.factorize_column(dataset.table.column_index[name])
        excluded |= np.array([*(value.lower() in excluded_digests for value in values), False])[codes]
        digest_lengths |= set(map(len, values))
    if not digest_lengths & set(map(len, excluded_digests)):
        raise InputError(f"{dataset.source.name} has no column with the kind of hash that {exclude.name} lists.")
    rows = np.flatnonzero(~np.isin(dataset.groups, dataset.groups[excluded]))
    if not len(rows):
        raise InputError(f"{exclude.name} excludes every row.")
    return rows


def serialise_row_list(dataset: Dataset, rows: Array) -> bytes:
    """Return the content of an exclusion file for the row indices `rows`, which `select_usable_rows` reads."""
    return (ROW_LIST_HEADER + "".join(f"{number}\n" for number in (len(dataset), *rows.tolist()))).encode()


def _apply_row_list(dataset: Dataset, tokens: list[bytes], name: str) -> Array:
    if not tokens or not all(token.isdigit() and len(token) < 16 for token in tokens):
        raise InputError(f"{name} is a list of row numbers, but also contains other text.")
    row_count, *excluded = map(int, tokens)
    if row_count != len(dataset):
        raise InputError(
            f"{name} lists rows of a table of {row_count:,}, and {dataset.source.name} has {len(dataset):,}. "
            "Supply the same data and options as when it was written."
        )
    if not len(rows := np.setdiff1d(np.arange(row_count), excluded)):
        raise InputError(f"{name} excludes every row.")
    return rows


def select_trainable_rows(dataset: Dataset, rows: Array) -> Array:
    """Return the labelled subset of `rows`. Raise InputError unless there are input columns and both classes."""
    if dataset.roles.label is None:
        raise InputError(
            f"{dataset.source.name} has no label column, such as 'label', 'class', 'malicious' or 'legitimate'. "
            "Name it with --label; or supply a trained --model, which needs no labels."
        )
    if not len(dataset.inputs):
        raise InputError(
            "No column is left to learn from: "
            + " ".join(f"{name!r}: {reason}" for name, reason in list(dataset.left_out.items())[:6])
        )
    rows = rows[dataset.labels[rows] != UNKNOWN]
    if len(classes := np.unique(dataset.labels[rows])) < 2:
        detail = (
            "no row is labelled" if not len(classes) else f"every labelled row is {('benign', 'malicious')[classes[0]]}"
        )
        raise InputError(
            f"Training needs both classes, and there is at most one class in {dataset.roles.label!r}: {detail}. "
            "To audit one class, supply a trained --model."
        )
    return rows


def find_columns_of_kind(dataset: Dataset, kind: str) -> list[str]:
    """Return the names of the non-input columns whose bookkeeping kind is `kind`, such as "hash" or "date"."""
    return [name for name in dataset.left_out if get_bookkeeping_kind(name) == kind]
