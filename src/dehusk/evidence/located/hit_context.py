"""Resolve one hit in one file to its context: the region, the role of its bytes, and the enclosing string or import."""

from bisect import bisect_right
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.feature import Family, Feature
from dehusk.evidence.located.code_analysis import IMPORT_ROLES, CodeAnalyzer, is_address_table
from dehusk.features.ember.locator import is_import_bucket
from dehusk.kernels.surroundings import IS_READABLE, find_enclosing_strings
from dehusk.pe.image import Image
from dehusk.pe.imports import Import, Library
from dehusk.pe.regions import map_regions
from dehusk.pe.regions.spans import Region, RegionLabel
from dehusk.pe.toolchain import identify_container
from dehusk.rules.locations import HitContext, HitRole

MIN_STRING_LENGTH_IN_CODE = 8
LOADER_LIBRARY = "kernel32"

# A hit in one of these is classified by the region alone, regardless of its bytes.
_CONTENT_INDEPENDENT_REGIONS = {
    Region.STUB,
    Region.COMPRESSED,
    Region.PADDING,
    Region.RELOCATIONS,
    Region.EXCEPTIONS,
    Region.RICH_HEADER,
}
# A library takes the first of these roles that any of its imports has.
_IMPORT_ROLE_PRECEDENCE = (*IMPORT_ROLES.values(), HitRole.UNCALLED_IMPORT)
# In an installer or bundler these belong to the stub; the program is in the overlay or the resources.
_CONTAINER_STUB_REGIONS = {Region.CODE, Region.DATA, Region.IMPORTS}
_PACKED_BYTE_ROLES = {Region.COMPRESSED: HitRole.PACKED_PAYLOAD, Region.IMPORTS: HitRole.STUB_IMPORT}


class EnclosingString(NamedTuple):
    text: str
    is_readable: bool  # it has a word, which machine code that happens to be printable lacks


class HitContextResolver:
    """Resolves hits in one file. Offsets are file offsets, and lengths are in bytes."""

    def __init__(self, image: Image, library_fingerprints: Array | None = None) -> None:
        self.image = image
        self.regions = map_regions(image)
        self.code = CodeAnalyzer(image, library_fingerprints)
        self.is_container = identify_container(image) is not None

    def resolve_hit(self, feature: Feature, offset: int, length: int) -> HitContext:
        anchor = self.regions.select_anchor_offset(offset, length)
        location = self.regions.place_at(anchor)
        if self.is_container and location.region in _CONTAINER_STUB_REGIONS:
            string = (
                find_enclosing_string(self.image.data, offset, length) if location.region is not Region.CODE else None
            )
            return HitContext(location, HitRole.CONTAINER_STUB, string.text if string else "")
        if is_import_feature(feature):
            return self._resolve_import_hit(anchor) or HitContext(RegionLabel(Region.IMPORTS), HitRole.UNCALLED_IMPORT)
        if feature.family is Family.OPCODE and location.region not in (Region.CODE, Region.STUB, Region.COMPRESSED):
            return HitContext(location, HitRole.DATA_AS_CODE)
        if location.region in _CONTENT_INDEPENDENT_REGIONS:
            return HitContext(location)
        if location.region is Region.IMPORTS:
            table_role = HitRole.STUB_IMPORT if self.regions.packing.packed else None
            return self._resolve_import_hit(anchor) or HitContext(location, table_role)
        if location.region is Region.CODE:
            return self._resolve_code_hit(feature, location, offset, length)
        if string := find_enclosing_string(self.image.data, offset, length):
            role = HitRole.READABLE_STRING if string.is_readable else HitRole.UNREADABLE_STRING
            return HitContext(location, role, string.text)
        if location.region is Region.MANAGED_CODE:
            return HitContext(location, HitRole.PROGRAM_CODE)
        is_table = location.region in (Region.DATA, Region.OVERLAY) and self._is_number_table(offset, length, anchor)
        return HitContext(location, HitRole.NUMBER_TABLE if is_table else None)

    def resolve_cell_bytes(self, offsets: Array) -> tuple[list[HitContext], Array]:
        """Return contexts, and the index of one for each of the (n,) `offsets` of bytes that a histogram counts.

        A histogram counts single bytes, so the enclosing instruction or string is not recorded.
        """
        labels, label_indices = self.regions.find_labels(offsets)
        is_data = np.array([label.region in (Region.DATA, Region.OVERLAY) for label in labels])[label_indices]
        keys = 2 * label_indices
        keys[is_data] += find_enclosing_strings(self.image.data, offsets[is_data], 1)[:, IS_READABLE]
        used_keys, contexts = np.flatnonzero(np.bincount(keys)), []
        for key in used_keys.tolist():
            label, is_readable = labels[key // 2], key % 2
            packed_role = _PACKED_BYTE_ROLES.get(label.region) if self.regions.packing.packed else None
            contexts.append(HitContext(label, HitRole.READABLE_STRING if is_readable else packed_role))
        return contexts, used_keys.searchsorted(keys)

    def find_call_offset(self, offset: int, length: int) -> int | None:
        """Return the offset of a call to the import whose name contains the hit, if the file is not packed."""
        entry = self._find_import_entry(self.regions.select_anchor_offset(offset, length))
        if isinstance(entry, Import) and not self.regions.packing.packed:
            return self.code.find_import_usage(entry).call_offset
        return None

    def _resolve_code_hit(self, feature: Feature, location: RegionLabel, offset: int, length: int) -> HitContext:
        is_opcode = feature.family is Family.OPCODE
        string = find_enclosing_string(self.image.data, offset, length)
        if string and len(string.text) >= MIN_STRING_LENGTH_IN_CODE and string.is_readable:
            return HitContext(location, HitRole.DATA_AS_CODE if is_opcode else HitRole.READABLE_STRING, string.text)
        if is_address_table(self.image, offset + length // 2):
            return HitContext(location, HitRole.DATA_AS_CODE if is_opcode else HitRole.NUMBER_TABLE)
        if self.regions.packing.packed is not False:
            return HitContext(location, HitRole.POSSIBLY_PACKED_CODE)
        role = self.code.find_hit_role(offset, length)
        if role is HitRole.PROGRAM_CODE and not is_opcode and self.code.is_mostly_address(offset, length):
            return HitContext(location, HitRole.ADDRESS_OPERAND)
        return HitContext(location, role)

    def _is_number_table(self, offset: int, length: int, anchor: int) -> bool:
        window = self.image.data[max(offset - length, 0) : offset + 2 * length]
        is_sparse = 2 * (window.count(0) + window.count(0xFF)) >= len(window)
        return is_sparse or is_address_table(self.image, anchor)

    def _resolve_import_hit(self, offset: int) -> HitContext | None:
        entry, packed = self._find_import_entry(offset), self.regions.packing.packed
        if entry is None:
            return None
        if isinstance(entry, Import):
            function_name, library_name, imports = entry.name or "", entry.dll, [entry]
        else:
            function_name, library_name, imports = "", entry.name, list(entry.imports)
        if packed:
            # A stub calls only the loader's functions. It keeps one import of each other library, to have it loaded.
            role = HitRole.STUB_IMPORT if library_name.lower().startswith(LOADER_LIBRARY) else HitRole.PAYLOAD_IMPORT
        elif packed is None:
            role = HitRole.POSSIBLY_PACKED_CODE
        else:
            roles = (self.code.find_import_usage(function).role for function in imports)
            role = min(roles, key=_IMPORT_ROLE_PRECEDENCE.index, default=HitRole.UNCALLED_IMPORT)
        return HitContext(RegionLabel(Region.IMPORTS), role, function_name, library_name)

    def _find_import_entry(self, offset: int) -> Import | Library | None:
        spans = self._import_name_spans
        index = bisect_right(spans, offset, key=lambda span: span[0].start) - 1
        return spans[index][1] if index >= 0 and offset in spans[index][0] else None

    @cached_property
    def _import_name_spans(self) -> list[tuple[range, Import | Library]]:
        """The offsets of each library name, function name and ordinal thunk, in file order."""
        spans: list[tuple[range, Import | Library]] = []
        for library in self.image.libraries:
            spans.append((range(library.name_offset, library.name_offset + len(library.name)), library))
            for entry in library.imports:
                start = entry.thunk_offset if entry.name_offset is None else entry.name_offset
                length = self.image.address_bytes if entry.name_offset is None else len(entry.name or "")
                spans.append((range(start, start + length), entry))
        return sorted(spans, key=lambda span: span[0].start)


def is_import_feature(feature: Feature) -> bool:
    return feature.family in (Family.IMPORT, Family.DLL) or is_import_bucket(feature)


def find_enclosing_string(data: bytes, offset: int, length: int) -> EnclosingString | None:
    """Return the ASCII or UTF-16 string with the most of the hit's non-zero bytes, if it has at least half of them."""
    [[start, stop, width, is_readable]] = find_enclosing_strings(data, np.array([offset], np.int64), length).tolist()
    if not width:
        return None
    return EnclosingString(data[start:stop].decode("ascii" if width == 1 else "utf-16-le"), bool(is_readable))
