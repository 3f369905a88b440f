"""Run a recipe's external tool on one file, in a temporary directory and with a timeout.

A tool sees only a copy of the file under a fixed name, so a sample's name never reaches an argument or a script.
"""

import errno
import shutil
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import IO

import psutil

from dehusk.core.errors import DehuskError
from dehusk.core.text import truncate_text
from dehusk.pe.files import read_file
from dehusk.pe.image import Image, MalformedFileError
from dehusk.wrapping.recipes import Recipe, substitute_placeholders

POLL_INTERVAL_SECONDS = 0.1
MIN_FREE_BYTES = 8 << 20
MAX_LOG_BYTES = 4096  # read from the end of a tool's output
MAX_REASON_LENGTH = 300


class ToolError(DehuskError):
    """A tool did not produce a wrapped copy. The message is the reason."""


class ToolTimeoutError(ToolError):
    """A tool was killed because it exceeded the timeout."""


class ToolCancelledError(Exception):
    """A tool was killed because the whole run is stopping."""


class ToolRunner:
    """Runs tools in subdirectories of `work_directory`, for at most `timeout_seconds` each. It is thread-safe."""

    def __init__(self, work_directory: Path, timeout_seconds: float) -> None:
        self._work_directory, self._timeout_seconds = work_directory, timeout_seconds
        self._cancellation = Event()

    def cancel_tools(self) -> None:
        """Make every running and future call raise `ToolCancelledError`."""
        self._cancellation.set()

    def run_setup(self, recipe: Recipe) -> Path:
        """Run `recipe.setup`, if any, in a new directory, and return that directory."""
        directory = Path(tempfile.mkdtemp(dir=self._work_directory))
        if recipe.setup:
            self._run_command(recipe.setup, directory)
        return directory

    def wrap_file(self, recipe: Recipe, setup_directory: Path, content: bytes, suffix: str, destination: Path) -> bytes:
        """Apply `recipe` to the PE file `content`, write the copy to `destination`, and return the copy's content.

        `setup_directory` is the result of `run_setup`, and `suffix` the input's, `.exe` or `.dll`. Raises `ToolError`
        if the tool fails or its output is not a changed PE file, and `OSError` if the disk is full.
        """
        names = {"input": f"program{suffix}", "output": f"wrapped{recipe.suffix or suffix}"}
        self._check_free_space(3 * len(content))
        with tempfile.TemporaryDirectory(dir=self._work_directory, ignore_cleanup_errors=True) as directory_name:
            directory = Path(directory_name)
            shutil.copytree(setup_directory, directory, dirs_exist_ok=True)
            for name, text in recipe.files.items():
                (directory / name).write_text(substitute_placeholders(text, names), "utf-8")
            (directory / names["input"]).write_bytes(content)
            self._run_command([substitute_placeholders(argument, names) for argument in recipe.command], directory)
            wrapped = _read_output(directory / names["input" if recipe.is_in_place else "output"], content)
        self.store_file(wrapped, destination)
        return wrapped

    def store_file(self, content: bytes, destination: Path) -> None:
        """Write `content` to `destination` atomically. Raises `OSError` if the disk is full."""
        self._check_free_space(len(content))
        temporary_path = self._work_directory / uuid.uuid4().hex
        temporary_path.write_bytes(content)
        destination.parent.mkdir(exist_ok=True)
        temporary_path.replace(destination)

    def _run_command(self, arguments: list[str], directory: Path) -> None:
        tool_name = Path(arguments[0]).name
        # Resolved before changing directory, so that no file in `directory` can be taken for the tool.
        program = Path(shutil.which(arguments[0]) or arguments[0]).absolute()
        with tempfile.TemporaryFile(dir=self._work_directory) as log:
            try:
                # In a new session, Ctrl-C reaches only this process and is not recorded as the tool's failure.
                process = subprocess.Popen(
                    [program, *arguments[1:]],
                    cwd=directory,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise ToolError(f"{tool_name} cannot be started: {error.strerror}") from error
            try:
                exit_code = self._wait_for_exit(process, tool_name)
            finally:
                _kill_process_tree(process)
            self._check_free_space()  # on a full disk, a tool may truncate its output and still exit with 0
            if exit_code:
                raise ToolError(f"{tool_name} exited with code {exit_code}: {_read_log_tail(log) or 'no message'}")

    def _wait_for_exit(self, process: subprocess.Popen[bytes], tool_name: str) -> int:
        # Counting intervals, unlike comparing with a deadline, excludes the time during which dehusk is suspended.
        waited_seconds = 0.0
        while not self._cancellation.is_set():
            with suppress(subprocess.TimeoutExpired):
                return process.wait(POLL_INTERVAL_SECONDS)
            waited_seconds += POLL_INTERVAL_SECONDS
            if waited_seconds >= self._timeout_seconds:
                raise ToolTimeoutError(f"{tool_name} did not finish within --timeout {self._timeout_seconds:g} s")
        raise ToolCancelledError

    def _check_free_space(self, required_bytes: int = 0) -> None:
        if shutil.disk_usage(self._work_directory).free < MIN_FREE_BYTES + required_bytes:
            raise OSError(errno.ENOSPC, "No space left on device")


def _kill_process_tree(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()


def _read_log_tail(log: IO[bytes]) -> str:
    """Return the last two non-blank lines of a tool's output, as one line."""
    log.seek(max(0, log.seek(0, 2) - MAX_LOG_BYTES))
    lines = [" ".join(line.split()) for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    return truncate_text("; ".join(lines[-2:]), MAX_REASON_LENGTH)


def _read_output(path: Path, original: bytes) -> bytes:
    if not path.exists():
        raise ToolError("the tool exited with code 0 but wrote no output file")
    try:
        content = Image(read_file(path)).data
    except MalformedFileError as error:
        raise ToolError(f"the tool's output is invalid: {error}") from error
    if content == original:
        raise ToolError("the tool left the file unchanged")
    return content
