"""One real result of each kind, created once per session, and a browser."""

import shutil
import sys
from functools import cache

import pytest

import dehusk
from dehusk.cli.main import main
from tests.report.untrusted_inputs import write_files, write_table

QUICK = {"params": {"n_estimators": 12, "max_depth": 6, "learning_rate": 0.6}, "workers": 1}
WORKFLOWS = {
    "audit": lambda home, **options: dehusk.audit(write_table(home), runs=2, ablations=1, **options),
    "files": lambda home, **options: dehusk.audit(write_files(home / "samples"), runs=1, ablations=0, **options),
    "study": lambda home, **options: dehusk.study(
        write_table(home), "xgboost", mix=["5:0:0:5", "0:5:0:5"], runs=2, **options
    ),
    "mitigation": lambda home, **options: dehusk.mitigate(write_table(home), remedies="reweight-packing", **options),
}


@pytest.fixture(scope="session")
def get_result_directory(tmp_path_factory):
    """A function from a key of WORKFLOWS to that result's output directory. Tests must not modify it."""

    @cache
    def create_result_directory(kind):
        home = tmp_path_factory.mktemp("home-of-the-user")
        (home / "verdicts.toml").write_text("version = 1")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DEHUSK_CACHE", str(home / "cache"))
            WORKFLOWS[kind](home, out=home / "out", verdicts=home / "verdicts.toml", **QUICK)
        return home / "out"

    return create_result_directory


@pytest.fixture(params=WORKFLOWS)
def result_directory(request, get_result_directory):
    return get_result_directory(request.param)


@pytest.fixture
def run_command(monkeypatch, capsys):
    """A function that runs `dehusk`, asserts exit code 0 and returns its stdout."""

    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["dehusk", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as exit_info:
            main()
        printed = capsys.readouterr()
        assert not exit_info.value.code, printed.err
        return printed.out

    return run_main


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=executable) as launched:
        yield launched


@pytest.fixture
def open_page(browser):
    """A function that opens a report. Any console message, script error or other request fails the test."""
    errors, opened = [], set()

    def navigate(path):
        path = path / "report.html" if path.is_dir() else path
        opened.add(path.as_uri())
        page.goto(path.as_uri())
        return page

    with browser.new_context(offline=True, viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on("request", lambda request: request.url in opened or errors.append(request.url))
        yield navigate
    assert errors == []
