"""Recognise an arbitrary window of DER, the encoding of certificates and signatures.

A window is parsed as the suffix of one element followed by whole elements. Each parse is scored in bits, as the log
likelihood ratio of the bytes in a certificate against elsewhere in an executable. Known object identifiers (OIDs) and
lengths that nest exactly score highest. A cost is a negative log probability, in bits.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from math import log2
from typing import NamedTuple

_MIN_SCORE = 9.0
_MAX_WINDOW_BYTES = 512
_MIN_PARTIAL_PARSE_SCORE = 40.0  # from this score, an invalid element ends a parse instead of rejecting it
_WINDOW_START_COST = 2.0  # for the choice of the offset at which the window starts
_SEQUENCE, _SET, _OID = 0x30, 0x31, 0x06

# tag: (name, cost in bits). Costs are rough frequencies in X.509 and PKCS #7.
_TAGS = {
    0x30: ("SEQUENCE", 1.5), 0x06: ("OID", 2.5), 0x31: ("SET", 3.0), 0x13: ("PrintableString", 3.5),
    0x04: ("OCTET STRING", 3.5), 0x05: ("NULL", 4.5), 0x02: ("INTEGER", 4.5), 0x03: ("BIT STRING", 5.0),
    0xA0: ("[0]", 4.5), 0x01: ("BOOLEAN", 6.0), 0x17: ("UTCTime", 5.5), 0x0C: ("UTF8String", 5.5),
    0x16: ("IA5String", 7.0), 0x86: ("URI", 5.5), 0xA1: ("[1]", 7.0), 0xA2: ("[2]", 8.0), 0xA3: ("[3]", 6.5),
    0xA4: ("[4]", 7.5), 0x80: ("[0]", 6.5), 0x18: ("GeneralizedTime", 8.0), 0x14: ("TeletexString", 9.0),
    0x1E: ("BMPString", 9.0),
}  # fmt: skip
_TEXT_TAGS = frozenset((0x13, 0x0C, 0x16, 0x86, 0x14, 0x17, 0x18))
# Elements, or element prefixes, that rarely vary: the cost of their bytes after the tag.
_FIXED_ELEMENT_COSTS = {
    b"\x05\x00": 0.0, b"\x01\x01\xff": 0.0, b"\x17\x0d": 0.0, b"\x18\x0f": 1.0, b"\x18\x13": 1.0,
    b"\x02\x03\x01\x00\x01": 2.5, b"\xa0\x03\x02\x01\x02": 2.0, b"\x02\x01\x01": 3.0, b"\x02\x01\x00": 4.0,
    b"\x02\x82\x01\x01\x00": 3.5, b"\x02\x82\x02\x01\x00": 3.5, b"\x02\x81\x81\x00": 5.0, b"\x02\x10": 3.0,
    b"\x03\x82\x01\x01\x00": 3.0, b"\x03\x82\x02\x01\x00": 3.0, b"\x03\x81\x81\x00": 5.0, b"\x03\x81\x8d\x00": 5.0,
    b"\x03\x82\x01\x0f\x00": 3.0, b"\x03\x82\x02\x0f\x00": 3.0, b"\x03\x02\x01\x06": 3.5, b"\x03\x02\x01\x86": 3.5,
    b"\x03\x02\x07\x80": 3.5, b"\x03\x02\x06\xc0": 5.0, b"\x04\x14": 3.0, b"\x04\x20": 4.0, b"\x80\x14": 0.5,
    b"\x04\x82\x01\x00": 5.0, b"\x04\x82\x02\x00": 5.0, b"\x13\x02US": 3.0, b"\x30\x00": 7.0,
}  # fmt: skip
_TIME_HEADERS = (b"\x17\x0d", b"\x18\x0f", b"\x18\x13")  # the time follows as text
_FIXED_PREFIX_COSTS = {
    element[:stop]: cost
    for element, cost in sorted(_FIXED_ELEMENT_COSTS.items(), key=lambda item: -item[1])
    for stop in range(2, len(element) + 1)
}
_FIXED_SUFFIX_COSTS = {
    element[start:]: cost + _TAGS[element[0]][1]
    for element, cost in _FIXED_ELEMENT_COSTS.items()
    for start in range(1, len(element))
    if element[1] == len(element) - 2
}
_PRINTABLE_PATTERN = re.compile(rb"[ -~]*")
_PLAIN_TEXT_PATTERN = re.compile(rb"[\t\n -~]+")
_AFTER_NAME_PATTERN = re.compile(rb"[01](?:.[01].?)?")
_NESTED_HEADERS_PATTERN = re.compile(rb"[01](.)0(.)(?:1.?)?\Z", re.DOTALL)
_TIME_SUFFIX_PATTERN = re.compile(rb"\d*Z")
_TAG_PATTERN = re.compile(b"[" + re.escape(bytes(_TAGS)) + b"]")
# The cost of each byte value outside certificates, where zeros, small numbers and letters are common.
_BACKGROUND_COSTS = [
    2.0 if byte == 0 else 4.5 if byte == 255 else 5.5 if byte <= 4 else 6.5 if byte <= 16 or 32 <= byte < 127 else 8.0
    for byte in range(256)
]

# The OIDs in nearly every Authenticode signature. Other known OIDs have a prior weight of 1.
_COMMON_OID_PATTERN = re.compile(
    r"2\.5\.4\.(3|6|7|8|10|11)|2\.5\.29\.(14|15|17|19|31|32|35|37)|1\.3\.6\.1\.5\.5\.7\.(1\.1|2\.[12]|3\.[38]|48\.[12])"
    r"|1\.2\.840\.113549\.1\.(1\.(1|5|11|12)|7\.[12]|9\.[3-6])|1\.3\.14\.3\.2\.26|2\.16\.840\.1\.101\.3\.4\.2\.1"
    r"|1\.3\.6\.1\.4\.1\.311\.2\.1\.(4|11|12|15)"
)
_COMMON_OID_WEIGHT = 20
_SIGNING_OIDS = {
    "1.3.6.1.4.1.311.2.1.21": "individual code signing",
    "1.3.6.1.4.1.311.2.1.22": "commercial code signing",
    "1.3.6.1.4.1.311.2.4.1": "Authenticode nested signature",
    "1.3.6.1.4.1.311.3.3.1": "Authenticode RFC 3161 time-stamp",
    "1.3.6.1.4.1.311.20.2": "Microsoft certificate template name",
    "1.3.6.1.4.1.311.21.1": "Microsoft CA version",
    "1.3.6.1.4.1.311.21.2": "Microsoft previous CA certificate hash",
    "1.3.6.1.4.1.311.21.7": "Microsoft certificate template",
    "1.2.840.113549.1.9.16.1.4": "time-stamp token content",
    "2.23.140.1.3": "extended-validation code-signing policy",
    "2.23.140.1.4.1": "code-signing policy",
    "2.23.140.1.4.2": "time-stamping policy",
    "2.16.840.1.113733.1.7.23.3": "VeriSign class 3 policy",
    "2.16.840.1.114412.3.1": "DigiCert code-signing policy",
    "2.16.840.1.114412.7.1": "DigiCert time-stamping policy",
    "1.3.6.1.4.1.6449.1.2.1.3.2": "Comodo code-signing policy",
    "1.3.6.1.4.1.4146.1.50": "GlobalSign code-signing policy",
}


class DerParse(NamedTuple):
    score: float  # in bits
    descriptions: tuple[str, ...]  # one for each element
    unparsed_length: int = 0  # trailing bytes that the parse does not cover


class _Element(NamedTuple):
    tag: int
    next_offset: int  # where parsing continues: at the first child, or after the element
    stop: int
    cost: float  # of the bytes up to `next_offset`
    description: str


class _OidMatch(NamedTuple):
    cost: float  # of these bytes, given that they are part of an OID
    description: str


class _OidTables(NamedTuple):
    """Keyed by substrings of encoded OIDs, tag and length included."""

    prefixes: dict[bytes, _OidMatch]  # including whole OIDs
    suffixes: dict[bytes, _OidMatch]  # proper suffixes
    infixes: dict[bytes, _OidMatch]  # substrings that reach neither end


def parse_der_window(window: bytes) -> DerParse | None:
    """Return the highest-scoring parse of `window` as DER, or None if no parse reaches the minimum score."""
    window = window[:_MAX_WINDOW_BYTES]
    if window.isalnum() or len(set(window)) < 3 or not (_TAG_PATTERN.search(window[:-1]) or _is_oid_part(window)):
        return None
    if _PLAIN_TEXT_PATTERN.fullmatch(window):
        return _parse_printable_window(window)
    if len(window) > 12 and window.count(0) * 3 > len(window):
        return None
    best = max(_iter_parses(window), default=None)
    if best is None or best.score < _MIN_SCORE:
        return None
    if best.unparsed_length:
        remainder = parse_der_window(window[-best.unparsed_length :])
        remainder = remainder or DerParse(0, (f"{best.unparsed_length} more bytes (not DER)",))
        return DerParse(best.score + remainder.score, best.descriptions + remainder.descriptions)
    return best


def format_der_parse(der_parse: DerParse) -> str:
    """List the named OIDs and strings in `der_parse`, or all its elements if it has none."""
    informative = [text for text in der_parse.descriptions if (" (" in text or '"' in text) and text != '""']
    return ", ".join(informative or der_parse.descriptions)


def _is_oid_part(window: bytes) -> bool:
    tables = _build_oid_tables()
    return window in tables.infixes or window in tables.suffixes or window[:-1] in tables.suffixes


def _parse_printable_window(text: bytes) -> DerParse | None:
    """The SEQUENCE and SET tags are the characters 0 and 1, so printable text needs lengths that fit exactly."""
    if text[0] + 1 < len(text) and _AFTER_NAME_PATTERN.fullmatch(text, text[0] + 1):
        return DerParse(_MIN_SCORE, (f'"{text[1 : text[0] + 1].decode()}"',))
    headers = _NESTED_HEADERS_PATTERN.search(text)
    if headers and headers[1][0] - headers[2][0] == 2:
        name = text[: headers.start()]
        if not name[-3:].replace(b".", b"0").isdigit():
            return DerParse(_MIN_SCORE, (f'"{name.decode()}"',) if len(name) > 1 else ("SET", "SEQUENCE"))
    return None


def _iter_parses(window: bytes) -> Iterator[DerParse]:
    """Try each possible tag as the first whole element, with each interpretation of the bytes before it."""
    tables = _build_oid_tables()
    if oid := tables.infixes.get(window) or tables.suffixes.get(window):
        yield DerParse(_compute_background_cost(window) - oid.cost - _WINDOW_START_COST - 2, (oid.description,))
    for tag_match in _TAG_PATTERN.finditer(window, 0, 64):
        start = tag_match.start()
        head = window[:start]
        if start == 0:
            yield from _parse_elements(window, 0, 0.0, [])
            continue
        if oid := tables.suffixes.get(head):
            score = _compute_background_cost(head) - oid.cost - _WINDOW_START_COST
            yield from _parse_elements(window, start, score, [oid.description] if start > 1 else [])
        if (cost := _FIXED_SUFFIX_COSTS.get(head)) is not None:
            yield from _parse_elements(window, start, _compute_background_cost(head) - cost - _WINDOW_START_COST, [])
        if start == 1 and head[0] < 0x80:  # the length of the enclosing element
            yield from _parse_elements(window, 1, -_WINDOW_START_COST, [], 1 + head[0])
        elif start == 2 and head[0] == 0x81 and head[1] >= 0x80:
            yield from _parse_elements(window, 2, 3 - _WINDOW_START_COST, [], 2 + head[1])
        elif start in (2, 3) and head[:-2] in (b"", b"\x82") and 0 < head[-2] < 0x40:
            score = 5 * (start - 2) - _WINDOW_START_COST
            yield from _parse_elements(window, start, score, [], start + int.from_bytes(head[-2:]))
        if _TIME_SUFFIX_PATTERN.fullmatch(head):
            yield from _parse_elements(window, start, 2.5 * start - _WINDOW_START_COST, [f'time "{head.decode()}"'])
        elif _PRINTABLE_PATTERN.fullmatch(head):
            score = 0.5 * min(start, 4) - _WINDOW_START_COST
            yield from _parse_elements(window, start, score, [f'"{head.decode()}"'] if start > 1 else [])
        elif start < len(window) - 2:  # the end of a key, hash or serial number
            score = _compute_background_cost(head) - 8 * start - _WINDOW_START_COST - 1
            yield from _parse_elements(window, start, score, [])


def _parse_elements(
    data: bytes, offset: int, score: float, descriptions: list[str], sequence_stop: int | None = None
) -> Iterator[DerParse]:
    """Extend a partial parse with the elements from `offset`, and yield the result unless it is invalid.

    `sequence_stop` is the end offset of a SEQUENCE whose contents start at `offset`.
    """
    open_stops = [] if sequence_stop is None else [sequence_stop]
    parent_tag = None if sequence_stop is None else _SEQUENCE
    while offset < len(data):
        while open_stops and open_stops[-1] <= offset:
            open_stops.pop()
        element = _parse_element(data, offset, open_stops[-1] if open_stops else None, parent_tag)
        if element is None:
            if score < _MIN_PARTIAL_PARSE_SCORE or len(data) <= 12:
                return
            break
        score += _compute_background_cost(data[offset : element.next_offset]) - element.cost
        descriptions.append(element.description)
        parent_tag = element.tag if element.next_offset < element.stop else None
        if parent_tag:
            open_stops.append(element.stop)
        offset = element.next_offset
    yield DerParse(score, tuple(descriptions), max(len(data) - offset, 0))


def _parse_element(data: bytes, offset: int, parent_stop: int | None, parent_tag: int | None) -> _Element | None:
    """Parse the element at `offset`. `parent_tag` is None unless the element is a first child."""
    tag = data[offset]
    if tag not in _TAGS:
        return None
    tag_name, cost = _TAGS[tag]
    if parent_tag == _SET:
        cost = 0.5 if tag == _SEQUENCE else cost + 1
    elif parent_tag == _SEQUENCE and tag == _OID:
        cost = 1.0
    if offset + 1 == len(data):
        return _Element(tag, offset + 1, offset + 1, cost, tag_name)
    if not (length_field := _parse_length(data, offset, parent_stop)):
        return None
    contents_start, stop, length_cost = length_field
    if tag == _OID:
        return _parse_oid(data, offset, stop, cost)
    contents = data[contents_start:stop]  # truncated at the end of the window
    for prefix_length in (5, 4, 3, 2):
        prefix = data[offset : offset + prefix_length]
        if prefix in _FIXED_PREFIX_COSTS and (prefix in _FIXED_ELEMENT_COSTS or offset + prefix_length > len(data)):
            cost += _FIXED_PREFIX_COSTS[prefix]
            if prefix in _TIME_HEADERS:
                if not re.fullmatch(rb"[\d.]*Z?", contents):
                    return None
                return _Element(tag, stop, stop, cost + 3.5 * len(contents), f'time "{contents.decode()}"')
            remainder = data[offset + len(prefix) : stop]
            if tag == 0x03 and remainder[:1] == b"\x30":  # a public key is DER inside a BIT STRING
                return _Element(tag, offset + len(prefix), stop, cost, tag_name)
            description = f'"{prefix[2:].decode()}"' if tag in _TEXT_TAGS else tag_name
            return _Element(tag, stop, stop, cost + 8 * len(remainder), description)
    if tag in (0x05, 0x01, 0x17, 0x18):
        return None
    cost += length_cost
    if tag & 0x20 or (tag == 0x04 and _has_nested_element(contents, stop - contents_start)):
        return _Element(tag, contents_start, stop, cost, tag_name)
    if tag in _TEXT_TAGS:
        if not _PRINTABLE_PATTERN.fullmatch(contents) or stop - contents_start < 2:
            return None
        description = f'"{contents.decode()}"' if contents else tag_name
        return _Element(tag, stop, stop, cost + 6.5 * len(contents) - 1.5 * min(len(contents), 4), description)
    if tag == 0x1E:
        description = f'"{contents.decode("utf-16-be", "ignore")}"'
        return _Element(tag, stop, stop, cost + _compute_background_cost(contents), description)
    return _Element(tag, stop, stop, cost + 8 * len(contents), tag_name)


def _parse_length(data: bytes, offset: int, parent_stop: int | None) -> tuple[int, int, float] | None:
    """Return the start and stop offsets of the contents of the element at `offset`, and the cost of its length field.

    Returns None if the length is not valid DER or exceeds `parent_stop`.
    """
    first_byte = data[offset + 1]
    extra_bytes = first_byte - 0x80 if first_byte > 0x80 else 0
    start = offset + 2 + extra_bytes
    if first_byte == 0x80 or extra_bytes > 2 or (first_byte == 0 and data[offset] not in (0x05, _SEQUENCE)):
        return None
    min_length = 128 * extra_bytes
    if start > len(data):  # the window ends inside a long-form length
        partial_length = data[offset + 2 :]
        fits_parent = parent_stop is None or parent_stop - offset > min_length
        if not fits_parent or (partial_length and not 0 < partial_length[0] < 0x40):
            return None
        return start, start + min_length, 3.0 + 3.5 * len(partial_length)
    length = int.from_bytes(data[offset + 2 : start]) if extra_bytes else first_byte
    stop = start + length
    if (extra_bytes and not min_length <= length < 0x4000) or (parent_stop is not None and stop > parent_stop):
        return None
    if stop == parent_stop:
        return start, stop, 1.0
    cost = (5.5 + (length > 48) * 2.5, 11.0, 14.5)[extra_bytes]
    if parent_stop is not None:
        cost = min(cost, log2(parent_stop - offset) + 1 + 3 * bool(extra_bytes))
    return start, stop, cost


def _parse_oid(data: bytes, offset: int, stop: int, tag_cost: float) -> _Element | None:
    encoded = data[offset:stop]
    if oid := _build_oid_tables().prefixes.get(encoded):
        return _Element(_OID, stop, stop, tag_cost + oid.cost, oid.description if len(encoded) > 2 else "OID")
    # Private arcs under 1.3.6.1.4.1, 2.16.840.1 and 1.2.840.
    for arc in (b"\x2b\x06\x01\x04\x01", b"\x60\x86\x48\x01", b"\x2a\x86\x48"):
        if 6 <= stop - offset <= 20 and len(encoded) > 2 and arc.startswith(encoded[2 : 2 + len(arc)]):
            return _Element(_OID, stop, stop, tag_cost + 8 + 7 * len(encoded[2 + len(arc) :]), "a private OID")
    return None


def _has_nested_element(contents: bytes, length: int) -> bool:
    """Whether an OCTET STRING of `length` bytes holds exactly one element, as the value of an extension does."""
    if not contents or contents[0] not in (_SEQUENCE, 0x02, 0x03, 0x04, 0x1E):
        return False
    return len(contents) == 1 or contents[1] == (length - 2 if length < 130 else 0x81 if length < 260 else 0x82)


def _compute_background_cost(data: bytes) -> float:
    return sum(map(_BACKGROUND_COSTS.__getitem__, data))


@cache
def _build_oid_tables() -> _OidTables:
    from asn1crypto.core import ObjectIdentifier

    from dehusk.pe.certificate import load_oid_names

    names = _SIGNING_OIDS | load_oid_names()
    weights = {oid: _COMMON_OID_WEIGHT if _COMMON_OID_PATTERN.fullmatch(oid) else 1 for oid in names}
    tables: list[dict[bytes, list[str]]] = [defaultdict(list) for _ in _OidTables._fields]
    prefixes, suffixes, infixes = tables
    for oid in sorted(names, key=lambda oid: -weights[oid]):
        encoded = ObjectIdentifier(oid).dump()
        for stop in range(1, len(encoded) + 1):
            prefixes[encoded[:stop]].append(oid)
            table, start_limit = (suffixes, stop) if stop == len(encoded) else (infixes, stop - 3)
            for start in range(1, start_limit):
                table[encoded[start:stop]].append(oid)
    total_weight = sum(weights.values())

    def create_match(oids: list[str]) -> _OidMatch:
        cost = log2(total_weight / sum(weights[oid] for oid in oids))
        likeliest = [oid for oid in oids if weights[oid] == weights[oids[0]]]
        if len(likeliest) == 1:
            return _OidMatch(cost, f"OID {likeliest[0]} ({names[likeliest[0]]})")
        examples = " or ".join(names[oid] for oid in likeliest[:2]) + ", and others" * (len(likeliest) > 2)
        return _OidMatch(cost, f"part of one of several OIDs ({examples})")

    return _OidTables(*({key: create_match(oids) for key, oids in table.items()} for table in tables))
