"""Five fixed structures of a PE file, and the one edit that removes each. Edited bytes stay in memory.

No edit moves a section or modifies code, and the header's checksum is unchanged. Isolated workers import this module.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dehusk.core.sample import Sample
from dehusk.features.protocols import EncodedRow, Extractor
from dehusk.pe.certificate import find_signatures
from dehusk.pe.files import compute_digests, read_file
from dehusk.pe.image import CERTIFICATE_TABLE, EXPORT_TABLE, RESOURCE_TABLE, Image
from dehusk.pe.regions.layout import iter_overlay_spans
from dehusk.pe.regions.spans import Region
from dehusk.pe.regions.tables import DEBUG_ENTRY, DEBUG_TABLE, LOAD_CONFIG, MAX_DEBUG_ENTRIES
from dehusk.pe.rich import read_rich_header

VERSION_TYPE = 16
SIGNATURE_ALIGNMENT = 8
MAX_FILE_BYTES = 16 << 20


class Splice(NamedTuple):
    """Replaces the bytes from `start` to `stop` by `replacement`, or by as many zeros if that is None."""

    start: int
    stop: int
    replacement: bytes | None = None


def find_structure_edits(image: Image) -> dict[str, list[Splice]]:
    """Return the splices that remove each structure of STRUCTURE_EDITORS that `image` has."""
    edits = {name: list(create_splices(image)) for name, create_splices in STRUCTURE_EDITORS.items()}
    return {name: splices for name, splices in edits.items() if splices}


def apply_splices(data: bytes, splices: Sequence[Splice]) -> bytes:
    edited = bytearray(data)
    for start, stop, replacement in sorted(
        splices, key=lambda splice: -splice.start
    ):  # a deletion shifts later offsets
        edited[start:stop] = bytes(stop - start) if replacement is None else replacement
    return bytes(edited)


def _find_overlay_start(image: Image) -> int:
    return next(iter_overlay_spans(image)).start


def _find_signature_range(image: Image) -> range:
    """Return the offsets of the signature that the directory names or a packer left at the end, not an embedded one."""
    size, overlay = len(image.data), _find_overlay_start(image)
    if image.is_signed:
        start, stop, *_ = next(span for span in iter_overlay_spans(image) if span.region is Region.CERTIFICATE)
    else:
        last = (span for span in find_signatures(image.data) if span[1] > size - SIGNATURE_ALIGNMENT)
        start, stop = next(last, (size, size))[0], size
        if image.data.find(b"This program ", overlay, start) >= 0:  # it ends an appended program
            start = size
    return range(start, stop) if overlay <= start < stop else range(size, size)


def _get_certificate_entry_offset(image: Image) -> int:
    return image.pe.OPTIONAL_HEADER.DATA_DIRECTORY[CERTIFICATE_TABLE].get_file_offset()


def _remove_signature(image: Image) -> Iterator[Splice]:
    if signature := _find_signature_range(image):
        yield Splice(signature.start, signature.stop, b"")
        if image.is_signed:
            yield Splice(entry := _get_certificate_entry_offset(image), entry + 8)


def _remove_other_overlay(image: Image) -> Iterator[Splice]:
    start, signature, data = _find_overlay_start(image), _find_signature_range(image), image.data
    other_bytes = data[start : signature.start] + data[signature.stop :]
    if len(other_bytes) < 2 * SIGNATURE_ALIGNMENT and not any(other_bytes):  # the padding around a signature
        return
    yield Splice(start, signature.start, b"")
    if signature.stop < len(data):
        yield Splice(signature.stop, len(data), b"")
    if signature and image.is_signed:
        yield Splice(
            entry := _get_certificate_entry_offset(image), entry + 8, struct.pack("<II", start, len(signature))
        )
    coff = image.pe.FILE_HEADER
    if coff.PointerToSymbolTable >= start:
        yield Splice(pointer := coff.get_field_absolute_offset("PointerToSymbolTable"), pointer + 8)


def _remove_rich_header(image: Image) -> Iterator[Splice]:
    if rich := read_rich_header(image):
        yield Splice(rich.offset, rich.offset + rich.size)


def _remove_version_resource(image: Image) -> Iterator[Splice]:
    """Zero the resource's bytes, and remove its entry from the root of the resource tree."""
    root = image.get_directory(RESOURCE_TABLE)
    spans = {(item.offset, item.offset + item.size) for item in image.resources if item.type == VERSION_TYPE}
    if root is None or not spans:
        return
    named_count, id_count = struct.unpack_from("<HH", image.data, root.offset + 12)
    first = root.offset + 16 + 8 * named_count
    table = image.data[first : first + 8 * id_count]
    entries = (table[offset : offset + 8] for offset in range(0, len(table), 8))
    kept = [entry for entry in entries if int.from_bytes(entry[:4], "little") != VERSION_TYPE]
    yield Splice(root.offset + 14, root.offset + 16, struct.pack("<H", len(kept)))
    yield Splice(first, first + len(table), b"".join(kept).ljust(len(table), b"\0"))
    yield from (Splice(*span) for span in spans)


def _remove_timestamps(image: Image) -> Iterator[Splice]:
    """Zero the timestamps of the file header and of four tables, where it is the second 32-bit word."""
    offsets = [image.pe.FILE_HEADER.get_field_absolute_offset("TimeDateStamp")]
    offsets += [
        table.offset + 4
        for index in (EXPORT_TABLE, RESOURCE_TABLE, LOAD_CONFIG)
        if (table := image.get_directory(index))
    ]
    if debug := image.get_directory(DEBUG_TABLE):
        count = min(debug.size // DEBUG_ENTRY.size, MAX_DEBUG_ENTRIES)
        offsets += [debug.offset + DEBUG_ENTRY.size * number + 4 for number in range(count)]
    yield from (
        Splice(offset, offset + 4)
        for offset in offsets
        if offset + 4 <= len(image.data) and any(image.data[offset : offset + 4])
    )


STRUCTURE_EDITORS: dict[str, Callable[[Image], Iterator[Splice]]] = {
    "signature": _remove_signature,
    "other overlay": _remove_other_overlay,
    "Rich header": _remove_rich_header,
    "version resource": _remove_version_resource,
    "timestamps": _remove_timestamps,
}


class EditableFile(NamedTuple):
    """A file, its dataset row, and the edit for each structure that is tested on it."""

    path: Path
    row: int
    edits: dict[str, list[Splice]]

    def build_versions(self) -> list[bytes]:
        """Return the original bytes, followed by the result of each edit alone."""
        data = read_file(self.path)
        return [data, *(apply_splices(data, splices) for splices in self.edits.values())]


class EditedFiles(NamedTuple):
    files: list[EditableFile]
    prevalences: dict[str, float]  # the fraction of the inspected files that have each structure
    extractor: Extractor | None  # None for a model that reads bytes
    extracted: list[tuple[EditableFile, list[EncodedRow]]]  # the files that have a result of `extract_versions`


@dataclass(frozen=True)
class EditFinder:
    """A worker job that returns a sample's edits, or None if it is too large or is no held-out row."""

    row_by_id: Mapping[str, int]  # by a file's digest or name
    hash_algorithms: Sequence[str]

    def __call__(self, sample: Sample) -> EditableFile | None:
        if sample.path.stat().st_size > MAX_FILE_BYTES:
            return None
        data = read_file(sample.path)
        digests = compute_digests(data, self.hash_algorithms, sample.sha256)
        row = next((self.row_by_id[key] for key in (*digests, sample.name) if key in self.row_by_id), None)
        return None if row is None else EditableFile(sample.path, row, find_structure_edits(Image(data)))


def extract_versions(extractor: Extractor, file: EditableFile) -> list[EncodedRow]:
    """Return the features of each of `file.build_versions()`."""
    return [extractor.extract_row(Image(data)) for data in file.build_versions()]
