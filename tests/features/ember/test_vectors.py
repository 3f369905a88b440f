import json
import random

import lightgbm
import numpy as np
import pytest
from sklearn.utils import murmurhash3_32

from benchmarks.naive_vectors import vectorise_record, vectorise_v2_record
from dehusk.core.errors import InputError
from dehusk.features.ember.columns import WIDTHS, get_column_indices, get_hash_blocks
from dehusk.features.ember.hashing import BlockKind, HashBlock
from dehusk.features.ember.vectors import vectorise_records
from tests.features.ember.records import load_reference_records, make_record
from tests.pe.samples import GENERATED


def test_version_3_matches_reference_vectors_and_scores(shared):
    directory, actual = shared / "data/ember2024", vectorise_records(load_reference_records(shared), 3)
    detector = lightgbm.Booster(model_file=directory / "EMBER2024_all.model")
    with np.load(directory / "reference.npz") as reference:
        assert np.array_equal(actual, reference["vectors"])
        assert np.abs(detector.predict(actual) - reference["scores"]).max() < 1e-6
    published = json.loads((directory / "example_row.json").read_text())
    assert detector.predict(vectorise_records([published], 3)) == pytest.approx([0.036], abs=5e-4)


@pytest.mark.parametrize("entry_name", ["original", "patched"])
def test_version_1_matches_reference_vectors(shared, entry_name):
    directory = shared / "data/ember2017"
    records = [json.loads(line) for line in (directory / "train_features_0_head.jsonl").read_text().splitlines()]
    with np.load(directory / "reference.npz") as reference:
        assert np.array_equal(vectorise_records(records, 1, entry_name=entry_name), reference[entry_name])


@pytest.mark.parametrize("version", WIDTHS)
def test_batch_matches_feature_hasher(version):
    records = [make_record(name, version) for name in GENERATED]
    irregular = make_record(
        version=version, imports={"A.dll": ["f", "f"], "a.DLL": ["f"], "empty.dll": [], "é": ["中"]}, exports=[]
    )
    irregular["section"]["entry"] = irregular["section"]["sections"][0]["name"] = irregular["section"]["sections"][1][
        "name"
    ] = "é.x"
    irregular["section"]["sections"][2]["name"] = ""
    records += [irregular, make_record(version=version, imports={})]
    assert np.array_equal(vectorise_records(records, version), [vectorise_record(record) for record in records])
    if version < 3:
        patched = [vectorise_v2_record(record, by_letter=False) for record in records]
        assert np.array_equal(vectorise_records(records, version, entry_name="patched"), patched)


def test_hash_matches_murmur3_of_utf8():
    rng = random.Random(0)
    tokens = ["".join(rng.choices("aZ.:é中", k=length)) for length in range(40)]
    hashes = np.array([murmurhash3_32(token) for token in tokens])
    buckets, signs = HashBlock(BlockKind.EXPORTS, 0, 1 << 31, signed=True).hash_tokens(tokens)
    assert np.array_equal(buckets * signs, hashes)


@pytest.mark.parametrize(("version", "sign"), [(2, -1), (3, 1)])
def test_only_version_2_signs_import_hashes(version, sign):
    vector = vectorise_records([make_record(version=version, imports={"USER32.dll": ["GetDC"]})], version)[0]
    functions = vector[get_hash_blocks(version)[BlockKind.FUNCTIONS].columns]
    assert (np.flatnonzero(functions).tolist(), functions[867]) == ([867], sign)


def test_version_3_reproduces_reference_bugs():
    record = make_record()
    record["datadirectories"][-1]["size"] = 5
    record["section"]["overlay"]["entropy"] = 8.0
    vector, indices = vectorise_records([record], 3)[0], get_column_indices(3)
    assert vector[[indices["export_any"], indices["section_max_entropy"]]].tolist() == [128, 8]
    assert not vector[
        [indices["directory_reserved_size"], indices["section_min_entropy"], indices["section_min_size_ratio"]]
    ].any()


def test_vector_excludes_metadata():
    tagged = make_record(label=1, family="zbot", packer=["upx"], detection_ratio="60/70", caps=[{"Capability": "x"}])
    assert np.array_equal(vectorise_records([tagged], 3), vectorise_records([make_record()], 3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"histogram": [1] * 255}, "histogram is not 256 numbers"),
        ({"histogram": [1 << 70] * 256}, "too large"),
        ({"imports": {"a.dll": [7]}}, "imports are not all names"),
    ],
)
def test_vectorisation_rejects_malformed_record(changes, message):
    with pytest.raises(InputError, match=message):
        vectorise_records([make_record(**changes)], 3)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_json_fallback_matches_naive_vector(version):
    records = [make_record(version=version) for _ in range(4)]
    for irregular in records[1::2]:
        irregular["strings"] = irregular["strings"] | {"printabledist": [0.0] * 96, "printables": 0}
        irregular |= {"imports": {"É.dll": ["a", 'b"\0'], "c.dll": ["d"], "e.dll": []}, "exports": ["x", "ü\\"]}
    assert np.array_equal(vectorise_records(records, version), [vectorise_record(record) for record in records])
