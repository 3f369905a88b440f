"""Find which columns a model reads, where the model does not report them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dehusk.core.dataset import Dataset
from dehusk.core.seeds import create_rng
from dehusk.models.detector import Detector

PROBE_ROW_COUNT = 512
SCORE_TOLERANCE = 1e-6


def find_used_columns(detector: Detector, dataset: Dataset, candidates: Sequence[int]) -> list[int]:
    """Return the `candidates` that the model's importances list or, without those, whose permutation moves a score."""
    if detector.importances:
        return [column for column in candidates if dataset.table.columns[column].name in detector.importances]
    readable_columns = np.intersect1d(candidates, detector.columns).astype(np.int64).tolist()
    return _find_influential_columns(detector, dataset, readable_columns) or []


def drop_unread_leaks(detector: Detector, dataset: Dataset) -> Detector:
    """Return `detector` without the leak columns that it ignores.

    A function receives every column, and a surrogate would otherwise explain it by a leak that it never reads.
    """
    leaks = np.setdiff1d(detector.columns, dataset.inputs).tolist()
    used_leaks = _find_influential_columns(detector, dataset, leaks)
    if used_leaks is None or len(leaks) == len(detector.columns):
        return detector
    return replace(detector, columns=np.setdiff1d(detector.columns, [leak for leak in leaks if leak not in used_leaks]))


def measure_score_noise(detector: Detector, dataset: Dataset) -> float:
    """Return the fraction of rows whose score differs between two identical calls; 0 if the model cannot be called."""
    if not detector.can_rescore or detector.trained:  # a model that dehusk trains is deterministic
        return 0.0
    table = dataset.table.take_rows(np.sort(create_rng(0, "probing").permutation(len(dataset))[:PROBE_ROW_COUNT]))
    first, second = (detector.score(table, np.arange(table.n_rows)) for _ in range(2))
    return float(1 - np.isclose(first, second, rtol=SCORE_TOLERANCE, atol=SCORE_TOLERANCE).mean())


def _find_influential_columns(detector: Detector, dataset: Dataset, candidates: list[int]) -> list[int] | None:
    """Return None if the model cannot be called, or gives different scores for the same rows."""
    if not candidates or not detector.can_rescore:
        return None
    rng = create_rng(0, "probing")
    table = dataset.table.take_rows(np.sort(rng.permutation(len(dataset))[:PROBE_ROW_COUNT]))
    row_indices, donor = np.arange(table.n_rows), table.take_rows(rng.permutation(table.n_rows))
    original_scores = detector.score(table, row_indices)

    def changes_scores(*columns: int) -> bool:
        scores = detector.score(table.replace_columns(donor, np.array(columns, np.int64)), row_indices)
        return not np.allclose(scores, original_scores, rtol=0, atol=SCORE_TOLERANCE)

    if not changes_scores(*candidates):
        return []
    return None if changes_scores() else [column for column in candidates if changes_scores(column)]
