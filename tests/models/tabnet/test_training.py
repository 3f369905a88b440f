import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from dehusk.core.errors import InputError
from dehusk.models.tabnet import scoring
from dehusk.models.tabnet.settings import PAPER_SETTINGS, TabNetSettings
from dehusk.models.tabnet.training import train_tabnet
from dehusk.models.training import TrainingInput
from tests.models.tabnet.matrices import build_matrix, make_random_matrix

SHORT_TRAINING = {"max_epochs": 2, "min_batches": 2}


def make_planted_rows(n_rows, n_flags=20, seed=0):
    """Malicious means that flag 3 is set, or that a timestamp is late. The other numbers are extreme-valued noise."""
    rng = np.random.default_rng(seed)
    flags = rng.random((n_rows, n_flags)) < 0.3
    timestamps = 1.7e9 + rng.integers(0, 60, n_rows)
    noise = rng.choice([np.nan, np.inf, -np.inf, 1e300, 0, 1], (n_rows, 2))
    numbers = np.column_stack([timestamps, noise, np.full(n_rows, np.nan), np.full(n_rows, 4194304)])
    return build_matrix(flags, numbers), (flags[:, 3] | (timestamps >= 1.7e9 + 42)).astype(np.int8)


def make_training_input(n_rows=300, n_flags=20, **settings):
    return TrainingInput(
        *make_planted_rows(n_rows, n_flags), *make_planted_rows(100, n_flags, seed=1), seed=0, settings=settings
    )


@pytest.fixture(scope="module")
def fitted():
    return train_tabnet(make_training_input())


def test_tabnet_learns_small_table(fitted):
    matrix, labels = make_planted_rows(1000, seed=2)
    assert np.mean((fitted.score(matrix) > 0.5) == labels) > 0.95


def test_masks_find_planted_columns(fitted):
    assert set(np.argsort(-fitted.importances)[:2]) == {3, 20}
    assert fitted.importances.sum() == pytest.approx(1)


def test_tabnet_finds_two_causes_among_packed_flags():
    fit = train_tabnet(make_training_input(2000, 3000, max_epochs=6))
    matrix, labels = make_planted_rows(500, 3000, seed=2)
    assert np.mean((fit.score(matrix) > 0.5) == labels) > 0.93
    assert set(np.argsort(-fit.importances)[:2]) == {3, 3000}


def test_result_records_effective_settings():
    actual = json.loads(json.dumps(train_tabnet(make_training_input(100, **SHORT_TRAINING, patience=0)).settings))
    expected = TabNetSettings.from_overrides({**SHORT_TRAINING, "patience": 0, "batch_size": 50}).model_dump()
    assert actual == {**expected, "device": "cpu", "epochs_run": 2, "best_epoch": 2, "weighted": False, "groups": 1}


def test_early_stopping_restores_best_epoch():
    training_input = make_training_input(schedule="constant", patience=2, min_batches=4)
    training_input = replace(
        training_input, validation_labels=1 - training_input.validation_labels
    )  # training then worsens the validation loss
    stopped = train_tabnet(training_input)
    best = stopped.settings["best_epoch"]
    assert stopped.settings["epochs_run"] == best + 2 < TabNetSettings().max_epochs
    truncated = train_tabnet(
        replace(training_input, settings={**training_input.settings, "max_epochs": best, "patience": 0})
    )
    np.testing.assert_array_equal(stopped.score(training_input.train), truncated.score(training_input.train))


@pytest.mark.parametrize("n_flags", [20, 600])
def test_training_depends_only_on_seed_and_restores_global_state(n_flags):
    training_input, threads_before = make_training_input(300, n_flags, **SHORT_TRAINING), torch.get_num_threads()
    scores = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            state = torch.manual_seed(threads).get_state()
            scores.append(train_tabnet(training_input).score(training_input.validation))
            assert torch.get_num_threads() == threads
            assert torch.equal(torch.get_rng_state(), state)
            assert torch.tensor(1e-38) / 4 > 0
    finally:
        torch.set_num_threads(threads_before)
    np.testing.assert_array_equal(*scores)
    assert not np.allclose(scores[0], train_tabnet(replace(training_input, seed=1)).score(training_input.validation))


def test_scores_ignore_batch_size(fitted, monkeypatch):
    matrix, _ = make_planted_rows(200, seed=3)
    expected = fitted.score(matrix)
    np.testing.assert_allclose(fitted.score(matrix.take_rows(np.array([77]))), expected[[77]], atol=1e-5)
    assert fitted.score(matrix.take_rows(np.arange(0))).shape == (0,)
    monkeypatch.setattr(
        scoring, "split_into_batches", lambda count, *_: [slice(item, item + 1) for item in range(count)]
    )
    np.testing.assert_allclose(fitted.score(matrix), expected, atol=1e-5)


def test_fit_result_supports_pickling(fitted):
    matrix, _ = make_planted_rows(70, seed=3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).score(matrix), fitted.score(matrix))


def test_scorer_rejects_other_columns(fitted):
    with pytest.raises(InputError, match="20 flags and 5 numbers"):
        fitted.score(make_random_matrix(4, 21, 4))


@pytest.mark.parametrize(
    "settings", [{}, PAPER_SETTINGS, {"virtual_batch_size": 2}], ids=["default", "paper", "tiny ghosts"]
)
@pytest.mark.parametrize(("n_flags", "n_numbers"), [(1, 0), (0, 1), (600, 0), (600, 2)])
@pytest.mark.parametrize("n_validation", [0, 1])
def test_minimal_inputs_give_probabilities(settings, n_flags, n_numbers, n_validation):
    matrix, labels = make_random_matrix(5, n_flags, n_numbers), np.arange(5) % 2
    rows = np.arange(n_validation)
    fit = train_tabnet(
        TrainingInput(matrix, labels, matrix.take_rows(rows), labels[rows], 0, {**settings, **SHORT_TRAINING})
    )
    scores = fit.score(matrix)
    assert ((scores >= 0) & (scores <= 1)).all()
    assert fit.importances.shape == (matrix.n_columns,)


def test_paper_settings_accept_missing_and_infinite_values():
    training_input = make_training_input(**{**PAPER_SETTINGS, **SHORT_TRAINING})
    assert np.isfinite(train_tabnet(training_input).score(training_input.validation)).all()


def test_training_reports_divergence():
    with pytest.raises(InputError, match="diverged"):
        train_tabnet(make_training_input(**SHORT_TRAINING, learning_rate=1e30))


def test_training_rejects_single_class():
    with pytest.raises(InputError, match="both benign and malicious"):
        train_tabnet(replace(make_training_input(), train_labels=np.zeros(300, np.int8)))


@pytest.mark.parametrize("device", ["cuda", "cuda:1", "cuda:x", "tpu"])
def test_training_rejects_unavailable_device(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(InputError, match="choose cpu"):
        train_tabnet(replace(make_training_input(), device=device))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_gpu_training_learns_small_table():
    matrix, labels = make_planted_rows(1000, seed=2)
    assert np.mean((train_tabnet(replace(make_training_input(), device="cuda")).score(matrix) > 0.5) == labels) > 0.95
