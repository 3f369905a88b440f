import io
import random

import pandas as pd
import pytest

import dehusk
from dehusk.data.loading import is_sample_listing
from dehusk.data.manifest import list_samples
from dehusk.data.selection import select_usable_rows, serialise_row_list
from dehusk.formats import text_encoding
from dehusk.formats.text_encoding import open_as_utf8
from tests.features.ember.records import encode_jsonl, make_record
from tests.formats.table_variants import format_delimited

WESTERN_WORDS = ["Café", "Müller", "naïve", "£5", "señor", "Größe", "a\u2013b", "©", "setup.exe", "12.5", "0", "1"]
OTHER_WORDS = ["名前", "Жук", "😀", "ngram_b'\\x00\\xff'", "\x1b[0m", "<>|~^", "Łódź", "ελ"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


def decode_text(content):
    return open_as_utf8(io.BytesIO(content)).read().decode("utf-8-sig")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_open_as_utf8_round_trips_random_tables(encoding):
    rng = random.Random(encoding)
    for _ in range(40):
        words = rng.sample(WESTERN_WORDS + (OTHER_WORDS if encoding in ENCODINGS[:3] else []), rng.randint(1, 6))
        rows = [[rng.choice(words), rng.randrange(999), rng.randrange(2)] for _ in range(rng.randint(1, 30))]
        text = format_delimited([["name", "size", "label"], *rows])
        assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("padding", range(4))
def test_open_as_utf8_handles_late_and_split_characters(encoding, padding, monkeypatch):
    monkeypatch.setattr(text_encoding, "CHUNK_BYTES", 256)
    text = "x" * padding + "setup.exe,1\n" * 60 + "Café für Jérôme,0\n" * 60
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_row_lists_and_records_accept_windows_encodings(encoding, tmp_path):
    path = tmp_path / "records.jsonl"
    path.write_text(encode_jsonl([make_record(number=0), make_record("signed64", number=1)]).decode(), encoding)
    dataset = dehusk.load(path)
    (tmp_path / "hashes.txt").write_text(f"{dataset.ids[0].upper()}\r\n", encoding)
    assert select_usable_rows(dataset, tmp_path / "hashes.txt").tolist() == [1]
    dataset = dehusk.load(pd.DataFrame({"x": [5, 6, 7]}))
    (tmp_path / "rows.txt").write_text(serialise_row_list(dataset, dataset.groups[:1]).decode(), encoding)
    assert select_usable_rows(dataset, tmp_path / "rows.txt").tolist() == [1, 2]


@pytest.mark.parametrize("is_whole_listing", [False, True])
def test_manifest_accepts_powershell_listing(is_whole_listing, tmp_path):
    (tmp_path / "é.exe").touch()
    columns = {"FullName": "C:\\samples\\é.exe"}
    if is_whole_listing:
        columns |= {"PSPath": "FileSystem::C:\\samples\\é.exe", "Target": "System.String[]", "Length": "1024"}
        columns |= {"VersionInfo": "File: é.exe\r\nDebug: False\r\n", "Label": "malicious"}
        columns |= {f"Property{number}": "1" for number in range(30)}
    text = "#TYPE System.IO.FileInfo\r\n" + format_delimited([columns, columns.values()], quoting=1)
    (tmp_path / "files.csv").write_bytes(text.encode("utf-16"))
    assert is_sample_listing(tmp_path / "files.csv")
    (sample,) = list_samples(tmp_path / "files.csv")
    assert (sample.path, sample.malicious) == (tmp_path / "é.exe", is_whole_listing or None)


def test_manifest_matches_decomposed_paths_and_groups(tmp_path):
    (tmp_path / "caf\u00e9.exe").touch()
    (tmp_path / "m.csv").write_text("path,group\ncafe\u0301.exe,e\u0301\ncaf\u00e9.exe,\u00e9\n", "utf-8")
    assert [(sample.path.exists(), sample.group) for sample in list_samples(tmp_path / "m.csv")] == [
        (True, "\u00e9")
    ] * 2
