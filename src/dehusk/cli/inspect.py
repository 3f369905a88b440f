"""`dehusk inspect`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dehusk
from dehusk.cli import options
from dehusk.runtime.progress import show_progress


def run_inspect(
    features: Annotated[list[str], Argument(metavar="FEATURE...", help="Column names, such as \"string_b'QQSV'\".")],
    files: options.Files = None,
    data: Annotated[Path | None, Option(metavar="TABLE", help="A table that has these columns.")] = None,
    label: options.Label = None,
    malicious: options.Malicious = None,
    packed: options.Packed = None,
    verdicts: options.Verdicts = None,
    rules: options.Rules = None,
    as_json: options.AsJson = False,
) -> None:
    """Classify features from their names, their statistics in a table and their location in files."""
    keywords = options.collect_keywords(locals())
    del keywords["as_json"]
    from dehusk.workflows.workers import start_file_workers

    options.skip_unused_libraries(None)
    with start_file_workers(None if files else 0), show_progress():
        findings = dehusk.inspect(**keywords)
    if as_json:
        print(json.dumps([finding.model_dump(mode="json") for finding in findings], indent=1))
        return
    from dehusk.report.terminal import print_findings

    print_findings(findings)
