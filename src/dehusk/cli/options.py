"""The options that several commands share. Each is the Python keyword of the same name; None leaves its default."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dehusk.core.errors import InputError
from dehusk.runtime.imports import block_imports

Data = Annotated[Path, Argument(metavar="DATA", help="A feature table, or a directory or manifest of PE files.")]
Out = Annotated[Path, Option(metavar="DIR", help="The directory for result.json and report.html.")]

Label = Annotated[str | None, Option(metavar="COL", help="The label column, if its name is unusual or ambiguous.")]
Malicious = Annotated[str | None, Option(metavar="VALUE", help="The label's value that means malicious.")]
Packed = Annotated[str | None, Option(metavar="COL", help="The column that says which rows are packed.")]
Group = Annotated[str | None, Option(metavar="COL", help="Rows that share its value stay in one partition of a split.")]
Drop = Annotated[list[str] | None, Option(metavar="COL", help="Leave a column out. Repeatable.")]
Keep = Annotated[list[str] | None, Option(metavar="COL", help="Keep a column that the leak guard drops. Repeatable.")]
Exclude = Annotated[Path | None, Option(metavar="FILE", help="Hashes of rows to leave out, such as training rows.")]
EntryName = Annotated[
    str | None, Option(metavar="original|patched", help="How EMBER v2 hashes the entry section's name.")
]

Features = Annotated[str | None, Option(metavar="packware|ember2|ember3", help="What to extract from files.")]
Files = Annotated[Path | None, Option(metavar="DIR|MANIFEST", help="The files, to find features in their bytes.")]
Workers = Annotated[int | None, Option(metavar="N", help="Processes that read files. Default: one for each core.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run the work on this Dask cluster.")]
Cape = Annotated[list[Path] | None, Option(metavar="PATH", help="CAPE JSON reports to join by hash. Repeatable.")]
Capa = Annotated[list[Path] | None, Option(metavar="PATH", help="capa JSON results to join by hash. Repeatable.")]

Mix = Annotated[
    str | None, Option(metavar="UB:PB:UM:PM", help="Ratios of unpacked and packed, benign and malicious rows.")
]
Rows = Annotated[int | None, Option(metavar="N", help="Rows in each run. Default: as many as the data allow.")]
Runs = Annotated[int | None, Option(metavar="I", help="Runs, overlapping as little as they can. Default: 5.")]
Split = Annotated[str | None, Option(metavar="random|time", help="With time, the latest rows are the test rows.")]
Seed = Annotated[int | None, Option(metavar="N", help="Default: 0.")]
Params = Annotated[list[str] | None, Option("--param", metavar="KEY=VALUE", help="A training setting. Repeatable.")]
Device = Annotated[str | None, Option(metavar="cpu|cuda", help="Where TabNet and XGBoost train.")]
Method = Annotated[str | None, Option(metavar="steady|published", help="How the surrogate tree is chosen.")]

Verdicts = Annotated[Path | None, Option(metavar="FILE", help="An analyst's verdicts, which override the evidence.")]
Rules = Annotated[list[Path] | None, Option(metavar="FILE", help="Rules of your own. Repeatable.")]
Redact = Annotated[bool, Option("--redact", help="Leave sample bytes, file names and hashes out of the outputs.")]
Limit = Annotated[float | None, Option(metavar="X", help="Exit 1 if reliance on artifacts and leaks exceeds this.")]
ModelMalicious = Annotated[str | None, Option(metavar="CLASS", help="Your model's malicious class, if it is unclear.")]
ModelTransform = Annotated[
    str | None, Option(metavar="signed-log|none", help="The transform that your model's numeric inputs need.")
]
Missing = Annotated[float | None, Option(metavar="X", help="The value that your model reads as missing, or nan.")]
AllowPickle = Annotated[bool, Option("--allow-pickle", help="Load a pickle or joblib model, which can run any code.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def collect_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of a command's Python function, given the command's `locals()` as `arguments`."""
    keywords = {name: value for name, value in arguments.items() if value is not None}
    if "params" in keywords:
        keywords["params"] = dict(map(_parse_param, keywords["params"]))
    return keywords


def skip_unused_libraries(model: str | None, *, allow_pickle: bool = False) -> None:
    """Keep other libraries from importing scikit-learn and pandas, which takes a second, unless `model` needs them."""
    is_booster_file = model and Path(model).is_file() and not allow_pickle and not zipfile.is_zipfile(model)  # skops
    if is_booster_file or (model or "xgboost").lower() in ("xgboost", "lightgbm"):
        block_imports("sklearn", "pandas")


def _parse_param(assignment: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in assignment.partition("="))
    if not (key and equals):
        raise InputError(f"--param is {assignment!r}; write it as KEY=VALUE, such as max_depth=6.")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value
