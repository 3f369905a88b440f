from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from dehusk.core.errors import InputError
from dehusk.models.tabnet.objective import GroupRobustLoss
from dehusk.models.tabnet.training import train_tabnet
from dehusk.models.training import TrainingInput
from tests.models.tabnet.matrices import build_matrix

LOSSES, ROWS = torch.tensor([1.0, 2, 3, 10]), np.arange(4)


def make_shortcut_rows(n_rows, seed=0):
    """Flag 0 gives the label in 95% of rows, and a number in 84% of every group. Also return group ids."""
    rng = np.random.default_rng(seed)
    labels = np.arange(n_rows) % 2
    packed = labels ^ (rng.random(n_rows) < 0.05)
    return build_matrix(packed[:, None], rng.normal(2 * labels)[:, None]), labels, 2 * labels + packed


def make_training_input(n_rows, **fields):
    matrix, labels, _ = make_shortcut_rows(n_rows)
    return TrainingInput(matrix, labels, *make_shortcut_rows(100, seed=1)[:2], 0, {"max_epochs": 8}, **fields)


def test_ungrouped_loss_equals_weighted_mean():
    assert GroupRobustLoss(make_training_input(4), 1)(LOSSES, ROWS) == 4
    assert GroupRobustLoss(make_training_input(4, weights=np.array([30, 10, 0, 0])), 1)(LOSSES, ROWS) == 1.25


def test_group_shares_move_to_highest_loss():
    training_input = make_training_input(4, groups=np.array([-1, -1, -1, 7]))
    assert GroupRobustLoss(training_input, 0)(LOSSES, ROWS) == pytest.approx(6)
    objective = GroupRobustLoss(training_input, 0.1)
    objective(LOSSES, ROWS)
    objective(LOSSES[:1], ROWS[:1])  # the absent group's last loss is reused
    expected = np.exp([0.1 * (2 + 1), 0.1 * (10 + 10)])
    np.testing.assert_allclose(objective.shares, expected / expected.sum())


def test_loss_ignores_zero_weight_group():
    objective = GroupRobustLoss(
        make_training_input(4, groups=np.array([0, 0, 0, 1]), weights=np.array([1, 1, 1, 0])), 1
    )
    assert (objective.n_groups, float(objective(LOSSES, ROWS))) == (1, pytest.approx(2))


@pytest.mark.parametrize("weights", [[1, 1, 1], [1, 1, 1, -1], [1, 1, 1, np.nan], [1, 1, 1, np.inf], [1, 0, 1, 0]])
def test_loss_rejects_invalid_weights(weights):
    with pytest.raises(InputError, match="weight"):
        GroupRobustLoss(make_training_input(4, weights=np.array(weights)), 0)


def test_weights_and_groups_reduce_worst_group_error():
    training_input, groups = make_training_input(1500), make_shortcut_rows(1500)[2]
    matrix, labels, test_groups = make_shortcut_rows(4000, seed=2)

    def compute_worst_error(**fields):
        fit = train_tabnet(replace(training_input, **fields))
        assert (fit.settings["patience"] == 0) == bool(fields)
        return (np.bincount(test_groups, (fit.score(matrix) > 0.5) != labels) / np.bincount(test_groups)).max()

    assert compute_worst_error() > 0.5
    assert compute_worst_error(weights=1 / np.bincount(groups)[groups]) < 0.35
    assert compute_worst_error(groups=groups) < 0.35
