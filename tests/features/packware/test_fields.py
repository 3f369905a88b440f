import struct

import pytest

from benchmarks import naive_extraction as naive
from dehusk.features.packware.fields import extract_field_values, get_field_default, list_field_names
from dehusk.pe.image import Image
from dehusk.pe.synthetic.spec import RichEntry
from tests.pe.samples import GENERATED, LAUNCHERS, build_sample, load_sample, patch_bytes


@pytest.mark.parametrize("name", LAUNCHERS + GENERATED)
def test_field_values_match_naive_extractor(name):
    columns = [*list_field_names(9), "api_export_nb"]
    values = extract_field_values(Image(load_sample(name)))
    expected = dict(zip(columns, naive.NaiveExtractor(columns)(load_sample(name)), strict=True))
    assert {column: values.get(column, get_field_default(column)) for column in columns} == pytest.approx(expected)
    assert all(type(value) is type(get_field_default(column)) for column, value in values.items())


def test_field_families_match_packware_widths():
    names = list_field_names(2)
    widths = [sum(name.startswith(prefix) for name in names) for prefix in ("header_", "rich_", "pesection_2_")]
    assert widths == [29, 66, 41]
    assert get_field_default("pesection_0_size") is get_field_default("pesection_1_colour") is None


@pytest.mark.parametrize(("entry_count", "is_read"), [(0, False), (21, True), (22, False)])
def test_oversized_rich_header_gives_zeros(entry_count, is_read):
    values = extract_field_values(Image(build_sample(rich=[RichEntry(260, build, 1) for build in range(entry_count)])))
    assert any(value for name, value in values.items() if name.startswith("rich_")) == is_read


def test_undecodable_section_name_gives_bytes_repr():
    data = load_sample("plain32")
    renamed = patch_bytes(data, Image(data).sections[0].header.get_file_offset(), "8s", b"\xff<")
    assert extract_field_values(Image(renamed))["pesection_1_name"] == repr(b"\xff<".ljust(8, b"\0"))


def test_compressed_resource_counts_with_zero_entropy_and_declared_size():
    data = build_sample(packed=True)
    image = Image(data)
    resource = image.resources[0]
    section = image.find_section(image.get_directory(2).rva)
    leaf = struct.pack("<II", section.rva + resource.offset - section.offset, resource.size)
    moved = data.replace(leaf, struct.pack("<II", image.sections[0].rva + 16, 70_000))  # UPX0 has no raw data
    values = extract_field_values(Image(moved))
    assert len(Image(moved).resources) == len(image.resources) - 1
    assert values["pesectionProcessed_resources_nb"] == len(image.resources)
    assert values["pesectionProcessed_resourcesMinEntropy"] == 0
    assert values["pesectionProcessed_resourcesMaxSize"] == 70_000
