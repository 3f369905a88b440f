"""RQ2 and RQ3: whether the importances are consistent across models, and across datasets."""

import itertools
from collections.abc import Collection, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import Verdict
from dehusk.evaluation.conclusion import get_current_decisions, get_verdict_shares
from dehusk.evaluation.importance import FindingIndex
from dehusk.experiments.agreement import GRANULARITIES, Granularity, RunSet, compute_agreement
from dehusk.experiments.cells import (
    MAX_UNKNOWN_SHARE,
    find_most_common_reason,
    find_unexplained_reason,
    find_unmeasured_reason,
    group_cells,
    select_cell_runs,
)
from dehusk.schema.runs import Run
from dehusk.schema.study import ImportanceAgreement, ImportanceConcentration, ResearchAnswer, StudyCell
from dehusk.schema.summary import Summary

ConsistencyAnswer = Literal["yes", "no", "mixed", "cannot tell"]
AGREEMENT_THRESHOLD = 0.5  # "yes" needs an overlap significantly above this, and "no" one significantly below
MIN_RUNS = 3  # of each model or dataset, for a confidence interval
COLLAPSE_IMPORTANCE = 0.9  # of one feature; the paper's Table VIII has 1.0, 1.0 and 0.77
ANSWER_OPENINGS = {"yes": "They agree", "no": "They differ", "cannot tell": "That does not decide it"}
GRANULARITY_LABELS = {"column": "column", "group": "proxy group", "concept": "concept"}


class PairComparison(NamedTuple):
    """The comparison of two models on one dataset, or of two datasets under one model."""

    agreements: list[ImportanceAgreement]  # by granularity, with "concept" last
    answer: ConsistencyAnswer
    sentence: str


class ImportanceComparator:
    """Compare the importances of a study's `cells`. `runs` must have been classified with `findings`."""

    def __init__(self, cells: Sequence[StudyCell], runs: Sequence[Run], findings: FindingIndex, seed: int) -> None:
        self._cell_groups, self._runs, self._findings, self._seed = group_cells(cells), runs, findings, seed
        self._datasets = list(dict.fromkeys(cell.dataset for cell in cells))
        self._models = list(dict.fromkeys(cell.model for cell in cells))

    def compare_models(self) -> list[PairComparison]:
        """Compare every pair of models on each dataset."""
        return [
            self._compare_pair([self._cell_groups[dataset, model] for model in models], models, dataset, GRANULARITIES)
            for dataset in self._datasets
            for models in itertools.combinations(self._models, 2)
        ]

    def compare_datasets(self, similar_datasets: Collection[tuple[str, str]]) -> list[PairComparison]:
        """Compare every pair of datasets under each model; a pair not in `similar_datasets`, by concept only."""
        return [
            self._compare_pair(
                [self._cell_groups[dataset, model] for dataset in datasets],
                datasets,
                model,
                GRANULARITIES if datasets in similar_datasets else ("concept",),
            )
            for datasets in itertools.combinations(self._datasets, 2)
            for model in self._models
        ]

    def measure_concentration(self) -> tuple[ImportanceConcentration, ...]:
        """Return the top feature's importance for each dataset and model.

        Only cells with faithful trees count, because an unfaithful tree is small whatever its model does.
        """
        concentrations = []
        for (dataset, model), cells in self._cell_groups.items():
            top_importances = [
                run.features[0].importance
                for cell in cells
                if not find_unexplained_reason(cell.summary)
                for run in self._build_run_set(cell).runs
            ]
            if top_importances:
                concentration = ImportanceConcentration(
                    dataset=dataset,
                    model=model,
                    runs=len(top_importances),
                    top_importance=float(np.mean(top_importances)),
                    collapsed_runs=sum(importance >= COLLAPSE_IMPORTANCE for importance in top_importances),
                )
                concentrations.append(concentration)
        return tuple(concentrations)

    def _build_run_set(self, cell: StudyCell, *, with_decisions: bool = False) -> RunSet:
        runs = [run for run in select_cell_runs(cell, self._runs) if run.features]
        return RunSet(runs, cell.summary.offered, cell.summary.decisions if with_decisions else None)

    def _compare_pair(
        self,
        cell_groups: Sequence[Sequence[StudyCell]],
        names: tuple[str, str],
        within: str,
        granularities: Sequence[Granularity],
    ) -> PairComparison:
        has_several_scopes = len(self._datasets) > 1 and len(self._models) > 1
        subject = f"{names[0]} and {names[1]}" + f" ({within})" * has_several_scopes
        all_pairs = list(itertools.product(*cell_groups))
        # Datasets with no composition in common are compared in every pairing.
        matched = [(first, second) for first, second in all_pairs if first.composition == second.composition]
        matched = matched or [(first, second) for first, second in all_pairs]
        # Concepts are compared by decision share if every cell has them. Finer granularities need faithful trees.
        on_model = all(
            _has_concept_decisions(cell.summary) or cell.summary.unsupported for pair in matched for cell in pair
        )
        find_reason = find_unmeasured_reason if on_model else find_unexplained_reason
        reasons = [find_reason(first.summary) or find_reason(second.summary) for first, second in matched]
        usable = [pair for pair, reason in zip(matched, reasons, strict=True) if not reason]
        if not usable:
            sentence = f"{subject} cannot be compared: {find_most_common_reason(reasons)}."
            return PairComparison([], "cannot tell", sentence)
        explained = [pair for pair in usable if not any(find_unexplained_reason(cell.summary) for cell in pair)]
        agreements = []
        for granularity in granularities if explained else GRANULARITIES[-1:]:
            build_run_set = partial(self._build_run_set, with_decisions=on_model)
            pairs = usable if granularity == "concept" else explained
            run_sets = [(build_run_set(first), build_run_set(second)) for first, second in pairs]
            rng = create_rng(self._seed, granularity, *names, within)
            agreements.append(compute_agreement(run_sets, granularity, self._findings, rng, names=names, within=within))
        answer: ConsistencyAnswer = "cannot tell"
        if 2 * len(usable) <= len(matched):
            explanation = f"in {len(matched) - len(usable)} of {len(matched)} cases {find_most_common_reason(reasons)}"
        elif (
            min(
                len({id(run) for pair in usable for run in select_cell_runs(pair[index], self._runs)})
                for index in (0, 1)
            )
            < MIN_RUNS
        ):
            explanation = f"an interval needs at least {MIN_RUNS} runs of each"
        else:
            unknown_share = max(
                np.mean([get_verdict_shares(pair[index].summary)[Verdict.UNKNOWN] for pair in usable])
                for index in (0, 1)
            )
            answer, explanation = _decide_consistency(agreements, float(unknown_share))
        sentence = (
            f"The shares by concept of {subject} overlap by {agreements[-1].agreement.value:.0%}. "
            f"{ANSWER_OPENINGS[answer]}: {explanation}."
        )
        return PairComparison(agreements, answer, sentence)


def _has_concept_decisions(summary: Summary) -> bool:
    return get_current_decisions(summary) is not None and "decisions.concepts" not in summary.stale


def _decide_consistency(
    agreements: Sequence[ImportanceAgreement], unknown_share: float
) -> tuple[ConsistencyAnswer, str]:
    """Return the answer for one pair, and a clause that explains it."""
    by_concept = agreements[-1]
    lower_bound = by_concept.agreement.low
    if unknown_share >= MAX_UNKNOWN_SHARE:
        return "cannot tell", f"one of them rests {unknown_share:.0%} on columns of unknown meaning"
    if by_concept.at_most < AGREEMENT_THRESHOLD:
        return "no", f"the true overlap is at most {by_concept.at_most:.0%}"
    if lower_bound <= AGREEMENT_THRESHOLD:
        return "cannot tell", (f"the true overlap may be anything from {lower_bound:.0%} to {by_concept.at_most:.0%}")
    # In a table with few concepts, chance agreement by concept is high, and only a finer granularity can exceed it.
    significant = [
        overlap for overlap in agreements if overlap.agreement.low > max(AGREEMENT_THRESHOLD, overlap.chance_high)
    ]
    if not significant:
        return "cannot tell", f"with these columns, the overlap can reach {by_concept.chance_high:.0%} by chance"
    label = GRANULARITY_LABELS[significant[-1].grain]
    return "yes", (
        f"the true overlap is at least {lower_bound:.0%}, and agreement by {label} is significantly above chance"
    )


def answer_model_consistency(comparisons: Sequence[PairComparison]) -> ResearchAnswer:
    """Return the answer to RQ2 from the output of `ImportanceComparator.compare_models`."""
    headlines = {
        "yes": "The models rely on the same concepts.",
        "no": "The models rely on different concepts.",
        "mixed": "Some models rely on the same concepts, and some do not.",
        "cannot tell": "The study cannot tell whether the models rely on the same concepts.",
    }
    answer = _combine_answers(comparisons)
    details = [comparison.sentence for comparison in comparisons] or [
        "The study has only one model. Give --model twice."
    ]
    return ResearchAnswer(
        question="RQ2",
        asks="Do different models rely on the same concepts?",
        answer=answer,
        sentence=" ".join([headlines[answer], *details]),
        details=tuple(details),
    )


def answer_dataset_consistency(
    comparisons: Sequence[PairComparison], concentrations: Sequence[ImportanceConcentration]
) -> ResearchAnswer:
    """Return the answer to RQ3 from the output of `ImportanceComparator.compare_datasets`."""
    headlines = {
        "yes": "The same concepts matter from one dataset to another.",
        "no": "Different concepts matter in different datasets.",
        "mixed": "The concepts transfer between some datasets or models, and not others.",
        "cannot tell": "The study cannot tell whether the same concepts matter in other data.",
    }
    answer = _combine_answers(comparisons)
    details = [comparison.sentence for comparison in comparisons] or ["The study has only one dataset. Give two."]
    details.append(_describe_collapse(concentrations))
    return ResearchAnswer(
        question="RQ3",
        asks="Does a model rely on the same concepts in different datasets?",
        answer=answer,
        sentence=" ".join([headlines[answer], *details]),
        details=tuple(details),
    )


def _combine_answers(comparisons: Sequence[PairComparison]) -> ConsistencyAnswer:
    decided = [comparison.answer for comparison in comparisons if comparison.answer != "cannot tell"]
    if 2 * len(decided) <= len(comparisons):
        return "cannot tell"
    return decided[0] if len(set(decided)) == 1 else "mixed"


def _describe_collapse(concentrations: Sequence[ImportanceConcentration]) -> str:
    if not concentrations:
        return (
            "No surrogate tree is faithful enough to check whether one feature dominates, as in the paper's Table VIII."
        )
    run_count = sum(entry.runs for entry in concentrations)
    collapsed_count = sum(entry.collapsed_runs for entry in concentrations)
    if collapsed := [entry for entry in concentrations if 2 * entry.collapsed_runs > entry.runs]:
        outcome = "recurs for " + " and ".join(f"{entry.model} on {entry.dataset}" for entry in collapsed)
    else:
        outcome = "recurs only in some runs" if collapsed_count else "does not recur"
    return (
        f"In {collapsed_count} of {run_count} runs, one feature has {COLLAPSE_IMPORTANCE:.0%} or more of the surrogate "
        f"tree's importance. This collapse from the paper's Table VIII {outcome}."
    )
