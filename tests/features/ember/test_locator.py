import random
import re

import numpy as np
import pytest

from dehusk.features.ember import locator
from dehusk.features.ember.columns import get_columns
from dehusk.features.ember.extraction.extractor import extract_file
from dehusk.features.ember.locator import EmberLocator, is_ember_locatable, is_histogram_cell, is_import_bucket
from dehusk.features.names import parse_feature
from dehusk.pe.image import Image
from tests.pe.samples import build_sample, load_sample


def locate_features(data, features, max_hits):
    return EmberLocator(features, max_hits).locate_features(Image(data))


def read_hits(data, name, max_hits=100):
    ranges = locate_features(data, [parse_feature(name)], max_hits)[name].ranges
    return [data[offset : offset + length] for offset, length in ranges]


@pytest.mark.parametrize("name", ["plain32", "packed32", "t64.exe"])
def test_histogram_hits_match_cell_value_and_bytes(name):
    data = load_sample(name)
    located = locate_features(data, [column.feature for column in get_columns(3)], 5)
    vector = extract_file(data, 3).vector
    cells = [
        (column, value)
        for column, value in zip(get_columns(3), vector, strict=True)
        if is_histogram_cell(column.feature)
    ]
    assert len(cells) == 256 + 256 + 96
    for column, value in cells:
        hits = located[column.feature.name]
        assert hits.value == pytest.approx(value, rel=1e-6)
        byte_values = {data[offset] >> 4 if "entropy" in column.name else data[offset] for offset, _ in hits.ranges}
        assert byte_values == ({column.number % 16 if "entropy" in column.name else column.number} if value else set())


def test_cell_hits_are_evenly_spaced_over_all_counted_bytes():
    data = build_sample(overlay=np.random.default_rng(0).integers(0, 200, 150_000, np.uint8).tobytes())
    values, windows = np.frombuffer(data, np.uint8), locator.compute_entropy_windows(data)
    columns = [column for column in get_columns(3) if column.feature.token in ("byte_frequency", "high_byte_entropy")]
    located = locate_features(data, [column.feature for column in columns], 7)
    for column in columns:
        offsets = np.flatnonzero(values == column.number).tolist()
        if "entropy" in column.name:
            starts = 1024 * np.flatnonzero(windows.entropy_bins == column.number // 16)
            matches = (
                start + np.flatnonzero(values[start : start + 2048] >> 4 == column.number % 16) for start in starts
            )
            offsets = [offset for window_offsets in matches for offset in window_offsets.tolist()]
        count = min(7, len(offsets))
        expected = [(offsets[(2 * index + 1) * len(offsets) // (2 * count)], 1) for index in range(count)]
        assert located[column.feature.name].ranges == expected


def test_high_entropy_hits_cover_random_overlay():
    noise = np.random.default_rng(0).bytes(200_000)
    data = build_sample(overlay=noise)
    ranges = locate_features(data, [parse_feature("ember_byteentropy_250")], 20)["ember_byteentropy_250"].ranges
    offsets = np.array([offset for offset, _ in ranges]) - data.index(noise)
    assert np.histogram(offsets, 4, (0, len(noise)))[0].tolist() == [5] * 4


@pytest.mark.parametrize("version", [2, 3])
def test_import_hits_match_bucket_values(version):
    data = build_sample(imports={"KERNEL32.dll": ["Sleep", "GetProcAddress"], "WS2_32.dll": [23, 4000], "A.dll": [7]})
    hits = locate_features(data, [column.feature for column in get_columns(version)], 5)
    vector = extract_file(data, version).vector
    for column, value in zip(get_columns(version), vector, strict=True):
        if is_import_bucket(column.feature):
            located = hits[column.feature.name]
            assert (len(located.ranges), located.value) == (abs(value), value), column.name
    assert read_hits(data, f"ember{version}_import_functions_bucket_639") == [b"GetProcAddress"]
    assert read_hits(data, f"ember{version}_import_libraries_bucket_117") == [b"KERNEL32.dll"]


def test_locator_finds_counted_phrases_only():
    data = build_sample(strings=["a MUTEX here", "mutex", "exit", "see C:/x", "ABC:/x", "at https://a.example"])
    assert read_hits(data, "ember3_strings_with_mutex") == [b"MUTEX", b"mutex"]
    assert read_hits(data, "ember3_strings_with_exit") == []  # too short to be a string
    assert read_hits(data, "ember3_strings_with_drive_path") == [b"C:/"]
    assert read_hits(data, "ember2_strings_urls") == [b"https://"]


@pytest.mark.parametrize("name", ["ember3_strings_with_ipv4_address", "ember3_export_names_bucket_1"])
def test_shape_and_export_columns_are_not_locatable(name):
    assert not is_ember_locatable(parse_feature(name))


@pytest.mark.parametrize("seed", range(4))
def test_string_index_matches_regular_expression(seed):
    rng = random.Random(seed)
    for length in range(140):
        data = bytes(rng.choices(b"abcdefg\x7f\x00\x80", k=length))
        matches, index = list(re.finditer(rb"[\x20-\x7f]{5,}", data)), locator.index_strings(data)
        assert index.text == b"".join(match[0] + b"\0" for match in matches)
        offsets = index.map_to_file(np.flatnonzero(list(index.text)))
        assert offsets.tolist() == [offset for match in matches for offset in range(*match.span())]


@pytest.mark.parametrize("extra_bytes", range(-6, 7))
def test_string_bounds_cross_blocks(extra_bytes):
    for data in (bytes(125 + extra_bytes) + text for text in (b"abcde", b"abcd", b"abcdefg\0hijklmn\0")):
        expected = [list(match.span()) for match in re.finditer(rb"[\x20-\x7f]{5,}", data)]
        assert locator.find_string_bounds(data).tolist() == expected
