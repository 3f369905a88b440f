"""One file listed in a directory or manifest."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dehusk.core.taxonomy import get_category


@dataclass(frozen=True, slots=True)
class Sample:
    """A file path with the labels that the user supplied. None means unknown."""

    path: Path
    name: str  # relative to the directory or manifest; results store this, never `path`
    malicious: bool | None = None
    packed: bool | None = None
    group: str | None = None
    label_cell: tuple[str, str] | None = None  # (manifest column, or "" for a directory name; the label's text)
    cells: Mapping[str, str | None] = field(default_factory=dict, compare=False)  # its manifest row, without the path
    sha256: str | None = None  # set once the file has been extracted, so that later steps need not hash it again

    @property
    def category(self) -> str:
        return get_category(self.malicious, self.packed)


def shuffle_samples(samples: Iterable[Sample]) -> list[Sample]:
    """Order `samples` by a hash of their names, so that every prefix is a sample of every category."""
    return sorted(samples, key=lambda sample: hashlib.sha256(sample.name.encode(errors="replace")).digest())
