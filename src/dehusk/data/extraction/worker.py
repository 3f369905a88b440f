"""The per-file step of extraction. It is separate from `pipeline` so that worker processes do not import pyarrow."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dehusk.features.protocols import EncodedRow, Extractor
from dehusk.pe.files import read_file
from dehusk.pe.image import Image
from dehusk.pe.packing import assess_packing
from dehusk.pe.signatures import get_signatures_digest
from dehusk.pe.toolchain import UNKNOWN_COMPILER, identify_compiler, identify_container, identify_wrapper
from dehusk.runtime.cache import Cache


class ExtractedRow(NamedTuple):
    """One file's features, and the metadata derived from its bytes."""

    sha256: str
    signed: bool
    packed: bool | None
    packer: str | None
    toolchain: str
    wrapper: str
    features: EncodedRow

    def to_bytes(self) -> bytes:
        """Serialise as one line of JSON followed by the raw numeric values."""
        return json.dumps([*self[:-1], self.features.texts]).encode() + b"\n" + self.features.numbers

    @classmethod
    def from_bytes(cls, encoded: bytes) -> ExtractedRow:
        """Parse the output of `to_bytes`."""
        header, _, numbers = encoded.partition(b"\n")
        *metadata, texts = json.loads(header)
        return cls._make([*metadata, EncodedRow(numbers, texts)])


@dataclass(frozen=True)
class RowExtractor:
    """Maps a path to a serialised ExtractedRow. Each row is cached immediately, so an interrupted run can resume."""

    extractor: Extractor
    cache: Cache
    version: str  # of the extraction code; part of the cache key

    def __call__(self, path: Path) -> bytes:
        data = read_file(path)
        sha256 = hashlib.sha256(data).hexdigest()
        key = f"{self.version} {get_signatures_digest()} {self.extractor.cache_key} {sha256}"
        if (encoded := self.cache.get(key)) is None:
            image = Image(data)
            packing, container = assess_packing(image), identify_container(image)
            encoded = ExtractedRow(
                sha256,
                image.is_signed,
                packing.packed,
                packing.packer,
                # The compiler of an installer's stub says nothing about the program inside.
                UNKNOWN_COMPILER if container else identify_compiler(image),
                identify_wrapper(image, packing, container),
                self.extractor.extract_row(image),
            ).to_bytes()
            self.cache.put(key, encoded)
        return encoded
