import numpy as np
import pytest

from dehusk.core.dataset import UNKNOWN
from dehusk.features.ember.extraction.extractor import extract_record
from dehusk.features.ember.packing import (
    infer_packing_from_records,
    infer_packing_from_vectors,
    infer_signing_from_vectors,
)
from dehusk.features.ember.vectors import validate_records, vectorise_records, vectorise_validated_records
from tests.features.ember.records import load_reference_records, make_record
from tests.pe.samples import GENERATED, build_sample


def infer_packing(records, version=3, **options):
    """Return the packing labels inferred from `records`, and those inferred from their vectors alone."""
    vectors = vectorise_validated_records(validate_records(records, version), version, **options)
    return [infer_packing_from_records(vectors).tolist(), infer_packing_from_vectors(vectors.values, version).tolist()]


@pytest.mark.parametrize(("version", "entry_name"), [(1, "original"), (2, "original"), (2, "patched"), (3, "original")])
def test_inference_labels_unpacked_signed_and_packed_files(version, entry_name):
    records = [make_record(name, version) for name in GENERATED]
    assert infer_packing(records, version, entry_name=entry_name) == [[0, 0, 1]] * 2
    assert infer_signing_from_vectors(vectorise_records(records, version), version).tolist() == [0, 1, 0]


def test_inference_separates_reference_pairs(shared):
    records = load_reference_records(shared)
    expected = [int(record["section"]["sections"][0]["name"] == "upx0") for record in records]
    assert sum(expected) == 105
    assert infer_packing(records) == [expected] * 2


def test_inference_ignores_label_and_antivirus_tags():
    records = [make_record(label=1, packer=["upx"]), make_record("packed32", label=0, packer=[])]
    assert infer_packing(records) == [[0, 1]] * 2


def test_inference_detects_packing_with_renamed_sections():
    renamed = build_sample(packed=True, section_names={"UPX0": ".code", "UPX1": ".more"})
    assert infer_packing([extract_record(renamed, 3)]) == [[1]] * 2


def test_inference_ignores_compressed_resources_and_overlays():
    noise = np.random.default_rng(0).bytes(60_000)
    assert infer_packing([extract_record(build_sample(raw_resource=noise, overlay=noise), 3)]) == [[0]] * 2


def test_single_strong_indicator_gives_unknown():
    noise = np.random.default_rng(0).bytes(60_000)
    assert infer_packing([extract_record(build_sample(code=noise), 3)]) == [[UNKNOWN]] * 2


def test_unparsed_file_and_scaled_vector_give_unknown():
    assert infer_packing([extract_record(b"MZ and no more", 3)]) == [[UNKNOWN]] * 2
    scaled = 3 * vectorise_records([make_record("packed32")], 3)
    assert infer_packing_from_vectors(scaled, 3).tolist() == infer_signing_from_vectors(scaled, 3).tolist() == [UNKNOWN]
