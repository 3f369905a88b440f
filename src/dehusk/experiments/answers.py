"""Answer the research questions from a study's cells, and summarise the study. Both need only a stored result."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.core.text import format_count
from dehusk.evaluation.conclusion import get_current_decisions, get_verdict_shares
from dehusk.evaluation.importance import FindingIndex, average_importances, compute_share_by_count, sum_by_verdict
from dehusk.experiments.cells import (
    NO_BEHAVIOUR_REASON,
    find_exclusion_reason,
    find_most_common_reason,
    find_unmeasured_reason,
    format_range,
    group_cells,
)
from dehusk.experiments.consistency import ImportanceComparator, answer_dataset_consistency, answer_model_consistency
from dehusk.experiments.paper import compare_with_paper
from dehusk.schema.base import Estimate
from dehusk.schema.runs import Run
from dehusk.schema.study import ResearchAnswer, Study, StudyCell
from dehusk.schema.summary import DecisionShares, Summary

RelianceAnswer = Literal["artifact", "behaviour", "leak", "mixed", "cannot tell"]
RELIANCE_QUESTION = "Does the classifier learn what a program does, or artifacts of its wrapper?"
HEADLINES = {
    "artifact": "The models decide mainly on the wrapper",
    "behaviour": "The models decide mainly on what a program does",
    "leak": "The models rely on a leak",
    "mixed": "Neither the wrapper nor behaviour leads throughout",
    "cannot tell": "The study cannot tell whether the models prefer the wrapper or behaviour",
}
NO_BEHAVIOUR_HEADLINE = (
    "The data have no recognised behavioural columns, so the models have only the wrapper to decide on. "
    "The study cannot tell which they would prefer."
)
CONCLUSION_PHRASES = {
    "artifact": "decides on the wrapper",
    "behaviour": "decides on behaviour",
    "leak": "relies on a leak",
    "undecided": "uses both the wrapper and behaviour",
}
EVIDENCE_BY_STRENGTH = ("columns", "surrogate", "swaps", "intervention", "twins", "decisions")  # the weakest first
PER_CELL_FIELDS = ("share_intervals", "swaps", "balanced_accuracy", "robustness", "stability")  # of Summary


def answer_questions(study: Study, runs: Sequence[Run], findings: FindingIndex, seed: int, *, paper: bool) -> Study:
    """Return `study` with the answers that follow from its cells. `runs` must have been classified with `findings`."""
    cells = tuple(cell.replace_fields(doubt=find_exclusion_reason(cell.summary)) for cell in study.cells)
    comparator = ImportanceComparator(cells, runs, findings, seed)
    model_comparisons = comparator.compare_models()
    dataset_comparisons = comparator.compare_datasets(study.alike_datasets)
    concentrations = comparator.measure_concentration()
    return Study(
        cells=cells,
        answers=(
            answer_reliance(cells)[0],
            answer_model_consistency(model_comparisons),
            answer_dataset_consistency(dataset_comparisons, concentrations),
        ),
        between_models=tuple(agreement for pair in model_comparisons for agreement in pair.agreements),
        between_datasets=tuple(agreement for pair in dataset_comparisons for agreement in pair.agreements),
        concentration=concentrations,
        alike_datasets=study.alike_datasets,
        paper_figures=compare_with_paper(cells, runs, findings) if paper else (),
        notes=study.notes,
    )


def answer_reliance(cells: Sequence[StudyCell]) -> tuple[ResearchAnswer, str]:
    """Return the answer to RQ1 and its headline. Each (dataset, model) pair has one vote."""
    cell_groups = group_cells(cells)
    votes = [_compute_vote(group) for group in cell_groups.values()]
    decided = [vote for vote in votes if vote != "cannot tell"]
    answer: RelianceAnswer
    if 2 * len(decided) < len(votes):
        answer, reason = "cannot tell", find_most_common_reason(cell.doubt for cell in cells)
        headline = NO_BEHAVIOUR_HEADLINE if reason == NO_BEHAVIOUR_REASON else f"{HEADLINES[answer]}: {reason}."
    else:
        answer, reason = decided[0] if len(set(decided)) == 1 else "mixed", None
        headline = HEADLINES[answer] + (
            ", in the mixes with enough evidence." if any(cell.doubt for cell in cells) else "."
        )
    has_several_datasets = len({cell.dataset for cell in cells}) > 1
    details = [
        _describe_cells(f"{model} on {dataset}" if has_several_datasets else model, group, reason)
        for (dataset, model), group in cell_groups.items()
    ]
    sentence = " ".join([headline, *details])
    fields = {"question": "RQ1", "asks": RELIANCE_QUESTION, "answer": answer, "sentence": sentence, "details": details}
    return ResearchAnswer.model_validate(fields), headline


def _compute_vote(cells: Sequence[StudyCell]) -> RelianceAnswer:
    """Return the verdict that leads in most of `cells`, provided that no other verdict leads in any."""
    conclusions = Counter(cell.summary.conclusion for cell in cells if not cell.doubt)
    if 2 * conclusions.total() <= len(cells):
        return "cannot tell"
    conclusion, count = conclusions.most_common(1)[0]
    is_only_verdict = len(conclusions.keys() - {"undecided"}) == 1
    return conclusion if conclusion != "undecided" and is_only_verdict and 2 * count > len(cells) else "mixed"


def _describe_cells(subject: str, cells: Sequence[StudyCell], headline_reason: str | None) -> str:
    """Describe the cells of one model on one dataset, without repeating the exclusion reason `headline_reason`."""
    counts = Counter(CONCLUSION_PHRASES[cell.summary.conclusion] for cell in cells if not cell.doubt)
    total = "1 mix" if len(cells) == 1 else f"{len(cells)} mixes"
    clauses = [f"{phrase} in {count} of {total}" for phrase, count in counts.most_common()]
    if reasons := [cell.doubt for cell in cells if cell.doubt]:
        reason = find_most_common_reason(reasons)
        clauses.append(f"gives no answer in {len(reasons)} of {total}" + f" ({reason})" * (reason != headline_reason))
    sentence = f"{subject} {', and '.join(clauses)}."
    # A measured cell has valid shares and a leading concept, even if it is excluded from RQ1.
    measured = [cell for cell in cells if not find_unmeasured_reason(cell.summary)]
    on_model = [cell.summary for cell in measured if get_current_decisions(cell.summary)]
    on_surrogates = [cell.summary for cell in measured if not get_current_decisions(cell.summary)]
    sentences = [sentence]
    for summaries, quantity in ((on_model, "the decisions"), (on_surrogates, "the surrogate trees' importance")):
        if summaries:
            shares = {
                verdict: format_range([max(0, get_verdict_shares(summary)[verdict]) for summary in summaries], ".0%")
                for verdict in (Verdict.ARTIFACT, Verdict.BEHAVIOUR)
            }
            sentences.append(
                f"Artifacts account for {shares[Verdict.ARTIFACT]} of {quantity}, and behaviour for "
                f"{shares[Verdict.BEHAVIOUR]}."
            )
    sentences += [_describe_sweep(list(sweep)) for _, sweep in itertools.groupby(measured, lambda cell: cell.attribute)]
    return " ".join(sentences)


def _describe_sweep(cells: Sequence[StudyCell]) -> str:
    """Describe how `summary.leading_concept` changes over the compositions of one attribute."""
    scope = "" if cells[0].attribute == "packed" else f" the sweep of {cells[0].attribute}"
    decided = [cell for cell in cells if cell.summary.leading_concept]
    if not decided:
        return f"No single concept leads{f' in{scope}' if scope else ''}."
    tied = [cell.composition for cell in cells if not cell.summary.leading_concept]
    stages = [
        (concept, next(stage_cells).composition)
        for concept, stage_cells in itertools.groupby(decided, lambda cell: cell.summary.leading_concept)
    ]
    if len(stages) > 1:
        first, *later = (f"{concept} (from {composition})" for concept, composition in stages)
        sentence = f"The leading concept moves from {first} to {', then '.join(later)}"
    elif tied:
        sentence = f"The leading concept is {stages[0][0]} at {', '.join(cell.composition for cell in decided)}"
    else:
        sentence = f"The leading concept is {stages[0][0]}" + (f" throughout{scope}" if scope or len(cells) > 1 else "")
    return f"{sentence}. No single concept leads at {', '.join(tied)}." if tied else f"{sentence}."


def _pool_decisions(summaries: Sequence[Summary]) -> DecisionShares | None:
    """Average the cells' decision shares. Cells share rows and are not independent, so the bounds are averaged too."""
    shares = [summary.decisions for summary in summaries if summary.decisions and not summary.unsupported]
    if not shares:
        return None

    def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
        value, low, high = np.mean([(estimate.value, estimate.low, estimate.high) for estimate in estimates], axis=0)
        return Estimate(value=value, low=low, high=high)

    concepts = {concept: average_estimates([cell.concepts[concept] for cell in shares]) for concept in Concept}
    return DecisionShares(
        pairs=sum(cell.pairs for cell in shares),
        flagged_rows=max(cell.flagged_rows for cell in shares),
        unflagged_rows=max(cell.unflagged_rows for cell in shares),
        verdicts={verdict: average_estimates([cell.verdicts[verdict] for cell in shares]) for verdict in Verdict},
        concepts=dict(sorted(concepts.items(), key=lambda item: -item[1].value)),
        wrapper=average_estimates([cell.wrapper for cell in shares]),
    )


def summarise_study(study: Study, runs: Sequence[Run], findings: FindingIndex, alerts: Sequence[str]) -> Summary:
    """Return the summary of all cells, with equal weight for every run. Its conclusion is the answer to RQ1."""
    summaries = [cell.summary for cell in study.cells]
    included = [cell.summary for cell in study.cells if not cell.doubt]
    answer, headline = answer_reliance(study.cells)
    conclusion = answer.answer if answer.answer in ("artifact", "behaviour", "leak") else "undecided"
    supporting = [summary for summary in included if summary.conclusion == conclusion != "undecided"]
    model_based_count = sum(summary.basis == "model" for summary in supporting)
    evidence_kinds = {summary.evidence for summary in supporting}
    weakest_evidence = next((kind for kind in EVIDENCE_BY_STRENGTH if kind in evidence_kinds), "none")
    certainty = (
        f"The study tested {format_count(len(summaries), 'combination')} of a model and a training mix, "
        f"and {len(included)} gave enough evidence for an answer."
    )
    if supporting:
        certainty += f" This conclusion holds in {len(supporting)} of them."
    if surrogate_count := len(supporting) - model_based_count:
        certainty += f" In {surrogate_count}, it rests on surrogate trees and was not measured on the model itself."
    leading_concepts = Counter(summary.leading_concept for summary in supporting)
    concept, cell_count = leading_concepts.most_common(1)[0] if supporting else (None, 0)
    decisions = _pool_decisions(summaries)
    methods = {summary.contribution_method for summary in summaries}
    concepts = average_importances([run.concepts for run in runs])
    reliances = [summary.reliance for summary in summaries if summary.reliance]
    fidelities = [
        (summary.fidelity, summary.balanced_fidelity) for summary in summaries if summary.fidelity is not None
    ]
    fidelity, balanced_fidelity = np.mean(np.array(fidelities), axis=0) if fidelities else (None, None)
    column_counts = {cell.dataset: cell.summary.offered for cell in study.cells}
    undefined = dict.fromkeys(PER_CELL_FIELDS, "It differs by model and mix: see study.cells.")
    if not decisions:
        undefined["decisions"] = "No model's decision shares could be measured."
    if not reliances:
        undefined["reliance"] = "No model's reliance could be measured."
    return Summary.model_validate(
        {
            "decisions": decisions,
            "contribution_method": next((method for method in ("sampled", "exact") if method in methods), None),
            "share": sum_by_verdict(concepts),
            "concepts": concepts,
            "share_by_count": compute_share_by_count(runs, findings),
            "reliance": average_importances(reliances) or None,
            "conclusion": conclusion,
            "basis": "model" if supporting and model_based_count == len(supporting) else "surrogate",
            "evidence": weakest_evidence,
            "leading_concept": concept if 2 * cell_count > len(supporting) else None,
            "sentence": headline,
            "certainty": certainty,
            "advice": _select_common_advice(summaries),
            "unsupported": summaries[0].unsupported if all(summary.unsupported for summary in summaries) else None,
            "offered": sum(map(Counter, column_counts.values()), Counter()),
            "fidelity": fidelity,
            "balanced_fidelity": balanced_fidelity,
            "alerts": tuple(alerts),
            "stale": tuple(dict.fromkeys(field for summary in summaries for field in summary.stale)),
            "undefined": undefined,
        }
    )


def _select_common_advice(summaries: Sequence[Summary]) -> list[str]:
    """Return the advice that occurs in at least half of `summaries`, the most frequent first."""
    counts = Counter(advice for summary in summaries for advice in summary.advice)
    return [advice for advice, count in counts.most_common() if 2 * count >= len(summaries)]
