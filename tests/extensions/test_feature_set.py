"""A feature set that is registered from one module reaches every workflow."""

import lightgbm
import numpy as np
import pytest

import dehusk
from dehusk.core.errors import InputError
from dehusk.features.registry import register_feature_set, unregister_feature_set
from dehusk.pe.synthetic.spec import Signature
from tests.extensions.toy_feature_set import KEYWORDS, ToyFeatureSet
from tests.pe.samples import build_sample

FILE_COUNT = 80
INDICES = np.arange(FILE_COUNT)
LABELS = INDICES % 2
# (files, keywords). Only toy_alpha separates the classes; the other two make every row distinct.
COUNTS = np.stack([2 * LABELS, INDICES // 2 % 5, INDICES // 10], axis=1)


@pytest.fixture(autouse=True)
def toy_feature_set():
    register_feature_set(ToyFeatureSet())
    yield
    unregister_feature_set("toy")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    directory, lines = tmp_path_factory.mktemp("toy"), ["path,label"]
    for index, counts in enumerate(COUNTS):
        strings = [
            f"{keyword.decode()} number {occurrence}"
            for keyword, count in zip(KEYWORDS.values(), counts, strict=True)
            for occurrence in range(count)
        ]
        (directory / f"{index}.exe").write_bytes(build_sample(strings=strings, signature=Signature(), seed=index))
        lines.append(f"{index}.exe,{LABELS[index]}")
    (directory / "manifest.csv").write_text("\n".join(lines))
    return directory / "manifest.csv"


@pytest.fixture(scope="module")
def model():
    parameters = {"objective": "binary", "min_data_in_leaf": 2, "num_threads": 1, "verbose": -1}
    return lightgbm.train(parameters, lightgbm.Dataset(COUNTS, LABELS, feature_name=list(KEYWORDS)), 20)


def test_audit_extracts_and_locates_toy_columns(manifest):
    result = dehusk.audit(manifest, features="toy", runs=1, ablations=0, workers=1, params={"n_estimators": 20})
    finding = result.findings[0]
    assert (finding.feature, finding.label) == ("toy_alpha", 'occurrences of "keyword alpha"')
    observation = finding.observation
    assert (observation.reproduction.status, observation.reproduction.agreeing) == ("reproduced", FILE_COUNT)
    assert observation.hits == COUNTS[:, 0].sum()
    excerpt = observation.excerpts[0]
    data = (manifest.parent / excerpt.file).read_bytes()
    assert data[excerpt.offset : excerpt.offset + excerpt.length] == KEYWORDS["toy_alpha"]
    assert "The toy columns count keywords." in result.model_dump_json()


def test_audit_selects_toy_feature_set_for_supplied_model(manifest, model):
    result = dehusk.audit(manifest, model=model, runs=1, ablations=0, workers=1)
    assert result.findings[0].feature == "toy_alpha"
    ablation = result.summary.parts["signature"]  # requires extracting the toy columns from edited files
    assert ablation.files > 0
    assert ablation.to_benign == ablation.to_malicious == 0


def test_why_locates_toy_column(manifest, model):
    attribution = dehusk.why(manifest.parent / "1.exe", model)
    leading = attribution.features[0]
    assert (attribution.feature_set, leading.finding.feature, leading.value) == ("toy", "toy_alpha", 2)
    assert leading.excerpt.offset == (manifest.parent / "1.exe").read_bytes().index(KEYWORDS["toy_alpha"])


def test_dataset_file_stores_feature_set(manifest, tmp_path):
    dataset = dehusk.extract(manifest, "toy", out=tmp_path / "toy.dehusk", workers=1)
    assert dataset.feature_names == list(KEYWORDS)
    assert np.array_equal(dataset.to_numpy(), COUNTS)
    unregister_feature_set("toy")  # so that the name cannot be detected from the columns
    try:
        assert dehusk.load(tmp_path / "toy.dehusk").feature_set == "toy"
    finally:
        register_feature_set(ToyFeatureSet())


def test_extract_rejects_options_that_toy_feature_set_lacks(manifest, tmp_path):
    with pytest.raises(InputError, match="--vocabulary"):
        dehusk.extract(manifest, "toy", vocabulary=["toy_alpha"])
    with pytest.raises(InputError, match="JSONL"):
        dehusk.extract(manifest, "toy", out=tmp_path / "toy.jsonl")
