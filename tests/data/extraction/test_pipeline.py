import hashlib
import os
from dataclasses import replace

import pytest

from benchmarks import naive_extraction
from benchmarks.mutations import MutationRunner
from dehusk.core.errors import InputError
from dehusk.core.sample import Sample
from dehusk.data.extraction import pipeline, worker
from dehusk.data.extraction.pipeline import METADATA_COLUMNS, extract_table
from dehusk.features.names import parse_feature
from dehusk.features.packware import vocabulary as vocabulary_module
from dehusk.features.packware.vocabulary import select_vocabulary
from dehusk.pe.image import Image, MalformedFileError
from dehusk.pe.synthetic.spec import Signature
from dehusk.runtime.cache import get_cache_directory
from dehusk.runtime.isolation import Failure
from tests.pe.samples import GENERATED, LAUNCHERS, build_sample, load_sample, patch_bytes

COLUMNS = ["imp_sleep", "pesection_7_name", "string_b'QQSV'", "generic_fileEntropy", "ngram_b'MZ'", "header_ImageBase"]


def map_in_process(function, items, *, workers=None):
    for item in items:
        try:
            yield item, function(item)
        except MalformedFileError as error:
            yield item, Failure(error.reason)


def extract_in_process(samples, vocabulary=COLUMNS):
    return extract_table(samples, name="test", vocabulary=vocabulary, mapper=map_in_process)


def write_sample(directory, name, data):
    (directory / name).write_bytes(data)
    return Sample(directory / name, name)


def get_column_values(source, column):
    series = source.table.to_dataframe([source.table.column_index[column]])[column]
    return [None if value != value else value for value in series]


def get_column_names(source):
    return [column.name for column in source.table.columns]


@pytest.fixture
def samples(tmp_path):
    return [write_sample(tmp_path, name, load_sample(name)) for name in GENERATED]


@pytest.fixture
def parsed_files(monkeypatch):
    """The contents of the files that were parsed, which are the cache misses."""
    contents = []
    for module in worker, vocabulary_module:
        monkeypatch.setattr(module, "Image", lambda data: contents.append(data) or Image(data))
    return contents


def test_workers_match_naive_extractor_and_skip_invalid_files(samples, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    invalid_samples = [
        write_sample(tmp_path, "text", b"hello"),
        write_sample(tmp_path, "short", load_sample("plain32")[:1500]),
    ]
    invalid_samples += [Sample(tmp_path / name, name) for name in ("fifo", "absent")]
    source = extract_table([invalid_samples[0], *samples, *invalid_samples[1:]], name="test", workers=1)
    assert {name: reason.partition(":")[0] for name, reason in source.skipped.items()} == {
        "text": "not a PE file",
        "short": "truncated",
        "fifo": "not a regular file",
        "absent": "cannot be read",
    }
    assert get_column_values(source, "path") == list(GENERATED)
    columns = [name for name in get_column_names(source) if name not in METADATA_COLUMNS]
    families = {"header", "section", "dll", "import", "rich", "ngram", "opcode", "string", "generic"}
    assert {parse_feature(name).family for name in columns} >= families
    rows = map(naive_extraction.NaiveExtractor(columns), map(load_sample, GENERATED))
    actual_columns = source.table.read_numbers([source.table.column_index[name] for name in columns]).tolist()
    for name, numbers, expected in zip(columns, actual_columns, zip(*rows, strict=True), strict=True):
        if naive_extraction.is_section_name(name):
            assert get_column_values(source, name) == list(expected), name
        else:
            assert numbers == pytest.approx(list(map(float, expected))), name


def test_metadata_columns_distinguish_supplied_from_inferred_labels(tmp_path):
    files = [build_sample(code=b"\xc3"), build_sample(code=b"\xc3", signature=Signature()), load_sample("packed32")]
    samples = [write_sample(tmp_path, name, data) for name, data in zip(GENERATED, files, strict=True)]
    labelled_samples = [
        replace(samples[0], malicious=True, packed=True, group="a"),
        replace(samples[1], malicious=False),
    ]
    source = extract_in_process([*labelled_samples, samples[2]])
    metadata_columns = [name for name in METADATA_COLUMNS if name != "wrapper"]
    assert get_column_names(source) == [*metadata_columns, *COLUMNS]
    assert {name: get_column_values(source, name) for name in metadata_columns} == {
        "sha256": [hashlib.sha256(data).hexdigest() for data in files],
        "path": list(GENERATED),
        "label": [1, 0, None],
        "packed": [1, 0, 1],
        "packed_source": ["given", "inferred", "inferred"],
        "packed_by_evidence": [0, 0, 1],
        "packer_name": [None, None, "UPX"],
        "group": ["a", None, None],
        "toolchain_name": ["MSVC"] * 3,
        "wrapper_name": ["none", "signed", "UPX"],
        "attribute_signed": [0, 1, 0],
    }
    assert "group" not in get_column_names(extract_in_process(samples))


def test_supplied_vocabulary_keeps_order_and_reports_rejected_columns(samples):
    source = extract_in_process(samples, ["label", "similarity", *COLUMNS, "histogram_3", COLUMNS[0]])
    assert [name for name in get_column_names(source) if name not in METADATA_COLUMNS] == COLUMNS
    assert get_column_values(source, "pesection_7_name") == ["none"] * 3
    assert source.notes[0].endswith("left out: 'similarity', 'histogram_3'.")


def test_vocabulary_ignores_labels_names_order_and_duplicates(samples, monkeypatch, tmp_path):
    first = get_column_names(extract_in_process(samples, None))
    monkeypatch.setenv("DEHUSK_CACHE", str(tmp_path / "another cache"))
    relabelled_samples = [
        replace(sample, name=str(index), malicious=index < 2)
        for index, sample in enumerate([*samples[::-1], samples[0]])
    ]
    assert get_column_names(extract_in_process(relabelled_samples, None)) == first


def test_row_cache_keys_on_content_and_vocabulary(samples, parsed_files, tmp_path):
    extract_in_process(samples[:2])
    renamed = replace(write_sample(tmp_path, "renamed", load_sample(GENERATED[0])), malicious=True)
    parsed_files.clear()
    source = extract_in_process([renamed, *samples[1:]])
    assert parsed_files == [load_sample(GENERATED[2])]
    assert get_column_values(source, "label") == [1, None, None]
    assert get_column_values(extract_in_process(samples, COLUMNS[::-1]), "imp_sleep") == get_column_values(
        source, "imp_sleep"
    )
    assert len(parsed_files) == 4


def test_repeated_run_reparses_only_corrupt_or_stale_cache_entries(samples, parsed_files, monkeypatch):
    first = extract_in_process(samples, None)
    parsed_files.clear()
    extract_in_process(samples, None)
    assert not parsed_files
    for path in get_cache_directory().glob("rows/*/*"):
        path.write_bytes(path.read_bytes()[:-3])
    second = extract_in_process(samples, None)
    assert len(parsed_files) == 3
    assert all((second.table.blocks[name] == block).all() for name, block in first.table.blocks.items())
    monkeypatch.setattr(pipeline, "get_extractor_version", lambda: "newer")
    extract_in_process(samples, None)
    assert len(parsed_files) == 6


def test_extraction_aligns_rows_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_BATCH_ROWS", 2)
    files = [
        build_sample(code=b"", strings=["QQSV"] * (index % 3 == 0), overlay=bytes(20_000 * index)) for index in range(7)
    ]
    source = extract_in_process(
        [write_sample(tmp_path, str(index), data) for index, data in enumerate(files)], [*COLUMNS, "generic_fileSize"]
    )
    assert get_column_values(source, "string_b'QQSV'") == [index % 3 == 0 for index in range(7)]
    assert get_column_values(source, "generic_fileSize") == [len(data) for data in files]


def test_extraction_preserves_64_bit_address_and_non_utf8_name(tmp_path):
    data, base = load_sample("signed64"), 0xFFFF_F800_0000_0001
    data = patch_bytes(data, Image(data).pe.OPTIONAL_HEADER.get_field_absolute_offset("ImageBase"), "<Q", base)
    source = extract_in_process([replace(write_sample(tmp_path, "file", data), name="caf\udce9")])
    assert get_column_values(source, "header_ImageBase") == [base]
    assert get_column_values(source, "path") == ["caf\\udce9"]


@pytest.mark.parametrize("vocabulary", [None, COLUMNS])
def test_extraction_without_rows_reports_cause(tmp_path, vocabulary):
    with pytest.raises(InputError, match="no files"):
        extract_in_process([], vocabulary)
    with pytest.raises(InputError, match=r"'text'.*does not start with MZ"):
        extract_in_process([write_sample(tmp_path, "text", b"hello")], vocabulary)


def test_extraction_rejects_non_packware_vocabulary(samples):
    with pytest.raises(InputError, match="names no packware feature"):
        extract_in_process(samples, ["f0", "f1"])


def test_extraction_parses_or_rejects_mutated_files(samples, tmp_path):
    runner = MutationRunner(
        [sample.path for sample in samples] + [write_sample(tmp_path, "real", load_sample(LAUNCHERS[0])).path]
    )
    assert {runner(seed)[0] for seed in range(200)} >= {"parsed", "truncated", "not a PE file"}


def test_vocabulary_is_not_cached_after_timeout(samples):
    def time_out_on_first_file(function, paths, *, workers=None):
        for path, outcome in map_in_process(function, paths):
            yield path, Failure("timed out", is_transient=True) if path == samples[0].path else outcome

    incomplete = select_vocabulary(samples, mapper=time_out_on_first_file)
    assert select_vocabulary(samples, mapper=map_in_process) != incomplete
