"""`dehusk compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import dehusk
from dehusk.cli import options
from dehusk.cli.exit import ExitCode


def run_compare(
    first: Annotated[Path, Argument(metavar="DIR", help="The earliest audit.")],
    later: Annotated[list[Path], Argument(metavar="DIR...", help="Later audits, in chronological order.")],
    fail_on_regression: Annotated[
        bool, Option("--fail-on-regression", help="Exit 1 if any metric is significantly worse.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show the statistically significant changes between audits, and the trend of a series."""
    from dehusk.report.comparison import format_comparison

    comparison = dehusk.compare(first, *later)
    print(comparison.model_dump_json(indent=1) if as_json else format_comparison(comparison))
    if fail_on_regression and comparison.regressed:
        raise Exit(ExitCode.LIMIT_EXCEEDED)
    if not comparison.conclusive:
        raise Exit(ExitCode.NO_CONCLUSION)
