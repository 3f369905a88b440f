"""Contributions for single rows: the mean over each row's pairs with rows that have the opposite prediction.

A pair explains both of its rows, with opposite signs, so the work grows with the larger class and not with both.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix, diags

from dehusk.attribution.contributions import compute_contributions
from dehusk.attribution.decision_shares import build_hierarchy
from dehusk.core.arrays import Array
from dehusk.core.seeds import create_rng, derive_seed
from dehusk.core.table import Table
from dehusk.core.taxonomy import CONCEPTS
from dehusk.evidence.findings import Evidence
from dehusk.models.detector import Detector

PAIRS_PER_ROW = 8  # of the larger class, until the total reaches BATCH_PAIRS
BATCH_PAIRS = 1000  # a sampled model gets its whole budget of scored rows for each batch
MAX_EXACT_PAIRS, MAX_SAMPLED_PAIRS = 20_000, 4000
MAX_ROW_FEATURES = 32


class RowContributions(NamedTuple):
    """Positive values favour the malicious class. The features are those that most favour the row's prediction."""

    by_concept: Array  # (CONCEPTS,)
    absent_by_concept: Array  # (CONCEPTS,) the part from columns that are zero or missing in the row
    columns: Array  # (features,) table columns
    values: Array  # (features,)
    concept_indices: Array  # (features,) into CONCEPTS


def compute_row_contributions(
    detector: Detector, table: Table, evidence: Evidence, flagged_rows: Array, unflagged_rows: Array, seed: int
) -> dict[int, RowContributions]:
    """Return contributions by table row; none unless there are rows of both predictions.

    Rows beyond the limit on pairs are omitted, so both arrays should be in order of priority.
    """
    if not len(flagged_rows) or not len(unflagged_rows):
        return {}
    is_exact = detector.load_trees is not None and detector.load_trees() is not None
    max_pairs = MAX_EXACT_PAIRS if is_exact else MAX_SAMPLED_PAIRS
    rng = create_rng(seed, "row contributions")
    flagged_rows, unflagged_rows = flagged_rows[:max_pairs], unflagged_rows[:max_pairs]
    pair_rows = _draw_pairs(rng.permutation(flagged_rows), rng.permutation(unflagged_rows), rng)
    pair_counts = np.bincount(pair_rows.ravel(), minlength=table.n_rows)
    remaining_counts, is_flagged = pair_counts.copy(), np.isin(np.arange(table.n_rows), flagged_rows)
    hierarchy = build_hierarchy(detector, evidence.concepts)
    # (table rows, detector columns * CONCEPTS): the sums of the rows that have pairs in a later batch.
    totals = csr_matrix((table.n_rows, len(detector.columns) * len(CONCEPTS)))
    results: dict[int, RowContributions] = {}
    for start in range(0, pair_rows.shape[1], BATCH_PAIRS):
        flagged, unflagged = batch_rows = pair_rows[:, start : start + BATCH_PAIRS]
        batch_seed = derive_seed(seed, "row contributions", start)
        entries = compute_contributions(detector, table, flagged, unflagged, hierarchy, batch_seed).values.tocoo()
        concept_indices = hierarchy[1][entries.col]
        if varying := evidence.classify_pairs(flagged, unflagged, rng, detector.columns[np.unique(entries.col)]):
            positions = np.full(len(table.columns), -1)
            positions[list(varying)] = np.arange(len(varying))
            positions = positions[detector.columns[entries.col]]
            pair_indices = np.array(list(varying.values()))[positions, entries.row]
            concept_indices = np.where(positions >= 0, pair_indices, concept_indices)
        keys = entries.col.astype(np.int64) * len(CONCEPTS) + concept_indices
        for rows, sign in ((flagged, 1), (unflagged, -1)):
            means = sign * entries.data / pair_counts[rows[entries.row]]
            totals += csr_matrix((means, (rows[entries.row], keys)), shape=totals.shape)
        remaining_counts -= np.bincount(batch_rows.ravel(), minlength=table.n_rows)
        complete_rows = np.unique(batch_rows[remaining_counts[batch_rows] == 0])
        results.update(_summarise_rows(totals, complete_rows, is_flagged, detector.columns, table))
        totals = diags((remaining_counts > 0).astype(np.float64), format="csr") @ totals
    return results


def _draw_pairs(flagged_rows: Array, unflagged_rows: Array, rng: np.random.Generator) -> Array:
    """Return (2, pairs): flagged and unflagged rows, each class used evenly.

    A row of the smaller class has consecutive pairs, so that few rows are incomplete between batches.
    """
    smaller, larger = sorted((flagged_rows, unflagged_rows), key=len)
    round_count = int(np.clip(BATCH_PAIRS // len(larger), 1, PAIRS_PER_ROW))
    partners = np.concatenate([rng.permutation(larger) for _ in range(round_count)])
    repeated = smaller[np.arange(len(partners)) * len(smaller) // len(partners)]
    return np.stack([repeated, partners] if smaller is flagged_rows else [partners, repeated])


def _summarise_rows(
    totals: csr_matrix, rows: Array, is_flagged: Array, columns: Array, table: Table
) -> Iterator[tuple[int, RowContributions]]:
    used_columns = np.unique(totals.indices // len(CONCEPTS))
    is_absent = np.nan_to_num(table.read_numbers(columns[used_columns], rows)) == 0  # (used columns, rows)
    for position, row in enumerate(rows.tolist()):
        span = slice(*totals.indptr[row : row + 2])
        (column_indices, concept_indices), values = np.divmod(totals.indices[span], len(CONCEPTS)), totals.data[span]
        absent_values = values * is_absent[np.searchsorted(used_columns, column_indices), position]
        # A column can have several concepts over its pairs. It is listed once, under its largest.
        sign = 1 if is_flagged[row] else -1
        order = np.argsort(-sign * values, kind="stable")
        distinct_indices, first, inverse = np.unique(column_indices[order], return_index=True, return_inverse=True)
        sums = np.bincount(inverse, values[order], len(distinct_indices))
        top = np.argsort(-sign * sums, kind="stable")[: min(MAX_ROW_FEATURES, int((sign * sums > 0).sum()))]
        yield (
            row,
            RowContributions(
                by_concept=np.bincount(concept_indices, values, len(CONCEPTS)),
                absent_by_concept=np.bincount(concept_indices, absent_values, len(CONCEPTS)),
                columns=columns[distinct_indices[top]],
                values=sums[top],
                concept_indices=concept_indices[order][first[top]],
            ),
        )
