"""The page, driven in headless Chromium."""

import shutil
import subprocess

import pytest

import dehusk
from dehusk.core.text import escape_unprintable
from dehusk.report.sections.files import build_files_section
from dehusk.report.table import format_percent
from dehusk.report.view import ResultView
from dehusk.workflows.result import Result
from tests.mitigation.tables import make_confounded_table
from tests.report.browser import download_verdicts, list_visible_findings, open_finding
from tests.report.untrusted_inputs import BEHAVIOUR, CERTIFICATE, HTML, NAMES, SAMPLE_TEXT, TABLE_NAME, TERMINAL

KINDS = ("audit", "study", "mitigation")
EXPAND_ALL = "document.querySelectorAll('details').forEach((details) => { details.open = true; })"
OPEN_EVERY_FINDING = """[...document.querySelectorAll('#findings .name')].map((name) => {
    name.click();
    return [document.querySelector('#panel-content code').textContent, document.querySelectorAll('img').length];
})"""
REASON = "It is \"fine\": C:\\new\\x </script> '''\nsecond line \u202e é 🙂"


def test_page_shows_conclusion_first_and_fits_phone_width(open_page, result_directory):
    page, result = open_page(result_directory), Result.read(result_directory)
    assert page.text_content("h1") == (result.mitigation or result.summary).sentence
    assert page.locator(".conclusion").bounding_box()["y"] < 100
    assert page.evaluate("[...document.querySelectorAll('nav a')].every((link) => document.querySelector(link.hash))")
    page.set_viewport_size({"width": 360, "height": 700})
    page.evaluate(EXPAND_ALL)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("kind", KINDS)
def test_untrusted_names_render_as_text(open_page, get_result_directory, kind):
    page = open_page(get_result_directory(kind))
    assert TABLE_NAME in page.title()
    assert TABLE_NAME in page.text_content(".subject")
    for section in ("#findings", "#trees"):
        assert set(page.locator(f"{section} .name").all_text_contents()) >= set(map(escape_unprintable, NAMES))
    names, images = zip(*page.evaluate(OPEN_EVERY_FINDING), strict=True)
    assert set(names) >= set(map(escape_unprintable, NAMES))
    assert not any(images)
    assert page.evaluate("[window.ran, document.scripts.length]") == [None, 2]


def test_finding_dialog_highlights_bytes(open_page, get_result_directory):
    page, finding = open_page(get_result_directory("files")), Result.read(get_result_directory("files")).findings[0]
    hit = finding.observation.excerpts[0]
    open_finding(page, finding.feature)
    excerpt = page.locator("#panel-content .hit").first
    marks = excerpt.locator("pre mark").all_text_contents()
    assert bytes.fromhex(" ".join(marks[::2])) == bytes.fromhex(hit.hex)[slice(*hit.hit_range)]
    assert hit.file in excerpt.text_content()
    assert SAMPLE_TEXT in excerpt.text_content()
    assert page.locator("img").count() == 0


def test_findings_table_sorts_and_filters(open_page, get_result_directory):
    page, findings = open_page(get_result_directory("audit")), Result.read(get_result_directory("audit")).findings
    contributions = {escape_unprintable(finding.feature): finding.contribution for finding in findings}
    heading = page.locator("#findings th", has_text="Contribution")
    for order, descending in (("descending", True), ("ascending", False)):
        heading.locator("button").click()
        assert heading.get_attribute("aria-sort") == order
        assert [contributions[name] for name in list_visible_findings(page)] == sorted(
            contributions.values(), reverse=descending
        )
    page.select_option("[data-filter=Verdict]", "behaviour")
    assert list_visible_findings(page) == [BEHAVIOUR]
    page.fill("#findings [type=search]", "ONERROR")
    assert list_visible_findings(page) == []
    page.select_option("[data-filter=Verdict]", "")
    assert list_visible_findings(page) == [HTML]
    assert page.text_content("#findings [role=status]") == f"1 of {len(findings)} rows"


def test_long_table_starts_truncated(open_page, get_result_directory):
    page = open_page(get_result_directory("files"))
    rows = page.locator("#files tbody tr:visible")
    assert rows.count() == 15
    page.click("#files .more")
    assert rows.count() == 120


@pytest.mark.parametrize("kind", KINDS)
def test_tree_node_opens_finding(open_page, get_result_directory, kind):
    page, root = (
        open_page(get_result_directory(kind)),
        Result.read(get_result_directory(kind)).runs[0].surrogate.nodes[0],
    )
    page.evaluate(EXPAND_ALL)
    page.locator(".tree .name").first.click()
    assert page.locator("#panel-content code").first.inner_text() == escape_unprintable(root.feature)


def test_keyboard_overrides_verdict(open_page, get_result_directory):
    page = open_page(get_result_directory("audit"))
    keyboard = page.keyboard

    def press_tab_until(selector):
        for _ in range(40):
            keyboard.press("Tab")
            if page.evaluate("(selector) => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab never reaches {selector}")

    press_tab_until("nav a[href='#findings']")
    keyboard.press("Enter")
    press_tab_until("#findings [type=search]")
    keyboard.type("remotethread")
    press_tab_until("#findings .name")
    keyboard.press("Enter")
    assert page.is_visible("#panel")
    keyboard.press("Escape")
    assert not page.is_visible("#panel")
    assert page.evaluate("document.activeElement.title") == BEHAVIOUR
    keyboard.press("Enter")
    press_tab_until("#concept")
    keyboard.type("pack")
    press_tab_until("#reason")
    keyboard.type("The stub's.")
    press_tab_until("#override")
    keyboard.press("Enter")
    assert page.text_content(".pending") == "to be packing"
    press_tab_until("#save")


@pytest.mark.parametrize("kind", KINDS)
def test_override_round_trips(open_page, get_result_directory, run_command, tmp_path, kind):
    page, before = open_page(get_result_directory(kind)), Result.read(get_result_directory(kind))
    for name in NAMES:
        open_finding(page, name)
        page.select_option("#concept", "api")
        page.select_option("#security", "true")
        page.fill("#reason", REASON)
        page.click("#override")
    verdicts = download_verdicts(page, tmp_path / "verdicts.toml")
    run_command("report", get_result_directory(kind), "--verdicts", verdicts, "--out", tmp_path / "overridden")

    after = Result.read(tmp_path / "overridden")
    overridden = {f.feature: (f.concept, f.grade, f.reason, f.bears_on_security) for f in after.findings if f.overruled}
    assert overridden == dict.fromkeys(NAMES, ("api", "analyst", REASON, True))
    moved = sum(finding.importance for finding in before.findings if finding.feature in NAMES)
    assert after.summary.share["behaviour"] == pytest.approx(before.summary.share["behaviour"] + moved)
    assert "An analyst has overridden 4 verdicts" in open_page(tmp_path / "overridden").text_content("header")


def test_saving_keeps_applied_overrides_and_drops_removed_ones(open_page, get_result_directory, tmp_path):
    entries = {"not in this table": "text", BEHAVIOUR: "packing", CERTIFICATE: "layout"}
    earlier = tmp_path / "earlier.toml"
    earlier.write_text(
        "".join(f"[[verdict]]\nfeature='''{f}'''\nconcept='{c}'\nreason='r'\n" for f, c in entries.items())
    )
    dehusk.rejudge(get_result_directory("audit"), earlier, out=tmp_path / "overridden")
    page = open_page(tmp_path / "overridden")
    assert "stale" in page.text_content("#reliance")
    open_finding(page, TERMINAL)
    page.click("#override")
    assert page.is_visible("#panel"), "an override needs a reason"
    page.click("#close")
    open_finding(page, BEHAVIOUR)
    page.click("#remove")
    later = dehusk.rejudge(tmp_path / "overridden", download_verdicts(page, tmp_path / "later.toml"))
    assert {name: override.concept for name, override in later.overrides.items()} == {
        "not in this table": "text",
        CERTIFICATE: "layout",
    }


def test_page_supports_dark_theme_and_prints_light(open_page, get_result_directory):
    page = open_page(get_result_directory("audit"))
    background, white = "getComputedStyle(document.body).backgroundColor", "rgb(255, 255, 255)"
    assert page.evaluate(background) == white
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != white
    page.click("#theme")
    assert page.evaluate(background) == white
    page.click("#theme")
    page.emulate_media(media="print")
    assert page.evaluate(background) == white
    assert not page.is_visible("nav")


def test_notebook_frame_isolates_page(open_page, get_result_directory, tmp_path):
    result, notebook = Result.read(get_result_directory("audit")), tmp_path / "notebook.html"
    notebook.write_text(f"<!doctype html><meta charset=utf-8>{result._repr_html_()}", "utf-8")
    page = open_page(notebook)
    frame = page.frame_locator("iframe")
    frame.locator("nav a[href='#findings']").click()
    frame.locator("#findings .name").first.click()
    assert frame.locator("#panel-title").inner_text() == escape_unprintable(result.findings[0].label)
    assert frame.locator("h1").text_content() == result.summary.sentence
    assert page.evaluate("[document.styleSheets.length, document.scripts.length]") == [0, 0]


def test_files_table_finds_flagged_file_among_2000(open_page, get_result_directory, tmp_path):
    result = Result.read(get_result_directory("files"))
    template = next(row for row in result.files if row.flagged)
    files = [template.replace_fields(file=f"app{index}.exe", score=1 - index / 5000) for index in range(1999)]
    files[-1] = files[-1].replace_fields(file=HTML, original="original.exe")
    files.append(template.replace_fields(file="original.exe", score=0.125, flagged=False))
    result.replace_fields(files=tuple(files)).save(tmp_path)
    page = open_page(tmp_path)
    page.select_option("#files [data-filter=Outcome]", "true positive")
    assert page.text_content("#files [role=status]") == "15 of 1,999 matching rows"
    page.fill("#files [type=search]", "ONERROR")
    page.locator("#files tbody tr:visible .name").click()
    assert page.text_content("#panel-title") == HTML
    assert "0.125: not flagged (original.exe)" in page.text_content("#panel")
    values = page.locator("#panel table").first.locator("td.change").all_text_contents()
    assert float(values[0]) == round(max(template.contributions.values(), key=abs), 3)
    assert not page.is_visible("#override")
    assert page.locator("img").count() == 0


def test_files_table_keeps_flagged_files_when_truncated(get_result_directory, monkeypatch):
    monkeypatch.setattr("dehusk.report.sections.files.MAX_PAGE_FILES", 60)
    result = Result.read(get_result_directory("files"))
    files = [row.replace_fields(category="M") for row in result.files]  # every unflagged file becomes an error
    section = build_files_section(ResultView(result.replace_fields(files=tuple(files))))
    assert "This page holds 60 files" in section.blocks[0].text
    visible_names = {row[0].file for row in section.blocks[1].table.select_visible().rows}
    assert visible_names == {row.file for row in files if row.flagged}


def test_first_screen_shows_cost_of_mitigation(open_page, tmp_path):
    options = {"mix": "9:1:1:9", "remedies": "combined", "params": {"n_estimators": 15}}
    result = dehusk.mitigate(make_confounded_table(), out=tmp_path, **options)
    before, after = (remedy.errors for remedy in result.remedies)
    costs = {code for code in before if after[code] > before[code]}
    page = open_page(tmp_path)
    cards = page.locator(".metrics .cost").all()
    assert len(cards) == len(costs) > 0
    for card in cards:
        code, box = card.locator("dt").text_content().split()[1], card.bounding_box()
        assert f"{format_percent(before[code])} → {format_percent(after[code])}" in card.text_content()
        assert box["y"] + box["height"] < 800
    assert page.is_visible(".conclusion .mark") == result.mitigation.provisional
    assert "--model DIR/model.ubj" in page.text_content("#usage")


def test_page_defines_each_term_once_at_first_use(open_page, get_result_directory):
    page = open_page(get_result_directory("study"))
    terms = page.locator(".terms dt").all_text_contents()
    assert len(terms) == len(set(terms))
    assert {"mix", "decision share", "wrapper, artifact"} <= set(page.locator("header .terms dt").all_text_contents())
    assert set(terms) <= {term.partition(" (")[0] for term in page.locator("#glossary dt").all_text_contents()}


def test_narrow_page_marks_tables_that_scroll(open_page, get_result_directory):
    page = open_page(get_result_directory("audit"))
    assert page.locator("#findings .overflows").count() == 0
    page.set_viewport_size({"width": 390, "height": 800})
    cue = page.wait_for_selector("#findings .overflows .scroll").evaluate(
        "(table) => getComputedStyle(table, '::before').content"
    )
    assert "Scroll" in cue


def test_printed_page_repeats_headings_and_notes_collapsed_content(open_page, get_result_directory, tmp_path):
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not on the PATH")
    page = open_page(get_result_directory("files"))
    page.click("#files .more")
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    text = subprocess.run(["pdftotext", "-layout", tmp_path / "report.pdf", "-"], capture_output=True, text=True).stdout
    file_pages = [sheet for sheet in text.split("\f") if "true negative" in sheet or "true positive" in sheet]
    assert len(file_pages) > 1
    assert all("Outcome" in sheet for sheet in file_pages)
    assert "collapsed and not printed" in " ".join(text.split())
    assert "Each tree imitates" in text
    assert not page.is_visible("#trees p"), "sections are collapsed again after printing"
