"""Exit codes when stdout is a closed pipe or has a legacy encoding."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import pytest

STORED_AUDIT = Path(__file__).parents[1] / "stored/version-1/audit.json.gz"


@pytest.fixture
def result_directory(tmp_path):
    (tmp_path / "result.json").write_bytes(gzip.decompress(STORED_AUDIT.read_bytes()))
    return tmp_path


@pytest.mark.parametrize("command", ["compare", "report"])
def test_closed_pipe_preserves_exit_code(dehusk, result_directory, command):
    arguments = [command, *[result_directory] * (2 if command == "compare" else 1)]
    read_end, write_end = os.pipe()
    os.close(read_end)
    completed = subprocess.run([sys.executable, "-m", "dehusk", *arguments], stdout=write_end, stderr=write_end)
    os.close(write_end)
    assert completed.returncode == dehusk(*arguments)[0] != 1


def test_cp1252_console_escapes_unencodable_path(dehusk, result_directory):
    arguments = ["report", result_directory, "--out", result_directory / "отчёт"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    completed = subprocess.run([sys.executable, "-m", "dehusk", *arguments], env=environment, capture_output=True)
    assert completed.returncode == dehusk(*arguments)[0] != 70
    assert rb"\u043e\u0442" in completed.stdout
