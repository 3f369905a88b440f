"""The numbers on each kind of page equal those in result.json, before and after overrides."""

import json

import pytest

import dehusk
from dehusk.report.table import format_percent
from tests.report.untrusted_inputs import BEHAVIOUR, NAMES

READ_TABLES = """(selector) => [...document.querySelectorAll(`${selector} figure:has(table)`)].map((figure) => ({
    title: figure.querySelector('figcaption')?.textContent ?? '',
    isStale: figure.classList.contains('stale'),
    rows: [...figure.querySelectorAll('tbody tr')].map((row) => Object.fromEntries(
        [...figure.querySelectorAll('th[scope=col]')].map((heading, index) => [
            heading.textContent.replace(/ \\(bars.*/, ''),
            row.cells[index].dataset.value ? Number(row.cells[index].dataset.value) : row.cells[index].textContent,
        ]))),
}))"""


@pytest.fixture(params=[False, True], ids=["measured", "overridden"])
def open_result(request, open_page, get_result_directory, tmp_path):
    """A function from a kind of result to its page and its parsed result.json."""

    def open_kind(kind):
        directory = get_result_directory(kind)
        if request.param:
            overrides = dict.fromkeys(NAMES, "certificate") | {BEHAVIOUR: "packing"}
            entries = (
                f"feature={json.dumps(name)}\nconcept='{concept}'\nreason='r'" for name, concept in overrides.items()
            )
            (tmp_path / "verdicts.toml").write_text("".join(f"[[verdict]]\n{entry}\n" for entry in entries))
            dehusk.rejudge(directory, tmp_path / "verdicts.toml", out=(directory := tmp_path / "overridden"))
        return open_page(directory), json.loads((directory / "result.json").read_text("utf-8"))

    return open_kind


def read_table(page, selector, title=""):
    return next(table for table in page.evaluate(READ_TABLES, selector) if table["title"].startswith(title))


def approximate(value):
    return pytest.approx(value, rel=1e-5, abs=1e-9)


def assert_share_bar_matches(page, summary):
    items = page.locator("header .shares [data-verdict]")
    displayed = {item.get_attribute("data-verdict"): item.locator("b").text_content() for item in items.all()}
    assert displayed.keys() >= {"artifact", "behaviour"}
    assert displayed == {name: format_percent(summary["decisions"]["verdicts"][name]["value"]) for name in displayed}
    assert ("stale" in page.text_content("header .shares figcaption")) == ("decisions" in summary["stale"])


def test_audit_page_matches_result(open_result):
    page, result = open_result("audit")
    summary = result["summary"]
    assert page.text_content("h1") == summary["sentence"]
    assert_share_bar_matches(page, summary)
    metrics = (summary["balanced_accuracy"], summary["robustness"]["worst_error"])
    assert page.locator(".metrics b").all_text_contents() == [format_percent(metric["value"]) for metric in metrics]
    concepts = read_table(page, "#decisions", "By concept")
    assert sum(row["Decision share"] for row in concepts["rows"]) == pytest.approx(1, abs=1e-4)
    for row in concepts["rows"]:
        assert row["Decision share"] == approximate(summary["decisions"]["concepts"][row["Concept"]]["value"])
    assert concepts["isStale"] == bool(result["overrides"])
    assert [(row["Contribution"], row["Concept"]) for row in read_table(page, "#findings")["rows"]] == [
        (approximate(finding["contribution"]), finding["concept"]) for finding in result["findings"]
    ]
    errors = {row["Category"][:2]: row["Error"] for row in read_table(page, "#errors")["rows"]}
    assert errors == {code: approximate(rate["value"]) for code, rate in summary["errors"].items()}
    if result["overrides"]:
        assert "unknown meaning" not in page.text_content("h1"), "every unknown feature was overridden"


def test_study_page_matches_result(open_result):
    page, result = open_result("study")
    cells = result["study"]["cells"]
    assert page.text_content("h1") == result["summary"]["sentence"]
    answers = page.locator("header .question-answer .badge").all_text_contents()
    assert answers == [answer["answer"].capitalize() for answer in result["study"]["answers"]]
    table = read_table(page, "#answers", "What each model decides on")
    assert [(row["Mix"], row["Artifact"], row["Leading concept"]) for row in table["rows"]] == [
        (
            cell["composition"],
            approximate(cell["summary"]["decisions"]["verdicts"]["artifact"]["value"]),
            cell["summary"]["leading_concept"] or "no single one",
        )
        for cell in cells
    ]
    assert table["isStale"] == bool(result["overrides"])
    assert page.locator("#answers .chart .sublabel").all_text_contents() == [cell["composition"] for cell in cells]
    assert page.locator("#answers .chart .interval").count() >= len(cells)
    assert "Leading concept" not in page.text_content("#trust"), "that label means the model's, not a tree's"


def test_mitigation_page_matches_result(open_result):
    page, result = open_result("mitigation")
    chosen = next(remedy for remedy in result["remedies"] if remedy["chosen"])
    assert page.text_content("h1") == result["mitigation"]["sentence"]
    assert page.locator(".metrics b").first.text_content() == format_percent(chosen["worst_error"]["value"])
    assert_share_bar_matches(page, result["summary"])
    rows = read_table(page, "#mitigations", "All mitigations")["rows"]
    assert [(row["Worst error"], row["Mean accuracy"]) for row in rows] == [
        (approximate(remedy["worst_error"]["value"]), approximate(remedy["mean_accuracy"]))
        for remedy in result["remedies"]
    ]
