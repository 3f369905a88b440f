"""Windows behaviour, emulated on POSIX."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from dehusk.runtime import isolation, source
from dehusk.runtime.isolation import Failure, map_isolated
from dehusk.runtime.output import write_atomically
from tests.runtime.faults import simulate_fault
from tests.runtime.loopback import wait_until

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the emulation needs a POSIX shell")


@pytest.fixture
def launcher(tmp_path):
    """An executable that runs Python as its child and waits, as python.exe in a Windows venv does."""
    path = tmp_path / "launcher"
    path.write_text(f'#!/bin/sh\n{shlex.quote(sys.executable)} "$@"\nexit $?\n')
    path.chmod(0o755)
    return path


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_memory_limit_applies_to_interpreter_behind_launcher(launcher, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(launcher))
    outcomes = map_isolated(simulate_fault, ["allocate without rlimit", 1], workers=1, memory_limit_bytes=50 << 20)
    assert [outcome for _, outcome in outcomes] == [Failure("needed more than 50 MiB of memory"), 1]


def test_timeout_kills_interpreter_behind_launcher(launcher, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(launcher))
    ((_, outcome),) = map_isolated(simulate_fault, [tmp_path / "pid"], workers=1, timeout_seconds=1)
    assert outcome == Failure("timed out after 1 s")
    wait_until(lambda: has_exited(int((tmp_path / "pid").read_text())), 30)


def test_worker_exits_with_parent_although_getppid_is_unchanged(launcher, tmp_path):
    pid_path = tmp_path / "pid"
    script = (
        "import pathlib, sys; from dehusk.runtime.isolation import map_isolated; "
        "from tests.runtime.faults import simulate_fault; sys.executable = sys.argv[1]; "
        "list(map_isolated(simulate_fault, [pathlib.Path(sys.argv[2])], workers=1))"
    )
    with subprocess.Popen([sys.executable, "-c", script, launcher, pid_path], cwd=Path(__file__).parents[2]) as parent:
        try:
            wait_until(lambda: pid_path.exists() and pid_path.read_text())
        finally:
            parent.kill()
    wait_until(lambda: has_exited(int(pid_path.read_text())), 30)


def test_worker_uses_creation_flag_for_process_group(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
        options = isolation._get_process_group_options()
    assert options == {"creationflags": 0x200}


def test_atomic_write_uses_no_owner_only_directory(tmp_path):
    """On Windows, mode 0o700 creates an owner-only ACL that files inherit."""
    (tmp_path / "default").mkdir()
    with write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("content")
        assert temporary_path.parent.stat().st_mode == (tmp_path / "default").stat().st_mode
    assert sorted(path.name for path in tmp_path.iterdir()) == ["default", "file"]


def test_source_digest_ignores_line_endings(tmp_path):
    digests = []
    for content in (b"a = 1\nb = 2\n", b"a = 1\r\nb = 2\r\n", b"a = 1\nb = 3\n"):
        (tmp_path / "module.py").write_bytes(content)
        digests.append(source.compute_source_digest.__wrapped__(str(tmp_path)))
    assert digests[0] == digests[1] != digests[2]
