"""Authenticode parsing that accepts and rejects what signify 0.7.1 does, as EMBER requires. Nothing is verified.

asn1crypto decodes lazily, so the fields that are read determine which errors are detected. Its type registry is global,
and importing signify adds Microsoft's types to it. This module passes them explicitly, so its results do not depend on
that import.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

from asn1crypto import algos, cms, core, tsp, x509

from dehusk.pe.certificate import ASN1_ERRORS

INDIRECT_DATA, PE_IMAGE_DATA = "1.3.6.1.4.1.311.2.1.4", "1.3.6.1.4.1.311.2.1.15"
TIME_STAMP = "1.2.840.113549.1.9.16.1.4"
STATEMENT_TYPE, PROGRAM_INFORMATION = "1.3.6.1.4.1.311.2.1.11", "1.3.6.1.4.1.311.2.1.12"
DIGESTS = ("md5", "sha1", "sha256", "sha384", "sha512")
SET = 17
MAX_CACHED_CERTIFICATES, MAX_CACHED_CERTIFICATE_BYTES = 1024, 8192  # CA certificates recur across files

Attributes = dict[str, list[Any]]


class _Text(core.Choice):  # type: ignore[misc]
    _alternatives: ClassVar = [("wide", core.BMPString, {"implicit": 0}), ("ascii", core.IA5String, {"implicit": 1})]


class _Moniker(core.Sequence):  # type: ignore[misc]
    _fields: ClassVar = [("class", core.OctetString), ("data", core.OctetString)]


class _Link(core.Choice):  # type: ignore[misc]
    _alternatives: ClassVar = [
        ("url", core.IA5String, {"implicit": 0}),
        ("moniker", _Moniker, {"implicit": 1}),
        ("file", _Text, {"explicit": 2}),
    ]


class _ProgramInformation(core.Sequence):  # type: ignore[misc]
    _fields: ClassVar = [
        (name, kind, {"optional": True, "explicit": tag})
        for tag, (name, kind) in enumerate([("name", _Text), ("link", _Link), ("publisher", _Link)])
    ]


class _Statements(core.SequenceOf):  # type: ignore[misc]
    _child_spec = core.ObjectIdentifier


class _ImageData(core.Sequence):  # type: ignore[misc]
    _fields: ClassVar = [
        ("flags", core.BitString, {"optional": True}),
        ("file", _Link, {"optional": True, "explicit": 0}),
    ]


class _Subject(core.Sequence):  # type: ignore[misc]
    _fields: ClassVar = [("type", core.ObjectIdentifier), ("value", core.Any, {"optional": True})]
    _oid_pair = ("type", "value")
    _oid_specs: ClassVar = {PE_IMAGE_DATA: _ImageData}


class _IndirectData(core.Sequence):  # type: ignore[misc]
    _fields: ClassVar = [("subject", _Subject), ("digest", algos.DigestInfo)]


_VALUE_TYPES = {STATEMENT_TYPE: _Statements, PROGRAM_INFORMATION: _ProgramInformation}


class Signature(NamedTuple):
    program_name: str | None
    countersigned_at: float | None  # seconds since 1970
    self_issued: list[bool | None]  # for each certificate, in file order; None where its names are malformed


def read_signatures(blob: bytes) -> list[Signature]:
    """Return the signature in `blob`, a certificate table entry, followed by those nested in it.

    Raises ValueError if any is malformed.
    """
    try:
        return list(_iterate_signatures(cms.ContentInfo.load(blob)))
    except ASN1_ERRORS as error:
        raise ValueError("the signature cannot be decoded") from error


def _iterate_signatures(envelope: cms.ContentInfo) -> Iterator[Signature]:
    signed, self_issued = _parse_signed_data(envelope, INDIRECT_DATA)
    content = _parse_content(signed, _IndirectData)
    _require_condition(content["subject"]["type"].native == PE_IMAGE_DATA and not signed["crls"])
    _decode_fields(content["subject"]["value"], "flags", "file")
    _check_digest(content["digest"]["digest_algorithm"])
    _decode_fields(content["digest"], "digest")

    attributes, unsigned = _read_signer(_get_single_value(signed["signer_infos"]), INDIRECT_DATA)
    program_name = countersigned_at = None
    if STATEMENT_TYPE in attributes:
        _decode_fields(attributes[STATEMENT_TYPE], 0)
        _get_single_value(attributes[STATEMENT_TYPE])
    if PROGRAM_INFORMATION in attributes:
        program_name, *_ = _decode_fields(
            _get_single_value(attributes[PROGRAM_INFORMATION]), "name", "link", "publisher"
        )
    if "counter_signature" in unsigned:
        _require_condition("microsoft_time_stamp_token" not in unsigned)
        countersigned_at = _read_countersigning_time(unsigned)
    elif "microsoft_time_stamp_token" in unsigned:
        countersigned_at = _read_time_stamp(_get_single_value(unsigned["microsoft_time_stamp_token"]))
    yield Signature(program_name, countersigned_at, self_issued)
    for nested in unsigned.get("microsoft_nested_signature", ()):
        yield from _iterate_signatures(nested)


def _parse_signed_data(envelope: cms.ContentInfo, content_type: str) -> tuple[cms.SignedData, list[bool | None]]:
    _require_condition(envelope["content_type"].native == "signed_data")
    signed = envelope["content"]
    _check_digest(_get_single_value(signed["digest_algorithms"]))
    _require_condition(signed["encap_content_info"]["content_type"].dotted == content_type)
    certificates = [
        certificate.chosen.contents for certificate in signed["certificates"] if certificate.name == "certificate"
    ]
    return signed, [
        (_is_self_issued_cached if len(certificate) <= MAX_CACHED_CERTIFICATE_BYTES else _is_self_issued)(certificate)
        for certificate in certificates
    ]


def _parse_content(signed: cms.SignedData, kind: type) -> Any:
    content = signed["encap_content_info"]["content"]
    return kind(contents=content.contents) if isinstance(content, core.Sequence) else content.parse(kind)


def _read_signer(signer: cms.SignerInfo, content_type: str | None) -> tuple[Attributes, Attributes]:
    """Validate `signer`, and return its signed and unsigned attributes."""
    _require_condition(signer["sid"].name == "issuer_and_serial_number")
    _decode_fields(signer["sid"].chosen, "serial_number")
    _decode_fields(signer["signature_algorithm"], "algorithm")
    _decode_fields(signer, "signature")
    _check_digest(signer["digest_algorithm"])
    signed = _parse_attributes(signer["signed_attrs"])
    _decode_fields([_get_single_value(signed["message_digest"])], 0)
    stated_type = _get_single_value(signed["content_type"]).dotted
    _require_condition(content_type in (None, stated_type))
    if "signing_time" in signed:
        _decode_fields([_get_single_value(signed["signing_time"])], 0)
    return signed, _parse_attributes(signer["unsigned_attrs"])


def _parse_attributes(attributes: cms.CMSAttributes) -> Attributes:
    values_by_name = {}
    for attribute in attributes:
        name, values = attribute["type"].dotted, attribute["values"]
        if name not in _VALUE_TYPES:
            name = attribute["type"].native
        else:
            _require_condition((values.class_, values.method, values.tag) == (0, 1, SET))
            values = core.SetOf(contents=values.contents, spec=_VALUE_TYPES[name])
        values_by_name[name] = list(values)
    return values_by_name


def _read_countersigning_time(unsigned: Attributes) -> float:
    signed, counter_attributes = _read_signer(_get_single_value(unsigned["counter_signature"]), None)
    if "counter_signature" in counter_attributes:
        _read_countersigning_time(counter_attributes)
    return _to_timestamp(signed["signing_time"][0].native)


def _read_time_stamp(token: cms.ContentInfo) -> float:
    signed, _ = _parse_signed_data(token, TIME_STAMP)
    _read_signer(_get_single_value(signed["signer_infos"]), TIME_STAMP)
    stamp: tsp.TSTInfo = _parse_content(signed, tsp.TSTInfo)
    version, time, *_ = _decode_fields(stamp, "version", "gen_time", "policy", "serial_number", "accuracy")
    _require_condition(version == "v1")
    _check_digest(stamp["message_imprint"]["hash_algorithm"])
    _decode_fields(stamp["message_imprint"], "hashed_message")
    if isinstance(authority := stamp["tsa"], x509.GeneralName):
        _require_condition(authority.chosen is not None)
    return _to_timestamp(time)


def _is_self_issued(contents: bytes) -> bool | None:
    certificate = x509.Certificate(contents=contents)
    body = certificate["tbs_certificate"]
    _decode_fields(certificate, "signature_algorithm", "signature_value")
    _decode_fields(body, "version", "serial_number", "extensions")
    _decode_fields(body["validity"], "not_before", "not_after")
    _decode_fields(body["subject_public_key_info"]["algorithm"], "algorithm", "parameters")
    body["subject_public_key_info"]["public_key"].dump()
    issuer, subject = body["issuer"], body["subject"]
    try:
        return _decode_name(issuer) == _decode_name(subject)
    except ASN1_ERRORS:
        return None


_is_self_issued_cached = lru_cache(MAX_CACHED_CERTIFICATES)(_is_self_issued)


def _decode_name(name: x509.Name) -> list[tuple[str, Any]]:
    return [(part[0]["type"].dotted, part[0]["value"].native) for part in name.chosen]


def _check_digest(algorithm: algos.DigestAlgorithm) -> None:
    _require_condition(algorithm["algorithm"].native in DIGESTS and not algorithm["parameters"].native)


def _to_timestamp(time: datetime) -> float:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _decode_fields(value: Any, *fields: str | int) -> list[Any]:
    return [value[field].native for field in fields]


def _get_single_value(values: Any) -> Any:
    _require_condition(len(values) == 1)
    return values[0]


def _require_condition(condition: bool) -> None:
    if not condition:
        raise ValueError("the signature breaks a rule of Authenticode")
