"""Every file that is rendered from a result."""

from dehusk.report.latex import render_latex
from dehusk.report.markdown import render_markdown
from dehusk.report.page import render_page
from dehusk.report.sections import build_sections
from dehusk.report.table_export import find_named_tables, get_csv_path, render_csv
from dehusk.report.view import ResultView
from dehusk.schema.result import ResultDocument


def render_outputs(result: ResultDocument) -> dict[str, bytes]:
    """Return the content of each output file, by path relative to the output directory."""
    view = ResultView(result)
    sections = build_sections(view)
    texts = {"report.html": render_page(view, sections), "summary.md": render_markdown(view)}
    remark = "Synthetic data." * any(dataset.synthetic for dataset in result.datasets)
    for table in find_named_tables(sections):
        texts[get_csv_path(table)] = render_csv(table)
        if table.for_paper:
            texts[f"tables/{table.name}.tex"] = render_latex(table, remark)
    files = {name: text.encode() for name, text in texts.items()}
    if result.study:
        from dehusk.report.figures import render_figures

        files |= render_figures(list(sections.values()), remark)
    return files
