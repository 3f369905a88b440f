"""The bytes of a file that contribute to EMBER's histograms, string counts and import buckets."""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from itertools import repeat
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.feature import Feature
from dehusk.features.ember import constants as tables
from dehusk.features.ember.columns import get_ember_column
from dehusk.features.ember.extraction.strings import extract_v3_strings, list_phrases
from dehusk.features.ember.extraction.version3 import resolve_ordinal_name
from dehusk.features.ember.hashing import BlockKind, HashBlock
from dehusk.features.packware.symbols import locate_import
from dehusk.features.protocols import LocatedFeature, Locator
from dehusk.kernels.entropy import WINDOW_STEP, compute_entropy_windows, count_bytes
from dehusk.kernels.histogram_cells import find_ranked_bytes
from dehusk.kernels.string_statistics import copy_strings, find_string_bounds
from dehusk.pe.image import Image

CHUNK_BYTES = 1 << 16
MAX_CANDIDATES = 4096  # per pattern and file
CONTEXT_BYTES = 16  # on each side of a phrase; enough to decide whether it is counted
_HISTOGRAM_TOKENS = ("byte_frequency", "byte_entropy", "high_byte_entropy", "character_frequency")
_PATTERN_KEY_BY_COLUMN = {f"ember3_strings_with_{name}": key for key, (name, _) in tables.PATTERNS.items()}


@lru_cache(1 << 12)
def is_histogram_cell(feature: Feature) -> bool:
    """Return whether `feature` is a cell of the byte, byte-entropy or string character histogram."""
    if feature.token == "character_frequency" and not get_ember_column(feature.name):
        return False  # other tables number the characters in other ways
    return feature.token in _HISTOGRAM_TOKENS and feature.detail.isdecimal() and int(feature.detail) < 256


def is_import_bucket(feature: Feature) -> bool:
    return _get_import_block(feature) is not None


def is_string_count(feature: Feature) -> bool:
    return bool(_get_pattern_keys(feature.name))


def is_ember_locatable(feature: Feature) -> bool:
    return is_histogram_cell(feature) or is_import_bucket(feature) or is_string_count(feature)


class EmberLocator(Locator):
    """Locates the histogram cells, import buckets and string counts among `features`, of any EMBER version."""

    def __init__(self, features: Sequence[Feature], max_hits: int) -> None:
        self._max_hits = max_hits
        self.names = {feature.name for feature in features if is_ember_locatable(feature)}
        self._string_counts = [feature.name for feature in features if is_string_count(feature)]
        # The number of each cell or bucket, by its histogram or block and then by its name.
        self._cells: dict[str, dict[str, int]] = {}
        self._buckets: dict[HashBlock, dict[str, int]] = {}
        for feature in features:
            if block := _get_import_block(feature):
                self._buckets.setdefault(block, {})[feature.name] = int(feature.detail)
            elif is_histogram_cell(feature):
                self._cells.setdefault(feature.token.removeprefix("high_"), {})[feature.name] = int(feature.detail)

    def locate_features(self, image: Image) -> dict[str, LocatedFeature]:
        file_locator = _FileLocator(image, self._max_hits)
        located = {name: file_locator.locate_string_count(name) for name in self._string_counts}
        for histogram, cells in self._cells.items():
            located.update(zip(cells, file_locator.locate_cells(histogram, list(cells.values())), strict=True))
        for block, buckets in self._buckets.items():
            located.update(zip(buckets, file_locator.locate_buckets(block, list(buckets.values())), strict=True))
        return located


class _FileLocator:
    """Locates EMBER features in `image`, with at most `max_hits` ranges for each."""

    def __init__(self, image: Image, max_hits: int) -> None:
        self._image, self._max_hits = image, max_hits

    def locate_string_count(self, name: str) -> LocatedFeature:
        return LocatedFeature(
            [byte_range for key in _get_pattern_keys(name) for byte_range in self._locate_phrases(key)]
        )

    def locate_buckets(self, block: HashBlock, numbers: Sequence[int]) -> Iterator[LocatedFeature]:
        ranges_by_name = dict(self._iterate_imports(block))
        buckets, signs = block.hash_tokens(list(ranges_by_name))
        ranges, values = (
            {number: list[tuple[int, int]]() for number in numbers},
            np.bincount(buckets, signs, block.width),
        )
        for bucket, byte_range in zip(buckets.tolist(), ranges_by_name.values(), strict=True):
            if bucket in ranges:
                ranges[bucket].append(byte_range)
        return (LocatedFeature(self._sample_ranges(ranges[number]), float(values[number])) for number in numbers)

    def locate_cells(self, histogram: str, numbers: Sequence[int]) -> Iterator[LocatedFeature]:
        """Sample the bytes of each of the cells `numbers` of `histogram`, which is a feature's token."""
        data = self._strings.text if histogram == "character_frequency" else self._image.data
        if histogram == "byte_entropy":
            windows = compute_entropy_windows(data)
            bins, counts, totals, step, shift = *windows, windows.build_histogram(), WINDOW_STEP, 4
        else:
            counts = _count_bytes_by_chunk(data)
            bins, totals, step, shift = np.zeros(len(counts), np.int64), counts.sum(axis=0), CHUNK_BYTES, 0
        cell_totals, indices = totals[numbers, None], np.arange(self._max_hits)
        hit_counts = np.minimum(cell_totals, self._max_hits)
        offsets = np.where(indices < hit_counts, _compute_rank(indices, np.maximum(hit_counts, 1), cell_totals), -1)
        cells = np.array([divmod(number, counts.shape[1]) for number in numbers])
        find_ranked_bytes(np.frombuffer(data, np.uint8), counts, bins, step, shift, cells, offsets)
        total = int(totals.sum())
        if histogram == "character_frequency" and data:
            offsets, total = self._strings.map_to_file(offsets), total - len(self._strings.file_starts)
        return (
            LocatedFeature(list(zip(line[:count], repeat(1), strict=False)), count / max(1, total))
            for line, count in zip(offsets.tolist(), cell_totals.ravel().tolist(), strict=True)
        )

    def _locate_phrases(self, key: str) -> list[tuple[int, int]]:
        """Find candidates by text search, and keep those that the extractor counts for the pattern `key`."""
        candidates: list[tuple[int, int]] = []
        for phrase in list_phrases(key):
            haystack = self._lowered if phrase.ignore_case else self._strings.text
            text, start = (phrase.text.lower() if phrase.ignore_case else phrase.text).encode(), 0
            while len(candidates) < MAX_CANDIDATES and (start := haystack.find(text, start)) >= 0:
                candidates.append((start, len(text)))
                start += len(text)

        def is_counted(start: int, length: int) -> bool:
            before = self._strings.text[max(0, start - CONTEXT_BYTES) : start].rpartition(b"\0")[2]
            rest = self._strings.text[start : start + length + CONTEXT_BYTES].partition(b"\0")[0]
            return key in _find_pattern_keys(before + rest)

        return [
            (int(self._strings.map_to_file(np.array(start))), length)
            for start, length in self._sample_ranges(candidates)
            if is_counted(start, length)
        ]

    def _iterate_imports(self, block: HashBlock) -> Iterator[tuple[str, tuple[int, int]]]:
        """Yield each token of `block` with its range. A signed block is version 2's, which resolves no ordinal."""
        image = self._image
        if block.kind is BlockKind.LIBRARIES:
            yield from ((library.name.lower(), (library.name_offset, len(library.name))) for library in image.libraries)
            return
        for library in image.libraries:
            is_truncated = block.signed and not library.has_lookup_table  # as in `extraction.version2`
            for entry in library.imports[:1] if is_truncated else library.imports:
                name = entry.name
                if entry.ordinal is not None:
                    name = f"ordinal{entry.ordinal}" if block.signed else resolve_ordinal_name(entry.dll, entry.ordinal)
                yield f"{entry.dll.lower()}:{name}", locate_import(image, entry)

    def _sample_ranges(self, ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
        count = min(len(ranges), self._max_hits)
        return [ranges[_compute_rank(index, count, len(ranges))] for index in range(count)]

    @cached_property
    def _strings(self) -> StringIndex:
        return index_strings(self._image.data)

    @cached_property
    def _lowered(self) -> bytes:
        return self._strings.text.lower()


class StringIndex(NamedTuple):
    """A file's strings without the bytes between them, which are most of a large file."""

    text: bytes  # each string is followed by one zero byte
    text_starts: Array  # (strings,) offsets into `text`
    file_starts: Array  # (strings,) offsets into the file

    def map_to_file(self, offsets: Array) -> Array:
        """Convert `offsets` into `text` to file offsets."""
        indices = self.text_starts.searchsorted(offsets.astype(self.text_starts.dtype), "right") - 1
        return np.asarray(offsets - self.text_starts[indices] + self.file_starts[indices])


def index_strings(data: bytes) -> StringIndex:
    """Find the strings of `data` that EMBER counts."""
    bounds = find_string_bounds(data)
    sizes = bounds[:, 1] - bounds[:, 0] + np.uint32(1)
    text = np.zeros(int(sizes.sum()), np.uint8)
    copy_strings(np.frombuffer(data, np.uint8), bounds, text)
    return StringIndex(text.tobytes(), sizes.cumsum(dtype=np.uint32) - sizes, bounds[:, 0])


def _compute_rank[T: (int, Array)](index: T, count: T, total: T) -> T:
    """Return the rank of item `index` of a sample of `count` that is evenly spaced over `total` items."""
    return (2 * index + 1) * total // (2 * count)


@lru_cache(1 << 12)
def _find_pattern_keys(text: bytes) -> frozenset[str]:
    return frozenset(extract_v3_strings(text)["string_counts"])


def _count_bytes_by_chunk(data: bytes) -> Array:
    """Return (chunks, 256) int32 counts. There is at least one chunk."""
    values = np.frombuffer(data, np.uint8)
    return np.array(
        [count_bytes(values[start : start + CHUNK_BYTES]) for start in range(0, len(data) + 1, CHUNK_BYTES)], np.int32
    )


@lru_cache(1 << 12)
def _get_import_block(feature: Feature) -> HashBlock | None:
    block = column.block if (column := get_ember_column(feature.name)) else None
    return block if block and block.kind in (BlockKind.FUNCTIONS, BlockKind.LIBRARIES) else None


@cache
def _get_pattern_keys(name: str) -> tuple[str, ...]:
    """Return the pattern keys that the column `name` counts; empty for a shape such as an IP address."""
    if name == "ember2_strings_urls":
        return "http://", "https://"
    return (
        (_PATTERN_KEY_BY_COLUMN[name],)
        if name in _PATTERN_KEY_BY_COLUMN and list_phrases(_PATTERN_KEY_BY_COLUMN[name])
        else ()
    )
