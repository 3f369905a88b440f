"""`dehusk.wrap` with the real tools, and with scripts that stand in for tools that fail."""

import csv
import hashlib
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import tomli_w
from typer.testing import CliRunner

import dehusk
from dehusk import InputError
from dehusk.cli.main import app
from dehusk.data.manifest import is_manifest, list_samples
from dehusk.pe.image import Image
from dehusk.pe.packing import assess_packing
from dehusk.wrapping.recipes import load_recipes
from tests.pe.samples import build_sample, read_launcher

SPECIAL_NAMES = [
    'it\'s "quoted".exe',
    "$(touch marker) ${INSTDIR} `x`.exe",
    "--force.exe",
    "naïve 名前.exe",
    "=1+1, line\nbreak\\.exe",
    "{output} .",
]
APPEND_SCRIPT = "import sys; open(sys.argv[2], 'wb').write(open(sys.argv[1], 'rb').read() + b'wrapped')"


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_manifest_is_usable(manifest):
    """Every row's file exists with the recorded hash, and every group has exactly one original."""
    rows, samples = read_rows(manifest), list_samples(manifest)
    assert is_manifest(manifest)
    assert [hashlib.sha256(sample.path.read_bytes()).hexdigest() for sample in samples] == [r["sha256"] for r in rows]
    assert sorted({row["group"] for row in rows}) == sorted(row["sha256"] for row in rows if row["wrapper"] == "none")
    assert not list(manifest.parent.glob(".dehusk-*/"))
    return rows


def write_recipes(directory, **scripts):
    """Write a recipe for each Python script, which receives the input's and the output's name."""
    recipes = {
        name: {"command": [sys.executable, "-Ic", code, "{input}", "{output}"]} for name, code in scripts.items()
    }
    (directory / "recipes.toml").write_text(tomli_w.dumps(recipes))
    return directory / "recipes.toml"


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def input_directory(tmp_path):
    (tmp_path / "plain").mkdir()
    for number in range(5):
        (tmp_path / f"plain/{number}.exe").write_bytes(build_sample(strings=[f"number {number}"]))
    return tmp_path / "plain"


@pytest.fixture
def wrap_with_scripts(input_directory, tmp_path):
    def wrap(files=input_directory, options=None, **scripts):
        recipes = write_recipes(tmp_path, **scripts)
        return dehusk.wrap(files, tmp_path / "out", wrapper=list(scripts), recipes=recipes, **options or {})

    return wrap


@pytest.mark.skipif(
    any(recipe.find_missing_tools() for recipe in load_recipes().values()),
    reason="upx, makensis, osslsigncode or openssl is not installed",
)
def test_builtin_wrappers_wrap_files_with_special_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (plain := tmp_path / "-pl$in 'é'").mkdir()
    contents = {name: read_launcher("t64.exe") + bytes([number] * 8) for number, name in enumerate(SPECIAL_NAMES)}
    for name, content in contents.items():
        (plain / name).write_bytes(content)
    result = dehusk.wrap(plain, tmp_path / "-o $ut 'é'")
    assert result.counts == dict.fromkeys(["none", "upx", "upx-lzma", "nsis", "self-signed"], 6) | {"unsigned": 0}
    assert {(entry.wrapper, entry.reason) for entry in result.skipped} == {("unsigned", "it has no signature")}
    for row in assert_manifest_is_usable(result.manifest):
        image = Image((result.manifest.parent / row["path"]).read_bytes())
        is_upx = row["wrapper"].startswith("upx")
        assert (assess_packing(image).packer == "UPX", row["packed"] == "1") == (is_upx, is_upx)
        assert image.is_signed == (row["wrapper"] == "self-signed")
        assert (b"NullsoftInst" in image.data) == (row["wrapper"] == "nsis")
    assert {path.name: path.read_bytes() for path in plain.iterdir()} == contents
    assert not [*tmp_path.rglob("marker"), *tmp_path.rglob("*.pem")]

    unsigned = dehusk.wrap(result.manifest.parent / "self-signed", tmp_path / "second", wrapper="unsigned")
    assert [Image(path.read_bytes()).is_signed for path in (tmp_path / "second/unsigned").iterdir()] == [False] * 6
    assert unsigned.counts == {"none": 6, "unsigned": 6}


def test_wrap_keeps_manifest_columns_and_skips_malicious_files(wrap_with_scripts, input_directory, tmp_path):
    shutil.copy(input_directory / "1.exe", input_directory / "same.exe")
    (tmp_path / "files.csv").write_text(
        "path,class,group,team,wrapper\nplain/0.exe,goodware,g,=red,x\nplain/1.exe,malware,g,blue,x\n"
        "plain/same.exe,,g,blue,x\nplain/2.exe,,g,,x\nplain/absent.exe,goodware,g,red,x\nplain/0.exe,goodware,g,red,x\n"
    )
    result = wrap_with_scripts(tmp_path / "files.csv", append=APPEND_SCRIPT)
    rows = assert_manifest_is_usable(result.manifest)
    assert list(rows[0]) == [
        "path",
        "label",
        "group",
        "wrapper",
        "packed",
        "sha256",
        "input_group",
        "team",
        "input_wrapper",
    ]
    assert [row["team"] for row in rows] == ["'=red", "'=red", "", ""]
    assert [sample.cells["team"] for sample in list_samples(result.manifest)] == ["=red", "=red", None, None]
    reasons = {row["file"]: row["reason"] for row in read_rows(tmp_path / "out/skipped.csv")}
    assert list(reasons) == ["plain/1.exe", "plain/same.exe", "plain/absent.exe", "plain/0.exe"]
    assert ["labelled malicious" in reason for reason in reasons.values()] == [True, True, False, False]
    assert len(list((tmp_path / "out").rglob("*.exe"))) == 4


def test_wrap_rejects_malicious_directory(wrap_with_scripts, input_directory, tmp_path):
    (tmp_path / "samples").mkdir()
    directory = input_directory.rename(tmp_path / "samples/malware")
    for files in (directory, directory.parent):
        with pytest.raises(InputError, match="only harmless files are wrapped"):
            wrap_with_scripts(files, append=APPEND_SCRIPT)
    assert not (tmp_path / "out").exists()


def test_wrap_remakes_only_stale_copies(wrap_with_scripts, input_directory, tmp_path):
    log = tmp_path / "calls"
    script = f"open({str(log)!r}, 'a').write('x'); {APPEND_SCRIPT}"
    manifest = wrap_with_scripts(append=script).manifest.read_bytes()
    assert (wrap_with_scripts(append=script).manifest.read_bytes(), len(log.read_text())) == (manifest, 5)
    next((tmp_path / "out/append").glob("0-*")).write_bytes(b"modified")
    (input_directory / "1.exe").write_bytes(build_sample(strings=["new version"]))
    assert_manifest_is_usable(wrap_with_scripts(append=script).manifest)
    assert len(log.read_text()) == 7
    wrap_with_scripts(append=script + "# another recipe")
    assert len(log.read_text()) == 12


def test_wrap_lists_reason_for_each_tool_failure(wrap_with_scripts):
    result = wrap_with_scripts(
        append=APPEND_SCRIPT,
        fails="import sys; sys.exit('cannot pack this')",
        silent="",
        identity="import shutil, sys; shutil.copy(*sys.argv[1:])",
        text="import sys; open(sys.argv[2], 'w').write('text')",
    )
    reasons = {entry.wrapper: entry.reason for entry in result.skipped}
    expected = {"fails": "code 1: cannot pack this", "silent": "no output", "identity": "unchanged", "text": "invalid"}
    assert {wrapper: expected[wrapper] in reason for wrapper, reason in reasons.items()} == dict.fromkeys(
        expected, True
    )
    assert (len(result.skipped), len(assert_manifest_is_usable(result.manifest))) == (20, 10)


def test_in_place_recipe_modifies_only_copy(input_directory, tmp_path):
    (tmp_path / "tool.py").write_text("import sys; open(sys.argv[1], 'ab').write(b'wrapped')")
    recipe = {"command": [sys.executable, "{recipes}/tool.py", "{input}"], "packed": True}
    (tmp_path / "recipes.toml").write_text(tomli_w.dumps({"protector": recipe}))
    arguments = ["wrap", str(input_directory), "--out", str(input_directory / "out"), "--wrapper", "protector"]
    for _ in range(2):  # the second run must not wrap the first one's output, which is inside the input
        output = CliRunner().invoke(app, [*arguments, "--recipes", str(tmp_path / "recipes.toml")]).output
        assert "Wrote 10 rows" in output
    assert [row["packed"] for row in assert_manifest_is_usable(input_directory / "out/manifest.csv")][1::2] == ["1"] * 5
    assert not any(path.read_bytes().endswith(b"wrapped") for path in input_directory.glob("*.exe"))


def test_missing_tool_names_install_command(input_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    recipes = write_recipes(tmp_path, append=APPEND_SCRIPT)
    assert "apt install nsis" in " ".join(dehusk.wrap(input_directory, tmp_path / "out", recipes=recipes).notes)
    with pytest.raises(InputError, match=r"upx needs upx.*apt install upx-ucl(?s:.*)5 originals and 5 wrapped"):
        dehusk.wrap(input_directory, tmp_path / "out", wrapper=["upx", "append"], recipes=recipes)
    assert len(assert_manifest_is_usable(tmp_path / "out/manifest.csv")) == 10


def test_hanging_tool_is_killed_and_then_not_attempted(wrap_with_scripts, tmp_path):
    with pytest.raises(InputError, match=r"hangs made no copy.*within --timeout 0\.2 s"):
        wrap_with_scripts(options={"timeout": 0.2, "workers": 1}, hangs="import time; time.sleep(600)")
    reasons = [row["reason"] for row in read_rows(tmp_path / "out/skipped.csv")]
    assert [reason.startswith("not attempted") for reason in reasons] == [False] * 3 + [True] * 2
    assert len(assert_manifest_is_usable(tmp_path / "out/manifest.csv")) == 5
    assert not any("time.sleep(600)" in " ".join(child.cmdline()) for child in psutil.Process().children())


def test_full_disk_leaves_resumable_manifest(wrap_with_scripts, tmp_path, monkeypatch):
    def get_disk_usage(_path):
        return SimpleNamespace(free=0 if len(list(tmp_path.glob("out/append/*"))) >= 2 else 1 << 40)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", get_disk_usage)
        with pytest.raises(InputError, match=r"No space left on device.*lists the 4 finished files"):
            wrap_with_scripts(options={"workers": 1}, append=APPEND_SCRIPT)
    assert len(assert_manifest_is_usable(tmp_path / "out/manifest.csv")) == 4
    assert wrap_with_scripts(append=APPEND_SCRIPT).counts == {"none": 5, "append": 5}


@pytest.mark.skipif(sys.platform == "win32", reason="SIGINT cannot be sent to one process")
def test_interruption_kills_tool_and_writes_manifest(input_directory, tmp_path):
    pid_path = tmp_path / "pid"
    script = (
        f"import os, sys, time\nif b'number 2' in open(sys.argv[1], 'rb').read():\n"
        f"    open({str(pid_path)!r}, 'w').write(str(os.getpid())); time.sleep(600)\n{APPEND_SCRIPT}"
    )
    options = ["--wrapper", "slow", "--recipes", write_recipes(tmp_path, slow=script), "--workers", "1"]
    command = [sys.executable, "-m", "dehusk", "wrap", input_directory, "--out", tmp_path / "out", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: pid_path.exists() and pid_path.read_text())
        process.send_signal(signal.SIGINT)
        assert "Interrupted" in process.communicate(timeout=60)[1]
    assert (process.returncode, psutil.pid_exists(int(pid_path.read_text()))) == (130, False)
    assert len(assert_manifest_is_usable(tmp_path / "out/manifest.csv")) == 5


@pytest.mark.parametrize("name", ["manifest.csv", "skipped.csv"])
def test_wrap_never_overwrites_foreign_file(name, wrap_with_scripts, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("user data")
    with pytest.raises(InputError, match=name):
        wrap_with_scripts(append=APPEND_SCRIPT)
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["user data"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "defines no recipe"),
        ('[a]\ncommand = "tool {input}"', "Expected `array`, got `str`"),
        ('[a]\ncommand = ["./{input}"]', "No sample is run"),
        ('[a]\ncommand = ["tool", "{output}"]', "mentions {input}"),
        ('[a]\ncommand = ["tool", "{input}"]\nshell = true', "unknown field `shell`"),
        ('[a]\ncommand = ["tool", "{input}"]\nfiles."../x" = ""', "matching regex"),
        ('["../a"]\ncommand = ["tool", "{input}"]', "not a valid wrapper name"),
        ('[none]\ncommand = ["tool", "{input}"]', "reserved"),
    ],
)
def test_load_recipes_rejects_invalid_recipe(text, message, tmp_path):
    (tmp_path / "recipes.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipes(tmp_path / "recipes.toml")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"wrapper": "zip"}, "choose upx, "), ({"workers": 0}, "at least 1"), ({"timeout": 0}, "positive number")],
)
def test_wrap_rejects_invalid_option(options, message, input_directory, tmp_path):
    with pytest.raises(InputError, match=message):
        dehusk.wrap(input_directory, tmp_path / "out", **options)
