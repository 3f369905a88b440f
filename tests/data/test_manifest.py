import zipfile

import pytest

from dehusk import InputError
from dehusk.data.manifest import is_manifest, list_samples
from tests.formats.table_variants import REJECTED_VARIANTS, SUPPORTED_VARIANTS, format_delimited

NAMES = ["plain/a b.exe", "plain/é.dll", "upx/c.exe", "upx/d.exe", "e.sys"]
ROWS = [
    ["path", "label", "packed", "group"],
    *map(list, zip(NAMES, ["0", "1", "1", "0", ""], ["no", "no", "yes", "yes", ""], "abab?", strict=True)),
]
EXPECTED_LABELS = [(False, False, "a"), (True, False, "b"), (True, True, "a"), (False, True, "b"), (None, None, None)]


@pytest.fixture
def write_manifest(tmp_path):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def write_manifest(content, name="manifest.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_manifest


def assert_manifest_samples(manifest):
    samples = list_samples(manifest)
    assert is_manifest(manifest)
    assert [(sample.name, sample.path) for sample in samples] == [(name, manifest.parent / name) for name in NAMES]
    assert [(sample.malicious, sample.packed, sample.group) for sample in samples] == EXPECTED_LABELS


@pytest.mark.parametrize("variant", SUPPORTED_VARIANTS)
def test_supported_variants_list_same_samples(write_manifest, variant):
    assert_manifest_samples(write_manifest(SUPPORTED_VARIANTS[variant](ROWS), variant))


@pytest.mark.parametrize("variant", REJECTED_VARIANTS)
def test_rejected_variant_reports_cause(write_manifest, variant):
    content, message = REJECTED_VARIANTS[variant]
    with pytest.raises(InputError, match=message):
        list_samples(write_manifest(content(ROWS), variant))


@pytest.mark.parametrize("prefix", ["", ".\\", "C:\\Users\\me\\corpus\\", "\\\\server\\share\\corpus\\"])
def test_manifest_resolves_windows_paths(write_manifest, prefix):
    assert_manifest_samples(
        write_manifest(
            format_delimited([ROWS[0], *([prefix + path.replace("/", "\\"), *rest] for path, *rest in ROWS[1:])])
        )
    )


def test_manifest_rejects_unresolvable_windows_paths(write_manifest):
    with pytest.raises(InputError, match="paths on a Windows drive"):
        list_samples(write_manifest("path\nD:\\elsewhere\\x.exe\n"))


def test_manifest_accepts_mixed_case_headers_and_annotation_columns(write_manifest):
    header = [" File Path", "LABEL", "Is Packed", "Group ", "Size", "Remarks"]
    assert_manifest_samples(write_manifest(format_delimited([header, *([*row, "0x200", "seen"] for row in ROWS[1:])])))


def test_samples_keep_manifest_cells(write_manifest):
    (sample,) = list_samples(write_manifest("path,wrapper,vendor\ne.sys,nsis,\n"))
    assert sample.cells == {"wrapper": "nsis", "vendor": None}


@pytest.mark.parametrize(
    ("column", "cells"),
    [("legitimate", "1 0"), ("Benign", "TRUE False"), ("class", "Goodware MALWARE"), ("label", "0,0 1,0")],
)
def test_manifest_detects_label_polarity(write_manifest, column, cells):
    manifest = write_manifest(f"path;{column}\n" + "".join(f"e.sys;{cell}\n" for cell in cells.split()))
    assert [sample.malicious for sample in list_samples(manifest)] == [False, True]


def test_ambiguous_labels_require_malicious_option(write_manifest):
    manifest = write_manifest("path,label\na,1\nb,2\n")
    with pytest.raises(InputError, match="--malicious"):
        list_samples(manifest)
    assert [sample.malicious for sample in list_samples(manifest, "1")] == [True, False]


@pytest.mark.parametrize("second", ["class", "label"])
def test_conflicting_label_columns_require_label_option(write_manifest, second):
    manifest = write_manifest(f"path,label,{second}\na,1,0\n")
    with pytest.raises(InputError, match="Choose one with --label"):
        list_samples(manifest)
    assert list_samples(manifest, label="label")[0].malicious


@pytest.mark.parametrize(
    ("text", "message"), [("name,label\na,1", "no column 'path'"), ("path,label\na,1\n,0", "Row 2")]
)
def test_manifest_requires_paths(write_manifest, text, message):
    with pytest.raises(InputError, match=message):
        list_samples(write_manifest(text))


@pytest.mark.parametrize(
    ("columns", "path", "expected"),
    [("score", "e.sys", True), ("score", "gone", False), ("SizeOfCode", "e.sys", False), ("a,b,c,d", "e.sys", False)],
)
def test_is_manifest_rejects_feature_tables(write_manifest, columns, path, expected):
    assert is_manifest(write_manifest(f"path,{columns}\n{path}" + ",1" * len(columns.split(",")))) is expected


def test_top_level_directories_determine_labels(tmp_path):
    for name in ("Benign/deep/a", "malware/b", "other/c"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    assert [sample.malicious for sample in list_samples(tmp_path)] == [False, True, None]


def test_is_manifest_rejects_ember_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "weeks.zip", "w") as archive:
        for week in (1, 2):
            archive.writestr(f"week_{week}.jsonl", '{"histogram": [0, 1]}\n')
    assert not is_manifest(tmp_path / "weeks.zip")
