"""The sentences for each reason code of the decision rules."""

from collections.abc import Sequence

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.evaluation.conclusion import (
    MIN_BALANCED_ACCURACY,
    MIN_BALANCED_FIDELITY,
    MIN_CHANGED_FRACTION,
    MIN_SURROGATE_TEST_ROWS,
    AccuracyProblem,
    Conclusion,
    InconclusiveReason,
    Reason,
    find_strongest_effect,
    get_current_decisions,
    get_share_estimate,
    rank_opposed_verdicts,
)
from dehusk.schema.base import Estimate
from dehusk.schema.summary import (
    PACKED_PAIRS,
    STRUCTURE_ABLATION,
    WRAPPED_PAIRS,
    DecisionShares,
    InterventionEffect,
    Measurements,
)

CONCEPT_PHRASES = {
    Concept.CERTIFICATE: "the signing certificate",
    Concept.TOOLCHAIN: "the compiler's marks",
    Concept.PACKING: "packing",
    Concept.METADATA: "header fields",
    Concept.TEXT: "embedded text",
    Concept.LAYOUT: "byte layout",
    Concept.API: "the functions that it imports",
    Concept.CODE: "its own code",
    Concept.INDICATOR: "strings that name actions",
    Concept.DYNAMIC: "what it did in a sandbox",
    Concept.LEAK: "leaks",
    Concept.UNKNOWN: "columns of unknown meaning",
}
VERDICT_NOUNS = {Verdict.ARTIFACT: "artifacts", Verdict.BEHAVIOUR: "behaviour"}
NOT_CALLED = "The model was not called on modified rows: it cannot be, or too few rows have one of its predictions."
TOO_NOISY = "The model's scores differ so much between calls that its predictions do not repeat. Make it deterministic."
ACCURACY_HINTS = {
    AccuracyProblem.INVERTED: "It is mostly wrong, so suspect the input: the labels or scores may be inverted.",
    AccuracyProblem.FEW_ROWS: "More rows would narrow the interval.",
    AccuracyProblem.WRONG_INPUT: "Suspect the input: the wrong columns, order, scaling or threshold for this model.",
    AccuracyProblem.UNINFORMATIVE_COLUMNS: "The columns may say nothing about the label.",
}


def format_sentence(conclusion: Conclusion, measurements: Measurements) -> str:
    """Return the headline of a result."""
    concept = conclusion.leading_concept
    ending = f", above all on {CONCEPT_PHRASES[concept]}." if concept else "."
    match conclusion.reason:
        case Reason.UNSUPPORTED:
            return "No conclusion can be drawn about this model."
        case Reason.CONSTANT_PREDICTIONS:
            phrase = CONCEPT_PHRASES[concept or Concept.UNKNOWN]
            return (
                "These rows nearly all get one prediction, so they cannot show what the model decides on. Those "
                f"nearest the threshold differ from the rest mainly in {phrase}."
            )
        case Reason.LOW_FIDELITY:
            if "decisions" in measurements.stale:
                return "The overrides invalidate the decision shares. Audit again with --verdicts to measure them."
            return "No small tree imitates this model well enough to say what it decides on."
        case Reason.LEAK:
            return "The model relies on a leak: a column from the dataset's bookkeeping, or one that restates a label."
        case Reason.MAJORITY:
            subject = "On these benign files, the model" if _has_only_benign_rows(measurements) else "The model"
            if conclusion.verdict is not Verdict.ARTIFACT:
                return f"{subject} decides mainly on what a program does{ending}"
            return f"{subject} decides mainly on the wrapper{ending if concept else ', not on what a program does.'}"
        case Reason.INTERVENTION:
            return f"The model decides on the wrapper: {_format_strongest_effect(measurements)}."
        case Reason.NO_BEHAVIOUR_COLUMNS:
            opening = "The table offers no behavioural columns, so the model"
            if measurements.behaviour_unread:
                opening = "The model reads no column that counts as behaviour, so it"
            return f"{opening} can only decide on the wrapper{ending}"
        case Reason.UNKNOWN_COLUMNS if measurements.structures:
            return "The model relies on code and data bytes, which may be behaviour or only a compiler's idioms."
        case Reason.UNKNOWN_COLUMNS:
            return "Too much rests on columns of unknown meaning to say whether the model decides on the wrapper."
        case Reason.MIXED:
            return "The model uses both the wrapper and behaviour, and neither clearly leads."
        case Reason.INCONCLUSIVE:
            reason = format_inconclusive_reason(conclusion.inconclusive_reason, measurements)
            return f"It cannot be said what the model decides on. {reason}"


def format_certainty(conclusion: Conclusion, measurements: Measurements) -> str:
    """Return the evidence for `conclusion` and its confidence interval, in a sentence or two."""
    if measurements.unsupported:
        return measurements.unsupported
    if conclusion.reason is Reason.INTERVENTION and (effect := find_strongest_effect(measurements)):
        interval = format_interval(effect.changed)
        return f"Measured on the model with real files, each with and without the change (95% interval {interval})."
    if conclusion.reason is Reason.LOW_FIDELITY:
        if (fidelity := measurements.balanced_fidelity) is None:
            return "No tree could be grown."
        return f"The surrogate's balanced fidelity is {fidelity:.0%}; a conclusion needs {MIN_BALANCED_FIDELITY:.0%}."
    decisions = get_current_decisions(measurements)
    evidence = _format_decisions(decisions) if decisions else _format_surrogates(conclusion, measurements)
    if decisions and decisions.method != "occlusion":
        evidence += _format_artifact_columns(measurements)
    if _has_only_benign_rows(measurements):
        evidence += " No malicious files were tested, so this explains false positives only."
    return f"This follows from the columns alone. {evidence}" if conclusion.evidence == "columns" else evidence


def format_inconclusive_reason(reason: InconclusiveReason | None, measurements: Measurements) -> str | None:
    """Return the explanation of `reason`, or None if it is None."""
    leading, other = (VERDICT_NOUNS[verdict] for verdict in rank_opposed_verdicts(measurements))
    match reason:
        case None:
            return None
        case InconclusiveReason.INTERVENTION_DISAGREES:
            return (
                f"Behaviour separates the flagged rows from the others, but {_format_strongest_effect(measurements)}."
            )
        case InconclusiveReason.FEW_SURROGATE_TEST_ROWS:
            return (
                f"Fewer than {MIN_SURROGATE_TEST_ROWS} rows could test the surrogate trees, and the model itself was "
                "not measured."
            )
        case InconclusiveReason.SURROGATE_CONTRADICTED:
            return "Only the surrogate trees follow the latest verdicts, and the model itself has contradicted them."
        case InconclusiveReason.SCORE_FOLLOWS_OTHER_VERDICT:
            return f"The surrogate trees use {leading}, but among rows of one class the score follows {other}."
        case InconclusiveReason.SCORE_UNEXPLAINED:
            return (
                f"The trees use {leading}, but that does not explain the score among rows of one class. They may "
                "only track the label, while the model reads something else."
            )
        case InconclusiveReason.ABSENCE_MAY_BE_PACKING:
            return (
                "The model mostly flags the absence of imports, code or strings, which packing also causes. The data "
                "do not say which rows of each class are packed, so the two cannot be told apart: give --packed."
            )


def format_accuracy_problem(problem: AccuracyProblem, accuracy: Estimate) -> str:
    """Return why a model with the balanced `accuracy` gets no conclusion."""
    return (
        f"The model is not clearly better than chance: its balanced accuracy is {accuracy.value:.1%} "
        f"(95% interval {accuracy.low:.1%} to {accuracy.high:.1%}), "
        f"and a conclusion needs more than {MIN_BALANCED_ACCURACY:.0%}. {ACCURACY_HINTS[problem]}"
    )


def format_interval(estimate: Estimate) -> str:
    digits = int(f"{estimate.low:z.0%}" == f"{estimate.high:z.0%}")
    return f"{estimate.low:z.{digits}%} to {estimate.high:z.{digits}%}"


def format_effect(effect: InterventionEffect) -> str:
    """Return a clause that states what `effect` changes."""
    subject = {
        PACKED_PAIRS: "packing",
        WRAPPED_PAIRS: f"the wrapping tool {effect.change!r}",
        STRUCTURE_ABLATION: f"removing the {effect.change}",
    }.get(effect.intervention, effect.change)
    return (
        f"{subject} alone changes the prediction for {effect.changed.value:.0%} of {effect.pairs:,} files "
        f"({effect.to_malicious:,} to malicious, {effect.to_benign:,} to benign)"
    )


def format_intervention_alerts(effects: Sequence[InterventionEffect]) -> list[str]:
    """Return an alert for each wrapper that removes a significant share of the model's flags."""
    has_wrappers = any(effect.intervention == WRAPPED_PAIRS for effect in effects)
    alerts = []
    for effect in effects:
        rate = effect.to_benign_rate
        if effect.intervention != (WRAPPED_PAIRS if has_wrappers else PACKED_PAIRS) or not rate:
            continue
        if rate.low >= MIN_CHANGED_FRACTION and effect.concept is Concept.PACKING:
            opening = "Packing hides what the model reads" if effect.hides_behaviour else "Packing removes flags"
            wrapper = f" with {effect.change!r}" if has_wrappers else ""
            alerts.append(
                f"{opening}: {rate.value:.0%} of {rate.rows:,} flagged files ({format_interval(rate)}) are no longer "
                f"flagged once packed{wrapper}."
            )
    return alerts


def format_noise_alerts(noisy_fraction: float) -> list[str]:
    """Return an alert if the model's score differs between calls for `noisy_fraction` of the rows."""
    if not noisy_fraction:
        return []
    return [
        f"The model is not deterministic: its scores differ between two calls for {noisy_fraction:.0%} of rows. Random "
        "changes cancel out of the decision shares and widen their intervals; score reliance is not measured."
    ]


def _has_only_benign_rows(measurements: Measurements) -> bool:
    return bool(measurements.errors) and all(category.endswith("B") for category in measurements.errors)


def _format_artifact_columns(measurements: Measurements) -> str:
    """Return a sentence with the artifacts' share of the columns, or "" if it is stale, 0 or 1."""
    counts = measurements.offered
    artifact_count = sum(count for concept, count in counts.items() if concept.verdict is Verdict.ARTIFACT)
    if "offered" in measurements.stale or artifact_count in (0, sum(counts.values())):
        return ""
    return f" For comparison, {artifact_count / sum(counts.values()):.0%} of the input columns are artifacts."


def _format_strongest_effect(measurements: Measurements) -> str:
    effect = find_strongest_effect(measurements)
    assert effect is not None
    return format_effect(effect)


def _format_decisions(decisions: DecisionShares) -> str:
    shares = decisions.verdicts
    artifact, behaviour = shares[Verdict.ARTIFACT], shares[Verdict.BEHAVIOUR]
    if behaviour.value > artifact.value:
        subject, leading, other = "Behaviour accounts", behaviour, f"artifacts for {artifact.value:z.1%}"
    else:
        subject, leading = "Artifacts (wrapper features, such as packer, compiler and header fields) account", artifact
        other = f"behaviour for {behaviour.value:z.1%}"
    text = f"{subject} for {leading.value:z.1%} of the model's decisions ({format_interval(leading)}), {other}"
    for concept in (Concept.UNKNOWN, Concept.LEAK):
        if abs(value := shares[concept.verdict].value) >= 0.005:
            phrase = "unclassified code and data" if decisions.method == "occlusion" else CONCEPT_PHRASES[concept]
            text += f", {phrase} for {value:.1%}"
    if decisions.method == "occlusion":
        return (
            f"{text}. Measured by overwriting parts of {decisions.flagged_rows:,} flagged and "
            f"{decisions.unflagged_rows:,} unflagged files; ranges are 95% confidence intervals."
        )
    return (
        f"{text}. Measured on the model itself, from {decisions.flagged_rows:,} flagged and "
        f"{decisions.unflagged_rows:,} unflagged rows; ranges are 95% confidence intervals."
    )


def _format_surrogates(conclusion: Conclusion, measurements: Measurements) -> str:
    shares = measurements.share
    text = (
        f"From surrogate trees that agree with the model on {measurements.fidelity:.0%} of held-out rows, not from "
        f"the model itself. Artifacts hold {shares[Verdict.ARTIFACT]:.0%} of their importance "
        f"({format_interval(get_share_estimate(measurements, Verdict.ARTIFACT))}), behaviour "
        f"{shares[Verdict.BEHAVIOUR]:.0%}, and columns of unknown meaning {shares[Verdict.UNKNOWN]:.0%}."
    )
    if conclusion.ambiguous_share >= 0.05:
        text += (
            f" {conclusion.ambiguous_share:.0%} rests on columns that a tree cannot tell from others of the opposite "
            "verdict."
        )
    return text
