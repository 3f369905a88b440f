import os

import pytest

from dehusk.data.manifest import list_samples
from dehusk.runtime.directories import list_files


@pytest.fixture
def corpus(tmp_path):
    for name in ("corpus/benign/a", "corpus/benign/deep/b", "elsewhere/c"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path / "corpus"


def list_names(root):
    return [path.relative_to(root).as_posix() for path in list_files(root)]


def test_list_files_follows_links_once_and_survives_loops(corpus):
    (corpus / "malicious").symlink_to(corpus.parent / "elsewhere")
    (corpus / "alias").symlink_to(corpus / "benign/deep")
    (corpus / "benign/deep/root").symlink_to(corpus)
    (corpus / "benign/deep/up").symlink_to(corpus / "benign")
    assert list_names(corpus) == ["benign/a", "benign/deep/b", "malicious/c"]


def test_list_files_reports_broken_links_and_links_above_root(corpus):
    (corpus / "above").symlink_to(corpus.parent)
    (corpus / "broken").symlink_to("absent")
    (corpus / "cycle").symlink_to("cycle")
    assert list_names(corpus) == ["above", "benign/a", "benign/deep/b", "broken", "cycle"]


def test_list_samples_includes_unreadable_directory(corpus, monkeypatch):
    scan_directory = os.scandir

    def deny_access(path):  # permissions do not restrict root
        if path.name == "deep":
            raise PermissionError
        return scan_directory(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny_access)
        samples = list_samples(corpus)
    assert [(sample.name, sample.malicious) for sample in samples] == [("benign/a", False), ("benign/deep", False)]


def test_list_samples_keeps_directory_linked_under_both_labels(corpus):
    (corpus / "malicious").symlink_to(corpus / "benign/deep")
    assert [sample.malicious for sample in list_samples(corpus)] == [False, False, True]
