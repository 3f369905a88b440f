"""Store an audit's prediction for each row, and compare two audits row by row."""

import base64
import hashlib
from collections.abc import Sequence

import numpy as np
from scipy.special import bdtrc

from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN, Dataset
from dehusk.schema.comparison import ChangeOutcome, PairedErrors
from dehusk.schema.result import RowPredictions

MAX_NAMED_ERRORS = 10_000
SIGNIFICANCE_LEVEL = 0.01  # one-sided, for each of false positives and false negatives
MIN_RATE_CHANGE = 0.001  # smaller changes do not matter, however many rows show them
RECORD = np.dtype([("key", "<u8"), ("group", "<u4"), ("label", "i1"), ("flagged", "?")])


def build_row_predictions(dataset: Dataset, rows: Array, flagged: Array) -> RowPredictions:
    """Encode the predictions `flagged`, (rows,) bool, of the labelled ones among `rows`."""
    is_labelled = dataset.labels[rows] != UNKNOWN
    rows, flagged = rows[is_labelled], flagged[is_labelled]
    # A row without a hash or a path has its index as its id, which identifies it only in a table with the same labels.
    labels_digest = hashlib.sha256(dataset.labels.tobytes()).hexdigest()
    ids = [f"{labels_digest} {row}" if dataset.ids[row] == str(row) else dataset.ids[row] for row in rows.tolist()]
    records = np.zeros(len(rows), RECORD)
    records["key"] = np.frombuffer(
        b"".join(hashlib.sha256(ascii(id_.lower()).encode()).digest()[:8] for id_ in ids), "<u8"
    )
    records["group"], records["label"], records["flagged"] = dataset.groups[rows], dataset.labels[rows], flagged
    error_indices = np.flatnonzero(flagged != dataset.labels[rows])[:MAX_NAMED_ERRORS]
    names = _get_row_names(dataset, rows[error_indices])
    return RowPredictions(
        records=base64.b64encode(records.tobytes()).decode(),
        error_names=dict(zip(error_indices.tolist(), names, strict=True)),
    )


def compare_rows(before: RowPredictions, after: RowPredictions) -> tuple[PairedErrors, ...]:
    """Return the new and the fixed errors among the rows that both audits tested with the same label.

    The test is McNemar's exact test, with each group of rows counted once, by the sign of its net change.
    """
    old, new = (np.frombuffer(base64.b64decode(predictions.records), RECORD) for predictions in (before, after))
    _, old_indices, new_indices = np.intersect1d(old["key"], new["key"], return_indices=True)
    comparisons = []
    for label, kind in enumerate(("false positives", "false negatives")):
        is_selected = (old["label"][old_indices] == label) & (new["label"][new_indices] == label)
        if not is_selected.any():
            continue
        indices = new_indices[is_selected]
        was_wrong, is_wrong = old["flagged"][old_indices[is_selected]] != label, new["flagged"][indices] != label
        changes = is_wrong.astype(np.int64) - was_wrong
        group_changes = np.bincount(np.unique(new["group"][indices], return_inverse=True)[1], changes)
        worse_count, better_count = int((group_changes > 0).sum()), int((group_changes < 0).sum())
        p_value = float(bdtrc(max(worse_count, better_count) - 1, worse_count + better_count, 0.5))
        outcome: ChangeOutcome = "within noise"
        if p_value < SIGNIFICANCE_LEVEL and abs(changes.mean()) >= MIN_RATE_CHANGE:
            outcome = "worse" if worse_count > better_count else "better"
        new_errors = np.sort(indices[changes > 0]).tolist()
        comparisons.append(
            PairedErrors(
                kind=kind,
                rows=len(indices),
                new=len(new_errors),
                fixed=int((changes < 0).sum()),
                p_value=p_value,
                outcome=outcome,
                new_rows=tuple(after.error_names[index] for index in new_errors if index in after.error_names),
            )
        )
    return tuple(comparisons)


def _get_row_names(dataset: Dataset, rows: Array) -> Sequence[str]:
    """Return each row's path if the table has one, and otherwise its id."""
    if (column := dataset.table.column_index.get("path")) is None:
        return [f"row {row + 1}" if dataset.ids[row] == str(row) else dataset.ids[row] for row in rows.tolist()]
    paths, codes = dataset.table.factorize_column(column)
    return [paths[codes[row]] if codes[row] >= 0 else dataset.ids[row] for row in rows.tolist()]
