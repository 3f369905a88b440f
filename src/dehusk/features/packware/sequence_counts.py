"""Count the files that have each sequence, by its key. Formatting a name is slow, so it is left until the end."""

from collections.abc import Iterable

import numpy as np

from dehusk.core.arrays import Array, sort_unique
from dehusk.features.packware.sequences import SequenceMatches
from dehusk.kernels.ngrams import KeyTable

# Fields of a counted sequence: the first file that has it, its symbol indices there, and the number of files.
FILE, START, END, COUNT = range(4)


def list_distinct_sequences(scans: Iterable[SequenceMatches], max_count: int) -> tuple[Array, Array]:
    """Return the distinct keys in the `scans` of one file, and their (keys, 4) fields, in which FILE is 0.

    Reading stops once there are more than `max_count`.
    """
    counts = SequenceCounts(2 * max_count)
    for matches in scans:
        keys = sort_unique(matches.keys)
        indices = np.empty(len(keys), np.int64)
        indices[KeyTable(keys).find_positions(matches.keys)] = np.arange(len(matches.keys))
        fields = np.zeros((len(keys), 4), np.int32)
        fields[:, START], fields[:, END] = matches.get_bounds(indices)
        counts.add_sequences(keys, fields)
        if counts.merged_count > max_count:
            break
    keys, fields = counts.merge_sequences()
    fields[:, COUNT] = 1
    return keys, fields


class SequenceCounts:
    """Merges lists of distinct keys. Beyond `max_count` keys, only the more frequent half is kept."""

    def __init__(self, max_count: int) -> None:
        self._max_count, self._pending_count, self.merged_count = max_count, 0, 0
        self._keys, self._fields = [np.empty(0, np.uint64)], [np.empty((0, 4), np.int32)]

    def add_sequences(self, keys: Array, fields: Array) -> None:
        self._keys.append(keys)
        self._fields.append(fields)
        self._pending_count += len(keys)
        if self._pending_count > self._max_count // 2:
            self.merge_sequences()

    def merge_sequences(self) -> tuple[Array, Array]:
        """Return the ascending keys, and their first fields with the total of COUNT."""
        keys, fields = np.concatenate(self._keys), np.concatenate(self._fields)
        order = keys.argsort(kind="stable")  # a merge of the sorted lists
        keys = keys[order]
        firsts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]][: len(keys)])
        counts = np.add.reduceat(fields[:, COUNT][order], firsts)
        if len(firsts) > self._max_count:  # mostly sequences of a single file that collide with a frequent bucket
            kept = np.sort(np.argsort(-counts, kind="stable")[: self._max_count // 2])
            firsts, counts = firsts[kept], counts[kept]
        keys, fields = keys[firsts], fields.take(order[firsts], axis=0)
        fields[:, COUNT] = counts
        self._keys, self._fields, self._pending_count, self.merged_count = [keys], [fields], 0, len(keys)
        return keys, fields
