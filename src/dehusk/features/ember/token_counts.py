"""Counts of the names hashed into each bucket, in memory that is independent of the row count."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dehusk.core.arrays import Array
from dehusk.core.dataset import Bucket, BucketTokens, TokenCount
from dehusk.core.taxonomy import CATEGORIES
from dehusk.features.ember.batch import BlockTokens
from dehusk.features.ember.columns import get_columns, get_hash_blocks
from dehusk.features.ember.hashing import HashBlock
from dehusk.features.ember.packing import has_stub_imports
from dehusk.features.ember.vectors import VectorBatch

MAX_LISTED_TOKENS = 16  # per bucket, in the result
MAX_TRACKED_TOKENS = 1 << 16  # per block, while counting; an evicted token restarts from 0
MAX_TOKEN_LENGTH = 200
_UNPACKED = [CATEGORIES.index("UB"), CATEGORIES.index("UM")]
_STRATUM_COUNT = 2 * len(CATEGORIES)  # each category without, then with, an unpacking stub's import table


class TokenCounter:
    """Counts, by row category, the rows that contain each hashed token."""

    def __init__(self, version: int) -> None:
        self._version = version
        self._row_counts = np.zeros(len(CATEGORIES), np.int64)
        self._block_counters = {block: _BlockCounter(block) for block in get_hash_blocks(version).values()}

    def add_batch(self, vectors: VectorBatch, categories: Array) -> None:
        """Count the tokens of `vectors`. `categories` is (rows,) indices into CATEGORIES."""
        is_stub = has_stub_imports(vectors.values, self._version) & ~np.isin(categories, _UNPACKED)
        self._row_counts += np.bincount(categories, minlength=len(CATEGORIES))
        for occurrences in vectors.block_tokens:
            self._block_counters[occurrences.block].add_occurrences(occurrences, categories + len(CATEGORIES) * is_stub)

    def build_bucket_tokens(self) -> BucketTokens:
        """Return the most common tokens of each non-empty bucket, by column name."""
        columns = get_columns(self._version)
        buckets = {
            columns[block.start + number].name: bucket
            for block, counter in self._block_counters.items()
            for number, bucket in counter.build_buckets().items()
        }
        return BucketTokens(tuple(self._row_counts.tolist()), buckets)


class _TokenCounts(NamedTuple):
    tokens: pa.Array
    buckets: Array  # (tokens,)
    rows: Array  # (tokens, _STRATUM_COUNT) int32


class _BlockCounter:
    def __init__(self, block: HashBlock) -> None:
        self._width = block.width
        self._occurrence_counts = np.zeros(block.width, np.int64)
        self._parts: list[_TokenCounts] = []
        self._pending_size = 0

    def add_occurrences(self, occurrences: BlockTokens, strata: Array) -> None:
        token_count = len(occurrences.tokens)
        if not len(occurrences.rows):
            return
        pairs = np.sort(occurrences.rows * token_count + occurrences.codes)
        rows, codes = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], token_count)  # a row counts once for a token
        counts = np.bincount(codes * _STRATUM_COUNT + strata[rows], minlength=token_count * _STRATUM_COUNT).reshape(
            -1, _STRATUM_COUNT
        )
        self._occurrence_counts += np.bincount(occurrences.buckets[codes], minlength=self._width)
        tokens = pc.utf8_slice_codeunits(occurrences.tokens, 0, MAX_TOKEN_LENGTH)
        self._parts.append(_TokenCounts(tokens, occurrences.buckets, counts.astype(np.int32)))
        self._pending_size += token_count + 256  # 256 is the fixed overhead of a part
        if self._pending_size > 2 * MAX_TRACKED_TOKENS:
            self._parts, self._pending_size = [self._merge_most_common(MAX_TRACKED_TOKENS // self._width)], 0

    def build_buckets(self) -> dict[int, Bucket]:
        if not self._parts:
            return {}
        tokens, buckets, rows = self._merge_most_common(MAX_LISTED_TOKENS)
        outside_stubs, in_stubs = np.split(rows, 2, axis=1)
        listed: dict[int, list[TokenCount]] = {}
        for token, bucket, counts, stubs in zip(
            tokens.to_pylist(),
            buckets.tolist(),
            (outside_stubs + in_stubs).tolist(),
            in_stubs.sum(axis=1).tolist(),
            strict=True,
        ):
            listed.setdefault(bucket, []).append(TokenCount(token, tuple(counts), stubs))
        return {
            bucket: Bucket(int(self._occurrence_counts[bucket]), tuple(counts)) for bucket, counts in listed.items()
        }

    def _merge_most_common(self, limit: int) -> _TokenCounts:
        """Merge the parts, keeping at most `limit` tokens per bucket, most common first."""
        texts, buckets, counts = zip(*self._parts, strict=True)
        encoded = pa.concat_arrays(texts).dictionary_encode()
        keys = encoded.indices.to_numpy().astype(np.int64) * self._width + np.concatenate(buckets)
        distinct, inverse = np.unique(keys, return_inverse=True)
        codes, token_buckets = np.divmod(distinct, self._width)
        rows = np.array([np.bincount(inverse, stratum) for stratum in np.concatenate(counts).T], np.int32).T
        totals = rows.sum(axis=1)
        order = np.lexsort((-totals, token_buckets))
        ranks = np.arange(len(order)) - np.searchsorted(token_buckets[order], token_buckets[order])
        selected = order[(ranks < limit) & (totals[order] > 0)]
        return _TokenCounts(encoded.dictionary.take(codes[selected]), token_buckets[selected], rows[selected])
