"""The worker process of `map_isolated`: it reads pickled requests from stdin and writes messages to stdout."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum, auto
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import psutil

from dehusk.core.errors import DehuskError
from dehusk.runtime.allocator import release_free_memory
from dehusk.runtime.imports import pause_garbage_collection

MAX_REASON_LENGTH = 300


class Message(IntEnum):
    STARTED = auto()  # payload: the process id
    READY = auto()  # payload: resident bytes
    COMPILING = auto()
    COMPILED = auto()  # payload: growth in resident bytes
    RESULT = auto()
    ERROR = auto()
    OUT_OF_MEMORY = auto()


class ResetRequest(NamedTuple):
    """Discard the job, so that the next request is a new one. The reply is STARTED."""

    preload: bytes  # a pickled function to call meanwhile, or a pickled None


class _Server:
    def __init__(self, replies: BinaryIO) -> None:
        self._replies = replies
        self._process = psutil.Process()
        self._data_limit: int | None = None
        self._has_listener = False

    def send_message(self, message: Message, content: Any = None) -> None:
        pickle.dump((message, content), self._replies, pickle.HIGHEST_PROTOCOL)
        self._replies.flush()

    def load_job(self, job: bytes) -> Callable[[Any], Any]:
        """Unpickle `job`, apply its memory limit, send READY and return its function."""
        with pause_garbage_collection():
            if not self._has_listener:
                self._exempt_compilation_from_limits()
                self._has_listener = True
            function, memory_limit_bytes = pickle.loads(job)
        self._data_limit = self._get_data_segment_bytes() + memory_limit_bytes
        _limit_memory(self._data_limit)
        self.send_message(Message.READY, self._process.memory_info().rss)
        return function

    def reset(self, request: ResetRequest) -> None:
        self._data_limit = None
        _limit_memory(None)
        release_free_memory()
        # Preloading is only an optimisation: the job reports the same error to a caller that expects it.
        with suppress(Exception), pause_garbage_collection():
            if preload := pickle.loads(request.preload):
                preload()
        self.send_message(Message.STARTED, os.getpid())

    def _get_data_segment_bytes(self) -> int:
        return getattr(self._process.memory_info(), "data", 0)

    def _exempt_compilation_from_limits(self) -> None:
        """numba holds one lock while it compiles or loads a kernel. Exclude that time and memory from the limits."""
        from numba.core import event

        server = self

        class Listener(event.Listener):  # type: ignore[misc]
            depth = resident_bytes = data_bytes = 0

            def on_start(self, _: Any) -> None:
                self.depth += 1
                if self.depth == 1:
                    _limit_memory(None)
                    self.resident_bytes, self.data_bytes = (
                        server._process.memory_info().rss,
                        server._get_data_segment_bytes(),
                    )
                    server.send_message(Message.COMPILING)

            def on_end(self, _: Any) -> None:
                self.depth -= 1
                if self.depth == 0:
                    if server._data_limit is not None:
                        server._data_limit += max(0, server._get_data_segment_bytes() - self.data_bytes)
                    _limit_memory(server._data_limit)
                    server.send_message(
                        Message.COMPILED, max(0, server._process.memory_info().rss - self.resident_bytes)
                    )

        event.register("numba:compiler_lock", Listener())


def serve_requests(parent_pid: int) -> None:
    """Load the job from the first request, then apply it to each later request until stdin closes."""
    requests, server = os.fdopen(os.dup(0), "rb"), _Server(os.fdopen(os.dup(1), "wb"))
    with Path(os.devnull).open("r+b") as null_device:  # the job must not read requests or write to replies
        os.dup2(null_device.fileno(), 0)
        os.dup2(null_device.fileno(), 1)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    _disable_core_dumps()
    server.send_message(Message.STARTED, os.getpid())
    function = None
    while requests.peek(1):
        request = pickle.load(requests)
        try:
            if isinstance(request, ResetRequest):
                function = None
                server.reset(request)
            elif function is None:
                function = server.load_job(request)
            else:
                server.send_message(
                    Message.RESULT, pickle.dumps(function(pickle.loads(request)), pickle.HIGHEST_PROTOCOL)
                )
        except MemoryError:
            _limit_memory(None)
            server.send_message(Message.OUT_OF_MEMORY)
        except Exception as error:
            server.send_message(Message.ERROR, format_failure_reason(error))


def format_failure_reason(error: Exception) -> str:
    """Return `error` as one line. An OSError's own message is omitted, because it contains an absolute path."""
    if isinstance(error, OSError):
        return f"cannot be read: {error.strerror or type(error).__name__}"
    text = str(error) if isinstance(error, DehuskError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:MAX_REASON_LENGTH]


def _exit_with_parent(parent_pid: int) -> None:
    """Exit once `parent_pid` has. On Windows `os.getppid` cannot tell: it keeps returning a dead parent's id."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


def _limit_memory(limit_bytes: int | None) -> None:
    """Set RLIMIT_DATA on Linux; None removes the limit. Elsewhere only the parent's resident memory check applies."""
    if sys.platform == "linux":
        import resource

        hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
        is_allowed = limit_bytes is not None and (hard_limit == resource.RLIM_INFINITY or limit_bytes < hard_limit)
        resource.setrlimit(
            resource.RLIMIT_DATA, (limit_bytes if limit_bytes and is_allowed else hard_limit, hard_limit)
        )


def _disable_core_dumps() -> None:
    """A core dump would contain a copy of the sample."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
