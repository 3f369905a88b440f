"""The attentive transformer, whose backward pass costs time proportional to the mask's support, not the width.

Sparsemax gives every column outside its support a weight and a gradient of exactly zero. The support is therefore found
without gradients, and only its scores are recomputed for autograd.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dehusk.kernels.sparsemax import find_sparsemax_support
from dehusk.models.tabnet.layers import BatchNormState, compute_norm_scale, create_random_weights, split_ghost_batches
from dehusk.models.tabnet.settings import TabNetSettings

MAX_MASK_COLUMNS = 1024  # per row and step; bounds memory if the scores tie


class Mask(NamedTuple):
    """The non-zero entries of a (rows, columns) mask, in row-major order. Each row's entries sum to 1."""

    keys: Tensor  # row * width + column
    rows: Tensor
    columns: Tensor
    values: Tensor

    def get_values(self, keys: Tensor) -> Tensor:
        """Return the mask's value for each of `keys`; 0 where it has no entry."""
        indices = torch.searchsorted(self.keys, keys).clamp_(max=len(self.keys) - 1)
        return self.values.index_select(0, indices) * (self.keys[indices] == keys)


class AttentiveTransformer(nn.Module):
    """`sparsemax(prior * ghost_norm(attention @ weights.T))`, the prior being the product of `gamma - mask` so far."""

    def __init__(self, n_columns: int, settings: TabNetSettings, rng: np.random.Generator) -> None:
        super().__init__()
        self.gamma, self.ghost_size = settings.gamma, settings.virtual_batch_size
        self.weights = create_random_weights(rng, (n_columns, settings.n_a), 1 / math.sqrt(settings.n_a))
        self.norm = BatchNormState(n_columns, settings.momentum)

    def forward(self, attention: Tensor, previous_masks: Sequence[Mask]) -> Mask:
        """Return this step's mask, given `attention`, (rows, n_a), and the masks of the previous steps."""
        if self.training:
            ghosts = split_ghost_batches(attention, self.ghost_size)
            centres = [ghost.mean(0) for ghost in ghosts]
            parts = [ghost - centre for ghost, centre in zip(ghosts, centres, strict=True)]
            covariances = [part.T @ part / len(part) for part in parts]
            attention = torch.cat(parts)
        else:
            parts = [attention]

        width, first_row, supports = len(self.weights), 0, []
        with torch.no_grad():
            prior = _Prior.from_masks(previous_masks, self.gamma, attention)
            for index, part in enumerate(parts):
                if self.training:
                    variance = _compute_score_variance(self.weights, covariances[index])
                    self.norm.update_statistics(self.weights @ centres[index], variance, len(part))
                    scale, shift = compute_norm_scale(self.norm.weight, variance), self.norm.bias.detach()
                else:
                    scale = compute_norm_scale(self.norm.weight, self.norm.variance)
                    shift = self.norm.bias - self.norm.mean * scale
                supports.append(
                    _find_support(part, self.weights, scale, shift, prior.slice_rows(first_row, len(part), width))
                )
                supports[-1] += first_row * width
                first_row += len(part)
        keys = torch.cat(supports)
        rows, columns = keys // width, keys % width

        weights = self.weights.index_select(0, columns)
        scores = torch.linalg.vecdot(attention.index_select(0, rows), weights)
        if self.training:
            variance = torch.cat(
                list(map(_compute_score_variance, weights.split(list(map(len, supports))), covariances, strict=True))
            )
        else:
            scores, variance = scores - self.norm.mean[columns], self.norm.variance[columns]
        scale = compute_norm_scale(self.norm.weight.index_select(0, columns), variance)
        scores = torch.addcmul(self.norm.bias.index_select(0, columns), scores, scale)
        for mask in previous_masks:
            scores = scores * (self.gamma - mask.get_values(keys))
        return Mask(keys, rows, columns, _compute_sparsemax(scores, rows, len(attention)))


class _Prior(NamedTuple):
    """`base` everywhere, times a factor at each key. Keys ascend, and repeat where several steps chose a column."""

    base: float
    keys: Tensor
    factors: Tensor

    @classmethod
    def from_masks(cls, masks: Sequence[Mask], gamma: float, template: Tensor) -> _Prior:
        if not masks:
            return cls(1.0, template.new_empty(0, dtype=torch.int64), template.new_empty(0))
        keys, order = torch.cat([mask.keys for mask in masks]).sort(stable=True)
        return cls(gamma ** len(masks), keys, 1 - torch.cat([mask.values for mask in masks])[order] / gamma)

    def slice_rows(self, first: int, count: int, width: int) -> _Prior:
        start, stop = torch.searchsorted(self.keys, self.keys.new_tensor([first, first + count]) * width).tolist()
        return _Prior(self.base, self.keys[start:stop] - first * width, self.factors[start:stop])


def _compute_score_variance(weights: Tensor, covariance: Tensor) -> Tensor:
    """Return the variance of each column's scores as w'Cw, without computing the scores."""
    return torch.linalg.vecdot(weights @ covariance, weights).clamp(min=0)


def _find_support(attention: Tensor, weights: Tensor, scale: Tensor, shift: Tensor, prior: _Prior) -> Tensor:
    tensors = attention, weights, scale * prior.base, shift * prior.base, prior.keys, prior.factors
    if attention.device.type != "cpu":
        return find_dense_support(*tensors, MAX_MASK_COLUMNS)
    return torch.from_numpy(find_sparsemax_support(*(tensor.detach().numpy() for tensor in tensors), MAX_MASK_COLUMNS))


def find_dense_support(
    left: Tensor, right: Tensor, scale: Tensor, shift: Tensor, keys: Tensor, factors: Tensor, limit: int
) -> Tensor:
    """The GPU version of `kernels.sparsemax.find_sparsemax_support`, which materialises every score.

    Scores are `(left @ right.T) * scale + shift`, multiplied by `factors` at the flat indices `keys`. Returns the
    ascending flat indices of the support, at most `limit` per row.
    """
    scores = torch.addcmul(shift, left @ right.T, scale)
    scores.view(-1).scatter_reduce_(0, keys, factors, "prod")
    top, columns = scores.topk(min(limit, len(right)))
    top = top - top[:, :1]
    is_in_support = torch.arange(1, top.shape[1] + 1, device=top.device) * top > top.cumsum(1) - 1
    is_in_support[:, 0] = True
    return (torch.arange(len(left), device=top.device)[:, None] * len(right) + columns)[is_in_support].sort().values


def _compute_sparsemax(scores: Tensor, rows: Tensor, n_rows: int) -> Tensor:
    """Return the sparsemax of `scores`, all in the support: each row's scores are shifted until they sum to 1."""
    reciprocal_counts = 1 / torch.bincount(rows, minlength=n_rows).to(scores.dtype)
    means = scores.new_zeros(n_rows).index_add(0, rows, scores) * reciprocal_counts
    return (scores - means.index_select(0, rows) + reciprocal_counts[rows]).clamp(0, 1)
