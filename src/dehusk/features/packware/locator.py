"""Presence and byte ranges of n-gram, string, opcode, import, DLL and export features."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.feature import Family, Feature
from dehusk.features.packware.fields import extract_field_values, get_field_default
from dehusk.features.packware.sequences import SEQUENCE_FAMILIES, SequenceMatches
from dehusk.features.packware.symbols import SymbolReader, resolve_symbol
from dehusk.features.protocols import LocatedFeature, Locator
from dehusk.kernels.ngrams import ABSENT, KeyTable, mark_positions
from dehusk.pe.image import Image

MAX_HITS = 64


def is_locatable(feature: Feature) -> bool:
    """Return whether `feature` is a presence feature that a file can have. Counts and header fields are not."""
    if feature.family in SEQUENCE_FAMILIES:
        return bool(SEQUENCE_FAMILIES[feature.family].get_pattern(feature))
    return resolve_symbol(feature) is not None


class PackwareLocator(Locator):
    """Locates the presence features among `features`, and reads the value of the fields."""

    def __init__(self, features: Sequence[Feature], max_hits: int) -> None:
        defaults = ((feature.name, get_field_default(feature.name)) for feature in features)
        self._field_defaults = {name: default for name, default in defaults if default is not None}
        self.field_names = frozenset(self._field_defaults)
        present = [feature for feature in features if feature.name not in self.field_names and is_locatable(feature)]
        self.names = self.field_names | {feature.name for feature in present}
        self._presence_locator = PresenceLocator(present, max_hits=max_hits)

    def locate_features(self, image: Image) -> dict[str, LocatedFeature]:
        hits = {name: LocatedFeature(ranges) for name, ranges in self._presence_locator.find_hits(image).items()}
        values = extract_field_values(image) if self.field_names else {}
        for name, default in self._field_defaults.items():
            hits[name] = LocatedFeature((), values.get(name, default or 0))
        return hits


class PresenceLocator:
    """Searches for all `features` in one scan of a file, ignoring those that are not locatable. Picklable."""

    def __init__(self, features: Sequence[Feature], *, max_hits: int = MAX_HITS) -> None:
        self._names = [feature.name for feature in features]
        self._max_hits = max_hits
        # Aliases of one feature share a target index. Target 0 never has a hit.
        self._targets = np.zeros(len(features), np.int64)
        self._target_count = 1
        self._symbols: dict[SymbolReader, dict[str, int]] = defaultdict(dict)
        patterns: dict[Family, dict[int, Sequence[int]]] = defaultdict(dict)
        for index, feature in enumerate(features):
            if feature.family in SEQUENCE_FAMILIES:
                if pattern := SEQUENCE_FAMILIES[feature.family].get_pattern(feature):
                    patterns[feature.family][index] = pattern
            elif symbol := resolve_symbol(feature):
                reader, token = symbol
                self._targets[index] = self._symbols[reader].setdefault(token, self._target_count)
                self._target_count += 1

        self._sequences: dict[Family, tuple[KeyTable, list[int], int]] = {}
        for family, members in patterns.items():
            keys, key_indices = np.unique(
                SEQUENCE_FAMILIES[family].compute_keys(list(members.values())), return_inverse=True
            )
            self._sequences[family] = KeyTable(keys), sorted(set(map(len, members.values()))), self._target_count
            self._targets[list(members)] = self._target_count + key_indices
            self._target_count += len(keys)

    def compute_presence(self, image: Image) -> Array:
        """Return a (features,) bool array: whether `image` has each feature."""
        is_present = np.zeros(self._target_count, bool)
        for _, _, positions, first_target in self._scan_sequences(image):
            mark_positions(is_present[first_target:], positions)
        is_present[[target for target, _, _ in self._find_symbol_hits(image)]] = True
        return is_present[self._targets]

    def find_hits(self, image: Image) -> dict[str, list[tuple[int, int]]]:
        """Return the (offset, length) hits of each locatable feature by name: at most `max_hits`, evenly spaced."""
        totals = np.zeros(self._target_count, np.int64)
        for targets, _, _ in self._iterate_hit_batches(image):
            totals += np.bincount(targets, minlength=self._target_count)

        # A second scan costs less than holding every hit: one n-gram of zeros can match most of a file.
        ranges: dict[int, list[tuple[int, int]]] = defaultdict(list)
        preceding_counts = np.zeros_like(totals)
        for targets, starts, ends in self._iterate_hit_batches(image):
            order = np.argsort(targets, kind="stable")
            grouped = targets[order]
            ranks = preceding_counts[grouped] + np.arange(len(order)) - np.searchsorted(grouped, grouped)
            total = totals[grouped]
            selected = order[(ranks * self._max_hits + total // 2) % total < self._max_hits]
            for target, start, end in np.stack([targets[selected], starts[selected], ends[selected]], axis=1).tolist():
                ranges[target].append((start, end - start))
            preceding_counts += np.bincount(targets, minlength=self._target_count)
        pairs = zip(self._names, self._targets.tolist(), strict=True)
        return {name: sorted(ranges.get(target, ())) for name, target in pairs if target}

    def _scan_sequences(self, image: Image) -> Iterator[tuple[Family, SequenceMatches, Array, int]]:
        for family, (table, lengths, first_target) in self._sequences.items():
            for matches in SEQUENCE_FAMILIES[family].scan_file(image, lengths, table.prefilter):
                yield family, matches, table.find_positions(matches.keys), first_target

    def _find_symbol_hits(self, image: Image) -> Iterator[tuple[int, int, int]]:
        for reader, targets in self._symbols.items():
            for token, offset, length in reader(image):
                if token in targets:
                    yield targets[token], offset, offset + length

    def _iterate_hit_batches(self, image: Image) -> Iterator[tuple[Array, Array, Array]]:
        """Yield batches of (hits,) arrays: target indices, start offsets and end offsets."""
        for family, matches, positions, first_target in self._scan_sequences(image):
            if (is_known := positions != ABSENT).any():
                yield (
                    first_target + positions[is_known],
                    *SEQUENCE_FAMILIES[family].to_file_offsets(image, *matches.get_bounds(is_known)),
                )
        targets, starts, ends = np.array(list(self._find_symbol_hits(image)), np.int64).reshape(-1, 3).T
        yield targets, starts, ends
