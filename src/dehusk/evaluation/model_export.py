"""The files that `audit --save-models` writes: each run's model and its split."""

import csv
import io

import numpy as np

from dehusk.core.dataset import Dataset
from dehusk.core.text import escape_formula
from dehusk.data.selection import serialise_row_list
from dehusk.evaluation.runs import AuditContext, RunOutput
from dehusk.models.registry import get_trainer
from dehusk.models.saving import serialize_trained_model


def export_run_models(context: AuditContext, *, redact: bool) -> dict[str, bytes]:
    """Return the model file, split.csv and exclude.txt of each trained run, by path. `redact` omits the row ids."""
    dataset, files = context.run_context.dataset, {}
    for detector, output in zip(context.detectors, context.outputs, strict=True):
        trained, directory = detector.trained, f"models/run-{output.run.number}"
        assert trained is not None
        files[f"{directory}/{get_trainer(trained.name).file_name}"] = serialize_trained_model(trained, dataset)
        files[f"{directory}/split.csv"] = _serialize_split(dataset, output, redact)
        other_rows = np.setdiff1d(np.arange(len(dataset)), output.test)
        files[f"{directory}/exclude.txt"] = serialise_row_list(dataset, other_rows)
    return files


def _serialize_split(dataset: Dataset, output: RunOutput, redact: bool) -> bytes:
    splits = dict.fromkeys(output.rows.tolist(), "validation") | dict.fromkeys(output.train.tolist(), "train")
    splits |= dict.fromkeys(output.test.tolist(), "test")
    scores = dict(zip(output.test.tolist(), output.test_scores.tolist(), strict=True))
    writer = csv.writer(buffer := io.StringIO())
    writer.writerow(["row", "id", "split", "score"])
    for row in sorted(splits):
        writer.writerow([row, "" if redact else escape_formula(dataset.ids[row]), splits[row], scores.get(row, "")])
    return buffer.getvalue().encode()
