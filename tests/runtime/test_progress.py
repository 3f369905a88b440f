import re

from dehusk.runtime import progress
from dehusk.runtime.progress import show_progress, track_progress


def test_short_task_logs_no_progress(capsys):
    with show_progress():
        assert list(track_progress("abc", "Letters", 3)) == list("abc")
    assert not capsys.readouterr().err.strip()


def test_long_task_logs_remaining_time(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    with show_progress():
        list(track_progress("ab", "Runs on \x1b[2J", 2))
        list(track_progress("a", "Rows"))
    first, second, third = capsys.readouterr().err.strip().splitlines()
    assert re.fullmatch(r"Runs on [^\x1b]+: 1 of 2, about \d:\d\d:\d\d left", first)
    assert second.endswith("2 of 2, about 0:00:00 left")
    assert third == "Rows: 1"
