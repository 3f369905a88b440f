"""With the same weights, the network computes what pytorch-tabnet does."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("pytorch_tabnet")

import torch
from pytorch_tabnet.tab_network import TabNetNoEmbeddings

from dehusk.models.tabnet.network import TabNet
from dehusk.models.tabnet.rows import RowStore
from dehusk.models.tabnet.scaling import Scaler
from dehusk.models.tabnet.settings import PAPER_SETTINGS, TabNetSettings
from tests.models.tabnet.matrices import make_random_matrix

OTHER_SHAPE = {"n_d": 5, "n_a": 11, "n_steps": 4, "n_shared": 1, "n_independent": 3, "gamma": 1.0, "momentum": 0.3}
CASES = {
    "dense": (256, 30, 10, {}),
    "packed, uneven ghosts": (301, 700, 20, {}),
    "packed only, one ghost": (90, 577, 0, {"n_shared": 3, "n_independent": 0}),
    "numbers only, other shape": (200, 0, 25, OTHER_SHAPE),
}


def pair_tensors(network, peer):
    """Return (our tensor, the peer's tensor, is transposed) for every weight and running statistic."""
    encoder = peer.encoder
    norms = [(network.input_norm, encoder.initial_bn)]
    pairs = [(network.head, peer.final_mapping.weight, True)]
    for actual, expected in zip(network.attentions, encoder.att_transformers, strict=True):
        pairs.append((actual.weights, expected.fc.weight, False))
        norms.append((actual.norm, expected.bn.bn))
    steps = [network.splitter, *network.transformers], [encoder.initial_splitter, *encoder.feat_transformers]
    for actual, expected in zip(*steps, strict=True):
        layers = [*expected.shared.glu_layers, *getattr(expected.specifics, "glu_layers", [])]
        for weights, norm, layer in zip([*network.shared, *actual.independent], actual.norms, layers, strict=True):
            pairs.append((weights, layer.fc.weight, True))
            norms.append((norm, layer.bn.bn))
    for actual, expected in norms:
        pairs += [(actual.weight, expected.weight, False), (actual.bias, expected.bias, False)]
        pairs += [(actual.mean, expected.running_mean, False), (actual.variance, expected.running_var, False)]
    assert {id(actual) for actual, _, _ in pairs} == set(map(id, [*network.parameters(), *network.buffers()]))
    return pairs


def make_network_pair(case, dtype):
    n_rows, n_flags, n_numbers, overrides = CASES[case]
    settings, width = TabNetSettings.from_overrides({**PAPER_SETTINGS, **overrides}), n_flags + n_numbers
    network = TabNet(width, settings, np.random.default_rng(0)).to(dtype)
    shape = settings.model_dump(include={*OTHER_SHAPE, "virtual_batch_size"})
    identity = torch.eye(width, dtype=dtype)
    peer = TabNetNoEmbeddings(width, 2, group_attention_matrix=identity, **shape).to(dtype)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for actual, expected, transposed in pair_tensors(network, peer):
            if actual.ndim == 1:  # a norm's zeros and ones would hide mistakes
                actual += torch.empty_like(actual).uniform_(-0.4, 0.4, generator=generator)
            expected.copy_(actual.T if transposed else actual)
    matrix = make_random_matrix(n_rows, n_flags, n_numbers)
    batch = RowStore.from_matrix(matrix, Scaler.fit(matrix, ranked=False), torch.device("cpu")).get_batch(slice(None))
    assert bool(batch.n_packed) == case.startswith("packed")
    return network, replace(batch, dense=batch.dense.to(dtype)), peer, torch.tensor(matrix.to_dense(), dtype=dtype)


def assert_close(actual, expected, tolerance):
    assert (actual - expected).norm() <= tolerance * (expected.norm() + 1e-3)


# An untrained TabNet amplifies rounding errors by several thousand, so float64 is the strict test.
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-2)], ids=str)
@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
@pytest.mark.parametrize("case", CASES)
def test_outputs_gradients_and_statistics_match_reference(case, training, dtype, tolerance):
    network, batch, peer, dense = make_network_pair(case, dtype)
    labels = torch.arange(len(dense)) % 2

    output = network.train(training)(batch)
    logits, negative_entropy = peer.train(training)(dense)
    (torch.nn.functional.cross_entropy(output.logits, labels) + 0.1 * output.compute_entropy()).backward()
    (torch.nn.functional.cross_entropy(logits, labels) - 0.1 * negative_entropy).backward()

    assert_close(output.logits, logits, tolerance)
    assert_close(output.compute_entropy(), -negative_entropy, tolerance)
    for actual, expected, transposed in pair_tensors(network, peer):
        if actual.requires_grad:
            assert_close(actual.grad.T if transposed else actual.grad, expected.grad, tolerance)
        else:
            assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("case", CASES)
def test_masks_and_importances_match_reference(case):
    network, batch, peer, dense = make_network_pair(case, torch.float64)
    output = network.eval()(batch)
    explanation, masks = peer.eval().forward_masks(dense)

    for step, mask in enumerate(output.masks):
        assert_close(torch.zeros_like(dense).index_put((mask.rows, mask.columns), mask.values), masks[step], 1e-9)
    assert_close(output.compute_usage(dense.shape[1]), explanation.sum(0), 1e-6)  # the peer sums these in float32
