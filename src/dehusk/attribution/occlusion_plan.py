"""Partition a PE file into the spans that occlusion overwrites. The partition never depends on a model's scores.

There are two partitions. The structures are those of the region map. The concept spans leave every field that a parser
follows intact, so a model that parses the file still can. Isolated workers import this module.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.feature import Family, Feature
from dehusk.core.taxonomy import CONCEPTS, Concept
from dehusk.evidence.located.hit_context import HitContextResolver
from dehusk.kernels.surroundings import is_readable_string
from dehusk.pe.files import read_file
from dehusk.pe.image import CERTIFICATE_TABLE, Image
from dehusk.pe.regions.spans import Region, RegionLabel, Span
from dehusk.rules.locations import HitContext, HitRole, is_free_form

KEPT = 255  # the concept index of a byte that is never overwritten
MAX_STRINGS = 20_000
MIN_STRING_LENGTH_IN_CODE = 8
# A parser fails or reads other data if one of these is overwritten.
PARSED_REGIONS = {
    *(Region.DOS_HEADER, Region.HEADERS, Region.SECTION_TABLE, Region.PACKER_SECTION_ENTRY),
    *(Region.IMPORTS, Region.EXPORTS, Region.RESOURCE_TREE, Region.CLR_METADATA),
}
_LINKER_FIELDS = ("MajorLinkerVersion", "MinorLinkerVersion")
_UNPARSED_FIELDS = (
    *("SizeOfCode", "SizeOfInitializedData", "SizeOfUninitializedData", "CheckSum", "Subsystem", "DllCharacteristics"),
    *(f"{part}{name}Version" for name in ("OperatingSystem", "Image", "Subsystem") for part in ("Major", "Minor")),
    *(f"SizeOf{area}{amount}" for area in ("Stack", "Heap") for amount in ("Reserve", "Commit")),
)
_STRING_PATTERN = re.compile(rb"(?P<utf16>(?:[\t\n\r -~]\0){4,})|[\t\n\r -~]{4,}")
_SYMBOL_PREFIX_PATTERN = re.compile(r"^_*(?:imp_+)?|@\d+$")
_IMPORT_FEATURE = Feature("import", Family.IMPORT)


class Method(IntEnum):
    """How a span is overwritten."""

    FILL = 0  # with zeros or random bytes
    FILL_TEXT = 1  # with "0" or random letters, so that a name stays valid
    CLEAR = 2  # with zeros under either fill, as for a pointer
    SHUFFLE = 3  # with its own bytes in random order, which removes its meaning and keeps its byte statistics


class ConceptSpan(NamedTuple):
    start: int
    stop: int
    source: Concept | HitContext  # the concept, or the context from which the rules derive it
    method: Method


class OcclusionPlan(NamedTuple):
    structures: list[Span]  # disjoint, and covering the file
    concept_spans: list[ConceptSpan]  # a later span takes precedence


class ByteLabels(NamedTuple):
    """(bytes,) uint8 arrays over one file."""

    concepts: Array  # indices into CONCEPTS, or KEPT
    methods: Array


def plan_file_occlusion(library_fingerprints: Array | None, path: Path) -> OcclusionPlan:
    """A worker job: `plan_occlusion` for the file at `path`."""
    return plan_occlusion(Image(read_file(path)), library_fingerprints)


def plan_occlusion(image: Image, library_fingerprints: Array | None = None) -> OcclusionPlan:
    """Partition `image`. `library_fingerprints` identifies library code."""
    resolver = HitContextResolver(image, library_fingerprints)
    structures = list(resolver.regions.structures())
    import_spans = list(_iter_import_spans(resolver))
    concept_spans = [
        *_iter_region_spans(resolver, structures),
        *_iter_string_spans(resolver, structures, import_spans),
        *import_spans,
        *_iter_header_spans(resolver),
    ]
    return OcclusionPlan(structures, concept_spans)


def label_bytes(plan: OcclusionPlan, classify_context: Callable[[HitContext], Mapping[Concept, float]]) -> ByteLabels:
    """Flatten the concept spans of `plan`. `classify_context` returns the concept shares of a context."""
    size = plan.structures[-1].stop
    labels = ByteLabels(np.full(size, KEPT, np.uint8), np.zeros(size, np.uint8))
    for start, stop, source, method in plan.concept_spans:
        shares = {source: 1.0} if isinstance(source, Concept) else classify_context(source)
        concept = max(shares, key=shares.__getitem__)
        labels.concepts[start:stop], labels.methods[start:stop] = CONCEPTS.index(concept), method
    return labels


def _iter_region_spans(resolver: HitContextResolver, structures: list[Span]) -> Iterator[ConceptSpan]:
    is_packed = resolver.regions.packing.packed
    for start, stop, region, detail in structures:
        location = RegionLabel(region, detail)
        if region is Region.COMPRESSED or (resolver.is_container and region in (Region.CODE, Region.DATA)):
            yield ConceptSpan(start, stop, Concept.PACKING, Method.FILL)
        elif region in PARSED_REGIONS:
            continue
        elif is_free_form(location) and detail not in ("HTML", "string table", "message table"):
            # Occlusion cannot tell a routine from a compiler's idiom, so the program's code is not called behaviour.
            yield ConceptSpan(start, stop, Concept.UNKNOWN, Method.SHUFFLE)
        else:
            yield ConceptSpan(start, stop, HitContext(location), Method.FILL)
    if is_packed is False and not resolver.is_container:
        code = [span for span in structures if span.region is Region.CODE]
        for linked in resolver.code.origins.list_linked_ranges():
            for span in code:
                start, stop = max(span.start, linked.start), min(span.stop, linked.stop)
                if start < stop:
                    yield ConceptSpan(start, stop, Concept.TOOLCHAIN, Method.FILL)


def _iter_string_spans(
    resolver: HitContextResolver, structures: list[Span], import_spans: list[ConceptSpan]
) -> Iterator[ConceptSpan]:
    """Yield readable strings. A copy of an import's name, as in a symbol table, has the import's concept."""
    data, remaining_count = resolver.image.data, MAX_STRINGS
    sources_by_name = {
        data[span.start : span.stop].decode("latin-1"): span.source
        for span in import_spans
        if span.method is Method.FILL_TEXT
    }
    for start, stop, region, detail in structures:
        location = RegionLabel(region, detail)
        has_text = is_free_form(location) or region in (Region.IMPORTS, Region.EXPORTS)
        is_stub = resolver.is_container and region in (Region.CODE, Region.DATA)
        if is_stub or not (has_text or region in (Region.COFF_SYMBOLS, Region.DEBUG)):
            continue
        for match in _STRING_PATTERN.finditer(data, start, stop):
            text = match[0].decode("utf-16-le" if match["utf16"] else "ascii")
            source = sources_by_name.get(text) or sources_by_name.get(_SYMBOL_PREFIX_PATTERN.sub("", text))
            is_long = region is not Region.CODE or len(text) >= MIN_STRING_LENGTH_IN_CODE
            is_readable = is_readable_string(np.frombuffer(data, np.uint8), *match.span(), 2 if match["utf16"] else 1)
            if source is None and has_text and is_long and is_readable and remaining_count:
                remaining_count -= 1
                # Names in the import table that are not imports are delay-loaded, and are judged like any string.
                string_location = RegionLabel(Region.DATA) if region is Region.IMPORTS else location
                source = HitContext(string_location, HitRole.READABLE_STRING, text)
            if source is not None:
                yield ConceptSpan(*match.span(), source, Method.FILL if match["utf16"] else Method.FILL_TEXT)


def _iter_import_spans(resolver: HitContextResolver) -> Iterator[ConceptSpan]:
    image = resolver.image

    def create_span(start: int, length: int, method: Method = Method.FILL_TEXT) -> ConceptSpan:
        return ConceptSpan(start, start + length, resolver.resolve_hit(_IMPORT_FEATURE, start, length), method)

    for library in image.libraries:
        yield create_span(library.name_offset, len(library.name))
        for entry in library.imports:
            if entry.name_offset is not None:
                yield create_span(entry.name_offset, len(entry.name or ""))
                continue
            span = create_span(entry.thunk_offset, 2)  # the ordinal, which the address table repeats
            yield span
            if (slot := image.rva_to_offset(entry.slot_address - image.image_base)) is not None:
                yield span._replace(start=slot, stop=slot + 2)


def _iter_header_spans(resolver: HitContextResolver) -> Iterator[ConceptSpan]:
    image = resolver.image
    optional = image.pe.OPTIONAL_HEADER
    offsets = sorted(optional.__field_offsets__.values())
    for name in (*_LINKER_FIELDS, *_UNPARSED_FIELDS):
        start, relative_start = optional.get_field_absolute_offset(name), optional.get_field_relative_offset(name)
        size = next(offset for offset in offsets if offset > relative_start) - relative_start
        yield ConceptSpan(
            start, start + size, Concept.TOOLCHAIN if name in _LINKER_FIELDS else Concept.METADATA, Method.FILL
        )
    timestamp = image.pe.FILE_HEADER.get_field_absolute_offset("TimeDateStamp")
    yield ConceptSpan(timestamp, timestamp + 4, Concept.METADATA, Method.FILL)
    # From after "MZ" to e_lfanew, unless the PE header overlaps the DOS header.
    yield ConceptSpan(2, min(0x3C, image.pe.DOS_HEADER.e_lfanew), Concept.TOOLCHAIN, Method.FILL)
    for section in image.sections:
        start = section.header.get_file_offset()
        concept = Concept.PACKING if resolver.regions.packing.packed else Concept.METADATA
        yield ConceptSpan(start, start + 8, concept, Method.FILL_TEXT)  # the name
        yield ConceptSpan(start + 36, start + 40, concept, Method.CLEAR)  # the flags
    if image.is_signed:
        start = optional.DATA_DIRECTORY[CERTIFICATE_TABLE].get_file_offset()
        yield ConceptSpan(start, start + 8, Concept.CERTIFICATE, Method.CLEAR)
