import io
import re

import pytest

from dehusk.core.text import escape_unprintable
from dehusk.report.terminal import print_findings, print_result
from dehusk.workflows.result import Result
from tests.report.untrusted_inputs import NAMES, SAMPLE_TEXT, TABLE_NAME, TERMINAL


def test_print_result_starts_with_unwrapped_conclusion(result_directory, capsys):
    result = Result.read(result_directory)
    print_result(result)
    assert (
        escape_unprintable((result.mitigation or result.summary).sentence) in capsys.readouterr().out.splitlines()[:5]
    )


def test_print_result_escapes_untrusted_names(get_result_directory, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "110")
    print_result(Result.read(get_result_directory("audit")))
    printed = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert all(line.isprintable() for line in printed.split("\n"))
    assert all(escape_unprintable(name) in printed for name in (*NAMES, TABLE_NAME))
    assert escape_unprintable(TERMINAL) == r"\x1b[2J[/bold][red]two\nlines\u202e"


def test_print_findings_shows_bytes(get_result_directory, capsys):
    finding = Result.read(get_result_directory("files")).findings[0]
    print_findings([finding])
    printed, hit = capsys.readouterr().out, finding.observation.excerpts[0]
    assert f"{hit.context_offset:08x}  {bytes.fromhex(hit.hex)[:16].hex(' ')}" in printed
    assert SAMPLE_TEXT in printed


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_print_result_escapes_unencodable_characters(get_result_directory, monkeypatch, encoding):
    result = Result.read(get_result_directory("audit"))
    result = result.model_copy(update={"summary": result.summary.model_copy(update={"sentence": "On 名."})})
    written = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written, encoding, write_through=True))
    print_result(result)
    assert rb"On \u540d." in written.getvalue()
