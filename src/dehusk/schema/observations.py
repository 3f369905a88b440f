"""Byte-level evidence about a feature, complete enough to render without the files.

Every string here comes from a sample, so it is untrusted and renderers must escape it.
"""

from typing import Literal

from pydantic import Field

from dehusk.schema.base import Document


class DisassemblyLine(Document):
    """One instruction, starting on a real instruction boundary."""

    offset: int  # in the file
    hex: str
    text: str  # "push ecx"
    in_hit: bool


class CertificateField(Document):
    """The innermost ASN.1 element of a signature that contains a hit."""

    path: str  # "content.certificates[1].tbs_certificate.extensions[3].extn_value[0]"
    kind: str  # "object identifier", "printable string"
    value: str  # decoded, and truncated if long
    oid: str | None = None  # dotted: the element itself, or the identifier that defines its meaning
    oid_name: str | None = None  # "time stamping"


class Excerpt(Document):
    """One typical hit, with the bytes around it."""

    file: str  # relative to the directory or manifest
    sha256: str
    category: str
    offset: int  # of the hit, in the file
    length: int
    region: str  # a key of `Observation.regions`
    section: str | None = None
    detail: str | None = None  # a key of `Observation.roles`
    context_offset: int  # of the first byte of `hex` and the first character of `text`
    hex: str  # two digits per byte, no spaces
    text: str  # one character per byte, "." where unprintable
    disassembly: tuple[DisassemblyLine, ...] = ()  # of an import: around a call to it
    certificate: CertificateField | None = None
    string: str | None = None  # the whole ASCII or UTF-16 string that the hit is part of

    @property
    def hit_range(self) -> tuple[int, int]:
        """The hit's bytes within the context: `text[start:stop]`, `hex[2 * start : 2 * stop]`."""
        start = self.offset - self.context_offset
        return start, min(start + self.length, len(self.text))


class ToolchainMarkerShare(Document):
    """How often a toolchain marker, such as a Rich header, co-occurs with the feature."""

    mark: str
    with_hit: float  # share of the files with a hit that have the marker
    without_hit: float | None  # null where every file has a hit


class ReproductionCheck(Document):
    """Whether recomputing one feature from the files reproduces the table's values."""

    status: Literal["reproduced", "contradicted", "no table"]
    compared: int = 0  # rows that have a file
    agreeing: int = 0


class Observation(Document):
    """The locations of one feature in the files."""

    searched: dict[str, int]  # files, by category
    with_hits: dict[str, int]  # files, by category; for a numeric field, those where it is not zero
    hits: int  # hits examined; a file with many contributes an evenly spaced sample
    reproduction: ReproductionCheck
    # Files with a hit have equal weight, so no large file dominates. Descending; each sums to 1 or is empty.
    # For a histogram bin, each file is weighted by its value in that bin.
    regions: dict[str, float]
    sections: dict[str, float]  # "(none)" for headers and overlay
    # Finer than `regions`, and the basis of the verdict: "function prologues and epilogues", "the signature".
    roles: dict[str, float] = Field(default_factory=dict)
    strings: dict[str, int]  # the most frequent complete strings that contain a hit -> file count
    excerpts: tuple[Excerpt, ...] = ()
    marks: tuple[ToolchainMarkerShare, ...] = ()  # most discriminative first
    withheld: str | None = None  # why these files support no verdict, in complete sentences; else null


class SkippedFile(Document):
    file: str
    reason: str


class FileCoverage(Document):
    """How many of the dataset's rows have a readable file."""

    read: dict[str, int]  # files, by category
    skipped: tuple[SkippedFile, ...] = ()
    rows: dict[str, int] | None = None  # of the table, by category; null without a table
    rows_with_file: dict[str, int] | None = None
    files_without_row: int = 0  # read, but excluded from every observation
    packing_labels_checked: int = 0  # files with a supplied packing label and conclusive packing indicators
    packing_labels_contradicted: int = 0
