"""Held-out errors by slice and over time, and the concept that accounts for each slice's errors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dehusk.attribution.decision_shares import (
    DecisionCredits,
    RowPairs,
    compute_decision_credits,
    estimate_decision_shares,
)
from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN, Dataset
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import CONCEPTS, Concept
from dehusk.data.labels import CodedColumn
from dehusk.data.slice_columns import UNKNOWN_VALUE
from dehusk.evaluation.runs import AuditContext
from dehusk.evaluation.settings import AuditSettings
from dehusk.evidence.findings import Evidence
from dehusk.schema.base import Rate
from dehusk.schema.slices import MONTH, ErrorKind, Slice, TimeSummary, WorstSlice
from dehusk.stats.intervals import estimate_rate
from dehusk.stats.slice_search import MIN_RATE_RATIO, find_worst_slices

MAX_WORST_SLICES = 5
MAX_ERROR_PAIRS = 600
MAX_PAIRS_PER_ERROR = 10
MIN_PAIRS = 10  # for a slice's concept or decision shares
ERROR_KINDS: dict[int, ErrorKind] = {0: "false positives", 1: "false negatives", UNKNOWN: "flags"}


class SliceResults(NamedTuple):
    slices: dict[str, dict[str, Slice]]
    worst_slices: tuple[WorstSlice, ...]
    over_time: TimeSummary | None


class _HeldOutRows(NamedTuple):
    """Each field is (held-out rows,)."""

    rows: Array
    labels: Array
    groups: Array
    errors: Array  # the share of the runs holding out the row that misclassify it

    def estimate_error(self, mask: Array) -> Rate | None:
        return estimate_rate(self.errors[mask], self.groups[mask]) if mask.any() else None


class _ErrorCredits(NamedTuple):
    rows: Array  # (pairs,) the misclassified row of each pair
    credits: Array  # (pairs, CONCEPTS)

    def find_leading_concept(self, rows: Array) -> Concept | None:
        credits = self.credits[np.isin(self.rows, rows)]
        totals = credits.sum(axis=0, dtype=np.int64)
        return CONCEPTS[totals.argmax()] if totals.sum() >= MIN_PAIRS else None


def measure_slices(
    context: AuditContext,
    columns: Sequence[CodedColumn],
    evidence: Evidence,
    decisions: Sequence[DecisionCredits],
    settings: AuditSettings,
) -> SliceResults:
    """Slice the held-out rows of `context` by each of `columns`, and search them for the worst slices.

    `decisions` are the audit's decision credits, from which each month's shares are taken. Unless `settings.by` asks
    for months, they are listed only if one is among the worst slices.
    """
    if not columns:
        return SliceResults({}, (), None)
    dataset, held_out = context.run_context.dataset, _pool_held_out_rows(context)
    error_credits = _attribute_errors(context, evidence, held_out.rows, can_call_model=bool(decisions))
    row_codes = [column.codes[held_out.rows] for column in columns]
    worst_slices = _list_worst_slices(held_out, columns, row_codes, error_credits)
    slices = {}
    for column, codes in zip(columns, row_codes, strict=True):
        is_month = column.name == MONTH
        if is_month and not settings.by and all(worst.column != MONTH for worst in worst_slices):
            continue
        slices[column.name] = {
            column.values[code]: _build_slice(
                held_out,
                codes == code,
                error_credits,
                _select_credits(decisions, column.codes == code) if is_month else (),
                dataset,
            )
            for code in np.unique(codes).tolist()
        }
    follows_training = None if context.is_supplied else settings.split == "time"
    return SliceResults(slices, tuple(worst_slices), summarise_months(slices.get(MONTH, {}), follows_training))


def _list_worst_slices(
    held_out: _HeldOutRows, columns: Sequence[CodedColumn], row_codes: Sequence[Array], error_credits: _ErrorCredits
) -> list[WorstSlice]:
    """Return up to MAX_WORST_SLICES. `row_codes` are the codes of the held-out rows in each of `columns`."""
    worst_slices: list[WorstSlice] = []
    masks: list[Array] = []
    tests = find_worst_slices(held_out.errors >= 0.5, held_out.labels, held_out.groups, row_codes)
    # A named value explains errors better than the absence of one.
    for test in sorted(tests, key=lambda test: columns[test.column].values[test.value] == UNKNOWN_VALUE):
        in_class, in_slice = held_out.labels == test.label, row_codes[test.column] == test.value
        inside, outside = in_class & in_slice, in_class & ~in_slice
        # The test reads one row of each group, so the ratio is checked again on the rates that are reported.
        if held_out.errors[inside].mean() < MIN_RATE_RATIO * held_out.errors[outside].mean():
            continue
        shared_errors = [held_out.errors[inside & mask].sum() / held_out.errors[inside].sum() for mask in masks]
        worst_slices.append(
            WorstSlice(
                column=columns[test.column].name,
                value=columns[test.column].values[test.value],
                kind=ERROR_KINDS[test.label],
                rate=estimate_rate(held_out.errors[inside], held_out.groups[inside]),
                other_rate=estimate_rate(held_out.errors[outside], held_out.groups[outside]),
                adjusted_p=test.adjusted_p,
                leading_concept=error_credits.find_leading_concept(held_out.rows[inside]),
                confounded_with=next((index for index, share in enumerate(shared_errors) if share > 0.5), None),
            )
        )
        masks.append(inside)
        if len(worst_slices) == MAX_WORST_SLICES:
            break
    return worst_slices


def summarise_months(slices: dict[str, Slice], follows_training: bool | None) -> TimeSummary | None:
    """Return the AUT of `slices`, which are keyed by "YYYY-MM", or None if there are fewer than two months.

    For consecutive months this is TESSERACT's AUT. A month without rows is interpolated linearly.
    """
    months = sorted(slices.keys() - {UNKNOWN_VALUE})
    if len(months) < 2:
        return None
    f1_scores = {month: f1 for month in months if (f1 := slices[month].f1) is not None}
    return TimeSummary(
        first_month=months[0],
        last_month=months[-1],
        months=len(months),
        aut_error=_compute_area_under_time({month: slices[month].errors.value for month in months}),
        aut_f1=_compute_area_under_time(f1_scores) if len(f1_scores) > 1 else None,
        follows_training=follows_training,
    )


def _compute_area_under_time(values_by_month: dict[str, float]) -> float:
    times = np.array(list(values_by_month), "datetime64[M]").astype(np.int64)
    return float(np.trapezoid(list(values_by_month.values()), times) / np.ptp(times))


def _pool_held_out_rows(context: AuditContext) -> _HeldOutRows:
    """Pool the common test set and each run's test rows. Unlabelled rows count only if no row has a label."""
    dataset = context.run_context.dataset
    flag_counts, run_counts = np.zeros((2, len(dataset)))
    for output in context.outputs:
        flagged = np.full(len(dataset), np.nan)
        flagged[context.run_context.common_test] = output.common_scores >= output.threshold
        flagged[output.test] = output.test_scores >= output.threshold
        flag_counts += np.nan_to_num(flagged)
        run_counts += ~np.isnan(flagged)
    rows = np.flatnonzero(run_counts)
    if (is_labelled := dataset.labels[rows] != UNKNOWN).any():
        rows = rows[is_labelled]
    labels = dataset.labels[rows]
    errors = np.abs(flag_counts[rows] / run_counts[rows] - (labels == 1))
    return _HeldOutRows(rows, labels, dataset.groups[rows], errors)


def _attribute_errors(context: AuditContext, evidence: Evidence, rows: Array, *, can_call_model: bool) -> _ErrorCredits:
    """Pair the first model's errors among `rows` with rows that have the opposite prediction, and credit concepts.

    The partner is of the same class if there is one, so that the pair differs in what causes the error.
    """
    dataset, output = context.run_context.dataset, context.outputs[0]
    rng = create_rng(context.run_context.seed, "slice errors")
    flagged = np.full(len(dataset), UNKNOWN)
    flagged[context.run_context.common_test] = output.common_scores >= output.threshold
    flagged[output.test] = output.test_scores >= output.threshold
    rows = rows[flagged[rows] != UNKNOWN]
    is_malicious = dataset.labels == 1
    error_rows = rows[flagged[rows] != is_malicious[rows]]
    if not can_call_model or not len(error_rows) or len(np.unique(flagged[rows])) < 2:
        return _ErrorCredits(np.empty(0, np.int64), np.empty((0, len(CONCEPTS)), np.int8))
    error_rows = np.resize(rng.permutation(error_rows), min(MAX_ERROR_PAIRS, MAX_PAIRS_PER_ERROR * len(error_rows)))
    is_flagged, partners = flagged[error_rows] == 1, np.empty_like(error_rows)
    for prediction, mask in (0, is_flagged), (1, ~is_flagged):
        candidates = rows[flagged[rows] == prediction]
        correct = candidates[is_malicious[candidates] == prediction]
        partners[mask] = rng.choice(correct if len(correct) else candidates, mask.sum())
    pairs = RowPairs(np.where(is_flagged, error_rows, partners), np.where(is_flagged, partners, error_rows))
    pair_concepts = evidence.classify_pairs(pairs.flagged, pairs.unflagged, rng, context.detectors[0].used_columns)
    result = compute_decision_credits(context.detectors[0], dataset.table, pairs, evidence.concepts, pair_concepts, rng)
    return _ErrorCredits(error_rows, result.credits)


def _select_credits(decisions: Sequence[DecisionCredits], in_slice: Array) -> list[DecisionCredits]:
    """Return the pairs of `decisions` whose flagged row is in the (table rows,) mask `in_slice`."""
    return [
        DecisionCredits(
            flagged_rows=model.flagged_rows[mask],
            unflagged_rows=model.unflagged_rows[mask],
            credits=model.credits[mask],
        )
        for model in decisions
        if (mask := in_slice[model.flagged_rows]).any()
    ]


def _build_slice(
    held_out: _HeldOutRows,
    mask: Array,
    error_credits: _ErrorCredits,
    decisions: Sequence[DecisionCredits],
    dataset: Dataset,
) -> Slice:
    is_benign, is_malicious = mask & (held_out.labels == 0), mask & (held_out.labels == 1)
    true_positives, error_count = (1 - held_out.errors[is_malicious]).sum(), held_out.errors[mask].sum()
    has_enough_pairs = sum(len(model.credits) for model in decisions) >= MIN_PAIRS
    shares = estimate_decision_shares(decisions, dataset.groups) if has_enough_pairs else None
    return Slice(
        rows=int(mask.sum()),
        errors=estimate_rate(held_out.errors[mask], held_out.groups[mask]),
        false_positives=held_out.estimate_error(is_benign),
        false_negatives=held_out.estimate_error(is_malicious),
        f1=2 * true_positives / (2 * true_positives + error_count) if is_malicious.any() else None,
        leading_concept=error_credits.find_leading_concept(held_out.rows[mask]),
        decision_pairs=shares.pairs if shares else 0,
        verdicts=shares.verdicts if shares else {},
        concepts={concept: share.value for concept, share in shares.concepts.items() if share.value} if shares else {},
    )
