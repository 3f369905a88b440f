import json
from dataclasses import replace

import numpy as np
import pytest

from dehusk.core.errors import InputError
from dehusk.core.taxonomy import CATEGORIES
from dehusk.data.extraction import pipeline
from dehusk.data.extraction.pipeline import extract_table
from dehusk.features.ember.columns import list_column_names
from dehusk.features.ember.extraction.extractor import extract_file
from dehusk.formats.ember.jsonl import read_records
from tests.data.extraction.test_pipeline import get_column_names, get_column_values, map_in_process, write_sample
from tests.pe.samples import GENERATED, build_sample, load_sample


@pytest.fixture
def samples(tmp_path):
    labels = zip(GENERATED, (False, None, True), strict=True)
    return [replace(write_sample(tmp_path, name, load_sample(name)), malicious=label) for name, label in labels]


def extract_in_process(samples, version=3, **options):
    return extract_table(samples, f"ember{version}", name="test", mapper=map_in_process, **options)


def read_vectors(source, version):
    return source.table.read_numbers([source.table.column_index[name] for name in list_column_names(version)]).T


def test_workers_extract_vectors_and_list_skipped_files(samples, tmp_path):
    malformed_files = {"empty": b"", "text": b"hello", "truncated": load_sample("plain32")[:1500]}
    source = extract_table(
        [*(write_sample(tmp_path, name, data) for name, data in malformed_files.items()), *samples],
        name="x",
        features="ember3",
        workers=1,
    )
    assert [reason.partition(":")[0] for reason in source.skipped.values()] == [*["not a PE file"] * 2, "truncated"]
    assert get_column_names(source) == [
        *(name for name in pipeline.METADATA_COLUMNS if name not in ("group", "wrapper")),
        *list_column_names(3),
    ]
    assert np.array_equal(read_vectors(source, 3), [extract_file(load_sample(name), 3).vector for name in GENERATED])


@pytest.mark.parametrize(("version", "entry_name"), [(2, "original"), (2, "patched"), (3, "original")])
def test_jsonl_round_trip_preserves_table(samples, tmp_path, monkeypatch, version, entry_name):
    monkeypatch.setattr(pipeline, "MAX_BATCH_ROWS", 2)
    samples.append(write_sample(tmp_path, "é", build_sample(section_names={".text": "é"})))
    path = tmp_path / "out" / "records.jsonl"
    source = extract_in_process(samples, version, entry_name=entry_name, jsonl=path)
    reloaded = read_records("again", [path], entry_name)
    assert np.array_equal(read_vectors(source, version), read_vectors(reloaded, version))
    assert get_column_values(reloaded, "sha256") == get_column_values(source, "sha256")
    assert [json.loads(line)["label"] for line in path.read_text("ascii").splitlines()] == [0, -1, 1, -1]


def test_extraction_counts_tokens_by_category(samples):
    tokens = extract_in_process([replace(samples[0], packed=True), *samples[1:]]).tokens
    assert dict(zip(CATEGORIES, tokens.row_counts, strict=True)) == dict.fromkeys(CATEGORIES, 0) | {
        "PB": 1,
        "U": 1,
        "PM": 1,
    }
    counts = {count.token: count.row_counts for bucket in tokens.buckets.values() for count in bucket.tokens}
    assert counts["kernel32.dll:GetTickCount"] == tuple(category in ("PB", "U") for category in CATEGORIES)


def test_cached_record_supports_both_entry_name_modes(samples):
    for entry_name in "original", "patched":
        expected = extract_file(load_sample("plain32"), 2, entry_name=entry_name).vector
        assert np.array_equal(read_vectors(extract_in_process(samples[:1], 2, entry_name=entry_name), 2), [expected])


def test_failed_extraction_preserves_existing_jsonl(tmp_path):
    path = tmp_path / "out" / "records.jsonl"
    path.parent.mkdir()
    path.write_text("old")
    with pytest.raises(InputError, match="produced a row"):
        extract_in_process([write_sample(tmp_path, "text", b"hello")], jsonl=path)
    assert [entry.read_text() for entry in path.parent.iterdir()] == ["old"]
