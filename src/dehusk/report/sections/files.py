"""A row for each audited file, and the details that the page shows when a row is opened."""

from collections import Counter
from typing import Any

from dehusk.core.taxonomy import Concept
from dehusk.core.text import escape_unprintable, format_count
from dehusk.report.blocks import FilterableTable, Paragraph, Section
from dehusk.report.table import Column, FileName, Table
from dehusk.report.view import ResultView
from dehusk.schema.result import FilePrediction
from dehusk.schema.slices import WRAPPER

MAX_PAGE_FILES = 5000
TOOL_HEADING = "Wrapping tool"
MIN_SHOWN_CONTRIBUTION = 0.0005  # a smaller one would read as 0.000
OUTCOMES = {
    ("B", True): "false positive",
    ("M", False): "false negative",
    ("M", True): "true positive",
    ("B", False): "true negative",
}


def build_files_section(view: ResultView) -> Section | None:
    files = _sort_files(view)
    if not files:
        return None
    categories = {category.code: category for category in view.list_categories(row.category for row in files)}
    has_contributions = any(row.contributions for row in files)
    has_tools = any(WRAPPER in row.manifest for row in files)
    columns = [
        Column("File", "code"),
        Column("SHA256", visible=False),
        Column("Category"),
        Column("Packer", visible=not has_tools and any(row.packer for row in files)),
        Column("Score", "score"),
        Column("Flagged", visible=False),
        Column("Trained on", visible=any(row.trained_on for row in files)),
        Column("Leading concepts", visible=not has_contributions and any(row.concepts for row in files)),
        Column("Outcome"),
        Column("Causes", "prose", visible=has_contributions),
        Column("Top features", visible=False),
        Column("Original", visible=False),
    ]
    manifest_columns = _name_manifest_columns(files, {column.key for column in columns} | {"packing_inferred"})
    columns += [
        Column(TOOL_HEADING if name == WRAPPER else name, visible=name == WRAPPER, export_name=key)
        for name, key in manifest_columns.items()
    ]
    rows = [
        (
            *(FileName(row.file, index), row.sha256, categories[row.category], row.packer, row.score, row.flagged),
            *(row.trained_on, ", ".join(map(row.describe_concept, row.concepts)), _get_outcome(row)),
            *(row.format_causes(), "; ".join(cause.format_text() for cause in row.features), row.original),
            *map(row.manifest.get, manifest_columns),
        )
        for index, row in enumerate(files)
    ]
    outcomes = Counter(map(_get_outcome, files))
    model = "first run's model" if view.has_several_models else "model"
    introduction = f"The {model} flags {sum(row.flagged for row in files):,} of {len(files):,} files."
    if errors := [format_count(count, name) for name, count in outcomes.items() if name.startswith("false")]:
        introduction += f" It has {' and '.join(errors)}."
    if has_contributions:
        introduction += " Open a file to see why. Causes are its largest contributions; + is towards malicious."
    elif view.summary.structures:
        introduction += " To see why one file got its score, run 'dehusk why' on it with --model-input bytes."
    if len(files) > MAX_PAGE_FILES:
        introduction += f" This page holds {MAX_PAGE_FILES:,} files, flagged ones first; files.csv holds them all."
    table = Table(
        "", columns, rows, "files", max_visible_rows=MAX_PAGE_FILES, stale="file_causes" in view.summary.stale
    )
    filterable = FilterableTable(table, ("Outcome", "Category", "Packer", TOOL_HEADING), "file name or cause")
    return Section("Files", [Paragraph(introduction), filterable])


def _name_manifest_columns(files: list[FilePrediction], used_keys: set[str]) -> dict[str, str]:
    """Return the CSV name of each manifest column: its own, with a prefix if that is in `used_keys`."""
    keys = {}
    for name in dict.fromkeys(name for row in files for name in row.manifest):
        key = name
        while key in used_keys or not key:
            key = f"manifest_{key}"
        used_keys.add(key)
        keys[name] = key
    return keys


def _sort_files(view: ResultView) -> list[FilePrediction]:
    """Return errors first, then descending scores. If the page cannot hold all files, flagged ones precede the rest."""
    is_truncated = len(view.result.files) > MAX_PAGE_FILES
    return sorted(
        view.result.files, key=lambda row: (is_truncated and not row.flagged, not _is_misclassified(row), -row.score)
    )


def _is_misclassified(row: FilePrediction) -> bool:
    return row.category.endswith("B" if row.flagged else "M")


def _get_outcome(row: FilePrediction) -> str:
    return OUTCOMES.get((row.category[-1], row.flagged)) or _format_prediction(row)


def _format_prediction(row: FilePrediction) -> str:
    return "flagged" if row.flagged else "not flagged"


def list_file_details(view: ResultView) -> list[dict[str, Any]]:
    """Return the JSON from which files.js builds the panel of each file on the page, by `FileName.detail_index`."""
    files_by_name = {row.file: row for row in view.result.files}
    return [
        {"definitions": _describe_file(view, row, files_by_name), "tables": _list_contribution_tables(view, row)}
        for row in _sort_files(view)[:MAX_PAGE_FILES]
    ]


def _describe_file(
    view: ResultView, row: FilePrediction, files_by_name: dict[str, FilePrediction]
) -> list[tuple[str, str]]:
    point, original = view.summary.operating_point, files_by_name.get(row.original or "")
    threshold = f" at a threshold of {point.threshold:.3g}" if point else ""
    definitions = {
        "Score": f"{row.score:.3f}: {_format_prediction(row)}{threshold}",
        "Original": original and f"{original.score:.3f}: {_format_prediction(original)} ({original.file})",
        "Why": _explain_prediction(row, original),
        "Category": str(view.get_category(row.category)),
        "Packer": row.packer,
        TOOL_HEADING: row.manifest.get(WRAPPER),
        "Trained on": "yes, so its score is no test of the model" if row.trained_on else None,
        "Leading concepts": None if row.contributions else ", ".join(row.concepts),
        "SHA-256": row.sha256,
    }
    return [(term, escape_unprintable(value)) for term, value in definitions.items() if value]


def _explain_prediction(row: FilePrediction, original: FilePrediction | None) -> str:
    sentences = []
    if original and original.flagged != row.flagged:
        sentences.append("The original has the opposite prediction, so wrapping alone changed it.")
    if row.contributions and row.concepts:
        causes = ", ".join(map(row.describe_concept, row.concepts))
        sentences.append(f"The score is {'high' if row.flagged else 'low'} mainly because of: {causes}.")
    return " ".join(sentences)


def _list_contribution_tables(view: ResultView, row: FilePrediction) -> list[dict[str, Any]]:
    def build_row(label: str, value: float, concept: Concept, finding_index: int | None = None) -> list[Any]:
        return [escape_unprintable(label), round(value, 3), concept.verdict, finding_index]

    dataset = view.result.datasets[0].name
    concept_rows = [
        build_row(row.describe_concept(concept), value, concept)
        for concept, value in sorted(row.contributions.items(), key=lambda item: -abs(item[1]))
        if abs(value) >= MIN_SHOWN_CONTRIBUTION
    ]
    feature_rows = [
        build_row(
            cause.format_text(), cause.contribution, cause.concept, view.get_finding_index(dataset, cause.feature)
        )
        for cause in row.features
    ]
    tables = {"Contribution by concept": concept_rows, "Contribution of the top features": feature_rows}
    return [{"title": title, "rows": rows} for title, rows in tables.items() if rows]


def describe_file_contributions(view: ResultView) -> str:
    """Return the note below each file's contributions."""
    if not any(row.contributions for row in view.result.files):
        return "No contributions were measured for single files."
    return (
        "Each value is how far one concept or feature moves the model's output, compared with the average file of the "
        "opposite prediction. Positive is towards malicious. Compare the values with each other: they do not add up to "
        "the score, and for boosted trees they are log-odds. Features are classified for this file, which can differ "
        "from their class over all files."
    )
