import csv

import pefile
import pytest

from dehusk.pe.image import Image
from dehusk.pe.packing import assess_packing
from dehusk.pe.synthetic import demo_corpus
from dehusk.pe.synthetic.demo_corpus import PLANTED, write_demo_corpus


def read_corpus(manifest):
    rows = csv.DictReader(manifest.read_text().splitlines())
    return [(row["label"] == "1", row["packed"] == "1", (manifest.parent / row["path"]).read_bytes()) for row in rows]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return read_corpus(write_demo_corpus(tmp_path_factory.mktemp("demo") / "new"))


def test_corpus_has_distinct_files_in_every_category(files):
    assert len({content for _, _, content in files}) == 600
    for category in [(False, False), (False, True), (True, False), (True, True)]:
        assert sum(file[:2] == category for file in files) >= 80


@pytest.mark.parametrize("class_name", ["benign", "malicious"])
def test_corpus_matches_planted_rates(files, class_name):
    images = [Image(content) for malicious, _, content in files if malicious == (class_name == "malicious")]
    unpacked = [image for image in images if not assess_packing(image).packed]
    rates = {trait: getattr(planted, class_name) for trait, planted in PLANTED.items()}
    assert sum(image.is_signed for image in images) / len(images) == rates["signed"]
    assert sum(image.pe.parse_rich_header() is not None for image in images) / len(images) == rates["msvc"]
    assert (len(images) - len(unpacked)) / len(images) == rates["packed"]
    for trait, marker in [("injects", b"CreateRemoteThread"), ("persists", b"CurrentVersion\\Run")]:
        assert sum(marker in image.data for image in unpacked) / len(unpacked) == pytest.approx(rates[trait], abs=0.1)


def test_manifest_matches_inferred_packing(files):
    assert [assess_packing(Image(content)).packed for _, _, content in files] == [packed for _, packed, _ in files]


def test_entry_points_return_immediately(files):
    for _, _, content in files:
        pe = pefile.PE(data=content, fast_load=True)
        assert pe.get_data(pe.OPTIONAL_HEADER.AddressOfEntryPoint, 3) == b"\x31\xc0\xc3"


def test_pefile_warns_only_about_packing(files):
    for _, packed, content in files[::5]:
        assert all(packed and "packed executable" in warning for warning in pefile.PE(data=content).get_warnings())


def test_seed_determines_corpus_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(demo_corpus, "FILES_PER_CLASS", 10)
    first, repeated, other = (read_corpus(write_demo_corpus(tmp_path, seed)) for seed in (1, 1, 2))
    assert first == repeated != other
