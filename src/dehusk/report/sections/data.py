"""The input: dataset bias, row counts, excluded columns, file coverage, provenance and the glossary."""

from collections.abc import Iterator
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from dehusk.core.text import format_count
from dehusk.report.blocks import Block, DefinitionList, Group, Note, Paragraph, Section
from dehusk.report.glossary import CONCEPT_DEFINITIONS, TERMS
from dehusk.report.table import Column, Table
from dehusk.report.view import ResultView
from dehusk.schema.observations import FileCoverage
from dehusk.schema.result import DatasetStatistics


def build_bias_section(view: ResultView) -> Section | None:
    datasets = view.result.datasets
    rows = [(dataset.name, concept, accuracy) for dataset in datasets for concept, accuracy in dataset.bias.items()]
    notes = [
        Note(
            "Too few rows to test",
            f"{dataset.name}: " * (len(datasets) > 1)
            + ", ".join(
                f"{dataset.counts.get(category.code, 0):,} {category.description}"
                for category in view.list_categories(dataset.thin, dataset.name)
            )
            + ".",
        )
        for dataset in datasets
        if dataset.thin
    ]
    introduction = (
        "How well a small tree tells the classes apart from one concept's columns alone; 50% is chance. Where an "
        "artifact does well here, any model trained on these rows can take that shortcut."
    )
    if not rows:
        introduction = "Not measured: it needs enough rows of both classes."
    columns = [Column("Dataset", visible=len(datasets) > 1), Column("Concept"), Column("Balanced accuracy", "bar")]
    table = Table("", columns, rows, "dataset_bias", stale="bias" in view.summary.stale)
    return Section("Dataset bias", [Paragraph(introduction), table if rows else None, *notes])


def build_data_section(view: ResultView) -> Section:
    datasets = view.result.datasets
    columns = [Column("Dataset", visible=len(datasets) > 1), Column("Column", "code"), Column("Reason")]
    rows = [(dataset.name, column, reason) for dataset in datasets for column, reason in dataset.left_out.items()]
    left_out = Table("Columns left out", columns, rows, "left_out") if rows else None
    return Section("Data", [*(_describe_dataset(view, dataset) for dataset in datasets), left_out])


def _describe_dataset(view: ResultView, dataset: DatasetStatistics) -> Group:
    categories = view.list_categories((code for code, rows in dataset.counts.items() if rows), dataset.name)
    definitions = {
        "Rows": f"{dataset.rows:,}: "
        + ", ".join(f"{dataset.counts[category.code]:,} {category}" for category in categories),
        "Input columns": f"{dataset.inputs:,}",
        "Label": dataset.label_reading or dataset.label or "none",
        "Packing from": (dataset.packed or "nothing; it is unknown")
        + " (inferred, not given)" * dataset.packing_inferred,
        "Groups": f"{dataset.groups:,}" + f" by {dataset.group}" * bool(dataset.group),
        "Duplicates": f"{dataset.duplicates:,}",
    }
    title = dataset.name + " (synthetic)" * dataset.synthetic
    return Group(title, [DefinitionList({**definitions}), *(Note("Note", note) for note in dataset.notes)])


def build_coverage_section(view: ResultView) -> Section | None:
    covered = {dataset.name: dataset.coverage for dataset in view.result.datasets if dataset.coverage}
    has_several_datasets = len(view.result.datasets) > 1
    skipped = [
        (dataset.name, skipped_file.file, skipped_file.reason)
        for dataset in view.result.datasets
        for skipped_file in (*dataset.skipped, *(dataset.coverage.skipped if dataset.coverage else ()))
    ]
    blocks: list[Block] = []
    if covered:
        columns = [Column("Dataset", visible=has_several_datasets), Column("Category")]
        columns += [Column(heading, "count") for heading in ("Files read", "Rows", "Rows with a file")]
        rows = [
            (
                name,
                category,
                *(
                    (counts or {}).get(category.code)
                    for counts in (coverage.read, coverage.rows, coverage.rows_with_file)
                ),
            )
            for name, coverage in covered.items()
            for category in view.list_categories(
                (code for code, count in (coverage.rows or coverage.read).items() if count), name
            )
        ]
        blocks += [
            Table("", columns, rows, "coverage"),
            *(note for coverage in covered.values() for note in _build_coverage_notes(coverage)),
        ]
    if skipped and view.result.redacted:
        blocks.append(
            Note("Skipped", f"{format_count(len(skipped), 'file')} could not be read. Their names are withheld.")
        )
    elif skipped:
        columns = [Column("Dataset", visible=has_several_datasets), Column("File", "code"), Column("Reason")]
        blocks.append(Table("Skipped files", columns, list(dict.fromkeys(skipped)), "skipped_files"))
    return Section("Coverage", blocks) if blocks else None


def _build_coverage_notes(coverage: FileCoverage) -> Iterator[Block]:
    if coverage.files_without_row:
        yield Note("Unused", f"{format_count(coverage.files_without_row, 'file')} had no row in the table.")
    if checked := coverage.packing_labels_checked:
        yield Paragraph(
            f"The files contradict {coverage.packing_labels_contradicted:,} of {checked:,} given packing labels."
        )


def build_provenance_section(view: ResultView) -> Section:
    result, provenance = view.result, view.result.provenance
    definitions: dict[str, str | None] = {
        "The paper": "Beyond the Wrapper: Identifying Artifact Reliance in Static Malware Classifiers using TRUSTEE",
        "Versions": ", ".join(f"{name} {version}" for name, version in provenance.versions.items()),
        "Seed": str(provenance.seed),
        "Settings": format_settings(provenance.settings),
        "Model SHA-256": next((run.settings.get("sha256") for run in result.runs), None),
        "Data digest": "; ".join(f"{dataset.name}: {dataset.digest}" for dataset in result.datasets),
    }
    undefined = {field.replace("_", " ").capitalize(): reason for field, reason in view.summary.undefined.items()}
    return Section(
        "Provenance",
        [DefinitionList(definitions), Group("Not measured", [DefinitionList({**undefined})]) if undefined else None],
    )


def build_glossary_section(view: ResultView) -> Section:
    terms = DefinitionList({name: TERMS[name].definition.replace("`", "") for name in sorted(TERMS, key=str.lower)})
    concepts = DefinitionList({f"{name} ({name.verdict})": text for name, text in CONCEPT_DEFINITIONS.items()})
    return Section("Glossary", [terms, Group("Concepts", [concepts])])


def format_settings(value: Any) -> str:
    """Return `value` as one line. An absolute path keeps only its last component, because reports are shared."""
    if isinstance(value, dict):
        supplied = {key: item for key, item in value.items() if item not in (None, [], (), {})}
        return ", ".join(f"{key}={_format_nested_setting(item)}" for key, item in supplied.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_nested_setting, value))
    text = str(value)
    is_path = PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute()
    return PureWindowsPath(text).name if is_path else text


def _format_nested_setting(value: Any) -> str:
    return f"({format_settings(value)})" if isinstance(value, dict | list | tuple) else format_settings(value)
