"""Train a TabNet, and keep the epoch with the best validation metric."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.core.seeds import create_rng
from dehusk.models.tabnet.devices import resolve_device, use_deterministic_arithmetic
from dehusk.models.tabnet.initialization import initialize_network
from dehusk.models.tabnet.network import TabNet
from dehusk.models.tabnet.objective import GroupRobustLoss
from dehusk.models.tabnet.rows import RowStore
from dehusk.models.tabnet.scaling import Scaler
from dehusk.models.tabnet.scoring import Scorer, compute_margins, compute_mask_importances
from dehusk.models.tabnet.settings import TabNetSettings
from dehusk.models.training import FitResult, TrainingInput

WARMUP_FRACTION = 0.05  # of all steps
MIN_BATCH_SIZE = 32  # below this a batch norm is too noisy


def train_tabnet(training_input: TrainingInput) -> FitResult:
    """Train on `training_input`. The result's `score` and `native` are both the Scorer.

    Raises InputError for invalid settings, a single class, or divergence.
    """
    settings, device = _resolve_settings(training_input), resolve_device(training_input.device)
    if not training_input.train.n_columns:
        raise InputError("TabNet was given no column to learn from.")
    if len(np.unique(training_input.train_labels)) < 2:
        raise InputError("TabNet needs both benign and malicious training rows.")
    objective = GroupRobustLoss(training_input, settings.group_step)

    with use_deterministic_arithmetic():
        scaler = Scaler.fit(training_input.train, ranked=settings.scaling == "rank")
        rows, validation = (
            RowStore.from_matrix(training_input.train, scaler, device),
            RowStore.from_matrix(training_input.validation, scaler, device),
        )
        rng = create_rng(training_input.seed, "tabnet")
        network = TabNet(training_input.train.n_columns, settings, rng).to(device)
        initialize_network(network, rows, training_input.train_labels)

        best_metric, best_epoch, best_state = math.inf, 0, network.state_dict()
        for epoch in _run_epochs(network, rows, training_input.train_labels, objective, rng):
            metric = _compute_stopping_metric(
                compute_margins(network, validation), training_input.validation_labels, settings
            )
            if metric < best_metric or not settings.patience or not len(validation):
                best_metric, best_epoch = metric, epoch
                best_state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
            elif epoch - best_epoch >= settings.patience:
                break
        network.load_state_dict(best_state)
        network.zero_grad()
        importances = compute_mask_importances(network, rows)
    if not best_epoch or not np.isfinite(importances).all():
        raise InputError("TabNet's training diverged: lower learning_rate, or set scaling to rank.")
    effective_settings = {**settings.model_dump(), "device": device.type, "epochs_run": epoch, "best_epoch": best_epoch}
    effective_settings |= {"weighted": training_input.weights is not None, "groups": objective.n_groups}
    scorer = Scorer(network, scaler, device)
    return FitResult(scorer, effective_settings, importances, native=scorer)


def _resolve_settings(training_input: TrainingInput) -> TabNetSettings:
    """Return the requested settings, adjusted to the row count, validation classes, weights and groups."""
    requested, n_rows = TabNetSettings.from_overrides(training_input.settings), training_input.train.n_rows
    batch_size = min(requested.batch_size, n_rows, max(MIN_BATCH_SIZE, n_rows // requested.min_batches))
    stop_on = requested.stop_on if len(np.unique(training_input.validation_labels)) == 2 else "loss"
    # Validation rows have no weights or groups, so early stopping on them would counteract the reweighting.
    is_unweighted = training_input.weights is None and training_input.groups is None
    patience = requested.patience if is_unweighted or "patience" in training_input.settings else 0
    return requested.replace_fields(batch_size=batch_size, stop_on=stop_on, patience=patience)


def _run_epochs(
    network: TabNet, rows: RowStore, labels: Array, objective: GroupRobustLoss, rng: np.random.Generator
) -> Iterator[int]:
    """Train for up to `max_epochs`, yielding the 1-based epoch number after each epoch."""
    settings, parameters = network.settings, list(network.parameters())
    targets = torch.tensor(labels, dtype=torch.int64, device=rows.device)
    optimizer = torch.optim.Adam(parameters, settings.learning_rate, weight_decay=settings.weight_decay, fused=True)
    n_batches = max(settings.min_batches, len(rows) // settings.batch_size)
    batches = _iterate_shuffled_batches(len(rows), settings.batch_size, rng)
    # The attention norms are exempt from decay: at zero, all unused columns would tie and enter the masks together.
    exempt_ids = {id(parameter) for norm in network.get_attention_norms() for parameter in norm.parameters()}
    decayed_parameters = [parameter for parameter in parameters if id(parameter) not in exempt_ids]
    for epoch in range(settings.max_epochs):
        network.train()
        for step in range(epoch * n_batches, (epoch + 1) * n_batches):
            batch_rows = next(batches)
            output = network(rows.get_batch(batch_rows))
            losses = functional.cross_entropy(output.logits, targets[batch_rows], reduction="none")
            loss = objective(losses, batch_rows) + settings.lambda_sparse * output.compute_entropy()
            optimizer.zero_grad()
            loss.backward()
            if settings.clip_value:
                torch.nn.utils.clip_grad_norm_(parameters, settings.clip_value, foreach=True)
            rate_factor = _compute_rate_factor((step + 0.5) / (settings.max_epochs * n_batches), settings)
            if settings.shrinkage:
                with torch.no_grad():
                    for parameter in decayed_parameters:
                        parameter.mul_(math.exp(-settings.shrinkage * rate_factor / n_batches))
            optimizer.param_groups[0]["lr"] = settings.learning_rate * rate_factor
            optimizer.step()
        yield epoch + 1


def _iterate_shuffled_batches(n_rows: int, size: int, rng: np.random.Generator) -> Iterator[Array]:
    """Yield row indices indefinitely, in full batches only, because a partial batch has noisy statistics."""
    while True:
        yield from rng.permutation(n_rows)[: n_rows - n_rows % size].reshape(-1, size)


def _compute_rate_factor(progress: float, settings: TabNetSettings) -> float:
    """Return the fraction of the peak learning rate at `progress`, which runs from 0 to 1."""
    if settings.schedule == "constant":
        return 1.0
    return min(1.0, progress / WARMUP_FRACTION) * (1 + math.cos(math.pi * progress)) / 2


def _compute_stopping_metric(log_odds: Array, labels: Array, settings: TabNetSettings) -> float:
    """Return the value that early stopping minimises: log loss or negative ROC AUC."""
    if not len(log_odds) or not np.isfinite(log_odds).all():
        return math.inf
    if settings.stop_on == "auc":
        from sklearn.metrics import roc_auc_score

        return -float(roc_auc_score(labels, log_odds))
    return float(np.logaddexp(0, np.where(labels, -log_odds, log_odds)).mean())
