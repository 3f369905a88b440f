"""The contents of an output directory: privacy, determinism, and results without a verdict."""

import hashlib
import re

import dehusk
from dehusk.report.blocks import Chart, find_blocks
from dehusk.report.outputs import render_outputs
from dehusk.report.sections import study
from dehusk.report.view import ResultView
from dehusk.workflows.result import Result
from tests.report.untrusted_inputs import SECRET


def read_text_outputs(directory):
    paths = (path for path in directory.rglob("*") if path.suffix in (".html", ".md", ".csv", ".tex", ".json"))
    return {path.name: path.read_text("utf-8") for path in paths}


def test_outputs_contain_no_local_path(result_directory):
    written = read_text_outputs(result_directory)
    assert "verdicts=verdicts.toml" in written["report.html"]
    assert [name for name, text in written.items() if "home-of-the-user" in text] == []


def test_redaction_removes_bytes_file_names_and_hashes(get_result_directory, run_command, tmp_path):
    source = get_result_directory("files")
    hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in source.parent.glob("samples/*.exe")]
    hit = Result.read(source).findings[0].observation.excerpts[0]
    private = [SECRET, "onerror", hit.hex, *hashes]
    everything = "".join(read_text_outputs(source).values())
    assert all(secret in everything for secret in private)

    printed = run_command("report", source, "--redact", "--out", tmp_path / "shared")
    written = read_text_outputs(tmp_path / "shared") | {"terminal": printed}
    assert [(name, secret) for name, text in written.items() for secret in private if secret in text] == []
    assert "<pre>" not in written["report.html"]
    assert "Redacted" in written["summary.md"]
    redacted, original = (Result.read(directory).summary for directory in (tmp_path / "shared", source))
    assert list(redacted.swaps.groups.values()) == list(original.swaps.groups.values())  # keyed by feature name
    assert redacted.replace_fields(swaps=original.swaps, alerts=original.alerts) == original


def test_rendering_is_deterministic(get_result_directory):
    directory = get_result_directory("study")
    rendered = render_outputs(Result.read(directory))
    assert [name for name, content in rendered.items() if (directory / name).read_bytes() != content] == []


def test_study_writes_paper_tables_and_figures(get_result_directory):
    tables, figures = (sorted((get_result_directory("study") / part).iterdir()) for part in ("tables", "figures"))
    for start in ("table_1_", "table_2-4_", "table_5_", "table_6-7_", "table_8_", "figure_2-4_", "rq1_shares"):
        assert {path.suffix for path in tables if path.name.startswith(start)} == {".csv", ".tex"}
    assert [(path.name[:9], path.read_bytes()[:4]) for path in figures] == [
        (start, magic) for start in ("figure_2-", "figure_2-", "rq1_shift") for magic in (b"%PDF", b"\x89PNG")
    ]


def test_chance_level_model_renders_no_conclusion(get_result_directory, tmp_path):
    table = next(get_result_directory("audit").parent.glob("*.parquet"))
    result = dehusk.audit(table, lambda rows: rows["sectionsMaxEntropy"] % 1, runs=1, out=tmp_path)
    page, summary = ((tmp_path / name).read_text("utf-8") for name in ("report.html", "summary.md"))
    assert "not clearly better than chance" in result.summary.unsupported
    assert summary.startswith("## dehusk audit: No conclusion")
    assert "artifact" not in summary
    assert 'class="metrics"' not in page
    assert 'class="stack"' not in page
    assert re.search(r'<details class="section"><summary><h3>Features</h3>\s*<i class="mark">For diagnosis only', page)


def test_study_without_malicious_packing_labels_has_no_sweep_chart(get_result_directory):
    result = dehusk.Result.read(get_result_directory("study"))
    counts = {"UB": 50, "PB": 50, "UM": 0, "PM": 0, "M": 100}
    cells = tuple(cell.model_copy(update={"asked": counts, "achieved": counts}) for cell in result.study.cells)
    result = result.model_copy(update={"study": result.study.model_copy(update={"cells": cells})})
    assert not list(find_blocks(Chart, study.build_answers_section(ResultView(result)).blocks))
