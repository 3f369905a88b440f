"""Data-dependent initialisation of a network, before the first optimiser step."""

import math

import numpy as np
import torch
from torch import Tensor

from dehusk.core.arrays import Array, split_into_batches
from dehusk.models.tabnet.network import TabNet
from dehusk.models.tabnet.rows import RowStore

# Normalised by its sample variance, a rare flag would become a very large value, with which the network memorises rows.
FLAG_VARIANCE = 0.25


@torch.no_grad()
def initialize_network(network: TabNet, rows: RowStore, labels: Array) -> None:
    """Set the input statistics and the attention biases of `network` from the training `rows`.

    `labels` has the shape (rows,) and contains both classes.
    """
    settings = network.settings
    mean, variance = _compute_moments(rows, np.arange(len(rows)))
    if settings.input_norm == "fixed":
        network.input_norm.mean.copy_(mean)
        network.input_norm.variance.copy_(variance.masked_fill(variance == 0, 1))
        network.input_norm.variance[: rows.n_flags] = FLAG_VARIANCE

    # A column outside every mask gets no gradient, so among thousands the useful ones may never be tried.
    malicious_mean, _ = _compute_moments(rows, np.flatnonzero(labels))
    relevance = torch.where(variance > 0, (malicious_mean - mean).abs() / variance.sqrt(), 0)
    relevance /= float(relevance.max()) or 1
    for norm in network.get_attention_norms():
        norm.bias.copy_(settings.head_start * math.log10(network.n_columns) / 2 * relevance)
        norm.weight.fill_(settings.initial_attention)


def _compute_moments(rows: RowStore, row_indices: Array) -> tuple[Tensor, Tensor]:
    """Return each column's mean and variance over `row_indices`, accumulated in batches."""
    mean = variance = torch.zeros((), dtype=torch.float64, device=rows.device)
    for span in split_into_batches(len(row_indices), 16 * rows.n_dense + rows.n_packed // 8):
        batch = rows.get_batch(row_indices[span])
        part_mean, part_variance = (moment.double() for moment in batch.compute_moments())
        fraction, mean_difference = len(batch) / span.stop, part_mean - mean
        mean = mean + fraction * mean_difference
        variance = (1 - fraction) * (variance + fraction * mean_difference**2) + fraction * part_variance
    return mean, variance
