"""Attribute the predictions of executed runs: contributions, then findings, then decision shares and reliance."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dehusk.attribution.contributions import compute_contributions
from dehusk.attribution.decision_shares import (
    DecisionCredits,
    RowPairs,
    build_hierarchy,
    compute_decision_credits,
    draw_row_pairs,
)
from dehusk.attribution.permutation import PermutedScores, build_column_sets, score_permutations
from dehusk.attribution.probing import find_used_columns, measure_score_noise
from dehusk.core.arrays import Array
from dehusk.core.sample import Sample
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import Concept
from dehusk.evaluation.candidates import MAX_CONTRIBUTING_FEATURES, ModelContributions, collect_candidates
from dehusk.evaluation.runs import ExecutedRun, RunContext, RunOutput
from dehusk.evidence.column_classifier import ColumnClassifier, group_columns_by_concept
from dehusk.evidence.findings import Evidence, build_findings
from dehusk.evidence.located.libraries import learn_library_fingerprints
from dehusk.evidence.located.table_values import TableValues
from dehusk.models.trainers import map_fits
from dehusk.runtime.background import run_in_background
from dehusk.runtime.progress import track_progress
from dehusk.schema.base import Document
from dehusk.stats.sampling import subsample_rows

MAX_SCORED_ROWS = 20_000  # from which a trained model's pairs are drawn
MAX_PERMUTATION_ROWS = 4000
DECISION_PAIRS = 1000
CONTRIBUTION_PAIRS = 500
MIN_BUDGET_FRACTION = 0.4  # the pairs are divided among the models, but each gets at least this fraction


class RunAttribution(Document):
    """What one model's output on modified rows shows, under one assignment of columns to concepts."""

    contributions: ModelContributions | None = None
    decisions: DecisionCredits | None = None
    permutations: PermutedScores | None = None
    noisy_fraction: float = 0.0  # of rows whose score differs between two calls


class AttributedRuns(NamedTuple):
    evidence: Evidence
    attributions: list[RunAttribution]  # one for each model


def attribute_runs(
    context: RunContext,
    runs: Sequence[ExecutedRun],
    outputs: Sequence[RunOutput],
    classifier: ColumnClassifier,
    *,
    model_count: int,
    samples: Sequence[Sample] | None = None,
    workers: int | None = None,
    is_supplied: bool = False,
    after_findings: Callable[[], None] = lambda: None,
) -> AttributedRuns:
    """Call the models of `runs`, which are distinct, on modified rows. With no `runs`, only surrogates give findings.

    This follows `execute_run` as a separate step, because columns are classified from the findings of all runs.

    Args:
        outputs: All runs whose surrogates' features become findings; a supplied model has several.
        model_count: The number of models whose attributions will be pooled, which share the budget of rows.
        samples: The files in which up to `workers` processes locate the findings.
        is_supplied: Whether the model is the user's own, so that no seed chose between equivalent columns.
        after_findings: Called once the workers are no longer needed.
    """
    dataset, budget = context.dataset, max(MIN_BUDGET_FRACTION, 1 / model_count)
    trained = runs[0].detector.trained if runs else None  # a supplied model is never called from two threads
    map_runs = partial(map_fits, trained.name, "cpu") if trained else map

    def pair_rows(run: ExecutedRun) -> tuple[RowPairs | None, ModelContributions | None]:
        pairs = _draw_pairs(context, run, round(DECISION_PAIRS * budget))
        return pairs, pairs and _measure_contributions(run, pairs, classifier, round(CONTRIBUTION_PAIRS * budget))

    def learn_fingerprints() -> Array:
        return learn_library_fingerprints(samples or (), TableValues.from_dataset(dataset, ()), workers)

    with run_in_background(learn_fingerprints) if samples else nullcontext() as fingerprints:
        concepts = classifier.concepts
        paired = list(track_progress(map_runs(pair_rows, runs), "Measuring contributions", len(runs)))
        pairs_by_run, contributions = [pairs for pairs, _ in paired], [measured for _, measured in paired]
        leaks = [column for column, concept in concepts.items() if concept is Concept.LEAK]
        used_leaks = {column for run in runs for column in find_used_columns(run.detector, dataset, leaks)}
        candidates = collect_candidates(dataset, outputs, [item for item in contributions if item], sorted(used_leaks))
        evidence = build_findings(
            candidates, classifier, samples, workers=workers, is_supplied=is_supplied, library_fingerprints=fingerprints
        )
    after_findings()

    # Every run has the same column sets, so that runs that were attributed separately can be pooled.
    no_columns = dict.fromkeys(Concept, np.empty(0, np.int64))
    columns_by_concept = no_columns | group_columns_by_concept(evidence.concepts, classifier.columns)
    column_sets = build_column_sets(columns_by_concept, evidence.groups if len(runs) == model_count else {})
    permutation_rows = max(MAX_PERMUTATION_ROWS // 10, MAX_PERMUTATION_ROWS // model_count)

    def attribute_run(index: int) -> RunAttribution:
        detector, output = runs[index]
        decisions, rng = None, create_rng(output.run.seed, "decision orders")
        if pairs := pairs_by_run[index]:
            pair_concepts = evidence.classify_pairs(pairs.flagged, pairs.unflagged, rng, detector.used_columns)
            decisions = compute_decision_credits(detector, dataset.table, pairs, evidence.concepts, pair_concepts, rng)
        noisy_fraction, permutations = measure_score_noise(detector, dataset), None
        if not noisy_fraction:  # reliance is an absolute difference, so it would count the noise for every concept
            permutations = score_permutations(
                detector, dataset, output.test, column_sets, permutation_rows, output.run.seed
            )
        return RunAttribution(
            contributions=contributions[index],
            decisions=decisions,
            permutations=permutations,
            noisy_fraction=noisy_fraction,
        )

    attributions = list(
        track_progress(map_runs(attribute_run, range(len(runs))), "Measuring decision shares", len(runs))
    )
    ranked_findings = sorted(evidence.findings, key=lambda finding: -(finding.contribution or 0))
    return AttributedRuns(replace(evidence, findings=tuple(ranked_findings)), attributions)


def _draw_pairs(context: RunContext, run: ExecutedRun, pair_count: int) -> RowPairs | None:
    detector, output = run
    if not detector.can_rescore:
        return None
    dataset, rng = context.dataset, create_rng(output.run.seed, "decision pairs")
    rows: Array = output.test
    if context.population is None:
        scores = output.test_scores
    else:
        rows = context.population[~np.isin(dataset.groups[context.population], dataset.groups[output.train])]
        rows = subsample_rows(rows, dataset.categories[rows], MAX_SCORED_ROWS, rng)
        scores = detector.score(dataset.table, rows)
    return draw_row_pairs(dataset, rows, scores >= detector.threshold, pair_count, rng)


def _measure_contributions(
    run: ExecutedRun, pairs: RowPairs, classifier: ColumnClassifier, pair_count: int
) -> ModelContributions | None:
    detector, flagged_rows, unflagged_rows = run.detector, pairs.flagged[:pair_count], pairs.unflagged[:pair_count]
    hierarchy = build_hierarchy(detector, classifier.concepts)
    contributions = compute_contributions(
        detector, classifier.dataset.table, flagged_rows, unflagged_rows, hierarchy, run.output.run.seed
    )
    weights = contributions.selection_weights.clip(0)
    if contributions.gaps.sum() <= 0 or not weights.any():
        return None
    shares = np.asarray(contributions.values.sum(axis=0)).ravel() / contributions.gaps.sum()
    used = np.flatnonzero((shares != 0) | (weights > 0))
    leading = np.argsort(-weights, kind="stable")[: 2 * MAX_CONTRIBUTING_FEATURES]
    return ModelContributions(
        is_exact=contributions.is_exact,
        columns=detector.columns[used],
        shares=shares[used],
        selection_weights=weights[used] / weights.sum(),
        flagged_rows=flagged_rows,
        unflagged_rows=unflagged_rows,
        leading_columns=detector.columns[leading],
        raises_score=(contributions.values[:, leading] > 0).toarray().T,
    )
