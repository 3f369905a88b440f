"""A job that fails on request, in a module that worker processes can import."""

import os
import re
import signal
import time
from pathlib import Path


def simulate_fault(fault):
    match fault:
        case "raise":
            raise KeyError("lost")
        case "hang":
            re.match(r"(a+)+b", "a" * 99)  # holds the GIL
        case "allocate":
            return len(b"x" * (1 << 30))
        case "allocate without rlimit":  # as on Windows, where only the parent enforces the limit
            import resource

            resource.setrlimit(resource.RLIMIT_DATA, (resource.getrlimit(resource.RLIMIT_DATA)[1],) * 2)
            content = b"x" * (200 << 20)
            time.sleep(20)
            return len(content)
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "print":
            os.write(1, b"noise")
        case "compile":
            from numba.core.compiler_lock import global_compiler_lock

            with global_compiler_lock:
                time.sleep(1.5)
        case "die compiling":
            from numba.core.compiler_lock import global_compiler_lock

            with global_compiler_lock:
                simulate_fault("die")
        case ("die once", marker_path) if not marker_path.exists():
            marker_path.touch()
            simulate_fault("die")
        case Path():
            fault.write_text(str(os.getpid()))
            time.sleep(600)
    return fault
