"""Builders of small Measurements, for tests of the decision rules at their thresholds."""

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.evaluation.summary import build_summary
from dehusk.schema.base import Estimate, Rate
from dehusk.schema.summary import DecisionShares, InterventionEffect, Measurements

OFFERED = {Concept.CERTIFICATE: 4, Concept.API: 4, Concept.UNKNOWN: 1}


def build_estimate(value, margin=0.0):
    return Estimate(value=value, low=value - margin, high=value + margin)


def sum_verdicts(concepts, *verdicts):
    return sum(share for concept, share in concepts.items() if Concept(concept).verdict in verdicts)


def build_decisions(margin=0.05, **concepts):
    return DecisionShares(
        pairs=1000,
        flagged_rows=100,
        unflagged_rows=100,
        verdicts={verdict: build_estimate(sum_verdicts(concepts, verdict), margin) for verdict in Verdict},
        concepts={name: build_estimate(concepts[name], margin) for name in sorted(concepts, key=concepts.get)[::-1]},
        wrapper=build_estimate(sum_verdicts(concepts, Verdict.ARTIFACT, Verdict.LEAK), margin),
    )


def build_effect(lower_bound):
    changed = Rate(value=lower_bound + 0.05, low=lower_bound, high=lower_bound + 0.1, rows=100)
    return InterventionEffect(
        intervention="parts",
        change="signature",
        concept=Concept.CERTIFICATE,
        pairs=100,
        changed=changed,
        to_malicious=round(100 * changed.value),
        to_benign=0,
        mean_score_change=0.1,
        artifact_share=Estimate(value=changed.value, low=changed.low, high=changed.high),
    )


def build_measurements(surrogate_concepts=None, **fields):
    concepts = surrogate_concepts or {"metadata": 1.0}
    shares = {verdict: sum_verdicts(concepts, verdict) for verdict in Verdict}
    defaults = {
        "share": shares,
        "share_intervals": {verdict: build_estimate(share, 0.05) for verdict, share in shares.items()},
        "concepts": concepts,
        "offered": OFFERED,
        "fidelity": 1.0,
        "balanced_fidelity": 1.0,
    }
    return Measurements(**defaults | fields)


def summarise_measurements(surrogate_concepts=None, **fields):
    return build_summary(build_measurements(surrogate_concepts, **fields), [], {}, has_files=False)
