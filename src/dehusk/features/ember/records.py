"""The schema of a raw EMBER record, so that one pass parses and validates it. Undeclared keys are skipped.

The lists of counts, imports and exports are most of a record. They stay `Raw`, and `batch` decodes them.
"""

from collections.abc import Iterable
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct, field

from dehusk.features.ember import columns
from dehusk.features.ember import constants as tables

type Record = Any  # an instance of one of RECORD_TYPES
type Text = tuple[str, ...]


def _define_group(name: str, numbers: Iterable[str], **others: tuple[Any, Any]) -> Any:
    """Define a struct in which every field has a default, because version 3 writes {} for a non-PE file's groups."""
    fields = [*((key, float, 0.0) for key in numbers), *((key, *definition) for key, definition in others.items())]
    return msgspec.defstruct(name, fields, frozen=True, gc=False)


def _define_subgroup(kind: Any) -> tuple[Any, Any]:
    return kind, kind()


class Section(Struct, gc=False):
    name: str
    size: float
    entropy: float
    vsize: float
    props: Text
    size_ratio: float = 0.0
    vsize_ratio: float = 0.0


class Directory(Struct, gc=False):
    name: str = ""
    size: float = 0.0
    virtual_address: float = 0.0
    has_relocs: float = 0.0
    has_dynamic_relocs: float = 0.0


class Strings(Struct, gc=False):
    numstrings: float
    avlength: float
    printables: float
    printabledist: Raw
    entropy: float


class V2Strings(Strings, gc=False):
    paths: float
    urls: float
    registry: float
    MZ: float


class V3Strings(Strings, gc=False):
    string_counts: dict[Literal[tables.PATTERN_KEYS], float]  # type: ignore[valid-type]


class V3General(Struct, gc=False):
    size: float
    entropy: float
    is_pe: float
    start_bytes: tuple[float, float, float, float]


_Header: Any = _define_group(
    "Header",
    (),
    coff=_define_subgroup(_define_group("Coff", columns.COFF_FIELDS, machine=(str, ""), characteristics=(Text, ()))),
    optional=_define_subgroup(
        _define_group(
            "Optional",
            columns.OPTIONAL_FIELDS,
            subsystem=(str, ""),
            dll_characteristics=(Text, ()),
            magic=(int | str, ""),
        )
    ),
    dos=_define_subgroup(_define_group("Dos", tables.DOS_FIELDS)),
)
_Sections: Any = _define_group(
    "Sections",
    (),
    entry=(str | None, None),
    sections=(tuple[Section, ...], ()),
    overlay=_define_subgroup(_define_group("Overlay", ("size", "size_ratio", "entropy"))),
)
_V2General: Any = _define_group("General", ("size", *columns.V2_GENERAL_FIELDS))
_Signature: Any = _define_group("Signature", columns.SIGNATURE_FIELDS)


class RecordMetadata(Struct, gc=False):
    """The fields of a record that are not features."""

    sha256: str | None = None
    sha1: str | None = None
    md5: str | None = None
    label: int | None = None
    subset: str | None = None
    appeared: str | None = None
    first_submission_date: Annotated[float, Meta(ge=0, le=2**37)] | None = None
    avclass: str | None = None
    family: str | None = None
    detection_ratio: str | None = None
    file_type: str | None = None
    behavior: Text | None = None
    file_property: Text | None = None
    packer: Text | None = None
    exploit: Text | None = None
    threat_group: Text | None = field(default=None, name="group")


class _Common(RecordMetadata, kw_only=True, gc=False):
    histogram: Raw
    byteentropy: Raw
    header: _Header
    section: _Sections
    imports: dict[str, Raw]
    exports: Raw


class Version1(_Common, kw_only=True, gc=False):
    strings: V2Strings
    general: _V2General


class Version2(Version1, kw_only=True, gc=False):
    datadirectories: tuple[Directory, ...]


class Version3(_Common, kw_only=True, gc=False):
    strings: V3Strings
    general: V3General
    datadirectories: tuple[Directory, ...]
    richheader: tuple[Annotated[int, Meta(ge=0, le=2**53)], ...]
    authenticode: _Signature
    pefilewarnings: Text


_get_metadata_values = attrgetter(*RecordMetadata.__struct_fields__)
RECORD_TYPES: dict[int, type[Struct]] = {1: Version1, 2: Version2, 3: Version3}


def detect_record_version(record: object) -> int | None:
    """Return the EMBER version of the parsed JSON object `record`, or None if it is no EMBER record."""
    if not isinstance(record, dict) or not {"histogram", "byteentropy", "strings", "general"} <= record.keys():
        return None
    return 3 if "richheader" in record else 2 if "datadirectories" in record else 1


def copy_metadata(record: Record) -> RecordMetadata:
    """Return a copy of the metadata of `record`, so that the rest of it can be freed."""
    return RecordMetadata(*_get_metadata_values(record))
