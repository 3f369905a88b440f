import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from dehusk.core.arrays import split_into_batches
from dehusk.models.tabnet import initialization
from dehusk.models.tabnet.network import TabNet
from dehusk.models.tabnet.rows import RowStore
from dehusk.models.tabnet.scaling import Scaler
from dehusk.models.tabnet.settings import PAPER_SETTINGS, TabNetSettings
from tests.models.tabnet.matrices import make_random_matrix

MATRIX = make_random_matrix(900, 600, 4)
LABELS = MATRIX.get_column(5)


def make_initialized_network(settings):
    network = TabNet(MATRIX.n_columns, settings, np.random.default_rng(0))
    initialization.initialize_network(
        network, RowStore.from_matrix(MATRIX, Scaler.fit(MATRIX, ranked=False), torch.device("cpu")), LABELS
    )
    return network


def test_batched_statistics_match_full_statistics(monkeypatch):
    monkeypatch.setattr(initialization, "split_into_batches", lambda count, _: split_into_batches(count, 1, 250))
    network, dense = make_initialized_network(TabNetSettings()), MATRIX.to_dense().astype(np.float64)
    np.testing.assert_allclose(network.input_norm.mean, dense.mean(0), rtol=1e-5)
    np.testing.assert_allclose(network.input_norm.variance[600:], dense.var(0)[600:], rtol=1e-5)
    bias = network.get_attention_norms()[0].bias.detach()
    np.testing.assert_allclose(bias / bias.max(), np.abs(np.corrcoef(dense.T)[5]), atol=1e-5)


def test_paper_settings_leave_network_unchanged():
    uninitialized = TabNet(MATRIX.n_columns, TabNetSettings.from_overrides(PAPER_SETTINGS), np.random.default_rng(0))
    torch.testing.assert_close(
        make_initialized_network(TabNetSettings.from_overrides(PAPER_SETTINGS)).state_dict(),
        uninitialized.state_dict(),
        rtol=0,
        atol=0,
    )
