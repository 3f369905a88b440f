"""Search one file for every feature. This runs in an isolated worker, and reads the file once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.feature import Feature
from dehusk.core.sample import Sample
from dehusk.evidence.located.hit_context import HitContextResolver
from dehusk.features.ember.locator import is_histogram_cell
from dehusk.features.protocols import FieldValue, LocatedFeature
from dehusk.features.registry import create_locators
from dehusk.pe.files import compute_digests, read_file
from dehusk.pe.image import Image
from dehusk.pe.toolchain import describe_build, identify_toolchain
from dehusk.rules.locations import HitContext

MAX_HITS_PER_FILE = 16  # every file has the same weight, so more hits would only refine one file's share


class Hit(NamedTuple):
    context: HitContext
    offset: int
    length: int


@dataclass
class FeatureHits:
    """The hits of one feature in one file."""

    contexts: Counter[HitContext] = field(default_factory=Counter)
    sections: Counter[str | None] = field(default_factory=Counter)
    first_hits: dict[str, Hit] = field(default_factory=dict)  # by context description


class CellHits(NamedTuple):
    """The hits of all histogram cells in one file. Those of a cell are a sample of the bytes that it counts."""

    fields: Array  # (4, hits): the feature index, ascending; the offset; and indices into `contexts` and `sections`
    weights: Array  # (hits,) which sum to the value of each cell
    contexts: list[HitContext]
    sections: list[str | None]


@dataclass(frozen=True)
class SearchResult:
    digests: tuple[str, ...]  # hexadecimal, one for each of the searcher's hash algorithms
    packed: bool | None
    toolchain_markers: frozenset[str]
    build: str | None  # from `describe_build`; None if a packer, installer or bundler hides it
    hits: dict[int, FeatureHits]  # by feature index; absent for a histogram cell, and for a feature without hits
    cell_hits: CellHits | None
    values: dict[int, FieldValue]  # by feature index, for every column that is not a presence flag


class FileSearcher:
    """A picklable callable that searches one file for `features`, and hashes it with each of `hash_algorithms`.

    The attribute `features` keeps those that some feature set can locate or read; results are keyed by index into it.
    The feature set named `feature_set` takes precedence. `library_fingerprints` identifies library code.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        hash_algorithms: Sequence[str],
        feature_set: str | None = None,
        library_fingerprints: Array | None = None,
    ) -> None:
        self._library_fingerprints = library_fingerprints
        self._locators = create_locators(features, MAX_HITS_PER_FILE, feature_set)
        observable_names = {name for locator in self._locators for name in locator.names}
        self.features = [feature for feature in features if feature.name in observable_names]
        self.field_names = {name for locator in self._locators for name in locator.field_names}
        self._is_cell = list(map(is_histogram_cell, self.features))
        self._hash_algorithms = hash_algorithms

    def __call__(self, sample: Sample) -> SearchResult:
        image = Image(read_file(sample.path))
        resolver = HitContextResolver(image, self._library_fingerprints)
        located = {name: found for locator in self._locators for name, found in locator.locate_features(image).items()}
        hits_by_index: dict[int, FeatureHits] = {}
        values: dict[int, FieldValue] = {}
        cells: dict[int, LocatedFeature] = {}
        for index, feature in enumerate(self.features):
            spans, value = located[feature.name]
            if value is not None:
                values[index] = value
            if not spans:
                continue
            if self._is_cell[index]:
                cells[index] = located[feature.name]
                continue
            hits = hits_by_index[index] = FeatureHits()
            for offset, length in spans:
                context = resolver.resolve_hit(feature, offset, length)
                if context not in hits.contexts:
                    hits.first_hits.setdefault(context.description, Hit(context, offset, length))
                hits.contexts[context] += 1
                hits.sections[resolver.regions.find_section_name(offset + length // 2)] += 1
        return SearchResult(
            digests=compute_digests(image.data, self._hash_algorithms, sample.sha256),
            packed=resolver.regions.packing.packed,
            toolchain_markers=identify_toolchain(image),
            build=None if resolver.regions.packing.packed or resolver.is_container else describe_build(image),
            hits=hits_by_index,
            cell_hits=_resolve_cells(cells, resolver) if cells else None,
            values=values,
        )


def _resolve_cells(cells: dict[int, LocatedFeature], resolver: HitContextResolver) -> CellHits:
    """`cells` is keyed by ascending feature index, and each has a range."""
    hit_counts = [len(ranges) for ranges, _ in cells.values()]
    offsets = np.array([offset for ranges, _ in cells.values() for offset, _ in ranges], np.int64)
    weights = np.repeat([float(value or 1) / len(ranges) for ranges, value in cells.values()], hit_counts)
    contexts, context_indices = resolver.resolve_cell_bytes(offsets)
    sections, section_indices = resolver.regions.find_section_names(offsets)
    fields = np.array([np.repeat(list(cells), hit_counts), offsets, context_indices, section_indices])
    return CellHits(fields, weights, contexts, sections)
