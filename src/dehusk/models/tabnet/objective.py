"""The training loss, with row weights and group weights."""

import numpy as np
import torch
from torch import Tensor

from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.models.training import TrainingInput


class GroupRobustLoss:
    """The weighted mean loss of each group, mixed in shares that move towards the groups with the highest loss.

    This is online group DRO (Sagawa et al., 2020). With one group it is the weighted mean.
    """

    def __init__(self, training_input: TrainingInput, step: float) -> None:
        n_rows = training_input.train.n_rows
        weights = np.ones(n_rows) if training_input.weights is None else np.asarray(training_input.weights, np.float64)
        groups = np.zeros(n_rows) if training_input.groups is None else training_input.groups
        if weights.shape != (n_rows,) or groups.shape != (n_rows,):
            raise InputError(f"TabNet needs one weight and one group for each of its {n_rows:,} training rows.")
        if (
            not (np.isfinite(weights) & (weights >= 0)).all()
            or len(np.unique(training_input.train_labels[weights > 0])) < 2
        ):
            raise InputError(
                "Row weights must be finite and non-negative, with at least one positive weight in each class."
            )
        self._groups = np.unique(groups, return_inverse=True)[1]
        totals = np.bincount(self._groups, weights)
        # Normalised over the whole training set, not over the batch, in which a small group may have one row or none.
        self._weights = n_rows * weights / np.where(totals > 0, totals, 1)[self._groups]
        self._log_shares = np.where(totals > 0, 0, -np.inf)
        self._latest_losses = np.zeros(len(totals))  # each group's loss in the last batch that contained it
        self._step = step
        self.n_groups = int(np.count_nonzero(totals))

    @property
    def shares(self) -> Array:
        shares = np.exp(self._log_shares - self._log_shares.max())
        return shares / shares.sum()

    def __call__(self, losses: Tensor, rows: Array) -> Tensor:
        """Return the scalar loss from `losses`, which has one entry for each of `rows`, and update the group shares."""
        groups, weights = self._groups[rows], self._weights[rows]
        if self.n_groups > 1:
            batch_weights = np.bincount(groups, weights, len(self._latest_losses))
            sums = np.bincount(groups, weights * losses.detach().cpu().numpy(), len(self._latest_losses))
            np.divide(sums, batch_weights, out=self._latest_losses, where=batch_weights > 0)
            self._log_shares += self._step * self._latest_losses
        return (losses * torch.from_numpy(weights * self.shares[groups]).to(losses)).mean()
