"""Select the samples that may be wrapped: distinct, complete PE files that are not labelled malicious."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from dehusk.core.sample import Sample
from dehusk.pe.files import read_file
from dehusk.pe.image import Image, MalformedFileError
from dehusk.pe.packing import assess_packing
from dehusk.runtime.progress import track_progress

MALICIOUS_REASON = "it is labelled malicious, and only harmless files are wrapped"
MAX_STEM_LENGTH = 50  # characters; at up to 4 bytes each, this stays within the usual limit of 255 bytes per name
# Characters that Windows forbids in a file name or that a manifest cannot hold, and a trailing dot or space.
_UNSAFE_CHARACTER_PATTERN = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f-\x9f\ud800-\udfff]|[.\s]\Z')


@dataclass(frozen=True)
class Original:
    """A sample that may be wrapped."""

    sample: Sample
    sha256: str
    is_packed: bool | None
    is_signed: bool
    is_dll: bool

    def build_file_name(self, suffix: str | None = None) -> str:
        """Return a portable, unique name for a copy, with the sample's suffix or else `suffix`."""
        name = PurePosixPath(_UNSAFE_CHARACTER_PATTERN.sub("_", PurePosixPath(self.sample.name).name))
        return f"{name.stem[:MAX_STEM_LENGTH]}-{self.sha256[:12]}{suffix or name.suffix[:9].rstrip()}"


def select_originals(samples: Sequence[Sample]) -> tuple[list[Original], list[tuple[Sample, str]]]:
    """Return the samples to wrap, and each other sample with the reason for skipping it."""
    malicious_digests = set()  # an unlabelled duplicate of a malicious file is skipped too
    for sample in samples:
        if sample.malicious:
            with suppress(MalformedFileError):
                malicious_digests.add(hashlib.sha256(read_file(sample.path)).hexdigest())
    originals: dict[str, Original] = {}
    skipped = []
    for sample in track_progress(samples, "Reading files", len(samples)):
        if sample.malicious:
            skipped.append((sample, MALICIOUS_REASON))
            continue
        try:
            image = Image(read_file(sample.path))
        except MalformedFileError as error:
            skipped.append((sample, error.reason))
            continue
        sha256 = hashlib.sha256(image.data).hexdigest()
        if sha256 in malicious_digests:
            skipped.append((sample, "it is identical to a file that is labelled malicious"))
        elif sha256 in originals:
            skipped.append((sample, f"it is identical to {originals[sha256].sample.name}"))
        else:
            is_packed = assess_packing(image).packed if sample.packed is None else sample.packed
            originals[sha256] = Original(sample, sha256, is_packed, image.is_signed, bool(image.pe.is_dll()))
    return list(originals.values()), skipped
