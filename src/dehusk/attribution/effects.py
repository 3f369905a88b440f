"""The effect of one file intervention: how many predictions it changes, in which direction and through what."""

from typing import NamedTuple

import numpy as np

from dehusk.attribution.contributions import compute_contributions
from dehusk.attribution.decision_shares import RowPairs, build_hierarchy, compute_decision_credits
from dehusk.attribution.intervention import InterventionInput, ScoredPairs
from dehusk.core.arrays import Array
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import CONCEPTS, Concept, Verdict
from dehusk.schema.base import Estimate, Rate
from dehusk.schema.summary import InterventionEffect
from dehusk.stats.intervals import estimate_rate

WALK_COUNT = 300  # of changed pairs for each model; a pair is repeated, in other orders, if there are fewer
CONTRIBUTION_PAIR_COUNT = 64
MAX_FEATURES = 5
MIN_SHOWN_SHARE = 0.005
WRAPPER_CONCEPT_MASK = np.array([concept.verdict in (Verdict.ARTIFACT, Verdict.LEAK) for concept in CONCEPTS])
BEHAVIOUR_CONCEPT_MASK = np.array([concept.verdict is Verdict.BEHAVIOUR for concept in CONCEPTS])


class _Causes(NamedTuple):
    """Why the changed predictions changed."""

    concepts: dict[Concept, float]
    features: dict[str, float]
    artifact_fraction: float
    hides_behaviour: bool


def compute_effect(intervention: str, change: str, pairs: ScoredPairs, inputs: InterventionInput) -> InterventionEffect:
    """Count the predictions that differ within `pairs`. With several models, the counts are means over them."""
    flagged_before = pairs.original_scores >= pairs.thresholds[:, None]
    flagged_after = pairs.modified_scores >= pairs.thresholds[:, None]
    changed = estimate_rate((flagged_before != flagged_after).mean(axis=0), pairs.group_ids)
    causes = _find_causes(pairs, flagged_before, flagged_after, inputs)
    # A change that applies to few rows explains few decisions, however many of those rows it affects.
    flagged_fraction = float((inputs.scores >= inputs.thresholds[:, None]).mean())
    minority_fraction = max(min(flagged_fraction, 1 - flagged_fraction), 1e-9)
    scale = causes.artifact_fraction * min(1.0, pairs.prevalence / minority_fraction)
    return InterventionEffect(
        intervention=intervention,
        change=change,
        concept=pairs.concept,
        pairs=len(pairs.group_ids),
        changed=changed,
        to_malicious=round((flagged_after > flagged_before).sum(axis=1).mean()),
        to_benign=round((flagged_after < flagged_before).sum(axis=1).mean()),
        mean_score_change=(pairs.modified_scores - pairs.original_scores).mean(),
        to_malicious_rate=_estimate_conditional_rate(flagged_after, ~flagged_before, pairs.group_ids),
        to_benign_rate=_estimate_conditional_rate(~flagged_after, flagged_before, pairs.group_ids),
        concepts=causes.concepts,
        features=causes.features,
        artifact_share=Estimate(value=changed.value * scale, low=changed.low * scale, high=changed.high * scale),
        hides_behaviour=causes.hides_behaviour,
    )


def _estimate_conditional_rate(outcome: Array, condition: Array, group_ids: Array) -> Rate | None:
    """Return the rate of `outcome` where `condition` holds, both (models, pairs); None if it never holds."""
    counts = condition.sum(axis=0)
    if not counts.any():
        return None
    return estimate_rate((outcome & condition).sum(axis=0)[counts > 0] / counts[counts > 0], group_ids[counts > 0])


def _find_causes(pairs: ScoredPairs, flagged_before: Array, flagged_after: Array, inputs: InterventionInput) -> _Causes:
    is_changed = flagged_before != flagged_after
    if not is_changed.any():
        return _Causes({}, {}, 1.0, False)
    if pairs.table_rows is None:  # an edit alters its own concept and nothing else
        return _Causes({pairs.concept: 1.0}, {}, 1.0, False)
    if inputs.evidence is None or not inputs.detectors or not inputs.detectors[0].can_rescore:
        if pairs.concept is not Concept.PACKING:
            return _Causes({}, {}, 1.0, False)
        # Packing also hides behaviour, so a flag that it removes is no evidence of reliance on an artifact.
        return _Causes({}, {}, float(flagged_after[is_changed].mean()), False)

    table, evidence, (originals, copies) = inputs.dataset.table, inputs.evidence, pairs.table_rows
    rng = create_rng(inputs.seed, "intervention causes")
    credit_sums = np.zeros((2, len(CONCEPTS)))  # by direction: to benign, to malicious
    contribution_sums = np.zeros(len(table.columns))
    for index, detector in enumerate(inputs.detectors):
        if not len(changed_pairs := np.flatnonzero(is_changed[index])):
            continue
        walked = np.resize(rng.permutation(changed_pairs), WALK_COUNT)
        is_newly_flagged = flagged_after[index, walked]
        rows = RowPairs(
            flagged=np.where(is_newly_flagged, copies[walked], originals[walked]),
            unflagged=np.where(is_newly_flagged, originals[walked], copies[walked]),
        )
        credits = compute_decision_credits(
            detector,
            table,
            rows,
            evidence.concepts,
            evidence.classify_pairs(rows.flagged, rows.unflagged, rng, detector.used_columns),
            rng,
        ).credits
        np.add.at(credit_sums, is_newly_flagged.astype(np.int64), credits * (len(changed_pairs) / WALK_COUNT))
        sample = slice(min(len(changed_pairs), CONTRIBUTION_PAIR_COUNT))
        hierarchy = build_hierarchy(detector, evidence.concepts)
        contributions = compute_contributions(
            detector, table, rows.flagged[sample], rows.unflagged[sample], hierarchy, inputs.seed
        )
        if (total_gap := contributions.gaps.sum()) > 0:
            column_sums = np.asarray(contributions.values.sum(axis=0)).ravel()
            contribution_sums[detector.columns] += column_sums / total_gap * len(changed_pairs)
    if credit_sums.sum() <= 0:  # a noisy model did not reproduce the changes
        return _Causes({}, {}, 0.0, False)
    shares = credit_sums.sum(axis=0) / credit_sums.sum()
    feature_shares = contribution_sums / is_changed[: len(inputs.detectors)].sum()
    return _Causes(
        concepts={
            CONCEPTS[index]: float(shares[index])
            for index in np.argsort(-shares, kind="stable")
            if abs(shares[index]) >= MIN_SHOWN_SHARE
        },
        features={
            table.columns[column].name: float(feature_shares[column])
            for column in np.argsort(-feature_shares, kind="stable")[:MAX_FEATURES]
            if feature_shares[column] >= MIN_SHOWN_SHARE
        },
        artifact_fraction=float(np.clip(shares[WRAPPER_CONCEPT_MASK].sum(), 0, 1)),
        hides_behaviour=bool(credit_sums[0, BEHAVIOUR_CONCEPT_MASK].sum() > credit_sums[0].sum() / 2),
    )
