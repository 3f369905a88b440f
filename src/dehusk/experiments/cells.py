"""Group a study's cells, and decide which of them count as evidence."""

from collections import Counter
from collections.abc import Iterable, Sequence

from dehusk.core.taxonomy import Verdict
from dehusk.evaluation.conclusion import (
    get_current_decisions,
    get_share_estimate,
    get_verdict_shares,
    has_behaviour_columns,
    is_faithful,
)
from dehusk.schema.runs import Run
from dehusk.schema.study import StudyCell
from dehusk.schema.summary import Summary

MAX_UNKNOWN_SHARE = 0.5  # a cell is excluded if at least this share is on unknown columns
MIN_VERDICT_SHARE = 0.2  # a model uses both artifacts and behaviour if both lower confidence bounds reach this
NO_BEHAVIOUR_REASON = "without recognised behavioural columns, a model has only the wrapper to choose from"


def select_cell_runs(cell: StudyCell, runs: Iterable[Run]) -> list[Run]:
    """Return the runs with the dataset, model and composition of `cell`."""
    key = cell.dataset, cell.model, cell.composition
    return [run for run in runs if (run.dataset, run.model, run.composition) == key]


def group_cells(cells: Sequence[StudyCell]) -> dict[tuple[str, str], list[StudyCell]]:
    """Return `cells` by (dataset, model), in their original order."""
    groups: dict[tuple[str, str], list[StudyCell]] = {}
    for cell in cells:
        groups.setdefault((cell.dataset, cell.model), []).append(cell)
    return groups


def find_unexplained_reason(summary: Summary) -> str | None:
    """Return why a cell's surrogate trees are uninformative, or None if they are faithful to a model above chance."""
    if summary.unsupported:
        return "the model is not clearly better than chance"
    return None if is_faithful(summary) else "no small tree approximates the model well enough"


def find_unmeasured_reason(summary: Summary) -> str | None:
    """Return why a cell has neither decision shares nor informative trees, or None if it has either."""
    return None if get_current_decisions(summary) and not summary.unsupported else find_unexplained_reason(summary)


def find_exclusion_reason(summary: Summary) -> str | None:
    """Return why a cell does not count towards RQ1, as a clause, or None if it counts."""
    if reason := find_unmeasured_reason(summary):
        return reason
    if summary.conclusion == "leak":
        return None
    if not has_behaviour_columns(summary):
        return NO_BEHAVIOUR_REASON
    if get_verdict_shares(summary)[Verdict.UNKNOWN] >= MAX_UNKNOWN_SHARE:
        return "the largest share is on columns of unknown meaning"
    if summary.conclusion == "undecided" and not _has_mixed_reliance(summary):
        return "unknown columns or wide intervals leave it open whether artifacts or behaviour lead"
    return None


def find_most_common_reason(reasons: Iterable[str | None]) -> str:
    """Return the most frequent value of `reasons` other than None. There must be at least one."""
    return Counter(filter(None, reasons)).most_common(1)[0][0]


def format_range(values: Sequence[float], format_spec: str) -> str:
    """Return "MIN to MAX", or one value if both format identically."""
    low, high = format(min(values), format_spec), format(max(values), format_spec)
    return low if low == high else f"{low} to {high}"


def _has_mixed_reliance(summary: Summary) -> bool:
    decisions = get_current_decisions(summary)
    estimates = (
        decisions.verdicts[verdict] if decisions else get_share_estimate(summary, verdict)
        for verdict in (Verdict.ARTIFACT, Verdict.BEHAVIOUR)
    )
    return all(estimate.low >= MIN_VERDICT_SHARE for estimate in estimates)
