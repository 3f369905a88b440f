"""A study's compositions (the paper's Table I), their errors, and its top features (Tables II to VIII)."""

from collections.abc import Sequence
from typing import Any

from dehusk.core.taxonomy import MIX_CATEGORIES
from dehusk.report.blocks import (
    Collapsible,
    Paragraph,
    Section,
    collapse_cells,
)
from dehusk.report.sections.study import sort_cells_by_model
from dehusk.report.table import Column, Highlight, Missing, Table
from dehusk.report.view import CellKey, ResultView, format_slug
from dehusk.schema.runs import Run, RunFeature
from dehusk.schema.study import Study

TOP_FEATURE_COUNT = 3
FEATURE_COLUMNS = [Column("Run", "count"), Column("Feature"), Column("Concept"), Column("Importance", "bar")]


def build_compositions_section(view: ResultView) -> Section | None:
    study = view.result.study
    if study is None:
        return None
    introduction = "The rows of each mix, and the errors of the models that were trained on it."
    if others := dict.fromkeys(cell.attribute for cell in study.cells if cell.attribute != "packed"):
        introduction += (
            f" In a mix marked {' or '.join(others)}, U stands for rows that are not so, and P for rows that are."
        )
    return Section(
        "Mixes and errors", [Paragraph(introduction), _build_count_table(view, study), _build_error_table(view, study)]
    )


def _build_count_table(view: ResultView, study: Study) -> Table:
    headings = [category.short_label for category in view.list_categories(MIX_CATEGORIES)]
    dataset, _, _ = view.build_cell_columns()
    columns = [dataset, Column("Mix"), Column("In the paper", visible=any(cell.experiment for cell in study.cells))]
    columns += [*(Column(heading, "count", "Rows") for heading in (*headings, "Total"))]
    columns += [
        *(Column(heading, "share", "Ratio") for heading in headings),
        Column("Rows requested", "count", export_name="rows_asked"),
    ]
    rows = {}
    for cell in study.cells:
        counts = [cell.achieved.get(code, 0) for code in MIX_CATEGORIES]
        total = sum(cell.achieved.values())
        ratios = [count / total for count in counts]
        rows[cell.dataset, cell.composition] = (cell.experiment, *counts, total, *ratios, sum(cell.asked.values()))
    flat = [(*key, *values) for key, values in rows.items()]
    return Table("Composition counts and ratios (Table I)", columns, flat, "table_1_compositions", for_paper=True)


def _build_error_table(view: ResultView, study: Study) -> Table:
    categories = view.list_categories([*MIX_CATEGORIES, *(code for cell in study.cells for code in cell.errors)])
    columns = [*view.build_cell_columns(), Column("Balanced accuracy", "share")]
    columns += [
        *(Column(category.short_label, "share", "Error") for category in categories),
        Column("Unseen in training"),
    ]
    rows = [
        (
            *(cell.dataset, cell.model, cell.composition, cell.summary.balanced_accuracy),
            *(cell.errors.get(category.code, Missing("untested")) for category in categories),
            Highlight(" ".join(code for code in cell.errors if not cell.achieved.get(code))) or None,
        )
        for cell in sort_cells_by_model(study)
    ]
    reasons = dict.fromkeys(filter(None, (cell.summary.undefined.get("errors") for cell in study.cells)))
    note = "At an assumed threshold of 0.5. Balanced accuracy is of each composition's own test rows. "
    note += " ".join(reasons) or "Errors are of the test set that all compositions share."
    return Table("Errors by category", columns, rows, "errors", note, for_paper=True)


def build_top_features_section(view: ResultView) -> Section | None:
    if view.result.study is None:
        return None
    by_cell = collapse_cells(
        {view.format_cell_title(key): [_build_top_feature_table(view, key, runs)] for key, runs in view.cells.items()}
    )
    models = dict.fromkeys(run.model for run in view.result.runs)
    tables = [
        *(_build_model_table(view, number, model) for number, model in enumerate(models, 1)),
        _build_dataset_table(view),
    ]
    blocks = [
        Paragraph("The top three features of each run, with the number of its rows in which they are not zero."),
        *by_cell,
        Paragraph("The top feature alone, across models and datasets."),
        *(Collapsible(table.title, [table]) for table in tables),
    ]
    return Section("Top surrogate features", blocks, implies_verdict=True)


def _build_top_feature_table(view: ResultView, key: CellKey, runs: Sequence[Run]) -> Table:
    categories = view.list_categories((code for run in runs for code, rows in run.counts.items() if rows), key[0])
    columns = [*FEATURE_COLUMNS, *(Column(category.short_label, "count", "Count") for category in categories)]
    rows = [
        (*_build_feature_cells(view, run, feature), *(feature.counts.get(category.code, 0) for category in categories))
        for run in runs
        for feature in run.features[:TOP_FEATURE_COUNT]
    ]
    title = f"Top three features: {view.format_cell_title(key)} (Tables II to IV)"
    return Table(title, columns, rows, f"table_2-4_top_three_{view.format_cell_slug(key)}", for_paper=True)


def _build_model_table(view: ResultView, number: int, model: str) -> Table:
    dataset, _, mix = view.build_cell_columns()
    rows = [
        (run.dataset, run.composition, *_build_feature_cells(view, run, run.features[0]))
        for run in view.result.runs
        if run.model == model and run.features
    ]
    title = f"Top feature of each run of {model} (Tables VI and VII)"
    return Table(
        title, [dataset, mix, *FEATURE_COLUMNS], rows, f"table_6-7_top_{number:02}_{format_slug(model)}", for_paper=True
    )


def _build_dataset_table(view: ResultView) -> Table:
    """The paper compares datasets at one composition; this takes each dataset's first."""
    first_composition = {dataset: mix for dataset, _, mix in reversed(view.cells)}
    rows = [
        (run.dataset, run.model, run.composition, *_build_feature_cells(view, run, run.features[0]))
        for run in view.result.runs
        if run.composition == first_composition[run.dataset] and run.features
    ]
    columns = [Column("Dataset"), Column("Model"), Column("Mix"), *FEATURE_COLUMNS]
    return Table("Top feature in each dataset (Table VIII)", columns, rows, "table_8_datasets", for_paper=True)


def _build_feature_cells(view: ResultView, run: Run, feature: RunFeature) -> tuple[Any, ...]:
    name = view.get_feature_name(run.dataset, feature.name)
    return run.number, name, name.concept, feature.importance
