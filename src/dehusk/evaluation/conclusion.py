"""The decision rules: from Measurements to a Conclusion with a reason code. `messages` formats the sentences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.schema.base import Estimate
from dehusk.schema.findings import Finding
from dehusk.schema.summary import (
    PACKED_PAIRS,
    ConclusionValue,
    DecisionShares,
    EvidenceKind,
    InterventionEffect,
    Measurements,
    PermutationScores,
)

MIN_BALANCED_ACCURACY = 0.55  # the lower confidence bound must exceed this
MAJORITY = 0.5
MIN_CHANGED_FRACTION = 0.1  # of predictions, for an intervention to decide where there are no decision shares
MIN_LEAK_SHARE = 0.25
MIN_BALANCED_FIDELITY = 0.75  # 0.5 is a constant tree
NEAR_EXACT_FIDELITY = 0.99
MIN_SURROGATE_TEST_ROWS = 30
EQUIVALENT_CORRELATION = 0.95  # from here on, a tree's choice between two columns is arbitrary
STALE_MARGIN = 0.1  # replaces an interval that could not be recomputed
OPPOSED_VERDICTS = (Verdict.ARTIFACT, Verdict.BEHAVIOUR)

type WeightedFindings = Sequence[tuple[Finding, float]]


class Reason(Enum):
    """The rule that gave a conclusion."""

    UNSUPPORTED = auto()
    CONSTANT_PREDICTIONS = auto()
    LOW_FIDELITY = auto()
    LEAK = auto()
    MAJORITY = auto()
    INTERVENTION = auto()
    NO_BEHAVIOUR_COLUMNS = auto()
    UNKNOWN_COLUMNS = auto()
    MIXED = auto()
    INCONCLUSIVE = auto()


class InconclusiveReason(Enum):
    """Why the leading verdict is not accepted."""

    INTERVENTION_DISAGREES = auto()
    FEW_SURROGATE_TEST_ROWS = auto()
    SURROGATE_CONTRADICTED = auto()
    SCORE_FOLLOWS_OTHER_VERDICT = auto()
    SCORE_UNEXPLAINED = auto()
    ABSENCE_MAY_BE_PACKING = auto()


class AccuracyProblem(Enum):
    """The likely cause of a balanced accuracy that is not significantly above chance."""

    INVERTED = auto()
    FEW_ROWS = auto()
    WRONG_INPUT = auto()
    UNINFORMATIVE_COLUMNS = auto()


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict | None  # None is undecided
    reason: Reason
    evidence: EvidenceKind
    leading_concept: Concept | None = None
    inconclusive_reason: InconclusiveReason | None = None
    ambiguous_share: float = 0.0  # of the surrogates' importance, on columns equivalent to one of the opposite verdict

    @property
    def value(self) -> ConclusionValue:
        values: dict[Verdict | None, ConclusionValue] = {
            Verdict.ARTIFACT: "artifact",
            Verdict.BEHAVIOUR: "behaviour",
            Verdict.LEAK: "leak",
        }
        return values.get(self.verdict, "undecided")


def decide_conclusion(
    measurements: Measurements, findings: WeightedFindings, surrogate_test_rows: int | None
) -> Conclusion:
    """Decide from the decision shares or, without them, from file interventions and then the surrogates.

    `findings` are weighted by contribution if there are decision shares, and otherwise by importance in the
    surrogates. `surrogate_test_rows` is the largest number of rows on which a surrogate's fidelity was measured.
    """
    if measurements.unsupported:
        permutations = get_current_reliance(measurements)
        concepts = permutations.near_threshold if permutations else {}
        if concepts and measurements.fidelity is None and measurements.balanced_accuracy is None:
            return Conclusion(None, Reason.CONSTANT_PREDICTIONS, "none", next(iter(concepts)))
        return Conclusion(None, Reason.UNSUPPORTED, "none")
    decisions, effect = get_current_decisions(measurements), find_strongest_effect(measurements)
    conclusion = (
        _decide_from_shares(decisions, measurements) if decisions else _decide_from_surrogates(measurements, findings)
    )
    if conclusion.reason is Reason.LEAK:
        return conclusion
    if effect and _is_effect_decisive(effect, conclusion, decisions):
        evidence: EvidenceKind = "twins" if effect.intervention == PACKED_PAIRS else "intervention"
        return Conclusion(Verdict.ARTIFACT, Reason.INTERVENTION, evidence, effect.concept)
    if conclusion.reason is Reason.LOW_FIDELITY:
        return conclusion
    if reason := _find_inconclusive_reason(measurements, conclusion, findings, surrogate_test_rows):
        return replace(conclusion, verdict=None, reason=Reason.INCONCLUSIVE, inconclusive_reason=reason)
    if not measurements.structures and all(concept.verdict is Verdict.ARTIFACT for concept in measurements.offered):
        evidence = conclusion.evidence if conclusion.verdict else "columns"
        return replace(conclusion, verdict=Verdict.ARTIFACT, reason=Reason.NO_BEHAVIOUR_COLUMNS, evidence=evidence)
    return conclusion


def find_strongest_effect(measurements: Measurements) -> InterventionEffect | None:
    """Return the file intervention that accounts for the most decisions through artifacts, by its lower bound."""
    effects = () if "interventions" in measurements.stale else measurements.interventions
    return max(effects, key=lambda effect: effect.artifact_share.low, default=None)


def find_accuracy_problem(accuracy: Estimate, is_supplied: bool) -> AccuracyProblem | None:
    """Return None if the balanced `accuracy` is significantly above MIN_BALANCED_ACCURACY."""
    if accuracy.low > MIN_BALANCED_ACCURACY:
        return None
    if accuracy.high < 1 - MIN_BALANCED_ACCURACY:
        return AccuracyProblem.INVERTED
    if accuracy.value > 0.7:
        return AccuracyProblem.FEW_ROWS
    return AccuracyProblem.WRONG_INPUT if is_supplied else AccuracyProblem.UNINFORMATIVE_COLUMNS


def is_surrogate_misleading(decisions: DecisionShares | None, shares: Mapping[Verdict, float]) -> bool:
    """Return whether the surrogates' `shares` and the model's `decisions` rank different verdicts first."""
    if decisions is None or not any(shares.values()):
        return False
    model_verdict = max(Verdict, key=lambda verdict: decisions.verdicts[verdict].value)
    return max(shares, key=shares.__getitem__) is not model_verdict


def get_current_decisions(measurements: Measurements) -> DecisionShares | None:
    """Return the decision shares, unless overrides have moved a contributing column to another verdict."""
    is_stale = "decisions" in measurements.stale and not measurements.structures  # occlusion uses no column
    return None if is_stale else measurements.decisions


def get_verdict_shares(measurements: Measurements) -> Mapping[Verdict, float]:
    """Return the decision shares by verdict or, without them, the surrogates' shares."""
    if decisions := get_current_decisions(measurements):
        return {verdict: share.value for verdict, share in decisions.verdicts.items()}
    return measurements.share


def find_leading_concept(decisions: DecisionShares) -> Concept | None:
    """Return the concept with the largest share, or None if its interval overlaps that of the second largest."""
    (concept, share), *others = decisions.concepts.items()
    return None if others and share.low <= others[0][1].high else concept


def has_behaviour_columns(measurements: Measurements) -> bool:
    return any(concept.verdict is Verdict.BEHAVIOUR for concept in measurements.offered)


def get_current_reliance(measurements: Measurements) -> PermutationScores | None:
    """Return the permutation scores, unless overrides have made them stale."""
    return None if "swaps" in measurements.stale else measurements.swaps


def is_faithful(measurements: Measurements) -> bool:
    return measurements.balanced_fidelity is not None and measurements.balanced_fidelity >= MIN_BALANCED_FIDELITY


def get_share_estimate(measurements: Measurements, verdict: Verdict) -> Estimate:
    """Return the surrogates' share of `verdict`, within STALE_MARGIN if its interval is absent or stale."""
    if measurements.share_intervals and "share_intervals" not in measurements.stale:
        return measurements.share_intervals[verdict]
    share = measurements.share[verdict]
    return Estimate(value=share, low=max(0, share - STALE_MARGIN), high=min(1, share + STALE_MARGIN))


def rank_opposed_verdicts(measurements: Measurements) -> tuple[Verdict, Verdict]:
    """Return artifact and behaviour, the one with the larger share first."""
    shares = get_verdict_shares(measurements)
    first, second = sorted(OPPOSED_VERDICTS, key=lambda verdict: -shares[verdict])
    return first, second


def _decide_from_shares(decisions: DecisionShares, measurements: Measurements) -> Conclusion:
    verdict: Verdict | None = Verdict.LEAK
    if decisions.verdicts[Verdict.LEAK].low < MIN_LEAK_SHARE:
        # A majority holds whatever the unknown columns are.
        verdict = next((verdict for verdict in OPPOSED_VERDICTS if decisions.verdicts[verdict].low > MAJORITY), None)
    concept = None if "decisions.concepts" in measurements.stale else find_leading_concept(decisions)
    if verdict is Verdict.LEAK:
        concept = Concept.LEAK
    elif concept and verdict not in (None, concept.verdict):
        concept = None
    return Conclusion(verdict, _select_reason(verdict, get_verdict_shares(measurements)), "decisions", concept)


def _is_effect_decisive(effect: InterventionEffect, conclusion: Conclusion, decisions: DecisionShares | None) -> bool:
    """Beside decision shares, an intervention decides only what unknown columns have left open."""
    if decisions is None:
        return effect.artifact_share.low >= MIN_CHANGED_FRACTION
    is_open = conclusion.verdict is None and decisions.verdicts[Verdict.BEHAVIOUR].high < MAJORITY
    return is_open and effect.artifact_share.low > MAJORITY


def _decide_from_surrogates(measurements: Measurements, findings: WeightedFindings) -> Conclusion:
    if not is_faithful(measurements):
        return Conclusion(None, Reason.LOW_FIDELITY, "surrogate")
    verdict = Verdict.LEAK if get_share_estimate(measurements, Verdict.LEAK).low >= MIN_LEAK_SHARE else None
    ambiguous_shares = {candidate: _sum_ambiguous_importance(findings, candidate) for candidate in OPPOSED_VERDICTS}
    for candidate, ambiguous_share in ambiguous_shares.items():
        if verdict is None and get_share_estimate(measurements, candidate).low - ambiguous_share > MAJORITY:
            verdict = candidate
    return Conclusion(
        verdict=verdict,
        reason=_select_reason(verdict, measurements.share),
        evidence="surrogate",
        leading_concept=next(concept for concept in measurements.concepts if verdict in (None, concept.verdict)),
        ambiguous_share=sum(ambiguous_shares.values()),
    )


def _select_reason(verdict: Verdict | None, shares: Mapping[Verdict, float]) -> Reason:
    if verdict is not None:
        return Reason.LEAK if verdict is Verdict.LEAK else Reason.MAJORITY
    is_unknown_large = shares[Verdict.UNKNOWN] >= min(shares[Verdict.ARTIFACT], shares[Verdict.BEHAVIOUR])
    return Reason.UNKNOWN_COLUMNS if is_unknown_large else Reason.MIXED


def _sum_ambiguous_importance(findings: WeightedFindings, verdict: Verdict) -> float:
    return sum(
        importance
        for finding, importance in findings
        if finding.verdict is verdict
        and any(
            abs(proxy.likeness) >= EQUIVALENT_CORRELATION and proxy.concept.verdict not in (verdict, Verdict.UNKNOWN)
            for proxy in finding.stand_ins
        )
    )


def _find_inconclusive_reason(
    measurements: Measurements, conclusion: Conclusion, findings: WeightedFindings, surrogate_test_rows: int | None
) -> InconclusiveReason | None:
    leading, other = rank_opposed_verdicts(measurements)
    if conclusion.evidence == "surrogate" and (
        weakness := _find_surrogate_weakness(measurements, surrogate_test_rows, leading, other)
    ):
        return weakness
    effect = find_strongest_effect(measurements)
    if conclusion.verdict is Verdict.BEHAVIOUR and effect and effect.artifact_share.low > MAJORITY:
        return InconclusiveReason.INTERVENTION_DISAGREES
    if leading is Verdict.BEHAVIOUR and _is_absence_unverified(findings):
        return InconclusiveReason.ABSENCE_MAY_BE_PACKING
    return None


def _find_surrogate_weakness(
    measurements: Measurements, test_rows: int | None, leading: Verdict, other: Verdict
) -> InconclusiveReason | None:
    if test_rows is not None and test_rows < MIN_SURROGATE_TEST_ROWS:
        return InconclusiveReason.FEW_SURROGATE_TEST_ROWS
    if measurements.trees_misled:
        return InconclusiveReason.SURROGATE_CONTRADICTED
    if (accuracies := measurements.within_class) is None:
        return None
    leading_accuracy, other_accuracy = accuracies.get(leading), accuracies.get(other)
    if leading_accuracy and other_accuracy and other_accuracy.low > max(leading_accuracy.high, MIN_BALANCED_ACCURACY):
        return InconclusiveReason.SCORE_FOLLOWS_OTHER_VERDICT
    is_exact = (measurements.balanced_fidelity or 0) >= NEAR_EXACT_FIDELITY
    if is_exact or (leading_accuracy and leading_accuracy.low > MIN_BALANCED_ACCURACY):
        return None
    return InconclusiveReason.SCORE_UNEXPLAINED


def _is_absence_unverified(findings: WeightedFindings) -> bool:
    """Packing hides imports, code and strings, so a model that flags their absence may be a packing detector."""
    total = unverified = 0.0
    for finding, weight in findings:
        if finding.verdict is Verdict.BEHAVIOUR and (profile := finding.profile):
            total += weight
            flags_absence = finding.concept is not Concept.DYNAMIC and profile.direction == "benign"
            if flags_absence and all(association is None for association in profile.packing_tie.values()):
                unverified += weight
    return unverified > total / 2
