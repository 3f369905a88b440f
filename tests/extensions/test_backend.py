"""A backend defined in one module works in an audit once it is registered."""

import subprocess
import sys

import numpy as np
import pytest

import dehusk
from dehusk.models.registry import TRAINERS, register_backend, unregister_backend
from dehusk.models.saving import serialize_trained_model
from dehusk.models.trainers import fit
from dehusk.models.training import TrainingInput
from tests.extensions.toy_backend import SIGNATURE, CentroidBackend, CentroidModel
from tests.planted import CERTIFICATE, make_planted_table


@pytest.fixture
def backend():
    register_backend(backend := CentroidBackend())
    yield backend
    unregister_backend(backend)


def test_audit_trains_registered_model(backend):
    result = dehusk.audit(make_planted_table(), model="centroid", runs=1, ablations=0)
    [run] = result.runs
    assert (run.model, run.settings["metric"]) == ("centroid", "diagonal")
    assert run.accuracy > 0.8
    assert result.summary.leading_concept == "certificate"


def test_audit_loads_registered_file_format(backend, tmp_path):
    dataset = dehusk.load(make_planted_table())
    table, labels = dataset.table, dataset.labels
    matrix = table.build_matrix(table.build_layout(dataset.inputs))
    trained = fit("centroid", TrainingInput(matrix, labels, matrix, labels, seed=0))
    path = tmp_path / TRAINERS["centroid"].file_name
    path.write_bytes(serialize_trained_model(trained, dataset))

    result = dehusk.audit(dataset, model=path, runs=1)

    predictions = trained.build_detector(table).score(table, np.arange(len(dataset))) >= 0.5
    run = result.runs[0]
    assert (run.model, run.settings["kind"]) == ("model.centroid", "toy")
    assert run.accuracy == pytest.approx(np.mean(predictions == labels))
    assert result.summary.leading_concept == "certificate"


def test_registered_backend_precedes_duck_typed_estimator(backend):
    model = CentroidModel([-4.0], 2.0, [CERTIFICATE[0]])
    result = dehusk.audit(make_planted_table(), model=model, runs=1)
    assert result.runs[0].settings["kind"] == "toy"
    assert result.findings[0].feature in CERTIFICATE


def test_unregistered_backend_leaves_no_model_or_format(tmp_path):
    register_backend(backend := CentroidBackend())
    unregister_backend(backend)
    (path := tmp_path / "model.centroid").write_bytes(SIGNATURE)
    with pytest.raises(dehusk.InputError, match="centroid"):
        dehusk.audit(make_planted_table(), model="centroid")
    with pytest.raises(dehusk.InputError, match="not in a supported model format: XGBoost"):
        dehusk.audit(make_planted_table(), model=path)


@pytest.mark.parametrize(("name", "message"), [("toy", "named 'toy'"), ("other", "trains 'centroid'")])
def test_registry_rejects_duplicate_names(backend, name, message):
    duplicate = CentroidBackend()
    duplicate.name = name
    with pytest.raises(ValueError, match=message):
        register_backend(duplicate)


def test_registry_imports_no_model_library():
    code = "import sys, dehusk.models.registry; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert "dehusk.models.backends.xgboost" in modules
    assert not {"xgboost", "lightgbm", "sklearn", "skops", "onnx", "onnxruntime", "torch", "joblib"} & set(modules)
