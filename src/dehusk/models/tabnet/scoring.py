"""Inference over any number of rows in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from dehusk.core.arrays import Array, split_into_batches
from dehusk.core.errors import InputError
from dehusk.core.matrix import Matrix
from dehusk.models.tabnet.attention import MAX_MASK_COLUMNS
from dehusk.models.tabnet.devices import use_deterministic_arithmetic
from dehusk.models.tabnet.network import NetworkOutput, TabNet
from dehusk.models.tabnet.rows import RowStore
from dehusk.models.tabnet.scaling import Scaler

MAX_BATCH_BYTES = 256 << 20  # reached only if every mask has MAX_MASK_COLUMNS entries


@torch.no_grad()
def _iterate_outputs(network: TabNet, rows: RowStore) -> Iterator[NetworkOutput]:
    network.eval()
    settings = network.settings
    mask_entry_bytes = 12 * settings.n_a + 64 * settings.n_steps
    row_bytes = (
        min(network.n_columns, MAX_MASK_COLUMNS) * mask_entry_bytes
        + 16 * rows.n_dense
        + 64 * (settings.n_d + settings.n_a)
    )
    for batch in split_into_batches(len(rows), row_bytes + rows.n_packed // 8, MAX_BATCH_BYTES):
        yield network(rows.get_batch(batch))


def compute_margins(network: TabNet, rows: RowStore) -> Array:
    """Return (rows,) float64: the log odds of malicious."""
    parts = [output.logits.double().diff()[:, 0].cpu().numpy() for output in _iterate_outputs(network, rows)]
    return np.concatenate([np.empty(0), *parts])


def compute_mask_importances(network: TabNet, rows: RowStore) -> Array:
    """Return (columns,): each column's share of the masks. They sum to 1, or are all 0 if every decision is 0."""
    usage = np.zeros(network.n_columns)
    for output in _iterate_outputs(network, rows):
        usage += output.compute_usage(network.n_columns).cpu().numpy()
    return usage / (usage.sum() or 1)


@dataclass(frozen=True)
class Scorer:
    """A trained network with its input scaler."""

    network: TabNet
    scaler: Scaler
    device: torch.device

    def __call__(self, matrix: Matrix) -> Array:
        """Return (rows,): the probability of malicious for each row of `matrix`, which has the training columns."""
        n_numbers = len(self.scaler.knots)
        n_flags = self.network.n_columns - n_numbers
        if (len(matrix.bits), len(matrix.numbers)) != (n_flags, n_numbers):
            raise InputError(
                f"This TabNet was trained on {n_flags} flags and {n_numbers} numbers, but was given "
                f"{len(matrix.bits)} and {len(matrix.numbers)}: score the columns that it was trained on."
            )
        scores = np.empty(matrix.n_rows)
        with use_deterministic_arithmetic():
            for words in split_into_batches(-(-matrix.n_rows // 64), 16 * n_flags + 512 * n_numbers):
                span = slice(64 * words.start, 64 * words.stop)
                part = Matrix(matrix.layout, matrix.bits[:, words], matrix.numbers[:, span])
                log_odds = compute_margins(self.network, RowStore.from_matrix(part, self.scaler, self.device))
                scores[span] = torch.from_numpy(log_odds).sigmoid().numpy()
        return scores
