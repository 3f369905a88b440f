"""The manual's commands: every one must parse, and the tutorials must run."""

import json
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import lightgbm
import pytest
from typer.main import get_command

import dehusk
from dehusk.cli.main import app, main
from dehusk.pe.synthetic import demo_corpus
from tests.planted import make_planted_table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def read_commands(page):
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("dehusk ")]


@pytest.fixture
def run_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(demo_corpus, "FILES_PER_CLASS", 60)

    def run_tutorial(name):
        codes = []
        for command in read_commands(ROOT / "docs" / name):
            monkeypatch.setattr(sys, "argv", command)
            with pytest.raises(SystemExit) as exit_info:
                main()
            codes.append(exit_info.value.code)
        return codes

    return run_tutorial


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_commands_parse_and_links_resolve(page):
    for _, name, *arguments in read_commands(page):
        get_command(app).commands[name].make_context(name, arguments)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_researcher_tutorial_runs(run_tutorial):
    make_planted_table(800).to_csv("features.csv", index=False)
    assert run_tutorial("for-researchers.md") == [0, 0, 0, 0]


@pytest.mark.skipif(shutil.which("upx") is None, reason="upx is not installed")
def test_engineer_tutorial_runs(run_tutorial):
    demo_corpus.write_demo_corpus(Path("samples")).unlink()
    Path("samples/benign/synthetic_000.exe").rename("samples/benign/tool.exe")
    data = dehusk.extract("samples", "ember3")
    training = lightgbm.Dataset(data.to_numpy(), data.labels)
    model = lightgbm.train({"objective": "binary", "verbosity": -1, "min_data_in_leaf": 5}, training, 30)
    for name in ("detector.txt", "detector-next.txt"):
        model.save_model(name)
    assert run_tutorial("for-engineers.md") == [0] * 7
    assert dehusk.Result.read("wrappers").summary.wrappers["upx"].pairs > 0
    assert len(Path("audit/files.csv").read_text().splitlines()) == 121


def test_analyst_tutorial_runs(run_tutorial):
    Path("verdicts.toml").write_text(read_code_blocks(ROOT / "docs/formats.md", "toml")[0])
    assert run_tutorial("for-analysts.md") == [0, 0, 0]
    result = dehusk.Result.read("demo-report")
    assert (result.datasets[0].synthetic, result.summary.leading_concept) == (True, "certificate")
    assert (result.findings[0].grade, list(result.overrides)) == ("observed", ["imp_getasynckeystate"])


def test_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_planted_table(600).to_csv("features.csv", index=False)
    exec(read_code_blocks(ROOT / "docs/python.md", "python")[0], names := {})
    assert names["result"].summary.leading_concept == "certificate"


def test_published_schema_matches_result_model():
    def list_fields(schema):  # the rest varies with pydantic's version
        return {name: list(part.get("properties", ())) for name, part in (schema["$defs"] | {"": schema}).items()}

    published = json.loads((ROOT / "docs/result.schema.json").read_text())
    assert list_fields(published) == list_fields(dehusk.Result.model_json_schema(mode="serialization"))
