import sys

import numpy as np
import pytest

import dehusk
from dehusk.core.errors import DehuskError, InputError, MissingExtraError
from dehusk.runtime import cluster as cluster_module
from dehusk.runtime.cluster import connect_cluster, open_file_mapper
from dehusk.runtime.isolation import Failure
from tests.pe.samples import GENERATED, load_sample
from tests.runtime.faults import simulate_fault
from tests.runtime.loopback import start_loopback_cluster, wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_loopback_cluster(tmp_path_factory.mktemp("cluster"), 1) as running:
        yield running


def list_job_plugins(cluster):
    return [name for name in list(cluster.scheduler.worker_plugins) if "dehusk" in name]


def test_cluster_isolates_failing_items(cluster, monkeypatch):
    monkeypatch.setattr(cluster_module, "DEFAULT_TIMEOUT_SECONDS", 2.0)
    items = [*range(70), "raise", "hang", "die", *range(70, 100)]
    with open_file_mapper(cluster.address) as mapper:
        outcomes = list(mapper(simulate_fault, items))
        assert not list_job_plugins(cluster)
    assert [item for item, _ in outcomes] == items
    assert [outcome for _, outcome in outcomes if not isinstance(outcome, Failure)] == list(range(100))
    reasons = [outcome.reason for _, outcome in outcomes if isinstance(outcome, Failure)]
    assert [word in reason for word, reason in zip(("lost", "timed out", "died"), reasons, strict=True)] == [True] * 3
    assert cluster.workers[0].poll() is None


def test_cluster_extraction_matches_local_extraction(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # differs from the workers' working directory
    for name in GENERATED:
        (tmp_path / name).write_bytes(load_sample(name))
    options = {"vocabulary": ["imp_sleep", "generic_fileEntropy", "header_ImageBase"]}
    initial_job_count = sum(cluster.jobs_received())
    remote = dehusk.extract(".", scheduler=cluster.address, **options)
    assert sum(cluster.jobs_received()) == initial_job_count + 1
    monkeypatch.setenv("DEHUSK_CACHE", str(tmp_path.with_name("other-cache")))
    local = dehusk.extract(".", workers=1, **options)
    assert len(remote) == len(GENERATED)
    assert list(remote.ids) == list(local.ids)
    np.testing.assert_array_equal(remote.to_numpy(), local.to_numpy())


def test_client_disconnect_removes_job_plugins(cluster):
    with connect_cluster(cluster.address) as connection:
        unfinished = connection.map_files(simulate_fault, range(100))
        next(unfinished)
        assert list_job_plugins(cluster)
    wait_until(lambda: not list_job_plugins(cluster))
    unfinished.close()


def test_cluster_rejects_worker_with_different_source(cluster, monkeypatch):
    monkeypatch.setattr("dehusk.runtime.cluster_plugins.compute_source_digest", lambda: "other code")
    with pytest.raises(DehuskError, match="another version"), open_file_mapper(cluster.address) as mapper:
        list(mapper(simulate_fault, [1]))


@pytest.mark.parametrize("address", ["", "pigeon://127.0.0.1"])
def test_connect_cluster_rejects_invalid_address(address):
    pytest.importorskip("distributed")
    with pytest.raises(InputError, match="tcp://HOST"), connect_cluster(address):
        pass


def test_connect_cluster_names_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(MissingExtraError, match='"cluster" extra'), connect_cluster("never used"):
        pass


def test_audit_extracts_files_on_cluster(cluster, tmp_path):
    for name in GENERATED:
        (tmp_path / name).write_bytes(load_sample(name))
    initial_job_count = sum(cluster.jobs_received())
    result = dehusk.audit(
        tmp_path, lambda rows: np.zeros(len(rows)), features="ember3", scheduler=cluster.address, runs=1
    )
    assert sum(cluster.jobs_received()) == initial_job_count + 1
    assert len(result.files) == len(GENERATED)
    assert cluster.address not in result.model_dump_json()
