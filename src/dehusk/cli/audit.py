"""`dehusk demo`, `dehusk audit` and `dehusk report`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dehusk
from dehusk.cli import options
from dehusk.cli.exit import report_and_exit
from dehusk.runtime.progress import show_progress

MODEL_HELP = (
    "One to train (xgboost, the default; lightgbm, forest, logistic, tabnet), or your own: an XGBoost, LightGBM, "
    "ONNX or skops file, or module:function."
)


def run_demo(out: options.Out = Path("demo-report")) -> None:
    """Audit a synthetic corpus of inert files, from their bytes to a report."""
    from dehusk.workflows.workers import start_file_workers

    options.skip_unused_libraries(None)
    with start_file_workers(), show_progress():
        from dehusk.workflows.demo import demo

        result = demo(out)
    report_and_exit(result, out)


def run_audit(
    data: options.Data,
    out: options.Out,
    model: Annotated[str | None, Option(metavar="NAME|FILE|module:function", help=MODEL_HELP)] = None,
    label: options.Label = None,
    malicious: options.Malicious = None,
    packed: options.Packed = None,
    group: options.Group = None,
    drop: options.Drop = None,
    keep: options.Keep = None,
    exclude: options.Exclude = None,
    scores: Annotated[str | None, Option(metavar="COL", help="A detector's scores, already in the table.")] = None,
    threshold: Annotated[float | None, Option(metavar="X", help="Flag scores at or above this. Default: 0.5.")] = None,
    fpr: Annotated[float | None, Option(metavar="X", help="Choose the threshold for this false-positive rate.")] = None,
    model_input: Annotated[
        str | None, Option(metavar="table|sparse|bytes", help="The form in which your model takes its rows.")
    ] = None,
    model_malicious: options.ModelMalicious = None,
    model_transform: options.ModelTransform = None,
    missing: options.Missing = None,
    allow_pickle: options.AllowPickle = False,
    files: options.Files = None,
    features: options.Features = None,
    entry_name: options.EntryName = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    by: Annotated[
        list[str] | None,
        Option(
            metavar="COL", help="Group the errors by a column, or by toolchain, wrapper, signed or month. Repeatable."
        ),
    ] = None,
    cape: options.Cape = None,
    capa: options.Capa = None,
    mix: options.Mix = None,
    rows: options.Rows = None,
    runs: options.Runs = None,
    split: options.Split = None,
    seed: options.Seed = None,
    params: options.Params = None,
    device: options.Device = None,
    method: options.Method = None,
    ablations: Annotated[
        int | None, Option(metavar="N", help="Top features to remove in turn, retraining each time. Default: 3.")
    ] = None,
    save_models: Annotated[bool, Option("--save-models", help="Write each run's model and split to models/.")] = False,
    swaps: Annotated[bool, Option(help="Call the model on modified rows, to measure its decision shares.")] = True,
    verdicts: options.Verdicts = None,
    rules: options.Rules = None,
    max_artifact_reliance: options.Limit = None,
    max_false_positive_rate: Annotated[
        float | None, Option(metavar="X", help="Exit 1 if more than this share of benign rows is flagged.")
    ] = None,
    redact: options.Redact = False,
) -> None:
    """Measure how much a classifier decides on behaviour and how much on the wrapper, with confidence intervals."""
    keywords = options.collect_keywords(locals())
    options.skip_unused_libraries(model, allow_pickle=allow_pickle)
    from dehusk.workflows.workers import may_list_files, start_file_workers

    with start_file_workers(workers) if files or may_list_files(data) else nullcontext(), show_progress():
        result = dehusk.audit(**keywords)
    report_and_exit(result, out)


def run_report(
    source: Annotated[Path, Argument(metavar="DIR", help="The directory of an audit, study or mitigation.")],
    verdicts: options.Verdicts = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write here, and leave the source directory unchanged.")
    ] = None,
    max_artifact_reliance: options.Limit = None,
    redact: options.Redact = False,
) -> None:
    """Render a stored result again, applying an analyst's overrides if given. Nothing is trained."""
    result = dehusk.rejudge(**options.collect_keywords(locals()))
    report_and_exit(result, out or (source if source.is_dir() else source.parent))
