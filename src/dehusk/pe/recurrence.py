"""Find library code by its recurrence in unrelated files.

Code is cut into chunks after each return instruction, so a chunk's bounds depend only on its content. A chunk's
fingerprint covers its opcodes and registers, and omits displacements and long immediates, which change when linking.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array, sort_unique
from dehusk.kernels.control_flow import RETURN, fingerprint_chunks
from dehusk.pe.disassembly import sweep_image
from dehusk.pe.image import ARM64, Image

MIN_CHUNK_INSTRUCTIONS = 12  # shorter ones are compiler idioms
MIN_UNRELATED_FILES = 3
MIN_RELATED_SIMILARITY = 0.5  # the Jaccard index of two files' fingerprints from which they are builds of one program
MIN_LIBRARY_CHUNKS = 8  # consecutive; a routine that several authors copied is shorter than a library


class CodeChunks(NamedTuple):
    """Arrays of shape (chunks,), in file order."""

    fingerprints: Array  # uint64
    starts: Array  # file offsets
    stops: Array


def fingerprint_code(image: Image) -> CodeChunks:
    """Return the chunks of `image` that have at least MIN_CHUNK_INSTRUCTIONS instructions, padding excluded."""
    sweep = sweep_image(image)
    chunk_count = np.count_nonzero(sweep.kinds & RETURN)
    fingerprints, bounds = np.empty(chunk_count, np.uint64), np.empty((3, chunk_count), np.int64)
    data, offsets = np.frombuffer(image.data, np.uint8), sweep.offsets.astype(np.int64)
    fingerprint_chunks(data, offsets, sweep.codes, sweep.kinds, image.machine == ARM64, fingerprints, bounds)
    is_long = bounds[2] >= MIN_CHUNK_INSTRUCTIONS
    return CodeChunks(fingerprints[is_long], bounds[0, is_long], bounds[1, is_long])


def select_library_fingerprints(fingerprints_by_file: Sequence[Array], groups: Sequence[str | None]) -> Array:
    """Return the sorted fingerprints that occur in at least MIN_UNRELATED_FILES mutually unrelated files.

    `fingerprints_by_file` holds each file's sorted distinct fingerprints. Two files are related, transitively, if they
    have the same entry in `groups` other than None, or share most of their code.
    """
    families = np.arange(len(groups))
    for index, fingerprints in enumerate(fingerprints_by_file):
        for other in range(index):
            if families[other] != families[index] and (
                (groups[index] is not None and groups[index] == groups[other])
                or _is_similar(fingerprints, fingerprints_by_file[other])
            ):
                families[families == families[index]] = families[other]
    by_family = [
        sort_unique(
            np.concatenate([fingerprints_by_file[index] for index in np.flatnonzero(families == family).tolist()])
        )
        for family in np.unique(families)
    ]
    values, counts = np.unique(np.concatenate([np.empty(0, np.uint64), *by_family]), return_counts=True)
    return values[counts >= MIN_UNRELATED_FILES]


def find_recurring_ranges(chunks: CodeChunks, library_fingerprints: Array) -> list[range]:
    """Return the file offsets of each run of at least MIN_LIBRARY_CHUNKS `chunks` in the sorted fingerprints."""
    is_recurring = _is_member(chunks.fingerprints, library_fingerprints)
    bounds = np.flatnonzero(np.diff(is_recurring, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [
        range(chunks.starts[first], chunks.stops[stop - 1])
        for first, stop in bounds
        if stop - first >= MIN_LIBRARY_CHUNKS
    ]


def _is_member(values: Array, sorted_values: Array) -> Array:
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    return np.asarray(sorted_values.take(sorted_values.searchsorted(values), mode="clip") == values)


def _is_similar(first: Array, second: Array) -> bool:
    if min(len(first), len(second)) < MIN_RELATED_SIMILARITY * max(len(first), len(second)):
        return False
    merged = np.sort(np.concatenate([first, second]))
    shared_count = int(np.count_nonzero(merged[1:] == merged[:-1]))
    return shared_count >= MIN_RELATED_SIMILARITY * (len(first) + len(second) - shared_count)
