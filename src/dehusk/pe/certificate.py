"""Locate Authenticode signatures, and identify the ASN.1 field that contains a byte range."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice

from asn1crypto import algos, cms, core, keys, parser, tsp, x509  # noqa: F401 (`tsp` registers time-stamp types)

from dehusk.schema.observations import CertificateField

# WIN_CERTIFICATE's revision and type, then a ContentInfo that starts with the OID of PKCS #7 signed data.
_SIGNED_DATA = bytes.fromhex("06092a864886f70d010702")
_ENTRY_PREFIX = re.compile(rb"\x00[\x01\x02]\x02\x00\x30(?:\x80|\x81.|\x82..|\x83...)\Z", re.DOTALL)
_ENTRY_HEADER_BYTES = 8
_MAX_SIGNATURES = 64
_MAX_CHILDREN = 1024
_MAX_DEPTH = 48
_MAX_VALUE_LENGTH = 120
_BIT_STRING, _OCTET_STRING, _OID = 3, 4, 6
ASN1_ERRORS = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, RecursionError)

_MICROSOFT_OIDS = {
    "1.3.6.1.4.1.311.2.1.4": "Authenticode indirect data",
    "1.3.6.1.4.1.311.2.1.11": "Authenticode statement type",
    "1.3.6.1.4.1.311.2.1.12": "Authenticode program information",
    "1.3.6.1.4.1.311.2.1.15": "Authenticode PE image data",
    "1.3.6.1.4.1.311.2.3.1": "Authenticode page hashes (SHA-1)",
    "1.3.6.1.4.1.311.2.3.2": "Authenticode page hashes (SHA-256)",
}
_OID_TABLES: dict[type, str] = {
    x509.KeyPurposeId: " key purpose",
    x509.NameType: "",
    x509.ExtensionId: " extension",
    x509.AccessMethod: " access method",
    x509.PolicyIdentifier: "",
    x509.PolicyQualifierId: "",
    cms.CMSAttributeType: " attribute",
    cms.ContentType: " content",
    algos.SignedDigestAlgorithmId: " signature",
    algos.DigestAlgorithmId: " digest",
    keys.PublicKeyAlgorithmId: " key",
    keys.NamedCurve: " curve",
}


def find_signatures(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the (start, stop) of each WIN_CERTIFICATE in `data`, by content: a packer may have cleared the directory
    entry.
    """
    position = 0
    for _ in range(_MAX_SIGNATURES):
        oid_offset = data.find(_SIGNED_DATA, position)
        if oid_offset < 0:
            return
        position = oid_offset + 1
        prefix = _ENTRY_PREFIX.search(data, max(oid_offset - 9, 4), oid_offset)
        if prefix:
            start = prefix.start() - 4
            stop = min(start + int.from_bytes(data[start : start + 4], "little"), len(data))
            if stop > oid_offset:
                yield start, stop
                position = stop


def get_oid_name(dotted: str) -> str | None:
    return load_oid_names().get(dotted)


@cache
def load_oid_names() -> dict[str, str]:
    """Return readable names by dotted OID."""
    return _MICROSOFT_OIDS | {
        dotted: name.replace("_", " ").replace("time stamp", "time-stamp") + suffix
        for table, suffix in _OID_TABLES.items()
        for dotted, name in table._map.items()  # type: ignore[attr-defined]
    }


@dataclass(frozen=True, slots=True)
class _Element:
    start: int
    contents_start: int
    stop: int
    universal_tag: int | None
    constructed: bool
    contents: bytes


def describe_field(table: bytes, start: int, stop: int) -> CertificateField:
    """Describe the innermost ASN.1 field that overlaps most of `table[start:stop]`.

    `table` is one or more WIN_CERTIFICATE entries. Malformed input gives a less specific description, not an exception.
    """
    entry_offset = _find_entry_offset(table, (start + stop) // 2)
    element = next(
        _iter_elements(table[entry_offset + _ENTRY_HEADER_BYTES :], entry_offset + _ENTRY_HEADER_BYTES), None
    )
    if stop <= entry_offset + _ENTRY_HEADER_BYTES:
        return CertificateField(path="", kind="WIN_CERTIFICATE header", value=table[start:stop].hex())
    if element is None or start >= element.stop:
        return CertificateField(path="", kind="bytes outside the signature", value=table[start:stop].hex())
    schema = _load_schema(table[element.start : element.stop])
    path, oid = "", None
    for _ in range(_MAX_DEPTH):
        children = _parse_children(element)
        if children and children[0].universal_tag == _OID:
            oid = _decode_oid(children[0])
            oid = None if oid in cms.ContentType._map else oid  # a content type does not describe a single field
        overlaps = [min(child.stop, stop) - max(child.start, start) for child in children]
        if max(overlaps, default=0) <= 0:
            break
        index = overlaps.index(max(overlaps))
        child = children[index]
        path_component, schema = _resolve_child(schema, element, table[child.start : child.stop], index)
        path, element = path + path_component, child
    if element.universal_tag == _OID:
        oid = _decode_oid(element)
    kind, value = _decode_value(table[element.start : element.stop], element)
    return CertificateField(path=path.lstrip("."), kind=kind, value=value, oid=oid, oid_name=oid and get_oid_name(oid))


def _find_entry_offset(table: bytes, offset: int) -> int:
    entry_offset = 0
    for _ in range(_MAX_SIGNATURES):
        length = int.from_bytes(table[entry_offset : entry_offset + 4], "little")
        next_offset = entry_offset + (length + 7) // 8 * 8
        if length < _ENTRY_HEADER_BYTES or next_offset > offset or not any(table[next_offset : next_offset + 4]):
            break
        entry_offset = next_offset
    return entry_offset


def _iter_elements(encoded: bytes, base: int) -> Iterator[_Element]:
    """Yield consecutive elements of `encoded` up to the first malformed one, with offsets shifted by `base`."""
    position = 0
    while position < len(encoded):
        try:
            tag_class, method, tag, header, contents, trailer = parser.parse(encoded[position:])
        except ASN1_ERRORS:
            return
        start = base + position
        position += len(header) + len(contents) + len(trailer)
        yield _Element(start, start + len(header), base + position, None if tag_class else tag, bool(method), contents)


def _parse_children(element: _Element) -> list[_Element]:
    if element.constructed:
        return list(islice(_iter_elements(element.contents, element.contents_start), _MAX_CHILDREN))
    if element.universal_tag not in (_BIT_STRING, _OCTET_STRING):
        return []
    # Extensions and keys are DER wrapped in a string; a hash is not, although its first bytes may parse as DER.
    unused_bits = int(element.universal_tag == _BIT_STRING)
    inner = next(_iter_elements(element.contents[unused_bits:], element.contents_start + unused_bits), None)
    return [inner] if inner and inner.stop == element.stop and inner.universal_tag is not None else []


def _load_schema(encoded: bytes) -> core.Asn1Value | None:
    try:
        return cms.ContentInfo.load(encoded)
    except ASN1_ERRORS:
        return None


def _resolve_child(
    schema: core.Asn1Value | None, parent: _Element, child: bytes, index: int
) -> tuple[str, core.Asn1Value | None]:
    """Return the path component and schema of `child`: its field name if the type is known, otherwise `index`."""
    try:
        while isinstance(schema, core.Choice | core.Any):
            schema = schema.chosen if isinstance(schema, core.Choice) else schema.parsed
        if isinstance(schema, core.ParsableOctetString):
            return "", schema.parsed
        if schema is not None and schema.explicit and len(schema.contents) < len(parent.contents):
            return "", schema  # an explicit tag is a level of the encoding, not of the schema
        if isinstance(schema, core.SequenceOf):
            return f"[{index}]", schema[index]
        if isinstance(schema, core.Sequence):
            for name, *_ in schema._fields:
                if schema[name].dump() == child:
                    return f".{name}", schema[name]
    except ASN1_ERRORS:
        pass
    return f"[{index}]", None


def _decode_oid(element: _Element) -> str | None:
    try:
        return core.ObjectIdentifier(contents=element.contents[:_MAX_VALUE_LENGTH]).dotted
    except ASN1_ERRORS:
        return None


def _decode_value(encoded: bytes, element: _Element) -> tuple[str, str]:
    kind, value = "tagged value", None
    if element.universal_tag is not None:
        try:
            typed = core.load(encoded)
            kind = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", type(typed).__name__).lower()
            if isinstance(typed, core.AbstractString | core.Boolean):
                value = str(typed.native)
        except ASN1_ERRORS:
            pass
    if element.universal_tag == _OID:
        value = _decode_oid(element)
    if value is None:
        is_text = re.fullmatch(rb"[ -~]{4,}", element.contents)
        value = element.contents.decode() if is_text else element.contents[:_MAX_VALUE_LENGTH].hex()
    return kind, value if len(value) <= _MAX_VALUE_LENGTH else value[:_MAX_VALUE_LENGTH] + "..."
