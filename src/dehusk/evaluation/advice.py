"""The next steps that follow from a conclusion."""

from dehusk.core.taxonomy import CATEGORY_NAMES, Concept, Verdict
from dehusk.evaluation.conclusion import MIN_CHANGED_FRACTION, Conclusion, get_verdict_shares, has_behaviour_columns
from dehusk.schema.slices import MONTH, WRAPPER, WorstSlice, format_attribute
from dehusk.schema.summary import Measurements

MAX_ERROR_RATIO = 2  # the worst category's error over the best one's
MAX_UNKNOWN_SHARE = 0.2
MIN_LEADING_SLICE_ROWS = 10  # the advice for a smaller slice comes last
ADVICE_BY_CONCEPT = {
    Concept.CERTIFICATE: "Add unsigned benign files and signed malware to the training data, and test on both.",
    Concept.PACKING: "Add packed benign files and unpacked malware to the training data, and test on both.",
    Concept.TOOLCHAIN: "Test the model on benign files from other compilers, and balance compilers across the classes.",
}


def build_advice(measurements: Measurements, conclusion: Conclusion, *, has_files: bool) -> tuple[str, ...]:
    """Return the next steps for the user, most important first. `has_files` says whether the files were read."""
    if measurements.unsupported:
        return ()
    advice = []
    if conclusion.value == "leak":
        advice.append("Train again without the leaking columns. Until then, its scores say nothing about new files.")
    tool_advice = _format_tool_advice(measurements)
    advice += [tool_advice] if tool_advice else []
    worst_slice = next(iter(measurements.worst_slices), None)
    if tool_advice and worst_slice and worst_slice.column == WRAPPER and worst_slice.kind != "false negatives":
        worst_slice = None
    if worst_slice and worst_slice.rate.rows >= MIN_LEADING_SLICE_ROWS:
        advice.append(_format_slice_advice(worst_slice))
    if (
        not (has_behaviour_columns(measurements) or measurements.behaviour_unread)
        and Concept.UNKNOWN not in measurements.offered
    ):
        advice.append("Add imports, strings, code or sandbox features: no model of these columns can see behaviour.")
    if conclusion.value == "artifact" and conclusion.leading_concept in ADVICE_BY_CONCEPT:
        advice.append(ADVICE_BY_CONCEPT[conclusion.leading_concept])
    if len(errors := {name: error for name, error in measurements.errors.items() if name != "U"}) > 1:
        best, *_, worst = sorted(errors, key=lambda name: errors[name].value)
        if errors[worst].low > MAX_ERROR_RATIO * errors[best].high:
            has_both_classes = measurements.balanced_accuracy is not None
            suggestion = "; `dehusk mitigate` compares mitigations" if has_both_classes else ""
            advice.append(
                f"Judge the model by its worst error: it is wrong on {errors[worst].value:.0%} of "
                f"{CATEGORY_NAMES[worst]} rows, but on {errors[best].value:.0%} of {CATEGORY_NAMES[best]} rows"
                f"{suggestion}."
            )
    if (measurements.decisions or measurements.fidelity is not None) and get_verdict_shares(measurements)[
        Verdict.UNKNOWN
    ] >= MAX_UNKNOWN_SHARE:
        advice.append(
            "Decide the unknown features below, and record them in a file for --verdicts."
            if has_files
            else "Give the files with --files, so that the unknown features can be found in them."
        )
    if measurements.untested:
        names = " and ".join(CATEGORY_NAMES[code] for code in measurements.untested)
        advice.append(f"Audit again with {names} files. These data have none, so the error on them is unknown.")
    if worst_slice and worst_slice.rate.rows < MIN_LEADING_SLICE_ROWS:
        advice.append(_format_slice_advice(worst_slice))
    return tuple(advice)


def _format_tool_advice(measurements: Measurements) -> str | None:
    """Return the step for the wrapping tools that get a significant share of unflagged originals flagged."""
    rates = {
        name: rate.value
        for name, effect in measurements.wrappers.items()
        if (rate := effect.to_malicious_rate) and rate.low >= MIN_CHANGED_FRACTION
    }
    if not rates:
        return None
    listing = ", ".join(f"{rate:.0%} with {name!r}" for name, rate in rates.items())
    return (
        f"Wrapping alone gets unflagged programs flagged: {listing}. Add both benign and malicious files that are "
        "wrapped in the same way to the training data."
    )


def _format_slice_advice(worst: WorstSlice) -> str:
    verb = "misses" if worst.kind == "false negatives" else "flags"
    subject = {"false positives": "benign files", "false negatives": "malicious files", "flags": "files"}[worst.kind]
    attribute = f"{format_attribute(worst.column)} {worst.value!r}"
    if worst.kind == "flags":
        action = f"Label some of the files with {attribute}."
    elif worst.column == MONTH:
        action = f"Find what changed in {attribute}, and train on files from it."
    else:
        action = f"Add both benign and malicious files with {attribute} to the training data."
    return (
        f"{action} The model {verb} {worst.rate.value:.0%} of the {worst.rate.rows:,} such {subject}, and "
        f"{worst.other_rate.value:.0%} of the others."
    )
