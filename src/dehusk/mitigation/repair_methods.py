"""The two repairs of a supplied model: additional trees, and one threshold for each wrapper."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from dehusk.core.arrays import Array
from dehusk.mitigation.metrics import THRESHOLD
from dehusk.mitigation.transforms import MIN_STRATUM_ROWS
from dehusk.mitigation.wrapper_strata import Wrappers
from dehusk.models.supplied.binding import BoundModel

MAX_LOGIT = 40.0


class ContinuedModel(NamedTuple):
    model: BoundModel
    content: bytes  # in the library's format
    rows: Array  # training row indices
    weights: Array  # (training rows,)


def continue_training(
    model: BoundModel, wrappers: Wrappers, rows: Array, threshold: float, params: Mapping[str, Any], seed: int
) -> ContinuedModel:
    """Add trees to `model`, fitted to `rows` with equal total weight for every wrapper and class.

    Malicious rows are also weighted by the odds of `threshold`, which puts the balanced boundary at that score.
    """
    strata = wrappers.strata.codes[rows]
    weights = 1 / np.maximum(np.bincount(strata), MIN_STRATUM_ROWS)[strata]
    weights *= np.where(wrappers.dataset.labels[rows] == 1, threshold, 1 - threshold)
    weights /= weights.mean()
    return ContinuedModel(*model.continue_training(rows, weights, params, seed), rows, weights)


def choose_wrapper_thresholds(wrappers: Wrappers, rows: Array, scores: Array, default: float) -> Array:
    """Return (wrappers,) the threshold that minimises the larger of the two classes' errors on `rows`.

    `scores` is aligned with `rows`. A wrapper that lacks a class there keeps `default`, and so does one that no other
    threshold improves.
    """
    thresholds, labels = np.full(len(wrappers.names), default), wrappers.dataset.labels[rows]
    for code in range(len(wrappers.names)):
        benign, malicious = (np.sort(scores[(wrappers.codes[rows] == code) & (labels == label)]) for label in (0, 1))
        if len(benign) and len(malicious):
            distinct = np.union1d(benign, malicious)
            candidates = np.append(default, (distinct[:-1] + distinct[1:]) / 2)
            false_positives = 1 - np.searchsorted(benign, candidates) / len(benign)
            false_negatives = np.searchsorted(malicious, candidates) / len(malicious)
            order = np.lexsort((false_positives + false_negatives, np.maximum(false_positives, false_negatives)))
            thresholds[code] = candidates[order[0]]
    return thresholds


def recentre_scores(scores: Array, thresholds: Array | float) -> Array:
    """Shift the log-odds of the probabilities `scores`, so that a row is flagged at THRESHOLD as at its threshold."""
    shifted = expit(logit(scores).clip(-MAX_LOGIT, MAX_LOGIT) - np.clip(logit(thresholds), -MAX_LOGIT, MAX_LOGIT))
    return np.where(scores >= thresholds, shifted.clip(THRESHOLD), shifted.clip(max=np.nextafter(THRESHOLD, 0)))
