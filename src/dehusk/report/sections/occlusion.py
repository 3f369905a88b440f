"""The structures that a byte model's predictions depend on."""

from dataclasses import replace

from dehusk.report.blocks import Paragraph, Section
from dehusk.report.table import Column, Table
from dehusk.report.view import ResultView

HEADLINE_STRUCTURE_COUNT = 5
PARSED_NOTE = (
    "Overwriting a structure that a parser needs may change the prediction only because the file no longer parses. "
    "The decision shares leave those fields intact."
)


def build_occlusion_section(view: ResultView) -> Section | None:
    if not view.summary.structures:
        return None
    introduction = (
        "The model reads bytes. Each structure was overwritten in memory, once with zeros and once with random bytes, "
        "in a sample of flagged and unflagged files."
    )
    return Section("Occluded structures", [Paragraph(introduction), _build_structure_table(view)], implies_verdict=True)


def build_headline_table(view: ResultView) -> Table | None:
    """Return the structures that change the most predictions, or None if none changes any."""
    table = _build_structure_table(view).select_columns(
        "Structure", "Concept", "Files", "Predictions changed", "Parser needs it"
    )
    rows = [row for row in table.rows if row[3].value][:HEADLINE_STRUCTURE_COUNT]
    note = PARSED_NOTE * any(row[4] for row in rows)
    return (
        replace(table, title="Predictions changed by overwriting a structure", rows=rows, note=note) if rows else None
    )


def _build_structure_table(view: ResultView) -> Table:
    columns = [Column("Structure"), Column("Concept"), Column("Files", "count"), Column("Predictions changed", "bar")]
    columns += [Column("Parser needs it", export_name="parsed"), Column("Flagged", "count", visible=False)]
    columns += [Column(fill, "count", group) for group in ("To benign", "To malicious") for fill in ("Zeros", "Random")]
    rows = [
        (
            *(name, structure.concept or "mixed", structure.files, structure.changed, structure.is_parsed),
            structure.flagged,
            *(counts[fill] for counts in (structure.to_benign, structure.to_malicious) for fill in ("zeros", "random")),
            structure.rejected,
        )
        for name, structure in view.summary.structures.items()
    ]
    columns.append(Column("Model errors", "count", visible=any(row[-1] for row in rows)))
    return Table("", columns, rows, "structures", note=PARSED_NOTE)
