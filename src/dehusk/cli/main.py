"""The `dehusk` command. Nothing heavy is imported until a command runs."""

import atexit
import gc
import signal
import sys
import traceback
from typing import Annotated

import typer

from dehusk.cli import audit, compare, data, inspect, mitigate, study, why, wrap
from dehusk.cli.exit import ExitCode, print_error
from dehusk.cli.streams import guard_standard_streams
from dehusk.core.errors import DehuskError
from dehusk.runtime.allocator import limit_arenas

# Allocations between two collections. Most of a command's small objects live until it exits.
GC_THRESHOLD = 100_000
SWITCH_INTERVAL_SECONDS = 0.0005  # a worker is idle until its serving thread gets the GIL

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="Exit codes: 0 done; 1 a limit that you set was exceeded; 2 bad input; 3 no conclusion can be supported.",
)
app.command("demo")(audit.run_demo)
app.command("audit")(audit.run_audit)
app.command("study")(study.run_study)
app.command("mitigate")(mitigate.run_mitigate)
app.command("report")(audit.run_report)
app.command("compare")(compare.run_compare)
app.command("inspect")(inspect.run_inspect)
app.command("why")(why.run_why)
app.command("wrap")(wrap.run_wrap)
app.command("extract")(data.run_extract)
app.command("convert")(data.run_convert)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print("dehusk", version("dehusk"))
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find out whether a static malware classifier decides on behaviour or on the wrapper."""


class _Interrupted(BaseException):
    """Not KeyboardInterrupt, which typer handles silently, nor SystemExit, which a user's model may raise."""


def _raise_interrupted(*_: object) -> None:
    raise _Interrupted


@guard_standard_streams()
def main() -> None:
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, _raise_interrupted)
    limit_arenas()
    gc.set_threshold(GC_THRESHOLD)
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    atexit.register(gc.freeze)  # skips the last collection
    try:
        app(prog_name="dehusk")
    except _Interrupted:
        print_error("Interrupted. Earlier results are intact, and finished work is kept for the next run.")
        sys.exit(ExitCode.INTERRUPTED)
    except (DehuskError, OSError, MemoryError) as error:
        print_error(str(error) or "There is not enough memory.")
        sys.exit(ExitCode.BAD_INPUT)
    except Exception:
        print_error(f"Internal error in dehusk. Please report it with this traceback:\n{traceback.format_exc()}")
        sys.exit(ExitCode.INTERNAL_ERROR)
