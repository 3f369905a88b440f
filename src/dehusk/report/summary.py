"""The summary that every format starts with: the conclusion, its key metrics, its caveats and a few tables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dehusk.core.text import format_count
from dehusk.report.blocks import Block, Group, Note, Paragraph, QuestionAnswer, Steps, find_blocks
from dehusk.report.glossary import TermTracker
from dehusk.report.sections import (
    decisions,
    error_causes,
    findings,
    interventions,
    mitigations,
    occlusion,
    performance,
    reliance,
    study,
)
from dehusk.report.table import Column, Table, format_cell
from dehusk.report.view import ResultView
from dehusk.schema.base import Estimate
from dehusk.schema.mitigation import BASELINE, MitigationSummary
from dehusk.schema.study import Study

HEADLINE_FEATURE_COUNT = 5
KIND_LABELS = {"audit": "Audit", "study": "Study", "mitigate": "Mitigation"}
CONCLUSION_LABELS = {
    "artifact": "Decides on the wrapper",
    "behaviour": "Decides on behaviour",
    "leak": "Relies on a leak",
    "undecided": "Undecided",
}
EVIDENCE_LABELS = {
    "twins": "measured with packed pairs",
    "decisions": "measured on the model",
    "intervention": "measured on the model with edited files",
    "swaps": "measured on the model",
    "surrogate": "from surrogate trees only",
    "columns": "from the available columns",
    "none": "",
}
LIMIT_LABELS = {"within": "within the limit", "exceeded": "over the limit", "uncertain": "undecided"}
STALE_FIELD_LABELS = {
    "decisions": "the decision shares",
    "decisions.concepts": "the decision shares of single concepts",
    "interventions": "the concepts behind changed predictions",
    "reliance": "score reliance by concept",
    "swaps": "score reliance by verdict",
    "share_intervals": "the intervals of the surrogate importance",
    "offered": "the available columns",
    "bias": "dataset bias",
    "file_causes": "the causes of single files and of false positives",
}
ERROR_CARD_LABELS = {"B": "False positives on", "M": "False negatives on", "U": "Flagged:"}
SUMMARY_FINDING_COUNT = 8
MAX_NAME_LENGTH_WITH_DIRECTION = 45  # beside a longer name, the direction would make a terminal wrap it
MIN_NOTED_GROUP_SIZE = 1.5  # the mean rows per group
# The glossary terms that the terminal and summary.md have room to define.
SUMMARY_TERMS = (
    "wrapper, artifact",
    "decision share",
    "flagged",
    "concept",
    "verdict",
    "contribution",
    "grade",
    "wrapping tool",
    "slice",
    "surrogate tree",
    "UB, PB, UM, PM",
    "mix",
    "the paper",
    "provisional",
)


class KeyMetric(NamedTuple):
    label: str
    estimate: Estimate
    tone: str = "plain"  # or "cost"
    baseline: float | None = None  # its value before a mitigation
    remark: str = ""


class LimitNote(NamedTuple):
    outcome: str
    note: Note


class Headline(NamedTuple):
    kind: str
    subject: str
    tone: str  # a conclusion, "plain" or "unsupported"
    conclusion: str
    evidence: str
    is_provisional: bool
    sentence: str
    certainty: str
    synthetic: Note | None
    limits: list[LimitNote]
    lead_blocks: list[Block]  # between the conclusion and the metrics
    metrics: list[KeyMetric]
    blocks: list[Block]  # after the metrics
    advice: Steps
    alerts: list[Note]
    caveats: list[Note]


def build_headline(view: ResultView) -> Headline:
    result, summary = view.result, view.summary
    datasets = ", ".join(dataset.name for dataset in result.datasets)
    models = ", ".join(dict.fromkeys(run.model for run in result.runs))
    synthetic_names = ", ".join(dataset.name for dataset in result.datasets if dataset.synthetic)
    synthetic_text = f"The rows of '{synthetic_names}' were generated. They say nothing about real software."
    limits = {"Artifact reliance": result.limit, "False positives": result.false_positive_limit}
    is_supported = not summary.unsupported
    headline = Headline(
        kind=KIND_LABELS[result.kind],
        subject=f"{models} on the dataset{'s' * (len(result.datasets) > 1)} {datasets}",
        tone=summary.conclusion if is_supported else "unsupported",
        conclusion=CONCLUSION_LABELS[summary.conclusion] if is_supported else "No conclusion",
        evidence=EVIDENCE_LABELS[summary.evidence] if is_supported else "",
        is_provisional=False,
        sentence=summary.sentence,
        certainty=summary.certainty,
        synthetic=Note("Synthetic data", synthetic_text) if synthetic_names else None,
        limits=[
            LimitNote(limit.outcome, Note(f"{subject}: {LIMIT_LABELS[limit.outcome]}", limit.sentence))
            for subject, limit in limits.items()
            if limit
        ],
        lead_blocks=_list_lead_blocks(view) if is_supported else [],
        metrics=_list_key_metrics(view) if is_supported and not result.study else [],
        blocks=_list_headline_tables(view) if is_supported else [],
        advice=Steps(summary.advice),
        alerts=[Note("Alert", alert) for alert in summary.alerts],
        caveats=_list_caveats(view),
    )
    return (
        _build_mitigation_headline(view, headline, result.mitigation)
        if result.mitigation and is_supported
        else headline
    )


def _list_lead_blocks(view: ResultView) -> list[Block]:
    blocks = [_build_correlates_note(view), decisions.build_share_bar(view)]
    return [block for block in blocks if block]


def _build_correlates_note(view: ResultView) -> Note | None:
    if view.has_contributions or not view.result.findings or view.summary.structures:
        return None  # the summary of a byte model lists structures, and no features
    text = "The features in this report correlate with the model's predictions. It is not known that it reads them."
    return Note("Correlates, not causes", text)


def _list_headline_tables(view: ResultView) -> list[Block]:
    if view.result.study:
        return [_shorten_answer(answer) for answer in study.build_answers(view.result.study)]
    return [*_list_cause_tables(view, HEADLINE_FEATURE_COUNT)]


def _shorten_answer(answer: QuestionAnswer) -> QuestionAnswer:
    """Keep the first sentence of `answer`, and the first detail as the reason if it is not an answer."""
    details = answer.details[:1] if answer.answer == "Cannot tell" else ()
    return replace(answer, text=answer.text.partition(". ")[0].removesuffix(".") + ".", details=details)


def _list_cause_tables(view: ResultView, feature_count: int) -> list[Table]:
    """Return the wrappers' results, and the structures of a byte model or else the top `feature_count` features."""
    causes = occlusion.build_headline_table(view) or findings.build_leading_table(view, feature_count)
    return [table for table in (interventions.build_headline_table(view), causes) if table and table.rows]


def _list_study_answers(view: ResultView, result: Study) -> list[QuestionAnswer]:
    """Return the answers, without the sentence that the headline already states."""
    return [
        replace(answer, text=answer.text.removeprefix(view.summary.sentence).strip())
        for answer in study.build_answers(result)
    ]


def _build_mitigation_headline(view: ResultView, headline: Headline, mitigation: MitigationSummary) -> Headline:
    """Lead with the chosen mitigation's gain and cost, and then state what the chosen model still decides on."""
    baseline = view.result.remedies[0]
    chosen = next(result for result in view.result.remedies if result.chosen)
    has_helped = mitigation.chosen != BASELINE
    categories = dict.fromkeys(view.get_category(item.worst_category).description for item in (baseline, chosen))
    remark = f"On {' files before, '.join(categories)} files" + " after" * (len(categories) > 1)
    metrics = [KeyMetric("Worst error", chosen.worst_error, remark=remark)]
    if has_helped:
        metrics = [metrics[0]._replace(baseline=baseline.worst_error.value)]
        for code in mitigations.list_costs(baseline, chosen):
            category = view.get_category(code)
            label = f"Cost: {category.short_label} {performance.ERROR_LABELS[code[-1]]}"
            before, after = baseline.error_intervals[code], chosen.error_intervals[code]
            metrics.append(KeyMetric(label, after, "cost", before.value, f"On {category.description} files"))
    description = Paragraph(f"What {chosen.name} does: {chosen.description}") if has_helped else None
    model_blocks = [Paragraph(f"{headline.sentence} {headline.certainty}"), *headline.lead_blocks, *headline.blocks]
    blocks = [description, *_list_before_after_tables(view), Group("The chosen model", model_blocks)]
    return headline._replace(
        tone="plain" if has_helped else "undecided",
        conclusion=f"Chosen mitigation: {mitigation.chosen}" if has_helped else "No mitigation helps",
        evidence="",
        is_provisional=mitigation.provisional,
        sentence=mitigation.sentence,
        certainty=mitigation.choice,
        lead_blocks=[],
        metrics=metrics,
        blocks=[block for block in blocks if block],
        advice=Steps([*mitigations.list_usage_advice(mitigation), *(mitigation.missing_data or headline.advice.steps)]),
    )


def _list_before_after_tables(view: ResultView) -> list[Table]:
    tables = [mitigations.build_before_after_table(view)]
    if view.result.remedies[0].wrapper_errors.keys() - {"packed", "unpacked"}:  # those two repeat the categories
        tables.append(mitigations.build_wrapper_error_table(view))
    return [table for table in tables if table]


def _list_key_metrics(view: ResultView) -> list[KeyMetric]:
    summary, metrics = view.summary, []
    # The two kinds of metric are measured on different rows if dehusk trained the model.
    own_rows, common_rows = ("On each run's own test rows", "On the common test set") if view.is_trained else ("", "")
    if summary.balanced_accuracy:
        is_mixed = any(run.composition != "all" for run in view.result.runs)
        label = "Balanced accuracy" + " on its own mix" * is_mixed
        metrics.append(KeyMetric(label, summary.balanced_accuracy, remark=own_rows))
    if rate := performance.get_original_false_positives(view):
        metrics.append(KeyMetric("False positives on the originals", rate, remark="Before any wrapping tool"))
    labelled_rates: dict[Any, tuple[str, Estimate]]
    if (robustness := summary.robustness) and robustness.worst_error:
        labelled_rates = {robustness.worst_category: ("Worst error:", robustness.worst_error)}
    else:
        labelled_rates = {code: (ERROR_CARD_LABELS[code[-1]], rate) for code, rate in summary.errors.items()}
    for category in view.list_categories(labelled_rates):
        label, estimate = labelled_rates[category.code]
        copies = performance.describe_wrapped_errors(view, category.code)
        remark = f"{copies[0].upper()}{copies[1:]}" if copies else common_rows
        metrics.append(KeyMetric(f"{label} {category}", estimate, remark=remark))
    return metrics


def _list_caveats(view: ResultView) -> list[Note]:
    result, summary = view.result, view.summary
    notes = [Note("Note", note) for note in (result.study.notes if result.study else ())]
    for dataset in result.datasets:
        suffix = f" of {dataset.name}" * (len(result.datasets) > 1)
        if dataset.label_reading:
            notes.append(Note(f"Classes{suffix}", dataset.label_reading))
        if dataset.rows >= MIN_NOTED_GROUP_SIZE * dataset.groups:
            text = (
                f"The {dataset.rows:,} rows form {dataset.groups:,} groups of related files, such as a program and its "
                "copies. Intervals count the groups."
            )
            notes.append(Note(f"Sample size{suffix}", text))
    if (flagged := [row for row in result.files if row.flagged]) and all(row.original for row in flagged):
        text = (
            "Every flagged file is a wrapped copy of another file here, so these data can show little but the "
            "wrapper's effect. To learn what the model's detections rest on, audit it with malware too."
        )
        notes.append(Note("Scope", text))
    if summary.stale:
        fields = ", ".join(STALE_FIELD_LABELS.get(field, field) for field in summary.stale)
        text = f"Measured before the latest overrides: {fields}. Run dehusk {result.kind} again with --verdicts."
        notes.append(Note("Stale", text))
    if override_count := sum(finding.overruled is not None for finding in result.findings):
        notes.append(Note("Overridden", f"An analyst has overridden {format_count(override_count, 'verdict')}."))
    if unused := result.idle_verdicts:
        named = ", ".join(map(repr, unused[:5])) + f" and {len(unused) - 5:,} more" * (len(unused) > 5)
        notes.append(Note("Unused overrides", f"The verdict file names {named}. No such column was found."))
    if missed_minimums := [f"{run.gate:.0%}" for run in result.runs if run.under_gate]:
        minimums = " or ".join(sorted(set(missed_minimums)))
        run_count = format_count(len(result.runs), "run")
        text = f"{len(missed_minimums)} of {run_count} fell below the minimum accuracy of the paper ({minimums})."
        notes.append(Note("Low accuracy", text))
    if (point := summary.operating_point) and point.origin == "assumed":
        text = f"A score of {point.threshold:g} or more counts as flagged, because no threshold was given."
        notes.append(Note("Assumed threshold", text))
    if guessed := sum(any(token.guessed for token in finding.tokens) for finding in result.findings):
        text = f"The names in {format_count(guessed, 'hash bucket')} come from a dictionary, not from this data."
        notes.append(Note("Guessed names", text))
    if result.redacted:
        notes.append(
            Note("Redacted", "Sample bytes, text, file names and hashes are left out or replaced by placeholders.")
        )
    return notes


def build_summary_blocks(view: ResultView) -> Iterator[Block]:
    """Yield the blocks that follow the conclusion in the terminal and in summary.md."""
    result, summary = view.result, view.summary
    if result.study:
        if not summary.unsupported:
            yield from _list_study_answers(view, result.study)
            table = study.build_cell_decision_table(view, result.study)
            yield table.select_columns(*{column.heading for column in table.columns} - {"Unknown"})
            if result.study.paper_figures:
                yield study.build_paper_table(result.study)
        return
    if result.mitigation:
        yield from _list_before_after_tables(view)
        comparison = mitigations.build_comparison_table(view)
        yield comparison.select_columns("Mitigation", "Worst error", "Largest cost", "Mean accuracy")
        if not summary.unsupported:
            yield Note("The chosen model", summary.sentence)
    if not summary.unsupported:
        yield from _build_attribution_blocks(view)
    if subsets := performance.build_column_subset_table(view):
        subsets = subsets.select_columns("Inputs", "Columns", "Balanced accuracy")
        yield replace(subsets, title=performance.COLUMN_SUBSETS_TITLE)
    if summary.dynamic:
        gain = performance.build_dynamic_table(view, summary.dynamic)
        yield replace(gain.select_columns("Inputs", "Columns", "Balanced accuracy"), title=performance.DYNAMIC_TITLE)
    if summary.errors and not result.mitigation:
        yield replace(performance.build_error_table(view), title="Errors by category")
    yield from error_causes.build_slice_summary_blocks(view)
    if not (summary.unsupported or summary.structures):  # a byte model may not read the surrogate's features
        yield from findings.list_typical_hits(view, min_weight=0.05)[:1]


def _build_attribution_blocks(view: ResultView) -> Iterator[Block]:
    shares = view.summary.decisions
    if note := _build_correlates_note(view):
        yield note
    if shares:
        table = decisions.build_concept_table(view, shares).select_columns("Concept", "Meaning", "Decision share")
        rows = [
            (row[0], row[0].verdict, *row[1:]) for row in table.rows if abs(row[-1].value) >= decisions.MIN_LISTED_SHARE
        ]
        columns = [table.columns[0], Column("Verdict"), *table.columns[1:]]
        yield replace(table, title="Share of the model's decisions", columns=columns, rows=rows, note="")
    elif view.has_importances:
        table = reliance.build_verdict_importance_table(view).select_columns(
            "Verdict", "Share of importance", "Columns"
        )
        yield replace(table, title="Importance in surrogate trees", note=table.note * bool(view.summary.stale))
    for table in _list_cause_tables(view, SUMMARY_FINDING_COUNT):
        has_long_names = any(len(format_cell(row[0], "text")) > MAX_NAME_LENGTH_WITH_DIRECTION for row in table.rows)
        omitted = {"Found mostly in", *["Points to"] * has_long_names}
        yield table.select_columns(*{column.heading for column in table.columns} - omitted)


def define_summary_terms(headline: Headline, blocks: Sequence[Block]) -> dict[str, str]:
    """Return the definitions of the SUMMARY_TERMS that `headline` and `blocks` use, by term."""
    notes = [*headline.alerts, *headline.caveats]
    texts = [headline.sentence, headline.certainty, *headline.advice.steps, *(note.text for note in notes)]
    texts += [text for answer in find_blocks(QuestionAnswer, blocks) for text in (answer.text, *answer.details)]
    for table in find_blocks(Table, blocks):
        texts += [table.title, table.note, *(column.heading for column in table.columns if column.visible)]
    definitions = TermTracker().define_new_terms(" ".join(texts))
    return {term: definitions[term] for term in SUMMARY_TERMS if term in definitions}
