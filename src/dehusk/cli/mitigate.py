"""`dehusk mitigate`."""

from typing import Annotated

from typer import Option

import dehusk
from dehusk.cli import options
from dehusk.cli.exit import report_and_exit
from dehusk.runtime.progress import show_progress


def run_mitigate(
    data: options.Data,
    out: options.Out,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help="xgboost (the default), lightgbm, forest, logistic or tabnet, or a model file to repair.",
        ),
    ] = None,
    remedies: Annotated[
        list[str] | None, Option("--remedy", metavar="NAME", help="Try this mitigation. Repeatable. Default: all.")
    ] = None,
    threshold: Annotated[
        float | None, Option(metavar="X", help="The threshold at which you use the model file. Default: 0.5.")
    ] = None,
    model_input: Annotated[
        str | None, Option(metavar="table|sparse", help="The form in which the model file takes its rows.")
    ] = None,
    model_malicious: options.ModelMalicious = None,
    missing: options.Missing = None,
    model_transform: options.ModelTransform = None,
    allow_pickle: options.AllowPickle = False,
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
    workers: options.Workers = None,
    cape: options.Cape = None,
    capa: options.Capa = None,
    mix: options.Mix = None,
    rows: options.Rows = None,
    split: options.Split = None,
    seed: options.Seed = None,
    params: options.Params = None,
    device: options.Device = None,
    method: options.Method = None,
    verdicts: options.Verdicts = None,
    rules: options.Rules = None,
    redact: options.Redact = False,
) -> None:
    """Train mitigations of reliance on the wrapper, compare them on one test set, and save the chosen model."""
    keywords = options.collect_keywords(locals())
    options.skip_unused_libraries(model, allow_pickle=allow_pickle)
    with show_progress():
        result = dehusk.mitigate(**keywords)
    report_and_exit(result, out)
