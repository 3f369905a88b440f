import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import dehusk
from dehusk.core.errors import InputError
from dehusk.experiments.runner import CHECKPOINT_DIRECTORY, StudyRunner
from tests.experiments.tables import BEHAVIOUR, FAST_OPTIONS, make_study_table
from tests.runtime.loopback import start_loopback_cluster, wait_until

RUN_COUNT = 12


def list_checkpoints(output_directory):
    return list((output_directory / CHECKPOINT_DIRECTORY).glob("*.gz"))


@pytest.fixture(scope="module")
def reference_study(tmp_path_factory, no_figures):
    """The result of an uninterrupted study, and the path of its configuration file."""
    directory = tmp_path_factory.mktemp("study")
    make_study_table().to_csv(directory / "rows.csv", index=False)
    result = dehusk.study(directory / "rows.csv", runs=RUN_COUNT // 6, out=directory, **FAST_OPTIONS)
    return result, directory / "study.toml"


@pytest.fixture
def executed_tasks(monkeypatch):
    """The tasks that were executed in this process."""
    tasks, execute_task = [], StudyRunner.__call__
    monkeypatch.setattr(StudyRunner, "__call__", lambda runner, task: tasks.append(task) or execute_task(runner, task))
    return tasks


def test_killed_study_resumes_to_same_result(reference_study, tmp_path, executed_tasks):
    expected, config = reference_study
    rng = random.Random(0)
    command = [sys.executable, "-m", "dehusk", "study", "--config", config, "--out", tmp_path, "--workers", "2"]
    with subprocess.Popen(command) as process:
        min_checkpoints = rng.randint(1, RUN_COUNT // 2)
        wait_until(lambda: len(list_checkpoints(tmp_path)) >= min_checkpoints or process.poll() is not None)
        time.sleep(rng.random() / 20)
        process.kill()
    checkpoint_count = len(list_checkpoints(tmp_path))
    assert checkpoint_count
    assert not (tmp_path / "result.json").exists()
    assert dehusk.study(config=config, out=tmp_path, workers=1) == expected
    assert len(executed_tasks) == RUN_COUNT - checkpoint_count


def test_cluster_returns_same_result_after_worker_loss(reference_study, tmp_path):
    expected, config = reference_study
    with start_loopback_cluster(tmp_path, 2) as cluster, ThreadPoolExecutor(1) as executor:
        future = executor.submit(dehusk.study, config=config, out=tmp_path / "out", scheduler=cluster.address)
        wait_until(lambda: list_checkpoints(tmp_path / "out") or future.done())
        cluster.workers[0].kill()
        assert len(list_checkpoints(tmp_path / "out")) < RUN_COUNT
        assert future.result() == expected
        assert cluster.jobs_received() == [1, 1]


def test_checkpoint_reuse_requires_same_data_settings_and_code(tmp_path, executed_tasks, monkeypatch):
    verdicts = tmp_path / "verdicts.toml"
    options = FAST_OPTIONS | {"mix": "0:5:0:5", "runs": 1, "out": tmp_path / "out", "verdicts": verdicts}
    monkeypatch.setattr("dehusk.workflows.result.ResultWriter.write", lambda *_: None)

    def count_executed_tasks(data=None, **changes):
        executed_tasks.clear()
        dehusk.study(make_study_table() if data is None else data, **options | changes)
        return len(executed_tasks)

    verdicts.write_text("")
    assert count_executed_tasks() == 1
    assert count_executed_tasks(redact=True) == 0
    (checkpoint,) = list_checkpoints(tmp_path / "out")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    assert count_executed_tasks() == 1
    modified_table = make_study_table()
    modified_table.loc[0, BEHAVIOUR] ^= True
    assert count_executed_tasks(modified_table) == 1
    for changes in ({"seed": 1}, {"params": {"n_estimators": 2}}, {"outer": 4}, {"drop": "unknown0"}, {"rows": 500}):
        assert count_executed_tasks(**changes) == 1, changes
    verdicts.write_text("[[verdict]]\nfeature = 'unknown0'\nconcept = 'code'\nreason = 'Seen.'")
    assert count_executed_tasks() == 1
    monkeypatch.setattr("dehusk.workflows.study.compute_source_digest", lambda: "other code")
    assert count_executed_tasks() == 1


def test_parameter_error_names_its_run():
    with pytest.raises(InputError, match=r"xgboost, 5:0:0:5, run 1: XGBoost does not recognise"):
        dehusk.study(make_study_table(), **FAST_OPTIONS | {"params": {"n_estimators": 1, "depht": 3}})
