"""Learn which code is a library from a sample of the benign files."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array, sort_unique
from dehusk.core.sample import Sample, shuffle_samples
from dehusk.evidence.located.table_values import TableValues
from dehusk.pe.files import compute_digests, read_file
from dehusk.pe.image import Image
from dehusk.pe.packing import assess_packing
from dehusk.pe.recurrence import MIN_UNRELATED_FILES, fingerprint_code, select_library_fingerprints
from dehusk.runtime.isolation import map_isolated

MAX_REFERENCE_FILES = 100
MAX_INSPECTED_FILES = 1000
MAX_FILE_BYTES = 4 << 20


class _FileFingerprints(NamedTuple):
    digests: tuple[str, ...]
    fingerprints: Array  # sorted and distinct


def learn_library_fingerprints(samples: Sequence[Sample], table: TableValues | None, workers: int | None) -> Array:
    """Return the sorted fingerprints of code that recurs in unrelated, unpacked, benign files.

    Up to MAX_REFERENCE_FILES such files of `samples` are used. With `table`, a file's row gives its label.
    """
    candidates = [
        sample
        for sample in shuffle_samples(samples)
        if not sample.packed and (sample.malicious is False or (table is not None and sample.malicious is None))
    ]
    if len(candidates) < MIN_UNRELATED_FILES:
        return np.empty(0, np.uint64)
    fingerprints_by_file, groups = [], []
    fingerprint_file = partial(_fingerprint_file, table.algorithms if table else ())
    for sample, result in map_isolated(fingerprint_file, candidates[:MAX_INSPECTED_FILES], workers=workers):
        if not isinstance(result, _FileFingerprints):
            continue
        if table:
            rows = table.find_rows((*result.digests, sample.name))
            if not rows or not table.categories[rows[0]].endswith("B"):
                continue
        fingerprints_by_file.append(result.fingerprints)
        groups.append(sample.group)
        if len(groups) == MAX_REFERENCE_FILES:
            break
    return select_library_fingerprints(fingerprints_by_file, groups)


def _fingerprint_file(hash_algorithms: Sequence[str], sample: Sample) -> _FileFingerprints | None:
    if sample.path.stat().st_size > MAX_FILE_BYTES:
        return None
    image = Image(read_file(sample.path))
    if assess_packing(image).packed is not False:
        return None
    digests = compute_digests(image.data, hash_algorithms, sample.sha256)
    return _FileFingerprints(digests, sort_unique(fingerprint_code(image).fingerprints))
