"""Sum surrogate importance by concept and verdict, and compare it between runs."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from dehusk.core.feature import Family
from dehusk.core.taxonomy import Concept, Verdict
from dehusk.schema.findings import Finding
from dehusk.schema.runs import Run
from dehusk.schema.summary import Stability

FindingIndex = Mapping[tuple[str | None, str], Finding]  # by dataset and feature


def index_findings(findings: Iterable[Finding]) -> FindingIndex:
    return {(finding.dataset, finding.feature): finding for finding in findings}


def get_counted_shares(finding: Finding) -> Mapping[Concept, float]:
    """Return how a finding's importance is split. An unknown one is split only if the data name its tokens."""
    undecided = finding.concept is Concept.UNKNOWN and all(token.guessed for token in finding.tokens)
    return {Concept.UNKNOWN: 1.0} if undecided else finding.concept_shares


def sum_weights_descending[K](weights: Iterable[tuple[K, float]]) -> dict[K, float]:
    totals: dict[K, float] = defaultdict(float)
    for key, weight in weights:
        totals[key] += weight
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def compute_concept_importance(run: Run, findings: FindingIndex) -> dict[Concept, float]:
    """Return the surrogate's importance by concept, in descending order; all unknown if `run` has no surrogate."""
    weights = (
        (concept, feature.importance * share)
        for feature in run.features
        for concept, share in get_counted_shares(findings[run.dataset, feature.name]).items()
    )
    return sum_weights_descending(weights) or {Concept.UNKNOWN: 1.0}


def sum_by_verdict(concepts: Mapping[Concept, float]) -> dict[Verdict, float]:
    return dict.fromkeys(Verdict, 0.0) | sum_weights_descending(
        (concept.verdict, share) for concept, share in concepts.items()
    )


def average_importances[K](importances: Sequence[Mapping[K, float]]) -> dict[K, float]:
    return sum_weights_descending(
        (key, share / len(importances)) for weights in importances for key, share in weights.items()
    )


def classify_run(run: Run, findings: FindingIndex) -> Run:
    """Return `run` with its concepts, dominant verdict and leading concept under the verdicts of `findings`."""
    concepts = compute_concept_importance(run, findings)
    shares = sum_by_verdict(concepts)
    dominant = next(
        (verdict.value for verdict in (Verdict.ARTIFACT, Verdict.BEHAVIOUR) if shares[verdict] > 0.5), "undecided"
    )
    leading = next(iter(concepts)) if run.features else None
    return run.replace_fields(concepts=concepts, dominant=dominant, leading_concept=leading)


def compute_share_by_count(runs: Sequence[Run], findings: FindingIndex) -> float | None:
    """Return the paper's metric: the share of features that are artifacts, if all opcodes and imports are behaviour."""
    families = [findings[run.dataset, feature.name].family for run in runs for feature in run.features]
    return float(np.mean([family not in (Family.OPCODE, Family.IMPORT) for family in families])) if families else None


def compute_importance_overlap[K](first: Mapping[K, float], second: Mapping[K, float]) -> float:
    """Return the sum over keys of the smaller of two importances, from 0 to 1."""
    return min(1.0, sum(min(share, second.get(key, 0)) for key, share in first.items()))


def create_importance_getters(findings: FindingIndex) -> dict[str, Callable[[Run], Mapping[str, float]]]:
    """Return functions that give a run's importance by column, by proxy group and by concept."""
    return {
        "column": lambda run: {feature.name: feature.importance for feature in run.features},
        "group": lambda run: sum_weights_descending(
            (findings[run.dataset, feature.name].group or feature.name, feature.importance) for feature in run.features
        ),
        "concept": lambda run: {concept.value: share for concept, share in run.concepts.items()},
    }


def compute_stability(runs: Sequence[Run], findings: FindingIndex) -> Stability | None:
    """Return the mean pairwise overlap of importances; None with fewer than two runs that have a surrogate."""
    runs = [run for run in runs if run.features]
    if len(runs) < 2:
        return None
    overlaps = {
        f"by_{level}": float(
            np.mean(
                [compute_importance_overlap(*pair) for pair in itertools.combinations(map(get_importances, runs), 2)]
            )
        )
        for level, get_importances in create_importance_getters(findings).items()
    }
    leader_counts = sum_weights_descending((run.leading_concept, 1.0) for run in runs)
    return Stability(**overlaps, same_leading_concept=max(leader_counts.values()) / len(runs))
