"""Exit codes, and the final output of a command."""

import sys
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from dehusk.core.text import escape_unprintable

if TYPE_CHECKING:
    from dehusk.schema.result import ResultDocument


class ExitCode(IntEnum):
    LIMIT_EXCEEDED = 1
    BAD_INPUT = 2
    NO_CONCLUSION = 3
    INTERNAL_ERROR = 70  # not 1, which a pipeline would interpret as an exceeded limit
    INTERRUPTED = 130


def print_error(message: str) -> None:
    """Print `message` to stderr, with control characters escaped."""
    print("dehusk:", "\n".join(map(escape_unprintable, message.split("\n"))), file=sys.stderr)


def report_and_exit(result: ResultDocument, output_directory: Path) -> None:
    """Print the summary of `result`. Raise typer.Exit if it has no conclusion or is not within its limit."""
    from dehusk.report.terminal import print_result

    print_result(result)
    print(f"\nReport: {escape_unprintable(str(output_directory / 'report.html'))}")
    limits = [limit for limit in (result.limit, result.false_positive_limit) if limit]
    for limit in limits:
        if limit.outcome == "exceeded":
            print_error(limit.sentence)
            raise typer.Exit(ExitCode.LIMIT_EXCEEDED)
    # The false-positive rate is uncertain if the audit is invalid, so a pass needs no conclusion on the cause.
    if result.summary.unsupported and not (limits and all(limit.outcome == "within" for limit in limits)):
        print_error(result.summary.unsupported)
        raise typer.Exit(ExitCode.NO_CONCLUSION)
    for limit in limits:
        if limit.outcome == "uncertain":
            print_error(limit.sentence)
            raise typer.Exit(ExitCode.NO_CONCLUSION)
