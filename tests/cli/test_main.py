"""The command line: exit codes, messages and output files."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dehusk.runtime.output import lock_directory
from tests.planted import ENTROPY, make_planted_table

CERTIFICATE_MODEL = ("--model", "tests.planted:score_by_certificate", "--runs", 1)
API_MODEL = ("--model", "tests.planted:score_by_capabilities", "--runs", 1)
QUICK = ("--runs", 1, "--ablations", 0, "--param", "n_estimators=20")


@pytest.fixture
def table(tmp_path):
    make_planted_table(600).to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


def read_outputs(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name[0] != "."}


def test_help_imports_no_heavy_module():
    completed = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dehusk", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in completed.stderr.splitlines()}
    assert "mitigate" in completed.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "pandas", "numba", "pydantic", "xgboost", "torch", "pefile", "matplotlib"}


def test_audit_reads_dates_and_nanoseconds_although_pandas_is_blocked(tmp_path):
    frame = make_planted_table(300)
    frame["first_seen"] = pd.Timestamp("2024-01-01 00:00:00.000000001") + pd.to_timedelta(np.arange(300), "D")
    frame.to_parquet(tmp_path / "table.parquet")
    options = "--by", "month", *map(str, QUICK), "--out", tmp_path / "out"
    command = [sys.executable, "-m", "dehusk", "audit", tmp_path / "table.parquet", *options]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.returncode in (0, 3), completed.stderr
    assert "2024-10" in json.loads((tmp_path / "out/result.json").read_text())["summary"]["slices"]["month"]


def test_missing_extra_prints_install_command(table, tmp_path):
    blocked = "import sys; sys.modules.update(torch=None, distributed=None, dask=None, onnxruntime=None, skops=None)"
    command = [
        sys.executable,
        "-c",
        f"{blocked}; from dehusk.cli.main import main; main()",
        "audit",
        table,
        "--out",
        tmp_path,
    ]
    completed = subprocess.run([*command, "--model", "tabnet"], capture_output=True, text=True)
    assert (completed.returncode, 'pip install ".[tabnet]"' in completed.stderr) == (2, True)


def test_audit_writes_required_fields_without_local_paths(dehusk, table, tmp_path):
    code, printed = dehusk("audit", table, "--out", tmp_path / "out", *QUICK)
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (code, "wrapper" in printed) == (0, True)
    assert result["runs"][0].keys() >= {"dataset", "model", "counts", "accuracy", "f1", "confusion", "dominant"}
    assert result["findings"][0].keys() >= {"feature", "concept", "concept_shares", "verdict", "grade", "reason"}
    assert result["summary"]["share"].keys() == {"artifact", "behaviour", "leak", "unknown"}
    assert all(str(tmp_path).encode() not in content for content in read_outputs(tmp_path / "out").values())


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda rows: "", "empty"),
        (lambda rows: rows[rows.label == 1].to_csv(index=False), "malicious"),
        (lambda rows: rows.drop(columns="label").to_csv(index=False), "--label"),
        (lambda rows: rows.assign(malware=rows.packed).to_csv(index=False), "malware"),
        (lambda rows: rows.to_csv(index=False) + "1,0\n", "1,0|line|row"),
    ],
)
def test_invalid_table_exits_2_with_cause(dehusk, table, tmp_path, corrupt, cause):
    table.write_text(corrupt(make_planted_table(600)))
    code, printed = dehusk("audit", table, "--out", tmp_path / "out", *QUICK)
    assert (code, any(word in printed for word in cause.split("|"))) == (2, True)


def test_audit_accepts_infinite_values(dehusk, table, tmp_path):
    rows = make_planted_table(600)
    rows.assign(**{ENTROPY: np.where(rows.label, np.inf, -np.inf)}).to_csv(table, index=False)
    assert dehusk("audit", table, "--out", tmp_path / "out", *QUICK)[0] == 0
    assert json.loads((tmp_path / "out/result.json").read_text())["runs"][0]["features"][0]["name"] == ENTROPY


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--mix", "1:2"), "UB:PB:UM:PM"),
        (("--mix", "1:1:1:1", "--rows", 10**6), "rows"),
        (("--runs", 0), "--runs"),
        (("--model", "xgbost"), "xgboost"),
        (("--param", "max_dept=3"), "max_dept"),
        (("--drop", "nothing"), "nothing"),
        (("--threshold", 0.5, "--fpr", 0.1), "not both"),
    ],
)
def test_invalid_option_exits_2_with_cause(dehusk, table, tmp_path, options, cause):
    code, printed = dehusk("audit", table, "--out", tmp_path / "out", *options)
    assert (code, cause in printed) == (2, True)


def test_chance_level_model_exits_3_and_writes_result(dehusk, table, tmp_path):
    make_planted_table(600).assign(label=np.arange(600) % 2).to_csv(table, index=False)
    code, printed = dehusk("audit", table, "--out", tmp_path / "out", *QUICK)
    assert (code, "chance" in printed, (tmp_path / "out/report.html").exists()) == (3, True, True)


def test_limit_and_compare_set_exit_codes(dehusk, table, tmp_path):
    good, bad, limit = tmp_path / "good", tmp_path / "bad", ("--max-artifact-reliance", 0.5)
    assert dehusk("audit", table, "--out", good, *API_MODEL, *limit)[0] == 0
    assert dehusk("audit", table, "--out", bad, *CERTIFICATE_MODEL, *limit)[0] == 1
    assert dehusk("report", bad, "--max-artifact-reliance", 1)[0] == 0
    assert dehusk("compare", good, good, "--fail-on-regression")[0] == 0
    assert dehusk("compare", good, bad)[0] == 0
    code, printed = dehusk("compare", good, bad, "--fail-on-regression")
    assert (code, printed.startswith("Significantly worse: the conclusion")) == (1, True)


def test_inspect_preserves_argument_order(dehusk):
    code, printed = dehusk("inspect", "imp_createremotethread", "TimeDateStamp", "--json")
    assert (code, [finding["concept"] for finding in json.loads(printed)]) == (0, ["api", "metadata"])


def test_audit_rejects_invalid_output_directory(dehusk, table):
    code, printed = dehusk("audit", table, "--out", table / "out")
    assert (code, "Cannot write" in printed) == (2, True)


@pytest.mark.parametrize("name", ["report.html", "result.json", "summary.md"])
def test_audit_preserves_foreign_files(dehusk, table, tmp_path, name):
    (tmp_path / name).write_text("mine")
    code, printed = dehusk("audit", table, "--out", tmp_path, *API_MODEL)
    assert (code, name in printed, (tmp_path / name).read_text()) == (2, True, "mine")


def test_audit_rejects_locked_output_directory(dehusk, table, tmp_path):
    with lock_directory(tmp_path / "out"):
        code, printed = dehusk("audit", table, "--out", tmp_path / "out")
    assert (code, "Another run" in printed) == (2, True)


def test_full_disk_preserves_previous_result(dehusk, table, tmp_path, monkeypatch):
    out, write_bytes = tmp_path / "out", Path.write_bytes
    dehusk("audit", table, "--out", out, *API_MODEL)
    before = read_outputs(out)

    def write_until_disk_full(path, content):
        write_bytes(path, content[:100] if path.name == "report.html" else content)
        if path.name == "report.html":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_until_disk_full)
    code, printed = dehusk("audit", table, "--out", out, *CERTIFICATE_MODEL)
    assert (code, "No space left" in printed, read_outputs(out) == before) == (2, True, True)


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_sigint_preserves_previous_result(dehusk, table, tmp_path):
    out = tmp_path / "out"
    dehusk("audit", table, "--out", out, *API_MODEL)
    before = read_outputs(out)
    (tmp_path / "slow.py").write_text(
        "import time\ndef score(rows):\n    open('began', 'w').close()\n    time.sleep(99)\n"
    )
    command = [sys.executable, "-m", "dehusk", "audit", table, "--out", out, "--model", "slow:score"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "began").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        printed = process.communicate()[1]
    assert (process.returncode, "Interrupted" in printed, "Traceback" in printed) == (130, True, False)
    assert read_outputs(out) == before
