import pytest
from asn1crypto import core, x509

from dehusk.rules.der import format_der_parse, parse_der_window

ENCODED_NAME = x509.Name.build(
    {"country_name": "NZ", "locality_name": "Dunedin", "organization_name": "Kea Works", "common_name": "Kea Tools"},
    use_printable=True,
).dump()


def test_parser_recognises_windows_overlapping_an_oid():
    for dotted_oid in ("1.2.840.113549.1.9.4", "2.16.840.1.101.3.4.2.1", "1.3.6.1.4.1.311.2.1.12", "1.3.6.1.5.5.7.3.3"):
        oid = core.ObjectIdentifier(dotted_oid).dump()
        der = bytes([0x30, len(oid) + 2]) + oid + b"\x05\x00"
        assert [offset for offset in range(len(der) - 5) if not parse_der_window(der[offset : offset + 6])] == []


@pytest.mark.parametrize("trimmed_bytes", range(12))
def test_parser_decodes_truncated_x509_name(trimmed_bytes):
    description = format_der_parse(parse_der_window(ENCODED_NAME[trimmed_bytes : len(ENCODED_NAME) - trimmed_bytes]))
    assert '"Dunedin"' in description
    assert "organization name" in description


@pytest.mark.parametrize("text", [b"060402", b"version='1.0'", b"0123456789", b"Install System v3.0", bytes(6)])
def test_parser_rejects_text_and_zero_bytes(text):
    assert parse_der_window(text) is None
