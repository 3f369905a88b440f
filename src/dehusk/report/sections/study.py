"""A study's answers to the paper's three questions, each with its evidence."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from dehusk.core.taxonomy import Concept, Verdict
from dehusk.report.blocks import (
    Axis,
    Block,
    Chart,
    Collapsible,
    QuestionAnswer,
    Section,
    Series,
    SideBySide,
    build_share_axis,
)
from dehusk.report.table import Column, Highlight, Missing, Table
from dehusk.report.view import ResultView, format_slug
from dehusk.schema.base import Estimate
from dehusk.schema.study import ImportanceAgreement, Study, StudyCell
from dehusk.schema.summary import Summary

ANSWER_TONES = {"mixed": "undecided", "cannot tell": "undecided", "yes": "plain", "no": "plain"}
DISTINCTLY_COLOURED_CONCEPTS = [
    Concept(name) for name in ("certificate", "toolchain", "packing", "metadata", "api", "layout", "unknown")
]
MIN_CHARTED_SHARE = 0.05  # a concept that never reaches this gets no line


def build_answers_section(view: ResultView) -> Section | None:
    study = view.result.study
    if study is None:
        return None
    evidence: dict[str, list[Block]] = {
        "RQ1": [
            build_cell_decision_table(view, study),
            SideBySide(list(_build_sweep_charts(view, study))),
            Collapsible("The charts' data: each concept in each mix", [_build_concept_table(view, study)]),
            Collapsible("The surrogate trees' importance in each mix", [_build_cell_importance_table(view, study)]),
        ],
        "RQ2": [_build_agreement_table("Model", "Dataset", study.between_models)],
        "RQ3": [_build_agreement_table("Dataset", "Model", study.between_datasets), _build_concentration_table(study)],
    }
    blocks: list[Block] = []
    for answer, block in zip(study.answers, build_answers(study), strict=True):
        blocks += [block, *evidence.pop(answer.question, ())]
    if study.paper_figures:
        blocks.append(build_paper_table(study))
    return Section("The three questions", blocks, implies_verdict=True)


def build_paper_table(study: Study) -> Table:
    columns = [Column("Metric", export_name="figure"), Column("In the paper"), Column("Here")]
    rows = [(metric.what, metric.paper, metric.ours) for metric in study.paper_figures]
    return Table("The paper's metrics and this study's", columns, rows, "paper_figures", for_paper=True)


def build_answers(study: Study) -> list[QuestionAnswer]:
    """Return a block for each of the paper's research questions."""
    return [
        QuestionAnswer(
            f"{answer.question}. {answer.asks}",
            answer.answer.capitalize(),
            answer.sentence.removesuffix(" ".join(answer.details)).strip(),
            ANSWER_TONES.get(answer.answer, answer.answer),
            answer.details,
        )
        for answer in study.answers
    ]


def sort_cells_by_model(study: Study) -> list[StudyCell]:
    """Return the cells grouped by dataset and model, otherwise in their stored order."""
    order = list(dict.fromkeys((cell.dataset, cell.model) for cell in study.cells))
    return sorted(study.cells, key=lambda cell: order.index((cell.dataset, cell.model)))


def _get_shares(summary: Summary) -> tuple[Mapping[Verdict, Estimate | float], Mapping[Concept, Estimate | float]]:
    """Return the decision shares of a cell by verdict and by concept, or its importances if it has none."""
    if summary.decisions:
        return summary.decisions.verdicts, summary.decisions.concepts
    return ("share_intervals" not in summary.stale and summary.share_intervals) or summary.share, summary.concepts


def _has_decisions(study: Study) -> bool:
    return any(cell.summary.decisions for cell in study.cells)


def _are_decisions_stale(cells: Sequence[StudyCell]) -> bool:
    return any(field.startswith("decisions") for cell in cells for field in cell.summary.stale)


def _get_value(share: Estimate | float) -> float:
    return share.value if isinstance(share, Estimate) else share


def build_cell_decision_table(view: ResultView, study: Study) -> Table:
    """Return each cell's shares by verdict, its leading concept and its conclusion."""
    measure = "Decision share" if _has_decisions(study) else "Importance"
    cells = sort_cells_by_model(study)
    shares = [
        {}
        if cell.summary.unsupported or (_has_decisions(study) and not cell.summary.decisions)
        else _get_shares(cell.summary)[0]
        for cell in cells
    ]
    columns = view.build_cell_columns()
    for verdict in Verdict:
        is_used = any(_get_value(by_verdict.get(verdict, 0.0)) for by_verdict in shares)
        is_visible = is_used or verdict in (Verdict.ARTIFACT, Verdict.BEHAVIOUR)
        columns.append(Column(verdict.capitalize(), "share", measure, visible=is_visible))
    columns += [Column("Leading concept"), Column("Conclusion")]
    rows = [
        (
            *(cell.dataset, cell.model, cell.composition, *map(by_verdict.get, Verdict)),
            cell.summary.leading_concept or ("no single one" if by_verdict else None),
            Highlight("no conclusion")
            if cell.summary.unsupported
            else Highlight("not counted")
            if cell.doubt
            else cell.summary.conclusion,
        )
        for cell, by_verdict in zip(cells, shares, strict=True)
    ]
    titles_by_reason = defaultdict(list)
    for cell in cells:
        if cell.doubt:
            titles_by_reason[cell.doubt].append(view.format_cell_title((cell.dataset, cell.model, cell.composition)))
    note = " ".join(
        f"Not counted: {reason}" + f" ({'; '.join(titles)})" * (len(titles_by_reason) > 1) + "."
        for reason, titles in titles_by_reason.items()
    )
    is_stale = _are_decisions_stale(cells)
    return Table("What each model decides on", columns, rows, "rq1_decisions", note, stale=is_stale, for_paper=True)


def _build_cell_importance_table(view: ResultView, study: Study) -> Table:
    leaks = any(cell.summary.share[Verdict.LEAK] for cell in study.cells)
    columns = [
        *view.build_cell_columns(),
        *(
            Column(verdict.capitalize(), "share", "Share", visible=leaks or verdict is not Verdict.LEAK)
            for verdict in Verdict
        ),
        Column("Artifacts by count", "share"),
        Column("Score reliance on artifacts", "share", export_name="reliance_on_artifacts"),
        Column(
            "Packed pairs changed",
            "share",
            export_name="twins_changed",
            visible=any(cell.summary.twins for cell in study.cells),
        ),
        Column("Leading concept", visible=False),
        Column("Conclusion", visible=False),
    ]
    rows = []
    for cell in sort_cells_by_model(study):
        summary = cell.summary
        shares = summary.share_intervals if "share_intervals" not in summary.stale else None
        reliance = summary.swaps.verdicts[Verdict.ARTIFACT].reliance if summary.swaps else Missing("not measured")
        metrics = [
            *((shares or summary.share)[verdict] for verdict in Verdict),
            summary.share_by_count,
            Missing("stale") if "reliance" in summary.stale else reliance,
            summary.twins and summary.twins.changed,
            summary.leading_concept,
        ]
        conclusion = Highlight("not counted") if cell.doubt else summary.conclusion
        values = [*[None] * len(metrics), Highlight("no conclusion")] if summary.unsupported else [*metrics, conclusion]
        rows.append((cell.dataset, cell.model, cell.composition, *values))
    note = "By count is the paper's rule: the share of features that are neither opcodes nor imports."
    return Table("Shares of importance in each composition", columns, rows, "rq1_shares", note, for_paper=True)


def _build_concept_table(view: ResultView, study: Study) -> Table:
    """Return the data of the sweep charts."""
    columns = [*view.build_cell_columns(), Column("Concept")]
    columns += [Column("Decision share", "bar", visible=_has_decisions(study)), Column("Importance", "share")]
    rows = []
    for cell in sort_cells_by_model(study):
        summary = cell.summary
        for concept in Concept:
            share = summary.decisions and summary.decisions.concepts.get(concept)
            importance, reliance = summary.concepts.get(concept, 0.0), (summary.reliance or {}).get(concept)
            if (share and share.value) or importance or reliance:
                rows.append((cell.dataset, cell.model, cell.composition, concept, share, importance, reliance))
    columns.append(Column("Reliance", visible=False))
    return Table("", columns, rows, "rq1_concepts", max_visible_rows=len(rows), stale=bool(view.summary.stale))


def _build_sweep_charts(view: ResultView, study: Study) -> Iterator[Chart]:
    sweeps = defaultdict(list)
    for cell in study.cells:
        # Only the benign rows' composition may vary along a sweep.
        malicious_count = cell.asked["UM"] + cell.asked["PM"]
        is_measured = not cell.summary.unsupported and bool(cell.summary.decisions) == _has_decisions(study)
        if malicious_count and is_measured and (cell.achieved["UB"] or cell.achieved["PB"]):
            malicious = cell.asked["PM"] / malicious_count
            sweeps[cell.dataset, cell.model, cell.attribute, round(malicious, 1)].append(cell)
    lines = [(key, cells) for key, cells in sweeps.items() if len(cells) > 1]
    for number, ((dataset, model, attribute, _), cells) in enumerate(lines, 1):
        inferred = attribute == "packed" and view.get_category("PB", dataset).inferred
        subject = model + f" on {dataset}" * (len(view.result.datasets) > 1)
        yield _build_sweep_chart(subject, attribute + " (inferred)" * inferred, cells, number)


def _build_sweep_chart(subject: str, attribute: str, cells: Sequence[StudyCell], number: int) -> Chart:
    def get_position(cell: StudyCell) -> float:
        return cell.achieved["PB"] / (cell.achieved["UB"] + cell.achieved["PB"])

    cells = sorted(cells, key=get_position)
    positions = [get_position(cell) for cell in cells]
    series = []
    for style, concept in enumerate(dict.fromkeys([*DISTINCTLY_COLOURED_CONCEPTS, *Concept])):
        shares = [_get_shares(cell.summary)[1].get(concept, 0.0) for cell in cells]
        values = [max(_get_value(share), 0) for share in shares]
        intervals = [
            (max(share.low, 0), min(share.high, 1)) if isinstance(share, Estimate) else (0, 0) for share in shares
        ]
        if max(values) >= MIN_CHARTED_SHARE:
            points = list(zip(positions, values, strict=True))
            series.append(Series(concept, points, style, intervals=intervals if cells[0].summary.decisions else ()))
    mixes = [cell.composition.rpartition(" ")[2] for cell in cells]
    note = "Vertical bars are 95% intervals." if cells[0].summary.decisions else ""
    return Chart(
        f"Concepts by mix: {subject}" + " (stale)" * _are_decisions_stale(cells),
        Axis(f"Share of benign rows that are {attribute} (mix)", [(x, f"{x:.0%}") for x in positions], mixes),
        build_share_axis("Decision share" if cells[0].summary.decisions else "Share of importance"),
        series,
        note=note,
        name=f"rq1_shift_{number:02}_{format_slug(f'{attribute} {subject}')}",
    )


def _build_agreement_table(compared: str, shared: str, agreements: Sequence[ImportanceAgreement]) -> Table:
    is_shared_constant = len({pair.within for pair in agreements}) == 1
    columns = [Column(compared), Column("Against"), Column(shared, visible=not is_shared_constant)]
    columns += [Column("Compared by", export_name="by")]
    columns += [Column("Agreement", "bar"), Column("At most", "share"), Column("Mixes", "count")]
    columns += [Column("Mean", "share", "By chance"), Column("Up to", "share", "By chance"), Column("Measure")]
    rows = [
        (
            pair.first,
            pair.second,
            pair.within,
            pair.grain,
            pair.agreement,
            pair.at_most,
            pair.compositions,
            pair.chance,
            pair.chance_high,
            "decision shares" if pair.basis == "model" else "tree importance",
        )
        for pair in agreements
    ]
    note = (
        "Agreement is the overlap of the two sides' shares. At most: its upper limit, if all features of unknown "
        "meaning agreed. By chance: the mean and the 95th percentile when the shares go to random columns."
    )
    name = f"{'rq2' if compared == 'Model' else 'rq3'}_agreement"
    return Table(f"Agreement between two {compared.lower()}s", columns, rows, name, note, for_paper=True)


def _build_concentration_table(study: Study) -> Table:
    columns = [Column("Dataset"), Column("Model"), Column("Top feature's importance", "bar")]
    columns += [Column("Runs", "count"), Column("Collapsed runs", "count")]
    rows = [
        (item.dataset, item.model, item.top_importance, item.runs, item.collapsed_runs) for item in study.concentration
    ]
    note = "In a collapsed run, one feature holds nearly all importance."
    return Table("Concentration", columns, rows, "rq3_concentration", note, for_paper=True)
