"""Batch norms and the feature transformer."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dehusk.models.tabnet.settings import TabNetSettings

NORM_EPSILON = 1e-5
SKIP_SCALE = float(np.sqrt(np.float32(0.5)))  # rounded as in pytorch-tabnet, so that the two agree in float64 too


def create_random_weights(rng: np.random.Generator, shape: tuple[int, int], variance: float) -> nn.Parameter:
    """Return a float32 parameter of `shape`, drawn from a zero-mean normal distribution with `variance`."""
    return nn.Parameter(torch.tensor(rng.standard_normal(shape, np.float32) * math.sqrt(variance)))


def create_glu_weights(rng: np.random.Generator, n_inputs: int, settings: TabNetSettings) -> nn.Parameter:
    """Return (n_inputs, 2 * (n_d + n_a)) weights for values and gates, with pytorch-tabnet's initial variance."""
    return create_random_weights(
        rng, (n_inputs, 2 * (settings.n_d + settings.n_a)), settings.initial_gain**2 * 2 / math.sqrt(n_inputs)
    )


def split_ghost_batches(values: Tensor, size: int) -> tuple[Tensor, ...]:
    """Split the rows of `values` into the fewest ghost batches of at most `size` rows.

    A single remaining row has no variance, so it joins the previous batch.
    """
    length = math.ceil(len(values) / math.ceil(len(values) / size))
    ends = [*range(length, len(values) - 1, length), len(values)]
    return values.split(np.diff(ends, prepend=0).tolist())


class BatchNormState(nn.Module):
    """The parameters and running statistics of a batch norm, for layers that compute batch statistics themselves."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def update_statistics(self, mean: Tensor, variance: Tensor, n_rows: int) -> None:
        """Update the running statistics with the `mean` and biased `variance`, (width,), of a batch of `n_rows`."""
        self.mean.lerp_(mean, self.momentum)
        self.variance.lerp_(variance * (n_rows / (n_rows - 1)), self.momentum)


def compute_norm_scale(weight: Tensor, variance: Tensor) -> Tensor:
    """Return the factor by which a batch norm with `weight` and `variance` multiplies its centred input."""
    return weight * torch.rsqrt(variance + NORM_EPSILON)


class GhostBatchNorm(BatchNormState):
    """A batch norm that normalises each ghost batch of `virtual_batch_size` rows separately in training."""

    def __init__(self, width: int, settings: TabNetSettings) -> None:
        super().__init__(width, settings.momentum)
        self.size = settings.virtual_batch_size

    def forward(self, values: Tensor) -> Tensor:
        if self.training and len(values) > self.size:
            return torch.cat([self._normalize(ghost) for ghost in split_ghost_batches(values, self.size)])
        return self._normalize(values)

    def _normalize(self, values: Tensor) -> Tensor:
        return functional.batch_norm(
            values, self.mean, self.variance, self.weight, self.bias, self.training, self.momentum, NORM_EPSILON
        )


class FeatureTransformer(nn.Module):
    """Gated linear layers with skip connections. The first few share their weights with every other step."""

    def __init__(self, settings: TabNetSettings, rng: np.random.Generator) -> None:
        super().__init__()
        width = settings.n_d + settings.n_a
        self.independent = nn.ParameterList(
            create_glu_weights(rng, width, settings) for _ in range(settings.n_independent)
        )
        self.norms = nn.ModuleList(
            GhostBatchNorm(2 * width, settings) for _ in range(settings.n_shared + settings.n_independent)
        )

    def forward(self, product: Tensor, shared: list[Tensor]) -> Tensor:
        """Return (rows, n_d + n_a) features.

        `product` is the input times the first shared weights, which the caller computes sparsely. `shared` holds the
        remaining shared weights.
        """
        first_norm, *norms = self.norms
        hidden = functional.glu(first_norm(product))
        for weights, norm in zip([*shared, *self.independent], norms, strict=True):
            hidden = (hidden + functional.glu(norm(hidden @ weights))) * SKIP_SCALE
        return hidden
