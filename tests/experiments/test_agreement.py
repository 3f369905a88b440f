import itertools

import numpy as np
import pytest

from dehusk.core.taxonomy import Concept
from dehusk.evaluation.importance import compute_concept_importance, compute_importance_overlap, index_findings
from dehusk.experiments.agreement import GRANULARITIES, RunSet, compute_agreement
from dehusk.schema.base import Estimate
from dehusk.schema.findings import Finding
from dehusk.schema.runs import Run, RunFeature
from dehusk.schema.summary import DecisionShares

CONCEPTS = {"cert1": "certificate", "cert2": "certificate", "call": "api", "size": "metadata", "other": "unknown"}
FINDINGS = index_findings(
    Finding.model_construct(
        dataset="data",
        feature=name,
        concept=Concept(concept),
        concept_shares={Concept(concept): 1.0},
        group="cert1" if concept == "certificate" else name,
        stand_in_count=int(concept == "certificate"),
    )
    for name, concept in CONCEPTS.items()
)
COLUMN_COUNTS = {Concept.CERTIFICATE: 2, Concept.API: 1, Concept.METADATA: 1, Concept.UNKNOWN: 1}


def make_run_set(importances, column_counts):
    features = [RunFeature(name=name, importance=share, counts={}) for name, share in importances.items()]
    concepts = compute_concept_importance(Run.model_construct(dataset="data", features=features), FINDINGS)
    return RunSet([Run.model_construct(dataset="data", features=features, concepts=concepts)], column_counts)


def compare_importances(first, second, granularity, column_counts=(COLUMN_COUNTS, COLUMN_COUNTS)):
    pair = make_run_set(first, column_counts[0]), make_run_set(second, column_counts[1])
    return compute_agreement([pair], granularity, FINDINGS, np.random.default_rng(0), names=("a", "b"), within="data")


def test_agreement_matches_proxies_by_group_and_excludes_unknowns_by_concept():
    first, second = {"cert1": 0.7, "other": 0.3}, {"cert2": 0.7, "other": 0.3}
    results = [compare_importances(first, second, granularity) for granularity in GRANULARITIES]
    assert [result.agreement.value for result in results] == pytest.approx([0.3, 1, 0.7])
    assert results[2].at_most == 1


def test_chance_agreement_equals_mean_over_all_assignments():
    first, second = {"cert1": 0.8, "call": 0.2}, {"size": 0.6, "other": 0.4}
    assignments = (dict(zip(names, second.values(), strict=True)) for names in itertools.permutations(CONCEPTS, 2))
    expected = np.mean([compute_importance_overlap(first, assignment) for assignment in assignments])
    assert compare_importances(first, second, "column").chance == pytest.approx(expected, abs=0.03)


def test_chance_agreement_by_concept_ignores_unknown_columns():
    column_counts = {Concept.METADATA: 50, Concept.UNKNOWN: 5000}
    assert compare_importances({"size": 1}, {"size": 1}, "concept", (column_counts, column_counts)).chance == 1


def test_upper_bound_includes_concepts_absent_from_one_table():
    assert compare_importances({"cert1": 1}, {"call": 1}, "concept").at_most == 0
    assert compare_importances({"cert1": 1}, {"call": 1}, "concept", (COLUMN_COUNTS, {Concept.API: 9})).at_most == 1


def test_concept_agreement_uses_decision_shares_over_trees():
    def add_decisions(**shares):
        concepts = {name: Estimate(value=share, low=share - 0.02, high=share + 0.02) for name, share in shares.items()}
        decisions = DecisionShares.model_construct(concepts={Concept(name): share for name, share in concepts.items()})
        return make_run_set({"cert1": 1}, COLUMN_COUNTS)._replace(decisions=decisions)

    pair = add_decisions(certificate=0.9, api=0.1), add_decisions(certificate=0.2, api=0.7, unknown=0.1)
    result = compute_agreement([pair], "concept", FINDINGS, np.random.default_rng(0), names=("a", "b"), within="data")
    assert (result.basis, result.agreement.value) == ("model", pytest.approx(0.3))
    assert 0.25 < result.agreement.low < result.agreement.high < 0.35
    assert result.at_most == pytest.approx(result.agreement.high + 0.1)
