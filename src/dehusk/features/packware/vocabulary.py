"""Vocabulary selection by document frequency, in two passes and bounded memory, as in KiloGrams.

The first pass counts hash buckets. The second counts exactly the sequences in a selection of the frequent buckets.
The result is independent of the files' labels, names and order.
"""

import hashlib
import json
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array, sort_unique, split_into_batches
from dehusk.core.feature import Family
from dehusk.core.sample import Sample
from dehusk.features.names import parse_feature
from dehusk.features.packware import symbols as tokens
from dehusk.features.packware.fields import list_field_names
from dehusk.features.packware.sequence_counts import COUNT, END, FILE, START, SequenceCounts, list_distinct_sequences
from dehusk.features.packware.sequences import SEQUENCE_FAMILIES
from dehusk.features.version import get_extractor_version
from dehusk.kernels.ngrams import KeyPrefilter
from dehusk.pe.disassembly import sweep_image
from dehusk.pe.files import read_file
from dehusk.pe.image import Image, MalformedFileError
from dehusk.runtime.cache import Cache
from dehusk.runtime.isolation import Failure, Mapper, map_isolated
from dehusk.runtime.progress import track_progress

MAX_FILES = 2000
MIN_SEQUENCE_FREQUENCY, MIN_SYMBOL_FREQUENCY = 0.01, 0.002  # as shares of the files
MIN_FILES_TO_DROP_CONSTANTS = 10  # with fewer files, features present in every file are selected too
CANDIDATES_PER_COLUMN = 3
MAX_COUNTED_NAMES = 300_000  # per family
COMPRESSED_ENTROPY, STUB_BYTES = 7.2, 1024
BUCKET_SHIFT = 27  # buckets avoid the top 12 bits of a key, by which large files are sampled

WIDTHS = {Family.DLL: 4305, Family.IMPORT: 19_168, Family.NGRAM: 13_000, Family.OPCODE: 2500, Family.STRING: 16_900}
_SYMBOL_FAMILIES = {Family.DLL: ("", tokens.iterate_dlls), Family.IMPORT: ("imp_", tokens.iterate_imports)}


class _HashSettings(NamedTuple):
    bits: int
    whole_file_bytes: int  # a larger file contributes only a sample of its keys to the first pass


_HASH_SETTINGS = {
    Family.NGRAM: _HashSettings(25, 1 << 17),
    Family.OPCODE: _HashSettings(23, 1 << 20),
    Family.STRING: _HashSettings(23, 1 << 22),
}


def select_vocabulary(
    samples: Sequence[Sample], *, workers: int | None = None, mapper: Mapper = map_isolated
) -> list[str]:
    """Return the packware column names selected by their frequency in `samples`.

    Only the MAX_FILES distinct PE files with the lowest SHA-256 are counted. `mapper` runs the per-file work on up to
    `workers` processes. The result is cached by those hashes, unless a timeout or crash left a file uncounted.
    """
    is_complete = True

    def drop_failures[T, R](outcomes: Iterator[tuple[T, R | Failure]]) -> Iterator[tuple[T, R]]:
        nonlocal is_complete
        for item, outcome in outcomes:
            if not isinstance(outcome, Failure):
                yield item, outcome
            elif outcome.is_transient:
                is_complete = False

    def map_images[R](function: Callable[[Image], R], paths: list[Path], description: str) -> Iterator[tuple[Path, R]]:
        outcomes = mapper(partial(_apply_to_image, function), paths, workers=workers)
        return track_progress(islice(drop_failures(outcomes), MAX_FILES), description, min(len(paths), MAX_FILES))

    paths_by_hash = dict(sorted(_hash_samples(samples)))
    cache, key = Cache("vocabularies"), " ".join([get_extractor_version(), *paths_by_hash])
    if (cached := cache.get(key)) is not None:
        return json.loads(cached)

    bucket_counts, counted_paths = BucketCounts(), []
    for path, occupied_buckets in map_images(find_occupied_buckets, list(paths_by_hash.values()), "Counting n-grams"):
        bucket_counts.add_file(occupied_buckets)
        counted_paths.append(path)
    prefilters, name_counts, paths = bucket_counts.create_prefilters(), NameCounts(), []
    del bucket_counts
    for path, candidates in map_images(partial(find_candidates, prefilters), counted_paths, "Choosing columns"):
        name_counts.add_file(candidates)
        paths.append(path)
    requests = [
        (paths[index].absolute(), sequences) for index, sequences in name_counts.list_frequent_sequences().items()
    ]
    for _, counts in drop_failures(mapper(_format_names_in_file, requests, workers=workers)):
        name_counts.add_names(counts)
    vocabulary = name_counts.select_vocabulary()
    if is_complete:
        cache.put(key, json.dumps(vocabulary).encode())
    return vocabulary


def _hash_samples(samples: Sequence[Sample]) -> Iterator[tuple[str, Path]]:
    """Yield (SHA-256, path) for each readable sample. No file is parsed, so no isolated worker is needed."""
    for sample in track_progress(samples, "Hashing", len(samples)):
        try:
            yield hashlib.sha256(read_file(sample.path)).hexdigest(), sample.path
        except MalformedFileError:
            continue  # extraction reads it again, and reports it as skipped


def _apply_to_image[R](function: Callable[[Image], R], path: Path) -> R:
    return function(Image(read_file(path)))


def find_occupied_buckets(image: Image) -> dict[Family, Array]:
    """Return the sorted hash buckets that `image` occupies, by family: its contribution to the first pass."""
    occupied = {}
    for family, (bits, whole_file_bytes) in _HASH_SETTINGS.items():
        sequences = SEQUENCE_FAMILIES[family]
        scans = sequences.scan_file(
            image, sequences.lengths, KeyPrefilter.from_fraction(min(1, whole_file_bytes / len(image.data)))
        )
        if family == Family.OPCODE:
            is_code = _compute_code_mask(image)
            keys = (matches.keys[is_code[matches.base + matches.starts]] for matches in scans)
        else:
            keys = (matches.keys for matches in scans)
        buckets = [sort_unique(_compute_buckets(batch, bits)) for batch in keys]
        occupied[family] = (
            buckets[0] if len(buckets) == 1 else sort_unique(np.concatenate([np.zeros(0, np.uint32), *buckets]))
        )
    return occupied


def _compute_code_mask(image: Image) -> Array:
    """Return an (instructions,) mask of those that may start a candidate n-gram.

    Compressed data is excluded, because its n-grams would displace all others.
    """
    offsets = sweep_image(image).offsets
    is_code = np.ones(len(offsets), bool)

    def get_slice(start: int, size: int) -> slice:
        return slice(*np.searchsorted(offsets, np.array([start, start + size], offsets.dtype)))

    for section in image.sections:
        if section.entropy > COMPRESSED_ENTROPY:
            is_code[get_slice(section.offset, section.size)] = False
    if (entry := image.rva_to_offset(image.entry_rva)) is not None:
        is_code[get_slice(entry, STUB_BYTES)] = True
    return is_code


def _compute_buckets(keys: Array, bits: int) -> Array:
    return (keys >> np.uint64(BUCKET_SHIFT)).astype(np.uint32) & np.uint32((1 << bits) - 1)


class FileCandidates(NamedTuple):
    sequences: dict[Family, tuple[Array, Array]]  # from `list_distinct_sequences`
    names: dict[Family, set[str]]  # of imports and DLLs
    section_count: int


def find_candidates(prefilters: Mapping[Family, KeyPrefilter], image: Image) -> FileCandidates:
    """Return the candidate columns of `image`: its contribution to the second pass."""
    sequences = {}
    for family, prefilter in prefilters.items():
        scans = SEQUENCE_FAMILIES[family].scan_file(image, SEQUENCE_FAMILIES[family].lengths, prefilter)
        sequences[family] = list_distinct_sequences(scans, MAX_COUNTED_NAMES)
    names = {
        family: {prefix + token for token, _, _ in read(image)} for family, (prefix, read) in _SYMBOL_FAMILIES.items()
    }
    return FileCandidates(sequences, names, len(image.sections))


def format_sequence_names(sequences: Mapping[Family, Array], image: Image) -> dict[Family, dict[str, int]]:
    """Return the file count by name of `sequences`, whose (n, 4) fields give their bounds in `image`."""
    counts = {}
    for family, fields in sequences.items():
        names = SEQUENCE_FAMILIES[family].format_names(image, fields[:, START], fields[:, END])
        counts[family] = {name: count for name, count in zip(names, fields[:, COUNT].tolist(), strict=True) if name}
    return counts


def _format_names_in_file(request: tuple[Path, Mapping[Family, Array]]) -> dict[Family, dict[str, int]]:
    return format_sequence_names(request[1], Image(read_file(request[0])))


class BucketCounts:
    """The first pass: the number of files that occupy each hash bucket."""

    def __init__(self) -> None:
        self._counts = {family: np.zeros(1 << hashing.bits, np.uint16) for family, hashing in _HASH_SETTINGS.items()}
        self._file_count = 0

    def add_file(self, occupied: Mapping[Family, Array]) -> None:
        self._file_count += 1
        for family, buckets in occupied.items():
            np.add.at(self._counts[family], buckets, np.uint16(1))  # one pass over memory, where += makes two

    def create_prefilters(self, widths: Mapping[Family, int] = WIDTHS) -> dict[Family, KeyPrefilter]:
        """Return the prefilters of the second pass, with enough buckets for `widths` columns per family."""
        prefilters = {}
        for family, counts in self._counts.items():
            limit, selected = CANDIDATES_PER_COLUMN * widths[family], np.zeros(0, np.int64)
            for batch in split_into_batches(len(counts), 16):
                frequent = batch.start + np.flatnonzero(
                    counts[batch] >= _compute_min_file_count(MIN_SEQUENCE_FREQUENCY, self._file_count)
                )
                selected = np.append(selected, frequent)
                selected = selected[np.sort(_select_by_octave(counts[selected], self._file_count, limit))]
            prefilters[family] = KeyPrefilter.from_buckets(selected, _HASH_SETTINGS[family].bits, BUCKET_SHIFT)
        return prefilters


class NameCounts:
    """The second pass: the number of files that have each candidate name."""

    def __init__(self) -> None:
        self._counts: dict[Family, Counter[str]] = {family: Counter() for family in WIDTHS}
        self._sequence_counts = {family: SequenceCounts(MAX_COUNTED_NAMES) for family in SEQUENCE_FAMILIES}
        self._section_counts: list[int] = []

    def add_file(self, candidates: FileCandidates) -> None:
        for family, (keys, fields) in candidates.sequences.items():
            fields[:, FILE] = len(self._section_counts)
            self._sequence_counts[family].add_sequences(keys, fields)
        self._section_counts.append(candidates.section_count)
        for family, names in candidates.names.items():
            counts = self._counts[family]
            counts.update(sorted(names))
            if len(counts) > MAX_COUNTED_NAMES:
                self._counts[family] = Counter(dict(counts.most_common(MAX_COUNTED_NAMES // 2)))

    def list_frequent_sequences(self) -> dict[int, dict[Family, Array]]:
        """Return the arguments of `format_sequence_names`, by the index of the file in the order of `add_file`."""
        min_count = _compute_min_file_count(MIN_SEQUENCE_FREQUENCY, len(self._section_counts))
        by_file: dict[int, dict[Family, Array]] = {}
        for family, counts in self._sequence_counts.items():
            _, fields = counts.merge_sequences()
            fields = fields[fields[:, COUNT] >= min_count]
            fields = fields[fields[:, FILE].argsort()]
            files, starts = np.unique(fields[:, FILE], return_index=True)
            for file, members in zip(files.tolist(), np.split(fields, starts[1:]), strict=False):
                by_file.setdefault(file, {})[family] = members
        return by_file

    def add_names(self, counts_by_family: Mapping[Family, Mapping[str, int]]) -> None:
        """Add a result of `format_sequence_names`."""
        for family, counts in counts_by_family.items():
            self._counts[family].update(counts)

    def select_vocabulary(self, widths: Mapping[Family, int] = WIDTHS) -> list[str]:
        """Return the field columns, then at most `widths[family]` sorted names of each family."""
        file_count = len(self._section_counts)
        names = list_field_names(
            sorted(self._section_counts)[-math.ceil(MIN_SYMBOL_FREQUENCY * file_count)] if file_count else 0
        )
        for family, counts in self._counts.items():
            min_count = _compute_min_file_count(
                MIN_SYMBOL_FREQUENCY if family in _SYMBOL_FAMILIES else MIN_SEQUENCE_FREQUENCY, file_count
            )
            frequent = sorted((name for name, count in counts.items() if count >= min_count), key=_compute_shuffle_key)
            frequencies = np.array([counts[name] for name in frequent], np.int64)
            if family in _SYMBOL_FAMILIES:
                selected = np.argsort(-frequencies, kind="stable")[: widths[family]]
            else:
                selected = _select_by_octave(frequencies, file_count, widths[family])
            # A DLL column has no prefix, so an untrusted DLL name can parse as a column of another family.
            selected_names = (frequent[index] for index in selected.tolist())
            names += sorted(name for name in selected_names if family != Family.DLL or _is_dll_column(name))
        return names


def _is_dll_column(name: str) -> bool:
    return tokens.resolve_symbol(parse_feature(name)) == (tokens.iterate_dlls, name)


def _compute_shuffle_key(name: str) -> tuple[int, str]:
    return zlib.crc32(name.encode()), name


def _compute_min_file_count(frequency: float, file_count: int) -> int:
    return max(1, min(2, file_count), math.ceil(frequency * file_count))


def _select_by_octave(counts: Array, file_count: int, limit: int) -> Array:
    """Return up to `limit` indices into `counts`, round-robin over frequency octaves and in input order within one.

    The most frequent items would all be one compiler's start-up code, and a nearly constant column is uninformative
    whichever value it has. So an item's frequency is the smaller of the file counts with and without it.
    """
    counts = counts.astype(np.int64)
    minority_counts = np.minimum(counts, file_count - counts) if file_count >= MIN_FILES_TO_DROP_CONSTANTS else counts
    eligible = np.flatnonzero(minority_counts >= _compute_min_file_count(MIN_SEQUENCE_FREQUENCY, file_count))
    octaves = np.frexp(file_count / minority_counts[eligible])[1]
    octave_members = [eligible[octaves == octave][:limit] for octave in np.flatnonzero(np.bincount(octaves))]
    if not octave_members:
        return eligible
    order = np.argsort(np.concatenate([np.arange(len(members)) for members in octave_members]), kind="stable")
    return np.concatenate(octave_members)[order[:limit]]
