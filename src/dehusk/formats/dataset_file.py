"""The dataset file: a JSON header, then each block as raw little-endian values, aligned for memory mapping."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from dehusk.core.arrays import count_words, split_into_batches
from dehusk.core.dataset import Bucket, BucketTokens, Roles, Source, TokenCount
from dehusk.core.errors import InputError
from dehusk.core.table import BITS, Column, Table
from dehusk.formats.table_format import TableFormat, TableWriter
from dehusk.runtime.output import has_file_prefix

MAGIC = b"\x89dehusk\n"
FORMAT_VERSION = 1
BLOCK_ALIGNMENT = 64  # bytes


def write_dataset_file(source: Source, path: Path) -> None:
    """Write `source`, including its roles, notes and bucket tokens, to `path`."""
    table, block_descriptors, offset = source.table, {}, 0
    for name, block in table.blocks.items():
        block_descriptors[name] = {"dtype": block.dtype.newbyteorder("<").str, "shape": block.shape, "offset": offset}
        offset += _align_offset(block.nbytes)
    header = {
        "version": FORMAT_VERSION,
        "synthetic": source.synthetic,
        "skipped": dict(source.skipped),
        "notes": source.notes,
        "tokens": source.tokens,
        "original_names": dict(source.original_names),
        "derived": source.derived,
        "expanded": source.expanded,
        "feature_set": source.feature_set,
        "rows": table.n_rows,
        "roles": asdict(source.roles),
        "blocks": block_descriptors,
        "columns": list(table.columns),
    }
    encoded_header = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(MAGIC + len(encoded_header).to_bytes(8, "little") + encoded_header)
        for block in table.blocks.values():
            file.write(bytes(_align_offset(file.tell()) - file.tell()))
            for batch in split_into_batches(len(block), block.shape[1] * block.itemsize):
                file.write(np.ascontiguousarray(block[batch], block.dtype.newbyteorder("<")).tobytes())


def read_dataset_file(path: Path) -> Source:
    """Return the source stored at `path`, with its blocks validated and memory-mapped read-only."""
    try:
        with path.open("rb") as file:
            file.seek(len(MAGIC))
            header_bytes = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
            header = json.loads(file.read(header_bytes))
            data_offset = _align_offset(file.tell())
        if header["version"] > FORMAT_VERSION:
            raise InputError(
                f"{path.name} has format version {header['version']}; this release reads version {FORMAT_VERSION}. "
                "Upgrade dehusk."
            )
        roles: Any = {key: tuple(value) if type(value) is list else value for key, value in header["roles"].items()}
        return Source(
            path.name,
            _map_table(path, header, data_offset),
            Roles(**roles),
            synthetic=header["synthetic"],
            skipped=header["skipped"],
            notes=tuple(header["notes"]),
            tokens=_parse_bucket_tokens(header["tokens"]),
            original_names=header["original_names"],
            derived=tuple(header["derived"]),
            expanded=tuple(header.get("expanded", ())),
            feature_set=header.get("feature_set"),  # optional; loading detects it if absent
        )
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is a malformed or truncated dataset file ({error}). Recreate it.") from None


def _map_table(path: Path, header: dict[str, Any], data_offset: int) -> Table:
    blocks = {
        name: np.memmap(
            path, _parse_block_dtype(name, block["dtype"]), "r", data_offset + block["offset"], tuple(block["shape"])
        )
        for name, block in header["blocks"].items()
    }
    columns = [
        Column(name, block_name, position, dtype, None if categories is None else tuple(categories), missing)
        for name, block_name, position, dtype, categories, missing in header["columns"]
    ]
    table = Table(columns, blocks, header["rows"])
    _validate_table(table)
    return table


def _parse_block_dtype(block_name: str, declared_dtype: str) -> np.dtype[Any]:
    dtype = np.dtype(declared_dtype)
    if dtype.kind not in "biuf" or (block_name == BITS and declared_dtype != "<u8"):
        raise ValueError(f"block {block_name} has the invalid dtype {declared_dtype}")
    return dtype


def _validate_table(table: Table) -> None:
    """Raise `ValueError` unless every shape, position and code is in range. Compiled loops do not check bounds."""
    for name, block in table.blocks.items():
        if block.shape[1:] != (count_words(table.n_rows) if name == BITS else table.n_rows,):
            raise ValueError(f"block {name} does not have {table.n_rows} rows")
    block_lengths = {name: len(block) for name, block in table.blocks.items()}
    for index, column in enumerate(table.columns):
        is_valid = column.position in range(block_lengths[column.block])
        is_valid &= column.missing is None or column.missing in range(block_lengths[BITS])
        if column.categories is None:
            is_valid &= np.dtype(column.dtype).kind in "biuf"
        elif is_valid:
            codes = table.get_stored_values(index)
            is_valid = -1 <= codes.min() <= codes.max() < len(column.categories)
        if not is_valid:
            raise ValueError(f"column {column.name!r} is inconsistent with its block")


def _parse_bucket_tokens(stored: Any) -> BucketTokens | None:
    if stored is None:
        return None
    buckets = {
        name: Bucket(
            use_count,
            tuple(TokenCount(token, tuple(row_counts), stub_count) for token, row_counts, stub_count in tokens),
        )
        for name, (use_count, tokens) in stored[1].items()
    }
    return BucketTokens(tuple(stored[0]), buckets)


def _align_offset(offset: int) -> int:
    """Round `offset` up to a multiple of BLOCK_ALIGNMENT."""
    return -(-offset // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT


DATASET_FILE_WRITER = TableWriter(
    (".dehusk",), write_dataset_file, is_dehusk_output=lambda path: has_file_prefix(path, MAGIC), stores_roles=True
)
DATASET_FILE = TableFormat(
    matches=lambda request: request.file_header.startswith(MAGIC),
    read=lambda request: read_dataset_file(request.path),
    writer=DATASET_FILE_WRITER,
    has_fixed_columns=True,
)
