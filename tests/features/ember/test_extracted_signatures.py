"""The expected values are what signify 0.7.1 gives for the same files."""

import random
import struct
from datetime import UTC, datetime

from asn1crypto import cms, core, tsp

from dehusk.features.ember.extraction.authenticode import INDIRECT_DATA, PROGRAM_INFORMATION
from dehusk.features.ember.extraction.signatures import extract_signature_group
from dehusk.pe.image import read_headers
from dehusk.pe.synthetic.spec import Signature
from tests.pe.samples import build_sample, patch_bytes

SIGNED_AT = datetime(2020, 10, 1, tzinfo=UTC)
UNCOUNTERSIGNED = {"num_certs": 1, "empty_program_name": 1, "no_countersigner": 1, "chain_max_depth": 2}
COUNTERSIGNED = {
    "num_certs": 1,
    "empty_program_name": 1,
    "chain_max_depth": 2,
    "latest_signing_time": SIGNED_AT.timestamp(),
    "signing_time_diff": SIGNED_AT.timestamp() - 1_600_000_000,
}


def get_certificate_table(data):
    return read_headers(data).OPTIONAL_HEADER.DATA_DIRECTORY[4]


def make_envelope(**names):
    data = build_sample(signature=Signature(**names))
    return cms.ContentInfo.load(data[get_certificate_table(data).VirtualAddress + 8 :])


def get_signer(signature):
    return signature["content"]["signer_infos"][0]


def make_envelope_with_unsigned_attribute(kind, value):
    signature = make_envelope()
    get_signer(signature)["unsigned_attrs"] = [{"type": kind, "values": [value]}]
    return signature


def make_signed_file(*blobs):
    data = build_sample()
    table = b"".join(struct.pack("<IHH", 8 + len(blob), 0x200, 2) + blob + bytes(-len(blob) % 8) for blob in blobs)
    return patch_bytes(data, get_certificate_table(data).get_file_offset(), "<II", len(data), len(table)) + table


def extract_nonzero_fields(data):
    return {key: value for key, value in extract_signature_group(read_headers(data)).items() if value}


def test_signature_group_distinguishes_signed_from_unsigned():
    assert extract_nonzero_fields(build_sample()) == {}
    assert extract_nonzero_fields(make_signed_file(make_envelope().dump())) == UNCOUNTERSIGNED


def test_self_signed_flag_ignores_last_certificate():
    for is_followed in False, True:
        signature = make_envelope(subject="Same", issuer="Same", time_stamped=is_followed)
        assert ("self_signed" in extract_nonzero_fields(make_signed_file(signature.dump()))) == is_followed


def test_signature_group_reads_program_name():
    signature, information = make_envelope(), cms.SetOfAny.load(b"\x31\x09\x30\x07\xa0\x05\x81\x03app")
    get_signer(signature)["signed_attrs"].append({"type": PROGRAM_INFORMATION, "values": information})
    assert extract_nonzero_fields(make_signed_file(signature.dump())) == {
        "num_certs": 1,
        "no_countersigner": 1,
        "chain_max_depth": 2,
    }


def test_signature_group_reads_countersignature():
    countersigner = get_signer(make_envelope())
    countersigner["signed_attrs"].append({"type": "signing_time", "values": [cms.Time({"utc_time": SIGNED_AT})]})
    assert (
        extract_nonzero_fields(
            make_signed_file(make_envelope_with_unsigned_attribute("counter_signature", countersigner).dump())
        )
        == COUNTERSIGNED
    )


def test_signature_group_reads_time_stamp_token():
    imprint = {"hash_algorithm": {"algorithm": "sha256"}, "hashed_message": bytes(32)}
    stamp = {"version": "v1", "policy": "1.2.3", "message_imprint": imprint, "serial_number": 1, "gen_time": SIGNED_AT}
    countersigner = get_signer(make_envelope())
    countersigner["signed_attrs"] = [
        {"type": "content_type", "values": ["tst_info"]},
        {"type": "message_digest", "values": [bytes(32)]},
    ]
    content = {"content_type": "tst_info", "content": core.ParsableOctetString(tsp.TSTInfo(stamp).dump())}
    body = {
        "version": "v3",
        "digest_algorithms": [{"algorithm": "sha256"}],
        "encap_content_info": content,
        "certificates": [],
        "signer_infos": [countersigner],
    }
    token = {"content_type": "signed_data", "content": body}
    assert (
        extract_nonzero_fields(
            make_signed_file(make_envelope_with_unsigned_attribute("microsoft_time_stamp_token", token).dump())
        )
        == COUNTERSIGNED
    )


def test_signature_group_counts_nested_and_additional_signatures():
    nested = make_envelope_with_unsigned_attribute("microsoft_nested_signature", make_envelope())
    assert extract_nonzero_fields(make_signed_file(nested.dump(), make_envelope().dump())) == UNCOUNTERSIGNED | {
        "num_certs": 3
    }


def test_parse_error_flags_malformed_signature_but_not_malformed_table():
    blob = make_envelope().dump()
    assert extract_nonzero_fields(make_signed_file(blob, blob[:100])) == UNCOUNTERSIGNED | {"parse_error": 1}
    assert extract_nonzero_fields(make_signed_file(blob)[:-8]) == {}


def test_signature_group_tolerates_corrupted_bytes():
    data, rng = make_signed_file(make_envelope().dump()), random.Random(0)
    start = get_certificate_table(data).VirtualAddress
    variants = (patch_bytes(data, rng.randrange(start, len(data)), "B", rng.randrange(256)) for _ in range(300))
    assert 50 < sum("parse_error" in extract_nonzero_fields(variant) for variant in variants) < 250


def test_signature_group_ignores_global_type_registry(monkeypatch):
    data = make_signed_file(make_envelope().dump())
    monkeypatch.setitem(cms.ContentType._map, INDIRECT_DATA, "indirect")
    monkeypatch.setitem(cms.ContentInfo._oid_specs, "indirect", core.Sequence)
    assert extract_nonzero_fields(data) == UNCOUNTERSIGNED
