import re
import signal
import sys
from pathlib import Path

import pytest

from dehusk.cli.main import main


@pytest.fixture
def dehusk(monkeypatch, capsys):
    """A function that runs the command and returns (exit code, stdout and stderr)."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["dehusk", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        printed = capsys.readouterr()
        return exit_info.value.code, printed.out + printed.err

    return run_command


@pytest.fixture
def manual_script():
    """A function that returns the Python block of docs/models.md that contains `marker`."""
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    return lambda marker: next(
        block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if marker in block
    )
