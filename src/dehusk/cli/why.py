"""`dehusk why`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dehusk
from dehusk.cli import options

MODEL_HELP = "A model of EMBER's or packware's columns, or of bytes."


def run_why(
    file: Annotated[Path, Argument(metavar="FILE", help="One PE file. It is only read.")],
    model: Annotated[str, Option(metavar="FILE|module:name", help=MODEL_HELP)],
    reference: Annotated[Path | None, Option(metavar="FILE", help="A second PE file, to contrast with.")] = None,
    top: Annotated[int | None, Option(metavar="N", help="Features to list. Default: 10.")] = None,
    threshold: Annotated[float | None, Option(metavar="X", help="Flag a score at or above this. Default: 0.5.")] = None,
    features: options.Features = None,
    vocabulary: Annotated[
        Path | None, Option(metavar="DATA", help="The packware table that the model was trained on, for its names.")
    ] = None,
    entry_name: options.EntryName = None,
    model_input: Annotated[str | None, Option(metavar="table|sparse|bytes", help="The form it was trained on.")] = None,
    model_malicious: options.ModelMalicious = None,
    model_transform: options.ModelTransform = None,
    missing: options.Missing = None,
    allow_pickle: options.AllowPickle = False,
    verdicts: options.Verdicts = None,
    rules: options.Rules = None,
    as_json: options.AsJson = False,
) -> None:
    """Show each concept's and feature's contribution to one file's score, with the matching bytes."""
    keywords = options.collect_keywords(locals())
    del keywords["as_json"]
    options.skip_unused_libraries(model, allow_pickle=allow_pickle)
    attribution = dehusk.why(**keywords)
    if as_json:
        print(json.dumps(attribution.model_dump(mode="json"), indent=1))
        return
    from dehusk.report.why import print_attribution

    print_attribution(attribution)
