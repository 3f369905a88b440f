"""Compare audits, and test each change against sampling error."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.evaluation.conclusion import get_current_decisions, get_share_estimate, is_faithful
from dehusk.evaluation.limit import has_valid_error_rates
from dehusk.evaluation.row_comparison import MIN_RATE_CHANGE, compare_rows
from dehusk.schema.base import Estimate
from dehusk.schema.comparison import ChangeOutcome, Comparison, MetricChange, MetricTrend, PairedErrors
from dehusk.schema.result import ResultDocument
from dehusk.schema.summary import PACKED_PAIRS, STRUCTURE_ABLATION, Summary
from dehusk.stats.intervals import Z_95

FAMILY_ERROR_RATE = 0.05  # the chance that sampling error alone makes any metric of a comparison significant
# Training again with another seed moves a share by about this much, which no interval over rows shows.
MIN_SHARE_CHANGE = 0.05
LOWER_IS_BETTER, NEUTRAL, HIGHER_IS_BETTER = -1, 0, 1


class _Metric(NamedTuple):
    estimate: Estimate
    direction: int
    min_change: float


def compare_results(results: Sequence[ResultDocument]) -> Comparison:
    """Compare the last of `results`, two or more audits in chronological order, with the one before it.

    In a longer series the last audit is also tested against the first, so that a slow decline counts as a regression.
    """
    before, after = results[-2:]
    changes, paired, worse = _test_changes(before, after)
    if len(results) > 2:
        worse += [
            f"{name} (since the first audit)" for name in _test_changes(results[0], after)[2] if name not in worse
        ]
    conclusive = all(has_valid_error_rates(result.summary, result.runs) for result in (before, after))
    if worse:
        sentence = f"Significantly worse: {'; '.join(worse)}."
    elif not conclusive:
        sentence = "One of the audits supports no conclusion, so a regression cannot be ruled out."
    else:
        outcomes = [*(change.outcome for change in changes), *(errors.outcome for errors in paired)]
        changed_count = sum(outcome != "within noise" for outcome in outcomes)
        sentence = f"{changed_count} of {len(outcomes)} metrics changed significantly, and none got worse."
    notes = []
    if not paired and [data.digest for data in before.datasets] != [data.digest for data in after.datasets]:
        notes.append("The audits are of different tables, so a change may come from the data and not from the model.")
    metrics = [_collect_metrics(result.summary, use_decisions=True) for result in results]
    if unshared := [name for name in metrics[-2] | metrics[-1] if (name in metrics[-2]) != (name in metrics[-1])]:
        notes.append(f"Measured in only one of them: {'; '.join(unshared)}.")
    trends = [
        MetricTrend(
            figure=name,
            values=tuple(audit[name].estimate if name in audit else None for audit in metrics),
        )
        for name in (metrics[-1] if len(results) > 2 else ())
    ]
    return Comparison(
        conclusions=tuple(result.summary.conclusion for result in results),
        changes=changes,
        paired=paired,
        trends=tuple(trend for trend in trends if any(value and value.value for value in trend.values)),
        regressed=bool(worse),
        conclusive=conclusive,
        sentence=sentence,
        notes=tuple(notes),
    )


def _test_changes(
    before: ResultDocument, after: ResultDocument
) -> tuple[tuple[MetricChange, ...], tuple[PairedErrors, ...], list[str]]:
    """Return the change in each metric, the changes row by row, and the names of what is significantly worse."""
    use_decisions = bool(get_current_decisions(before.summary) and get_current_decisions(after.summary))
    old, new = (_collect_metrics(result.summary, use_decisions) for result in (before, after))
    shared = [
        name
        for name in old
        if name in new and (new[name].direction != NEUTRAL or old[name].estimate.value or new[name].estimate.value)
    ]
    interval_scale = NormalDist().inv_cdf(1 - FAMILY_ERROR_RATE / 2 / max(1, len(shared))) / Z_95
    changes = tuple(
        MetricChange(
            figure=name,
            before=old[name].estimate,
            after=new[name].estimate,
            outcome=_classify_change(old[name].estimate, new[name], interval_scale),
        )
        for name in shared
    )
    paired = compare_rows(before.predictions, after.predictions) if before.predictions and after.predictions else ()
    worse = [
        f"{errors.new:,} new {errors.kind} and {errors.fixed:,} fixed, in {errors.rows:,} shared rows"
        for errors in paired
        if errors.outcome == "worse"
    ]
    worse += [change.figure for change in changes if change.outcome == "worse"]
    # Sampling error can cause a step to or from "undecided", but not these two.
    conclusions = before.summary.conclusion, after.summary.conclusion
    if conclusions == ("behaviour", "artifact") or conclusions[0] != conclusions[1] == "leak":
        worse.insert(0, "the conclusion")
    return changes, paired, worse


def _collect_metrics(summary: Summary, use_decisions: bool) -> dict[str, _Metric]:
    metrics = {}
    if summary.balanced_accuracy:
        metrics["balanced accuracy"] = _Metric(summary.balanced_accuracy, HIGHER_IS_BETTER, MIN_RATE_CHANGE)
    for category, error in summary.errors.items():
        if category == "U":
            metrics["flags on unlabelled rows"] = _Metric(error, NEUTRAL, MIN_RATE_CHANGE)
        else:
            metrics[f"error on {category}"] = _Metric(error, LOWER_IS_BETTER, MIN_RATE_CHANGE)
    for effect in summary.interventions:
        causes = {PACKED_PAIRS: "packing", STRUCTURE_ABLATION: f"removing the {effect.change}"}
        cause = causes.get(effect.intervention, repr(effect.change))
        metrics[f"predictions changed by {cause}"] = _Metric(effect.changed, LOWER_IS_BETTER, MIN_RATE_CHANGE)
    if use_decisions and (decisions := get_current_decisions(summary)):
        metrics["decisions from artifacts and leaks"] = _Metric(decisions.wrapper, LOWER_IS_BETTER, MIN_SHARE_CHANGE)
        if summary.robustness and (accuracy := summary.robustness.swapped_accuracy):
            metrics["accuracy with artifacts permuted"] = _Metric(accuracy, HIGHER_IS_BETTER, MIN_SHARE_CHANGE / 2)
        for concept in Concept:
            if share := decisions.concepts.get(concept):
                metrics[f"decisions from {concept}"] = _Metric(share, NEUTRAL, MIN_SHARE_CHANGE)
    elif is_faithful(summary):
        for verdict in Verdict:
            direction = LOWER_IS_BETTER if verdict in (Verdict.ARTIFACT, Verdict.LEAK) else NEUTRAL
            share = get_share_estimate(summary, verdict)
            metrics[f"surrogates' {verdict} share"] = _Metric(share, direction, MIN_SHARE_CHANGE)
    return metrics


def _classify_change(before: Estimate, after: _Metric, interval_scale: float) -> ChangeOutcome:
    """The audits count as independent. Where they share rows that is conservative, and `compare_rows` is sharper."""
    lower, upper = sorted((before, after.estimate), key=lambda estimate: estimate.value)
    margin = interval_scale * math.hypot(lower.high - lower.value, upper.value - upper.low)
    if upper.value - lower.value <= max(margin, after.min_change):
        return "within noise"
    if after.direction == NEUTRAL:
        return "changed"
    return "better" if after.direction * (after.estimate.value - before.value) > 0 else "worse"
