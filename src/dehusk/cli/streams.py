"""Standard streams on which neither an unencodable character nor a closed pipe changes the exit code."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


class _GuardedStream:
    """Forwards to `stream`. Escapes what its encoding lacks, and discards output once its reader has exited."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        with self._discard_on_broken_pipe():
            # str.encode raises TypeError for bytes, which is how typer detects a text stream.
            self._stream.write(str.encode(text, encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._discard_on_broken_pipe():
            self._stream.flush()

    @contextmanager
    def _discard_on_broken_pipe(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows reports a closed pipe as EINVAL
                raise
            # Python flushes the stream again at exit, so the descriptor itself must be redirected.
            with open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), self._stream.fileno())


@contextmanager
def guard_standard_streams() -> Iterator[None]:
    """Guard stdout and stderr within the block. typer and rich would exit with 1 on a closed pipe."""
    stdout: Any = sys.stdout and _GuardedStream(sys.stdout)
    stderr: Any = sys.stderr and _GuardedStream(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield
        finally:
            if stdout:
                stdout.flush()
