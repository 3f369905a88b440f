"""`dehusk.compare`: find what changed between audits."""

import os

from dehusk.core.errors import InputError
from dehusk.evaluation.comparison import compare_results
from dehusk.schema.comparison import Comparison
from dehusk.workflows.result import Result

type ResultSource = Result | str | os.PathLike[str]


def compare(before: ResultSource, after: ResultSource, *later: ResultSource) -> Comparison:
    """Compare audits in chronological order, each a Result or its output directory.

    With `later` audits, `changes` are those of the last step and `trends` hold each metric over the series.
    """
    results = [source if isinstance(source, Result) else Result.read(source) for source in (before, after, *later)]
    if any(result.kind == "study" for result in results):
        raise InputError("A study pools many models and compositions, and cannot be compared as one. Give audits.")
    return compare_results(results)
