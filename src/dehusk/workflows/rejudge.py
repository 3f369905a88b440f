"""`dehusk.rejudge`: apply overrides to a stored result and render it again. Nothing is trained."""

import os
from collections.abc import Sequence
from pathlib import Path

from dehusk.core.errors import InputError
from dehusk.evaluation.importance import FindingIndex, classify_run, index_findings
from dehusk.evaluation.limit import check_limit
from dehusk.evaluation.summary import build_summary, reclassify_measurements
from dehusk.evidence.overrides import Overrides
from dehusk.experiments.answers import answer_questions, summarise_study
from dehusk.experiments.cells import select_cell_runs
from dehusk.report.redaction import redact_result
from dehusk.schema.findings import Finding
from dehusk.schema.result import LimitCheck
from dehusk.schema.runs import Run
from dehusk.schema.study import Study
from dehusk.workflows.result import Result, open_result_writer

MEASURED_BY_CONCEPT = ("reliance", "offered", "bias")
MEASURED_BY_VERDICT = ("swaps", "share_intervals", "robustness")
MIN_RELEVANT_CONTRIBUTION = 0.002  # an override of a smaller one leaves the decision shares as they are


def rejudge(
    source: Result | str | os.PathLike[str],
    verdicts: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    max_artifact_reliance: float | None = None,
    redact: bool = False,
) -> Result:
    """Return `source`, a result or its directory, with the overrides in the file `verdicts` applied.

    `verdicts` replaces any earlier overrides, and metrics measured under those are marked stale. A source directory is
    rewritten unless `out` is given. `max_artifact_reliance` replaces the stored limit; `redact` removes sample data.
    """
    if max_artifact_reliance is not None and not 0 <= max_artifact_reliance <= 1:
        raise InputError(f"--max-artifact-reliance is {max_artifact_reliance}; it must be from 0 to 1.")
    result = source if isinstance(source, Result) else Result.read(source)
    if not isinstance(source, Result):
        source_directory = Path(source) if Path(source).is_dir() else Path(source).parent
        out = source_directory if out is None else Path(out).expanduser()
        if redact and out.resolve().exists() and out.resolve().samefile(source_directory):
            raise InputError("--redact would destroy the only unredacted copy. Give another directory as --out.")
    with open_result_writer(out) as writer:
        if verdicts is not None:
            result = apply_overrides(result, Overrides.read_file(Path(verdicts)))
        if max_artifact_reliance is None and result.limit and verdicts is not None:
            max_artifact_reliance = result.limit.limit
        if max_artifact_reliance is not None:
            result = result.replace_fields(limit=_check_result_limit(result, max_artifact_reliance))
        result = redact_result(result) if redact else result
        writer.write(result)
    return result


def apply_overrides(result: Result, overrides: Overrides) -> Result:
    """Return `result` with its findings reclassified by `overrides`, and the dependent metrics recomputed."""
    findings = [_record_measured_shares(overrides.apply_to_finding(finding), finding) for finding in result.findings]
    applied = result.overrides.keys() - set(result.idle_verdicts)  # includes columns without a finding
    unused = overrides.find_unused_entries({finding.feature for finding in findings} | applied)
    finding_index = index_findings(findings)
    runs = [classify_run(run, finding_index) for run in result.runs]
    study = result.study and _reclassify_study(result, result.study, runs, finding_index)
    if study:
        summary = summarise_study(study, runs, finding_index, result.summary.alerts)
    else:
        stale_fields = _find_stale_fields(findings)
        # A column that contributes little on average can still be the cause of one prediction.
        if stale_fields and (result.files or result.summary.false_positive_clusters):
            stale_fields += ("file_causes",)
        measurements = reclassify_measurements(result.summary, runs, finding_index, stale_fields)
        has_files = any(dataset.coverage for dataset in result.datasets)
        summary = build_summary(measurements, runs, finding_index, has_files=has_files)
    return result.replace_fields(
        summary=summary,
        study=study,
        findings=tuple(findings),
        runs=tuple(runs),
        overrides=overrides.get_classifications(),
        idle_verdicts=unused,
    )


def _reclassify_study(result: Result, study: Study, runs: Sequence[Run], findings: FindingIndex) -> Study:
    """Permutations move whole concepts, so one override makes every cell of its dataset stale."""
    datasets_with_files = {dataset.name for dataset in result.datasets if dataset.coverage}
    cells = []
    for cell in study.cells:
        dataset_findings = [finding for finding in findings.values() if finding.dataset == cell.dataset]
        stale = tuple(dict.fromkeys((*cell.stale_at_first, *_find_stale_fields(dataset_findings))))
        cell_runs = select_cell_runs(cell, runs)
        measurements = reclassify_measurements(cell.summary, cell_runs, findings, stale)
        summary = build_summary(measurements, cell_runs, findings, has_files=cell.dataset in datasets_with_files)
        cells.append(cell.replace_fields(summary=summary))
    return answer_questions(
        study.replace_fields(cells=tuple(cells)),
        runs,
        findings,
        result.provenance.seed,
        paper=bool(study.paper_figures),
    )


def _find_stale_fields(findings: Sequence[Finding]) -> tuple[str, ...]:
    """Return the Summary fields that the overrides in `findings` invalidate."""
    overridden = [finding for finding in findings if finding.measured_as]
    contributing = [finding for finding in overridden if abs(finding.contribution or 0) >= MIN_RELEVANT_CONTRIBUTION]
    stale_fields = MEASURED_BY_CONCEPT * bool(overridden) + MEASURED_BY_VERDICT * any(map(_has_new_verdict, overridden))
    if contributing:
        stale_fields += ("decisions.concepts",)
    if any(map(_has_new_verdict, contributing)):
        stale_fields += ("decisions", "interventions")
    return stale_fields


def _has_new_verdict(finding: Finding) -> bool:
    old, new = (
        {concept.verdict for concept in shares} for shares in (finding.measured_as or {}, finding.concept_shares)
    )
    return old != new


def _check_result_limit(result: Result, limit: float) -> LimitCheck:
    """For a study, `limit` applies to the worst cell, not to the mean."""
    if not result.study:
        return check_limit(result.summary, limit)
    checks = [(check_limit(cell.summary, limit), cell) for cell in result.study.cells]
    worst, cell = max(checks, key=lambda pair: ("within", "uncertain", "exceeded").index(pair[0].outcome))
    return worst.replace_fields(sentence=f"{cell.model} on {cell.dataset}, {cell.composition}: {worst.sentence}")


def _record_measured_shares(new: Finding, old: Finding) -> Finding:
    """Store the concept shares that the audit measured with, so that reverting to them clears the stale flags."""
    measured = old.measured_as or old.concept_shares
    return new.replace_fields(measured_as=None if measured == new.concept_shares else measured)
