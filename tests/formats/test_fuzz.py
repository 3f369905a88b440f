"""Malformed input is either read or rejected with `InputError`; no other exception may escape."""

import io
import random
from contextlib import suppress

import pytest

import dehusk
from dehusk import InputError
from dehusk.data.dates import compute_date_ranks
from dehusk.data.manifest import is_manifest, list_samples
from dehusk.formats.dialect import detect_dialect
from tests.formats.table_variants import SUPPORTED_VARIANTS

ITERATIONS = 40
FRAGMENTS = [bytes([byte]) for byte in b",;\t|\"'\n\r \0\xff\\{}%?.-019"] + [
    b"",
    b"\xef\xbb\xbf",
    b"label",
    b"1e999",
    b"9" * 30,
    b"C:\\",
]
ROWS = [
    ["path", "x", "size", "date", "label", "packed"],
    ["a.exe", "0.5", "1024", "13/02/2024", "0", "no"],
    ["b c.exe", "-7.125", "70000", "2023-01-01", "1", "upx"],
    ["d.exe", "", "3", "", "1", "no"],
]


def corrupt_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 6])):
        start, fragment = rng.randrange(len(content) + 1), rng.choice(FRAGMENTS)
        content[start : start + rng.choice([len(fragment), len(fragment), 0, 5])] = fragment
    return bytes(content[: rng.randrange(len(content) + 1)] if rng.random() < 0.1 else content)


def test_detect_dialect_raises_only_input_error():
    rng = random.Random(0)
    for _ in range(50 * ITERATIONS):
        content = b"".join(rng.choices(FRAGMENTS, k=rng.randrange(30)))
        with suppress(InputError):
            dialect = detect_dialect(io.BytesIO(content), "table")
            assert 0 < len(dialect.names) == len(set(dialect.names))
            assert 0 < dialect.data_offset <= len(content)


@pytest.mark.parametrize(
    "name",
    [
        "titles.csv",
        "german thousands.csv",
        "table.csv.xz",
        "table.zip",
        "table.xlsx",
        "table.arff",
        "t.parquet",
        "t.dehusk",
    ],
)
def test_readers_raise_only_input_error(name, tmp_path):
    rng, path = random.Random(name), tmp_path / name
    if name not in SUPPORTED_VARIANTS:
        (tmp_path / "clean.csv").write_bytes(SUPPORTED_VARIANTS["crlf.csv"](ROWS))
        dehusk.convert(tmp_path / "clean.csv", path)
    original = SUPPORTED_VARIANTS[name](ROWS) if name in SUPPORTED_VARIANTS else path.read_bytes()
    for iteration in range(ITERATIONS):
        path = tmp_path / f"{iteration} {name}"
        path.write_bytes(corrupt_bytes(original, rng))
        with suppress(InputError):
            data = dehusk.load(path)
            assert data.to_numpy().shape == (len(data.labels), len(data.feature_names))
            compute_date_ranks(data)
        with suppress(InputError):
            is_manifest(path)
            list_samples(path)
