"""The region map: the most specific structure to which each offset of a PE file belongs."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

import numpy as np

from dehusk.core.arrays import Array, sort_unique
from dehusk.kernels.surroundings import COMPRESSED, PADDING, classify_bytes
from dehusk.pe.image import Image
from dehusk.pe.packing import Packing, assess_packing
from dehusk.pe.regions.clr import iter_clr_spans
from dehusk.pe.regions.layout import (
    find_packed_payload,
    iter_header_spans,
    iter_overlay_spans,
    iter_packer_spans,
    iter_section_spans,
)
from dehusk.pe.regions.spans import Region, RegionLabel, Span
from dehusk.pe.regions.tables import iter_table_spans

MAX_ANCHOR_SEARCH_BYTES = 1 << 16
_RANKS = {region: rank for rank, region in enumerate(Region)}
# Regions with no format-defined structure, in which content identifies padding and compressed data.
_UNSTRUCTURED = {
    *map(RegionLabel, (Region.DATA, Region.CODE, Region.MANAGED_CODE, Region.STUB, Region.OVERLAY)),
    *(RegionLabel(Region.RESOURCE, detail) for detail in ("raw data", "managed", "other")),
}
_CONTENT_LABELS = {PADDING: RegionLabel(Region.PADDING), COMPRESSED: RegionLabel(Region.COMPRESSED)}


class RegionMap:
    """Overlapping `spans` of `image`, flattened by precedence.

    Structures are resolved on construction. Padding and compressed data within them are detected on lookup.
    """

    def __init__(self, image: Image, packing: Packing, spans: Iterable[Span]) -> None:
        self.image, self.packing = image, packing
        size = len(image.data)
        # Within one region the shorter span takes precedence, as a CLR stream does over the enclosing metadata.
        ordered = sorted(
            (
                span if span.stop <= size else span._replace(stop=size)
                for span in spans
                if 0 <= span.start < span.stop and span.start < size
            ),
            key=lambda span: (_RANKS[span.region], span.start - span.stop),
        )
        bounds = np.array([(0, size), *(span[:2] for span in ordered)], np.int64)
        boundaries = sort_unique(bounds.ravel())
        span_indices = np.zeros(len(boundaries) - 1, np.int32)
        for index, (first, last) in enumerate(np.searchsorted(boundaries, bounds).tolist()):
            span_indices[first:last] = index
        self._spans = [Span(0, size, Region.PADDING), *ordered]
        self._boundaries: list[int] = boundaries.tolist()
        self._span_indices: list[int] = span_indices.tolist()

    def find_span(self, offset: int) -> Span:
        """Return the complete span of the most specific structure at `offset`. Raises IndexError outside the file."""
        if not 0 <= offset < len(self.image.data):
            raise IndexError(f"offset {offset} is outside a file of {len(self.image.data)} bytes")
        return self._spans[self._span_indices[bisect_right(self._boundaries, offset) - 1]]

    def place_at(self, offset: int) -> RegionLabel:
        """Return the region at `offset`, refined to padding or compressed data by the surrounding bytes."""
        span = self.find_span(offset)
        label = RegionLabel(span.region, span.detail)
        if label not in _UNSTRUCTURED:
            return label
        kinds = classify_bytes(self.image.data, np.array([[offset, span.start, span.stop]], np.int64))
        return _CONTENT_LABELS.get(kinds.item(), label)

    def find_labels(self, offsets: Array) -> tuple[list[RegionLabel], Array]:
        """Return distinct labels, and for each of the (n,) `offsets` the index of its result of `place_at`."""
        index_by_label = {label: index for index, label in enumerate(_CONTENT_LABELS.values())}
        labels = [RegionLabel(span.region, span.detail) for span in self._spans]
        span_indices = np.array(self._span_indices)[np.searchsorted(self._boundaries, offsets, "right") - 1]
        indices = np.array([index_by_label.setdefault(label, len(index_by_label)) for label in labels])[span_indices]
        positions = np.flatnonzero(np.array([label in _UNSTRUCTURED for label in index_by_label])[indices])
        bounds = np.array([span[:2] for span in self._spans], np.int64)[span_indices[positions]]
        kinds = classify_bytes(self.image.data, np.column_stack([offsets[positions], bounds]))
        for kind, label in _CONTENT_LABELS.items():
            indices[positions[kinds == kind]] = index_by_label[label]
        return list(index_by_label), indices

    def select_anchor_offset(self, offset: int, length: int) -> int:
        """Return the offset that represents a hit, which may cross regions: its middle non-zero byte.

        Of a longer range, such as a whole overlay, only the central MAX_ANCHOR_SEARCH_BYTES are examined.
        """
        if length == 1:
            return min(offset, len(self.image.data) - 1)
        if length > MAX_ANCHOR_SEARCH_BYTES:
            offset, length = offset + (length - MAX_ANCHOR_SEARCH_BYTES) // 2, MAX_ANCHOR_SEARCH_BYTES
        nonzero_indices = [index for index, byte in enumerate(self.image.data[offset : offset + length]) if byte]
        return min(
            offset + (nonzero_indices[len(nonzero_indices) // 2] if nonzero_indices else length // 2),
            len(self.image.data) - 1,
        )

    def find_section_name(self, offset: int) -> str | None:
        """Return the name of the section that contains file `offset`, or None."""
        return next((item.name for item in self.image.sections if 0 <= offset - item.offset < item.size), None)

    def find_section_names(self, offsets: Array) -> tuple[list[str | None], Array]:
        """Return names, and for each of the (n,) `offsets` the index of its result of `find_section_name`."""
        starts = sorted({0, *(item.offset + end for item in self.image.sections for end in (0, item.size))})
        pieces = np.searchsorted(starts, offsets, "right") - 1
        used_pieces = np.flatnonzero(np.bincount(pieces))
        names = [self.find_section_name(starts[piece]) for piece in used_pieces.tolist()]
        return names, used_pieces.searchsorted(pieces)

    def structures(self) -> Iterator[Span]:
        """Yield disjoint spans that cover the whole file, without content-based refinement."""
        start = 0
        labels = [self._spans[index][2:] for index in self._span_indices]
        for stop, label, next_label in zip(self._boundaries[1:], labels, [*labels[1:], None], strict=True):
            if label != next_label:
                yield Span(start, stop, *label)
                start = stop


def map_regions(image: Image) -> RegionMap:
    """Build the region map of `image`."""
    packing = assess_packing(image)
    payload = find_packed_payload(image) if packing.packed else range(0)
    spans = [*iter_header_spans(image), *iter_section_spans(image), *iter_overlay_spans(image), *iter_clr_spans(image)]
    spans += iter_table_spans(image, payload)
    if packing.packed:
        spans += iter_packer_spans(image, payload)
    return RegionMap(image, packing, spans)
