"""A well-formed Authenticode structure whose keys, digests and signatures are random bytes."""

from datetime import UTC, datetime
from functools import lru_cache
from struct import pack
from typing import ClassVar

import numpy as np
from asn1crypto import algos, cms, core, keys, x509

from dehusk.core.seeds import create_rng
from dehusk.pe.synthetic.layout import pad_bytes
from dehusk.pe.synthetic.spec import Signature

INDIRECT_DATA, PE_IMAGE_DATA = "1.3.6.1.4.1.311.2.1.4", "1.3.6.1.4.1.311.2.1.15"
REVISION_2, PKCS_SIGNED_DATA = 0x200, 2
KEY_BYTES = 128
SHA256 = {"algorithm": "sha256"}


class _ImageData(core.Sequence):  # type: ignore[misc]
    _fields: ClassVar = [("type", core.ObjectIdentifier), ("value", core.Any)]


class _IndirectData(core.Sequence):  # type: ignore[misc]
    _fields: ClassVar = [("data", _ImageData), ("digest", algos.DigestInfo)]


def build_certificate_table(signature: Signature, rng: np.random.Generator) -> bytes:
    """Return one WIN_CERTIFICATE record for `signature`, drawing digests and the signature value from `rng`."""
    certificates = [_build_certificate(signature.subject, signature.issuer, "code_signing")]
    signer = x509.Certificate.load(certificates[0])
    if signature.time_stamped:
        certificates.append(_build_certificate("Example Time Stamping (synthetic)", signature.issuer, "time_stamping"))
    content = _IndirectData(
        {
            "data": {"type": PE_IMAGE_DATA, "value": core.Sequence(contents=b"")},
            "digest": {"digest_algorithm": SHA256, "digest": rng.bytes(32)},
        },
        explicit=0,
    )
    signer_info = {
        "version": "v1",
        "sid": {"issuer_and_serial_number": {"issuer": signer.issuer, "serial_number": signer.serial_number}},
        "digest_algorithm": SHA256,
        "signed_attrs": [
            {"type": "content_type", "values": [INDIRECT_DATA]},
            {"type": "message_digest", "values": [rng.bytes(32)]},
        ],
        "signature_algorithm": {"algorithm": "rsassa_pkcs1v15"},
        "signature": rng.bytes(KEY_BYTES),
    }
    signed = {
        "version": "v1",
        "digest_algorithms": [SHA256],
        "encap_content_info": {"content_type": INDIRECT_DATA, "content": content},
        "certificates": [cms.CertificateChoices.load(certificate) for certificate in certificates],
        "signer_infos": [signer_info],
    }
    blob = pad_bytes(cms.ContentInfo({"content_type": "signed_data", "content": signed}).dump(), 8)
    return pack("<IHH", 8 + len(blob), REVISION_2, PKCS_SIGNED_DATA) + blob


@lru_cache(maxsize=256)
def _build_certificate(subject: str, issuer: str, purpose: str) -> bytes:
    """Return a DER certificate that depends only on the arguments, so that one publisher's files share it."""
    rng = create_rng(0, subject, issuer)
    key = keys.RSAPublicKey({"modulus": int.from_bytes(b"\xc0" + rng.bytes(KEY_BYTES - 1)), "public_exponent": 65537})
    algorithm = {"algorithm": "sha256_rsa"}
    body = {
        "version": "v3",
        "serial_number": int(rng.integers(1 << 56, 1 << 62)),
        "signature": algorithm,
        "issuer": x509.Name.build({"country_name": "ZZ", "common_name": issuer}),
        "validity": {
            "not_before": {"utc_time": datetime(2020, 1, 1, tzinfo=UTC)},
            "not_after": {"utc_time": datetime(2021, 1, 1, tzinfo=UTC)},
        },
        "subject": x509.Name.build({"country_name": "ZZ", "common_name": subject}),
        "subject_public_key_info": {"algorithm": {"algorithm": "rsa"}, "public_key": key},
        "extensions": [
            {"extn_id": "key_usage", "critical": True, "extn_value": {"digital_signature"}},
            {"extn_id": "extended_key_usage", "extn_value": [purpose]},
        ],
    }
    fields = {"tbs_certificate": body, "signature_algorithm": algorithm, "signature_value": rng.bytes(KEY_BYTES)}
    return x509.Certificate(fields).dump()
