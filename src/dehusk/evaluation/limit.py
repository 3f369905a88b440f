"""Check a result against the user's limits on artifact reliance and on the false-positive rate."""

import math
from collections.abc import Sequence

from dehusk.core.taxonomy import Verdict
from dehusk.evaluation.conclusion import MAJORITY, find_strongest_effect, get_current_decisions, is_faithful
from dehusk.evaluation.messages import format_effect
from dehusk.schema.base import Rate
from dehusk.schema.result import LimitCheck, LimitOutcome
from dehusk.schema.runs import Run
from dehusk.schema.summary import Summary
from dehusk.stats.intervals import Z_95

ROUNDING_TOLERANCE = 1e-9


def check_limit(summary: Summary, limit: float) -> LimitCheck:
    """Compare `limit` with the share of decisions that artifacts and leaks account for.

    The outcome is "exceeded" or "within" only if the whole 95% interval is on that side, with unknown columns counted
    against the outcome. It never contradicts `summary.conclusion`.
    """
    outcome, sentence = _decide_outcome(summary, limit)
    if outcome == "within" and limit <= MAJORITY and summary.conclusion == "artifact":
        outcome, sentence = "uncertain", f"The limit of {limit:g} cannot be confirmed. {summary.sentence}"
    return LimitCheck(limit=limit, outcome=outcome, sentence=sentence)


def check_false_positive_limit(rate: Rate | None, limit: float, *, is_valid: bool) -> LimitCheck:
    """Compare `limit` with the 95% interval of the false-positive `rate`, which is None without benign rows.

    `is_valid` is the result of `has_valid_error_rates`.
    """
    outcome: LimitOutcome = "uncertain"
    if rate is None:
        return LimitCheck(limit=limit, outcome=outcome, sentence="There are no benign rows to measure false positives.")
    measured = f"The model flags {rate.value:.2%} of {rate.rows:,} benign rows ({rate.low:.2%} to {rate.high:.2%})"
    if rate.low > limit:
        outcome, sentence = "exceeded", f"{measured}, above the limit of {limit:.2%}."
    elif not is_valid:
        sentence = f"{measured}, but the audit is not valid, so the limit of {limit:.2%} cannot be confirmed."
    elif rate.high <= limit:
        outcome, sentence = "within", f"{measured}, within the limit of {limit:.2%}."
    else:
        sentence = f"{measured}, which may be above or below the limit of {limit:.2%}."
        if rate.value == 0 < limit:
            sentence += f" Confirming it needs {math.ceil(Z_95**2 * (1 - limit) / limit):,} unrelated benign files."
    return LimitCheck(limit=limit, outcome=outcome, sentence=sentence)


def has_valid_error_rates(summary: Summary, runs: Sequence[Run]) -> bool:
    """Return whether the audit has a conclusion, or lacks one only because nearly all rows get one prediction."""
    return summary.unsupported in (None, runs[0].undefined.get("surrogate"))


def _decide_outcome(summary: Summary, limit: float) -> tuple[LimitOutcome, str]:
    if summary.unsupported:
        return "uncertain", "The limit cannot be checked, as no conclusion can be drawn."
    effect = find_strongest_effect(summary)
    if decisions := get_current_decisions(summary):
        low, high = decisions.wrapper.low, max(decisions.wrapper.high, 1 - decisions.verdicts[Verdict.BEHAVIOUR].low)
        subject, uncertainty = "The share of decisions from artifacts and leaks", "sampling error or unknown columns"
    elif summary.evidence == "columns":
        low, high, subject, uncertainty = 1, 1, "The share of artifacts among the model's columns", ""
    elif is_faithful(summary):
        share, fidelity = summary.share[Verdict.ARTIFACT] + summary.share[Verdict.LEAK], summary.fidelity or 0.0
        # Where the tree and the model disagree, the model may rely on anything.
        low, high = share * fidelity, (share + summary.share[Verdict.UNKNOWN]) * fidelity + 1 - fidelity
        if summary.objection:
            low = 0
        elif summary.conclusion == "behaviour":
            low = min(low, MAJORITY)
        subject, uncertainty = "The surrogates' share of artifacts and leaks", "unknown columns or the trees' errors"
    else:
        low, high, subject, uncertainty = 0, 1, "The share of artifacts and leaks", "the surrogates' low fidelity"
    low, high = min(max(low, 0), 1), min(max(high, 0), 1)
    if low > limit:
        return "exceeded", f"{subject} is at least {low:.2f}, above the limit of {limit:g}."
    if effect and effect.artifact_share.low > limit:
        return "exceeded", f"The limit of {limit:g} is exceeded: {format_effect(effect)}."
    if summary.objection and limit < 1:
        return "uncertain", f"The limit cannot be checked. {summary.objection}"
    if high > limit + ROUNDING_TOLERANCE:
        return "uncertain", f"{subject} is from {low:.2f} to {high:.2f}: {uncertainty} could put it above {limit:g}."
    return "within", f"{subject} is at most {high:.2f}, within the limit of {limit:g}."
