"""Build a Summary from Measurements, and again after an analyst overrides verdicts."""

from collections.abc import Sequence

from dehusk.evaluation.advice import build_advice
from dehusk.evaluation.conclusion import decide_conclusion, get_current_decisions
from dehusk.evaluation.importance import (
    FindingIndex,
    average_importances,
    compute_share_by_count,
    compute_stability,
    sum_by_verdict,
)
from dehusk.evaluation.messages import format_certainty, format_inconclusive_reason, format_sentence
from dehusk.schema.runs import Run
from dehusk.schema.summary import Measurements, Summary


def build_summary(
    measurements: Measurements, runs: Sequence[Run], findings: FindingIndex, *, has_files: bool
) -> Summary:
    """Decide the conclusion. `runs` are those that `measurements` pool; `has_files` says whether files were read."""
    weights: dict[tuple[str | None, str], float] = average_importances(
        [{(run.dataset, feature.name): feature.importance for feature in run.features} for run in runs]
    )
    if get_current_decisions(measurements):
        datasets = {run.dataset for run in runs}
        weights = {key: max(0, finding.contribution or 0) for key, finding in findings.items() if key[0] in datasets}
    weighted_findings = [(findings[key], weight) for key, weight in weights.items()]
    surrogate_test_rows = max((run.surrogate.untouched_rows for run in runs if run.surrogate), default=None)
    conclusion = decide_conclusion(measurements, weighted_findings, surrogate_test_rows)
    return Summary(
        **dict(measurements),
        conclusion=conclusion.value,
        basis="model" if conclusion.evidence in ("decisions", "twins", "intervention") else "surrogate",
        evidence=conclusion.evidence,
        leading_concept=conclusion.leading_concept,
        sentence=format_sentence(conclusion, measurements),
        certainty=format_certainty(conclusion, measurements),
        objection=format_inconclusive_reason(conclusion.inconclusive_reason, measurements),
        advice=build_advice(measurements, conclusion, has_files=has_files),
    )


def reclassify_measurements(
    summary: Summary, runs: Sequence[Run], findings: FindingIndex, stale: Sequence[str]
) -> Measurements:
    """Return the measurements of `summary` under other verdicts.

    `runs` have been classified under `findings`. `stale` names the fields that cannot be recomputed without the model.
    """
    concepts = average_importances([run.concepts for run in runs])
    stored = Measurements(**{name: getattr(summary, name) for name in Measurements.model_fields})
    return stored.replace_fields(
        share=sum_by_verdict(concepts),
        concepts=concepts,
        share_by_count=compute_share_by_count(runs, findings),
        stability=compute_stability(runs, findings),
        stale=tuple(stale),
    )
