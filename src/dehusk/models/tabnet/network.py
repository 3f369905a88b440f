"""The TabNet classifier. With the same weights it computes what pytorch-tabnet 4.1 does."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dehusk.models.tabnet.attention import AttentiveTransformer, Mask
from dehusk.models.tabnet.layers import (
    BatchNormState,
    FeatureTransformer,
    compute_norm_scale,
    create_glu_weights,
    create_random_weights,
)
from dehusk.models.tabnet.rows import Batch
from dehusk.models.tabnet.settings import TabNetSettings

INPUT_MOMENTUM = 0.01
LOG_EPSILON = 1e-15


class NetworkOutput(NamedTuple):
    logits: Tensor  # (rows, 2)
    masks: list[Mask]  # one for each step
    decisions: list[Tensor]  # (rows, n_d) for each step

    def compute_entropy(self) -> Tensor:
        """Return the sparsity loss: the mask entropy, averaged over rows and steps."""
        values = torch.cat([mask.values for mask in self.masks])
        return -(values * torch.log(values + LOG_EPSILON)).sum() / (len(self.logits) * len(self.masks))

    def compute_usage(self, n_columns: int) -> Tensor:
        """Return (n_columns,): the masks summed over rows and steps, weighted by each step's summed decision."""
        usage = self.logits.new_zeros(n_columns, dtype=torch.float64)
        for mask, decision in zip(self.masks, self.decisions, strict=True):
            usage.index_add_(0, mask.columns, (mask.values * decision.sum(1)[mask.rows]).double())
        return usage


class TabNet(nn.Module):
    """A binary TabNet over `n_columns` inputs, with initial weights drawn from `rng`."""

    def __init__(self, n_columns: int, settings: TabNetSettings, rng: np.random.Generator) -> None:
        super().__init__()
        self.n_columns, self.settings = n_columns, settings
        self.input_norm = BatchNormState(n_columns, INPUT_MOMENTUM)
        widths = [n_columns] + [settings.n_d + settings.n_a] * (settings.n_shared - 1)
        self.shared = nn.ParameterList(create_glu_weights(rng, width, settings) for width in widths)
        self.splitter = FeatureTransformer(settings, rng)
        self.attentions = nn.ModuleList(AttentiveTransformer(n_columns, settings, rng) for _ in range(settings.n_steps))
        self.transformers = nn.ModuleList(FeatureTransformer(settings, rng) for _ in range(settings.n_steps))
        self.head = create_random_weights(rng, (settings.n_d, 2), settings.initial_gain**2 / math.sqrt(settings.n_d))

    def get_attention_norms(self) -> list[BatchNormState]:
        return [module for module in self.attentions.modules() if isinstance(module, BatchNormState)]

    def forward(self, batch: Batch) -> NetworkOutput:
        norm, n_d = self.input_norm, self.settings.n_d
        mean, variance = norm.mean, norm.variance
        if self.training and self.settings.input_norm == "batch":
            mean, variance = batch.compute_moments()
            norm.update_statistics(mean, variance, len(batch))
        scale = compute_norm_scale(norm.weight, variance)

        first_weights, *shared = self.shared
        hidden = self.splitter(batch.multiply_normalized(mean, scale, norm.bias, first_weights), shared)
        masks: list[Mask] = []
        decisions = []
        for attention, transformer in zip(self.attentions, self.transformers, strict=True):
            mask = attention(hidden[:, n_d:], masks)
            centred = batch.get_values(mask.rows, mask.columns) - mean[mask.columns]
            inputs = torch.addcmul(
                norm.bias.index_select(0, mask.columns), centred, scale.index_select(0, mask.columns)
            )
            starts = torch.searchsorted(mask.rows, torch.arange(len(batch), device=mask.rows.device))
            product = functional.embedding_bag(
                mask.columns, first_weights, starts, mode="sum", per_sample_weights=inputs * mask.values
            )
            hidden = transformer(product, shared)
            masks.append(mask)
            decisions.append(hidden[:, :n_d].relu())
        return NetworkOutput(torch.stack(decisions).sum(0) @ self.head, masks, decisions)
