import random

import pytest
from asn1crypto import cms

from dehusk.pe.certificate import describe_field, find_signatures
from dehusk.pe.image import CERTIFICATE_TABLE, Image
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec, Signature

SIGNED = build_pe(PeSpec(signature=Signature(subject="Example Publisher")))
START = Image(SIGNED).get_directory(CERTIFICATE_TABLE).offset
TABLE = SIGNED[START:]
TIME_STAMPING = b"\x01\x05\x05\x07\x03\x08"


def describe_last_match(table, pattern):
    return describe_field(table, table.rindex(pattern), table.rindex(pattern) + len(pattern))


def test_find_signatures_matches_by_content():
    assert list(find_signatures(SIGNED)) == [(START, len(SIGNED))]
    assert list(find_signatures(build_pe(PeSpec(data=TABLE[8:])))) == []  # PKCS #7, but no WIN_CERTIFICATE


def test_describe_field_names_oid():
    field = describe_last_match(TABLE, TIME_STAMPING)
    assert field.path == "content.certificates[1].tbs_certificate.extensions[1].extn_value[0]"
    assert (field.value, field.oid_name) == ("1.3.6.1.5.5.7.3.8", "time-stamping key purpose")


def test_describe_field_returns_complete_value_and_its_oid():
    field = describe_last_match(TABLE, b"Publis")
    assert (field.value, field.oid, field.oid_name) == ("Example Publisher", "2.5.4.3", "common name")


def test_describe_field_omits_unrelated_oid_for_signature_value():
    content = cms.ContentInfo.load(TABLE[8:])["content"]
    modulus = content["certificates"][0].chosen.public_key["public_key"].parsed["modulus"].contents
    assert describe_last_match(TABLE, modulus[20:26]).path.endswith("subject_public_key_info.public_key.modulus")
    field = describe_last_match(TABLE, content["signer_infos"][0]["signature"].native[20:26])
    assert (field.path, field.oid) == ("content.signer_infos[0].signature", None)


def test_describe_field_follows_nested_signature():
    outer = cms.ContentInfo.load(build_pe(PeSpec(signature=Signature(time_stamped=False)))[START + 8 :])
    nested = {"type": "microsoft_nested_signature", "values": [cms.ContentInfo.load(TABLE[8:])]}
    outer["content"]["signer_infos"][0]["unsigned_attrs"] = [nested]
    table = (len(outer.dump()) + 8).to_bytes(4, "little") + TABLE[4:8] + outer.dump()
    assert describe_last_match(table, TIME_STAMPING).path.startswith(
        "content.signer_infos[0].unsigned_attrs[0].values[0].content.certificates[1]"
    )


@pytest.mark.parametrize(
    ("start", "kind"), [(0, "WIN_CERTIFICATE header"), (len(TABLE) + 2, "bytes outside the signature")]
)
def test_describe_field_labels_bytes_outside_signature(start, kind):
    assert describe_field(TABLE + bytes(16), start, start + 6).kind == kind


def test_describe_field_bounds_value_of_malformed_input():
    rng = random.Random(0)
    for _ in range(400):
        mutated = bytearray(TABLE[: rng.choice([len(TABLE), rng.randrange(16, len(TABLE))])])
        for _ in range(rng.randrange(1, 20)):
            mutated[rng.randrange(len(mutated))] = rng.choice([0, 0x80, 0xFF, 0x30, rng.randrange(256)])
        start = rng.randrange(len(mutated) - 6)
        assert len(describe_field(bytes(mutated), start, start + 6).value) < 130
