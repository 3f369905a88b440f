"""Overrides made on the page survive reloads, closed dialogs and existing verdict files."""

import json
import shutil
import tomllib

import pytest

import dehusk
from dehusk.evidence.overrides import Overrides
from tests.report.browser import download_verdicts, open_finding, override_finding
from tests.report.firefox import start_firefox
from tests.report.untrusted_inputs import BEHAVIOUR, CERTIFICATE, NAMES
from tests.runtime.loopback import wait_until

HANDWRITTEN_FILE = "\r\n".join(
    [
        "\ufeffversion = 1  # a comment",
        "[[verdict]]",
        f"feature = '''{CERTIFICATE}'''",
        "concept = 'layout'",
        'reason = """',
        'Two "quoted" \\u00e9 \\',
        '   lines # and no comment"""',
        "",
        "[[ verdict ]]",
        '"feature" = "not in\\tthis table"',
        'concept = "api"',
        'verdict = "behaviour"',
        "reason = 'C:\\new'",
        "bears_on_security = false",
    ]
)


def read_entries(path):
    return {entry["feature"]: entry for entry in tomllib.loads(path.read_text("utf-8-sig"))["verdict"]}


def test_overrides_survive_reload(open_page, get_result_directory, tmp_path):
    page = open_page(get_result_directory("audit"))
    override_finding(page, BEHAVIOUR, "packing", "First.")
    assert "Not saved yet" in page.text_content("#overrides")
    download_verdicts(page, tmp_path / "first.toml")
    assert "Saved 1 override to verdicts.toml" in page.text_content("#overrides")
    page.reload()
    override_finding(page, CERTIFICATE, "layout", "Second.")
    entries = read_entries(download_verdicts(page, tmp_path / "second.toml"))
    assert {name: entry["concept"] for name, entry in entries.items()} == {BEHAVIOUR: "packing", CERTIFICATE: "layout"}

    dehusk.rejudge(get_result_directory("audit"), tmp_path / "second.toml", out=tmp_path / "applied")
    assert not open_page(tmp_path / "applied").is_visible("#overrides"), "applied overrides are not pending"
    assert not open_page(get_result_directory("mitigation")).is_visible("#overrides"), "storage is per result"
    page = open_page(get_result_directory("audit"))
    page.click("#discard")
    page.reload()
    assert page.locator(".pending").count() == 0


def test_overrides_survive_reload_in_firefox(get_result_directory, tmp_path):
    pytest.importorskip("websockets")
    if not (executable := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not on the PATH")
    directory, downloads = get_result_directory("audit"), tmp_path / "downloads"
    features = [finding.feature for finding in dehusk.Result.read(directory).findings]
    downloads.mkdir()
    with start_firefox(executable, tmp_path / "profile", downloads) as firefox:
        firefox.open_url((directory / "report.html").as_uri())
        for count, feature in enumerate((BEHAVIOUR, CERTIFICATE), 1):
            status = firefox.evaluate_script(f"""{{
                const select = (selector) => document.querySelector(selector);
                select('#findings [data-finding="{features.index(feature)}"]').click();
                select("#concept").value = "layout";
                select("#reason").value = {json.dumps(feature)};
                select("#override").click();
                select("#save").click();
                select("#overrides [role=status]").textContent;
            }}""")
            assert status.startswith(f"Saved {count} override")
            wait_until(lambda n=count: sum(path.stat().st_size > 0 for path in downloads.glob("*.toml")) == n, 60)
            firefox.reload_page()
    assert sorted(list(read_entries(path)) for path in downloads.glob("*.toml")) == [
        [BEHAVIOUR],
        [BEHAVIOUR, CERTIFICATE],
    ]


def test_loaded_verdict_file_merges_with_page_overrides(open_page, get_result_directory, tmp_path):
    path = tmp_path / "verdicts.toml"
    path.write_bytes(HANDWRITTEN_FILE.encode())
    page = open_page(get_result_directory("audit"))
    override_finding(page, BEHAVIOUR, "packing", "From the page.")
    page.set_input_files("#load", path)
    page.wait_for_selector("#load-status:has-text('Loaded 2 overrides')")
    saved = Overrides.read_file(download_verdicts(page, tmp_path / "saved.toml")).get_classifications()
    assert saved.pop(BEHAVIOUR).concept == "packing"
    assert saved == Overrides.read_file(path).get_classifications()


def test_page_loads_its_own_verdict_file(open_page, get_result_directory, tmp_path):
    page = open_page(get_result_directory("audit"))
    for name in NAMES:
        override_finding(page, name, "text", "'''\"\"\" \\ 🙂")
    first = download_verdicts(page, tmp_path / "first.toml")
    page.click("#discard")
    page.set_input_files("#load", first)
    page.wait_for_selector("#load-status:has-text('Loaded 4 overrides')")
    assert download_verdicts(page, tmp_path / "second.toml").read_bytes() == first.read_bytes()


def test_page_rejects_invalid_verdict_files(open_page, get_result_directory):
    page = open_page(get_result_directory("audit"))
    for content, message in {
        '[[verdict]]\nfeature = "unterminated': "line 2: expected a value",
        "[[verdict]]\nfeature = 'a'\nconcept = 'magic'\nreason = 'r'": "entry 1 has the unknown concept magic",
        "verdict = [{feature = 'a', concept = 'api'}]": "entry 1 has no reason",
        "verdict = [": "line 1: expected a value",
        "version = 2": "version is 2",
        "name = 'another file'": "not a verdict file",
    }.items():
        page.set_input_files("#load", {"name": "bad.toml", "mimeType": "text/plain", "buffer": content.encode()})
        page.wait_for_selector(f"#load-status:has-text('{message}')", timeout=10_000)
        assert not page.is_visible("#overrides")


def test_typed_reason_survives_escape_drag_and_reload(open_page, get_result_directory):
    page = open_page(get_result_directory("audit"))
    open_finding(page, BEHAVIOUR)
    page.fill("#reason", "Half a thought")
    page.hover("#reason")
    page.mouse.down()
    page.mouse.move(5, 400)
    page.mouse.up()
    assert page.is_visible("#panel"), "a drag that ends on the backdrop must not close the panel"
    page.keyboard.press("Escape")
    page.reload()
    open_finding(page, CERTIFICATE)
    assert page.input_value("#reason") == ""
    page.mouse.click(5, 400)
    open_finding(page, BEHAVIOUR)
    assert page.input_value("#reason") == "Half a thought"
