"""The network's input rows. On a CPU, more than MAX_DENSE_FLAGS flags stay bit-packed; otherwise they are floats."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dehusk.core.arrays import Array, unpack_bits
from dehusk.core.matrix import Matrix
from dehusk.kernels.bit_matrix import add_product, add_transposed_product, count_column_bits, gather_transposed_rows
from dehusk.models.tabnet.scaling import Scaler

MAX_DENSE_FLAGS = 512


@dataclass(frozen=True)
class Batch:
    """The first `n_packed` columns are in `bits`, and the others in `dense`."""

    bits: Array  # (rows, words) uint64
    n_packed: int
    dense: Tensor  # (rows, other columns)

    def __len__(self) -> int:
        return len(self.dense)

    def compute_moments(self) -> tuple[Tensor, Tensor]:
        """Return each column's mean and biased variance, both (columns,)."""
        mean = self.dense.mean(0)
        variance = (self.dense - mean).square().mean(0)
        if not self.n_packed:
            return mean, variance
        frequency = torch.from_numpy(count_column_bits(self.bits, self.n_packed)).to(mean.dtype) / len(self)
        return torch.cat([frequency, mean]), torch.cat([frequency * (1 - frequency), variance])

    def multiply_normalized(self, mean: Tensor, scale: Tensor, shift: Tensor, weights: Tensor) -> Tensor:
        """Return `((rows - mean) * scale + shift) @ weights` without unpacking the flags."""
        packed = self.n_packed
        if not packed:
            return torch.addcmul(shift, self.dense - mean, scale) @ weights
        scaled, shifted = scale[packed:], shift[packed:]
        dense = torch.addcmul(shifted, self.dense - mean[packed:], scaled)
        return _PackedProduct.apply(self.bits, scale[:packed], (shift - mean * scale)[:packed], dense, weights)

    def get_values(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the value at each index pair (`rows[i]`, `columns[i]`)."""
        if not self.n_packed:
            return self.dense[rows, columns]
        is_dense = columns >= self.n_packed
        flags = columns.clamp(max=self.n_packed - 1)
        values = ((torch.from_numpy(self.bits.view(np.uint8))[rows, flags >> 3] >> (flags & 7)) & 1).to(self.dense)
        values[is_dense] = self.dense[rows[is_dense], columns[is_dense] - self.n_packed]
        return values


class _PackedProduct(torch.autograd.Function):
    """`cat([flags * scale + shift, dense]) @ weights`. Autograd would copy the weights several times over."""

    @staticmethod
    def forward(context: Any, bits: Array, scale: Tensor, shift: Tensor, dense: Tensor, weights: Tensor) -> Tensor:
        context.bits = bits
        context.save_for_backward(scale, shift, dense, weights)
        flag_weights, dense_weights = weights.detach().split([len(scale), dense.shape[1]])
        product = dense @ dense_weights + shift @ flag_weights
        add_product(bits, (flag_weights * scale[:, None]).numpy(), product.numpy())
        return product

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        scale, shift, dense, weights = context.saved_tensors
        gradient, sizes = gradients[0].contiguous(), [len(scale), dense.shape[1]]
        flag_weights, dense_weights = weights.split(sizes)
        weights_gradient = torch.zeros_like(weights)
        flag_gradient, dense_gradient = weights_gradient.split(sizes)
        add_transposed_product(context.bits, gradient.numpy(), flag_gradient.numpy())
        scale_gradient, gradient_sum = torch.linalg.vecdot(flag_gradient, flag_weights), gradient.sum(0)
        flag_gradient.mul_(scale[:, None]).addr_(shift, gradient_sum)
        dense_gradient.addmm_(dense.T, gradient)
        return None, scale_gradient, flag_weights @ gradient_sum, gradient @ dense_weights.T, weights_gradient


@dataclass(frozen=True)
class RowStore:
    """A matrix in row-major order, so that a batch of arbitrary rows is cheap to gather."""

    bits: Array  # (rows, words) uint64
    n_flags: int
    numbers: Array  # (rows, numeric columns), scaled
    device: torch.device

    @classmethod
    def from_matrix(cls, matrix: Matrix, scaler: Scaler, device: torch.device) -> RowStore:
        """Transpose `matrix`, and transform its numeric columns with `scaler`."""
        transposed = gather_transposed_rows(np.ascontiguousarray(matrix.bits), np.arange(len(matrix.bits)))
        bits = np.ascontiguousarray(transposed.T[: matrix.n_rows])
        return cls(bits, len(matrix.bits), scaler.transform(matrix.numbers), device)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def n_packed(self) -> int:
        return self.n_flags if self.device.type == "cpu" and self.n_flags > MAX_DENSE_FLAGS else 0

    @property
    def n_dense(self) -> int:
        return self.n_flags + self.numbers.shape[1] - self.n_packed

    def get_batch(self, rows: Array | slice) -> Batch:
        bits, dense = self.bits[rows], torch.tensor(self.numbers[rows], device=self.device)
        if not self.n_packed:
            flags = torch.from_numpy(unpack_bits(bits, self.n_flags)).to(self.device)
            dense = torch.cat([flags.to(dense.dtype), dense], dim=1)
        return Batch(bits, self.n_packed, dense)
