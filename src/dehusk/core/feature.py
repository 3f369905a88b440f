"""The parsed form of a column name."""

from dataclasses import dataclass
from enum import StrEnum

CASE_FOLDED = "case-folded"  # the `detail` of a string whose table may have lower-cased it


class Family(StrEnum):
    """The kind of measurement that a column contains."""

    NGRAM = "ngram"
    STRING = "string"
    OPCODE = "opcode"
    IMPORT = "import"
    DLL = "dll"
    EXPORT = "export"
    RICH = "rich"
    HEADER = "header"
    SECTION = "section"
    DIRECTORY = "directory"
    RESOURCE = "resource"
    GENERIC = "generic"  # whole-file measures, and counts of imports or strings
    HISTOGRAM = "histogram"
    SANDBOX = "sandbox"  # an event that a sandbox recorded
    CAPABILITY = "capability"  # from a capa result
    BOOKKEEPING = "bookkeeping"  # labels, hashes, sources, antivirus verdicts: not computed from one file
    UNRECOGNISED = "unrecognised"


@dataclass(frozen=True, slots=True)
class Feature:
    """A column name and the components that `parse_feature` found in it."""

    name: str
    family: Family
    payload: bytes = b""  # of an n-gram or string
    mnemonics: tuple[str, ...] = ()  # of an opcode n-gram
    token: str = ""  # a lower-cased API or DLL name, or a field's canonical name
    location: str = ""  # the section of a section field ("section 3"), or the DLL of an import
    detail: str = ""  # which bit, bucket, entry or value of a field
    title: str = ""  # a description for reports, if the feature set defines one

    @property
    def is_static(self) -> bool:
        """Whether the column is a recognised measurement of one file, including sandbox and capa output."""
        return self.family not in (Family.BOOKKEEPING, Family.UNRECOGNISED)
