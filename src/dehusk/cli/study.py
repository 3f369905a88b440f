"""`dehusk study`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dehusk
from dehusk.cli import options
from dehusk.cli.exit import report_and_exit
from dehusk.runtime.progress import show_progress

MODEL_HELP = "tabnet, xgboost, lightgbm, forest or logistic. Repeatable. Default: the paper's, tabnet and xgboost."


def run_study(
    out: options.Out,
    data: Annotated[
        list[Path] | None, Argument(metavar="DATA...", help="Feature tables, or directories or manifests of PE files.")
    ] = None,
    model: Annotated[list[str] | None, Option(metavar="NAME", help=MODEL_HELP)] = None,
    runs: options.Runs = None,
    paper: Annotated[
        bool | None, Option("--paper", help="Follow the published protocol, and show its metrics.")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings in TOML, such as a study.toml.")] = None,
    scheduler: options.Scheduler = None,
    workers: Annotated[int | None, Option(metavar="N", help="Parallel runs. Default: one for each core.")] = None,
    mix: Annotated[
        list[str] | None, Option(metavar="UB:PB:UM:PM", help="A composition, in place of the paper's. Repeatable.")
    ] = None,
    rows: Annotated[int | None, Option(metavar="N", help="Rows in each run. Default: 8,792, or what fits.")] = None,
    sweep: Annotated[
        list[str] | None, Option(metavar="NAME", help="A yes/no attribute or column. Repeatable. Default: packed.")
    ] = None,
    label: options.Label = None,
    malicious: options.Malicious = None,
    packed: options.Packed = None,
    group: options.Group = None,
    drop: options.Drop = None,
    keep: options.Keep = None,
    exclude: options.Exclude = None,
    files: options.Files = None,
    features: options.Features = None,
    entry_name: options.EntryName = None,
    cape: options.Cape = None,
    capa: options.Capa = None,
    split: options.Split = None,
    seed: options.Seed = None,
    params: Annotated[
        list[str] | None, Option("--param", metavar="MODEL.KEY=VALUE", help="A training setting. Repeatable.")
    ] = None,
    device: options.Device = None,
    method: options.Method = None,
    verdicts: options.Verdicts = None,
    rules: options.Rules = None,
    redact: Annotated[bool | None, Option("--redact", help="Leave sample bytes, file names and hashes out.")] = None,
) -> None:
    """Sweep compositions, models and datasets, and answer the paper's three questions. Run it again to resume."""
    keywords = options.collect_keywords(locals())
    with show_progress():
        result = dehusk.study(**keywords)
    report_and_exit(result, out)
