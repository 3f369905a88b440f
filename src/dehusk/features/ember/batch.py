"""Batched vectorisation: values and tokens accumulate row by row, and all rows are hashed at once.

The long lists of a record stay as raw JSON until the whole batch is decoded.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from struct import Struct
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from dehusk.core.arrays import Array
from dehusk.features.ember import columns
from dehusk.features.ember.hashing import BlockKind, HashBlock
from dehusk.kernels.json_lists import MAX_DIGITS, UNPARSED, parse_count_lists, parse_string_lists


class BlockTokens(NamedTuple):
    """The tokens hashed into one block: the distinct tokens with their buckets, and each occurrence."""

    block: HashBlock
    tokens: pa.Array
    buckets: Array  # (tokens,)
    rows: Array  # (occurrences,)
    codes: Array  # (occurrences,) index into `tokens`


class _TokenBuffer:
    def __init__(self) -> None:
        self.text = bytearray()
        self.lengths, self.row_token_counts, self.weights = [0], array("q"), array("d")


class VectorBuilder:
    """Accumulates rows without retaining their objects, so that the next record reuses the same cached memory.

    Every row must supply the same column ranges and the same blocks.
    """

    def __init__(self, version: int) -> None:
        self.row_count, self._version = 0, version
        self._ranges: dict[str, bytearray] = defaultdict(bytearray)
        self._tokens: dict[BlockKind, _TokenBuffer] = defaultdict(_TokenBuffer)
        self._cell_columns, self._cell_values, self._cell_offsets = list[int](), list[float](), [0]

    def put_values(self, first_column: str, values: Sequence[float]) -> None:
        """Store `values` in consecutive columns from `first_column`, a key of `get_column_indices`."""
        self._ranges[first_column] += _get_double_packer(len(values))(*values)

    def set_cells(self, cells: dict[int, float]) -> None:
        """Store `cells`, which maps a column index to its value."""
        self._cell_columns += cells
        self._cell_values += cells.values()

    def add_tokens(self, kind: BlockKind, tokens: Sequence[str], weights: list[float] | None = None) -> None:
        """Add the current row's `tokens` to the block `kind`, each with its weight or else 1."""
        buffer, text = self._tokens[kind], "".join(tokens)
        buffer.text += text.encode()
        buffer.lengths += map(len, tokens if text.isascii() else map(str.encode, tokens))
        buffer.row_token_counts.append(len(tokens))
        if weights:
            buffer.weights.fromlist(weights)

    def end_row(self) -> None:
        self._cell_offsets.append(len(self._cell_columns))
        self.row_count += 1

    def build_vectors(
        self, hash_transform: dict[BlockKind, Callable[[pa.Array], pa.Array]]
    ) -> tuple[Array, list[BlockTokens]]:
        """Return the (rows, columns) float32 vectors and the tokens of each block.

        `hash_transform` maps a block to a function that gives the hashed part of each token, where that is not the
        whole.
        """
        values = np.zeros((self.row_count, columns.WIDTHS[self._version]), np.float32)
        column_indices, blocks, rows = (
            columns.get_column_indices(self._version),
            columns.get_hash_blocks(self._version),
            np.arange(self.row_count),
        )
        for first_column, packed_values in self._ranges.items():
            matrix = np.frombuffer(packed_values).reshape(self.row_count, -1)
            values[:, column_indices[first_column] : column_indices[first_column] + matrix.shape[1]] = matrix
        values[rows.repeat(np.diff(self._cell_offsets)), np.array(self._cell_columns, np.int64)] = self._cell_values
        block_tokens = []
        for kind, buffer in self._tokens.items():
            token_rows, offsets = rows.repeat(buffer.row_token_counts), np.cumsum(np.fromiter(buffer.lengths, np.int64))
            tokens = pa.LargeStringArray.from_buffers(len(token_rows), pa.py_buffer(offsets), pa.py_buffer(buffer.text))
            weights = np.asarray(buffer.weights) if buffer.weights else None
            block_tokens.append(
                fill_hash_block(values, blocks[kind], token_rows, tokens, weights, hash_transform.get(kind))
            )
        return values, block_tokens


@cache
def _get_double_packer(count: int) -> Callable[..., bytes]:
    return Struct(f"{count}d").pack


def fill_hash_block(
    values: Array,
    block: HashBlock,
    rows: Array,
    tokens: pa.Array,
    weights: Array | None = None,
    hash_transform: Callable[[pa.Array], pa.Array] | None = None,
) -> BlockTokens:
    """Hash `tokens` into `block` of `values` (rows, columns), in place, and return the occurrences.

    `rows`, `tokens` and `weights` have one element per occurrence. Each distinct token is hashed once. Weights are
    summed in float64, as in scikit-learn's FeatureHasher.
    """
    encoded = tokens.dictionary_encode()
    codes, distinct = encoded.indices.to_numpy(), encoded.dictionary
    buckets, signs = block.hash_tokens(hash_transform(distinct) if hash_transform else distinct)
    if weights is not None:
        increments = signs[codes] * weights
        sums = np.bincount(rows * block.width + buckets[codes], increments, len(values) * block.width)
        values[:, block.columns] = sums.reshape(-1, block.width)
    else:  # float32 counts exactly, and most cells of these wide blocks stay empty
        increments = signs.astype(np.float32)[codes]
        np.add.at(values.reshape(-1), rows * values.shape[1] + block.start + buckets[codes], increments)
    return BlockTokens(block, distinct, buckets, rows[increments != 0], codes[increments != 0])


class InvalidListError(Exception):
    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def decode_count_lists(key: str, lists: Sequence[msgspec.Raw], width: int) -> Array:
    """Decode JSON `lists` of `width` counts to a (lists, width) float64 array. `key` names them in errors."""
    counts, (text, ends), row = np.empty((len(lists), width)), _concatenate_lists(lists), 0
    while (row := row + parse_count_lists(text[ends[row - 1] if row else 0 :], counts[row:])) < len(counts):
        # For a file without strings, the reference writes 0.0.
        kind = Annotated[list[float], msgspec.Meta(min_length=width, max_length=width)]
        counts[row] = _decode_list(lists[row], kind, InvalidListError(row, f"its {key} is not {width} numbers"))
        if np.abs(counts[row]).max() > 10**MAX_DIGITS:
            raise InvalidListError(row, f"its {key} holds a count too large to be one")
        row += 1
    return counts


def decode_name_lists(key: str, lists: Sequence[msgspec.Raw], rows: Array) -> tuple[Array, pa.Array]:
    """Decode JSON `lists` of strings to the list index of each name, and the names, in unspecified order.

    `rows` (lists,) and `key` identify an invalid list in the error.
    """
    data, offsets, counts = parse_string_lists(*_concatenate_lists(lists))
    list_indices = [np.arange(len(lists)).repeat(np.maximum(counts, 0))]
    names = [pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))]
    for list_index in np.flatnonzero(counts == UNPARSED).tolist():
        decoded = _decode_list(
            lists[list_index], list[str], InvalidListError(rows[list_index], f"its {key} are not all names")
        )
        list_indices.append(np.full(len(decoded), list_index))
        names.append(pa.array(decoded, pa.large_string()))
    return np.concatenate(list_indices), pa.concat_arrays(names) if len(names) > 1 else names[0]


def _concatenate_lists(lists: Sequence[msgspec.Raw]) -> tuple[Array, Array]:
    """Return the concatenated bytes and the end offset of each list."""
    return np.frombuffer(b"".join(lists), np.uint8), np.cumsum(np.fromiter(map(len, lists), np.int64, len(lists)))


def _decode_list(text: msgspec.Raw, kind: Any, error: InvalidListError) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError, UnicodeError:
        raise error from None
