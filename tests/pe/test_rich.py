import struct

import pytest

from benchmarks import naive_extraction
from dehusk.pe.image import Image
from dehusk.pe.rich import read_rich_header
from tests.pe.samples import LAUNCHERS, build_sample, load_sample


@pytest.mark.parametrize("name", LAUNCHERS)
def test_rich_header_matches_pefile_and_stored_checksum(name):
    rich = read_rich_header(Image(load_sample(name)))
    values = [value for entry in rich.entries for value in (entry.product << 16 | entry.build, entry.uses)]
    assert values == naive_extraction.parse_pe(load_sample(name)).parse_rich_header()["values"]
    assert rich.computed_checksum == rich.stored_checksum


def test_parser_finds_rich_header_at_nonstandard_offset():
    data = load_sample("plain32")
    original = read_rich_header(Image(data))
    moved = data[:0x50] + data[0x80 : 0x80 + original.size] + bytes(0x30) + data[0x80 + original.size :]
    relocated = read_rich_header(Image(moved))
    assert (relocated.offset, relocated.entries) == (0x50, original.entries)
    assert relocated.computed_checksum != relocated.stored_checksum


def test_parser_ignores_end_marker_without_start_marker():
    data = build_sample(rich=())
    assert read_rich_header(Image(data)) is None
    assert read_rich_header(Image(data[:0x60] + b"Rich" + struct.pack("<I", 7) + data[0x68:])) is None
