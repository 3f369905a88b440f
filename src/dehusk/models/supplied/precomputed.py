"""Detectors with one precomputed score per dataset row, which therefore cannot score modified rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.core.table import Table
from dehusk.models.detector import Detector
from dehusk.models.supplied.model import InputForm, SuppliedModel, reraise_as_input_error
from dehusk.models.supplied.outputs import extract_scores, find_malicious_index, infer_score_scale

MAX_BATCH_BYTES = 64 << 20
MAX_BATCH_FILES = 32  # a neural network pads every file to its input length, however small the file is


def build_scores_detector(dataset: Dataset, name: str) -> Detector:
    """Return a Detector whose scores are the column `name` of `dataset`, which must be numeric and finite."""
    table = dataset.table
    index = table.column_index[name]
    if name == dataset.roles.label:
        raise InputError(f"{name!r} is taken as both the label and the scores. Name the true label with --label.")
    if categories := table.columns[index].categories:
        raise InputError(
            f"The scores in {name!r} must be numbers, higher for more malicious, not {categories[-1][:40]!r}."
        )
    scores = table.read_numbers([index])[0].astype(np.float64)
    if len(missing_rows := np.flatnonzero(~np.isfinite(scores))):
        raise InputError(
            f"{name!r} has no score in {len(missing_rows):,} rows, first in row {missing_rows[0] + 1:,}. "
            "Score or remove those rows."
        )
    return _build_lookup_detector(f"scores in {name}", "scores", scores, dataset.inputs[dataset.inputs != index])


def build_bytes_detector(model: SuppliedModel, paths_by_row: Sequence[Path | None], dataset: Dataset) -> Detector:
    """Score the file of every row of `dataset` now, and return a Detector that also has `score_bytes`.

    `model` must be a function. It receives a list of `bytes`, one for each file of a batch.
    """
    if model.form is not InputForm.TABLE:
        raise InputError(f"--model-input bytes needs a function (module:function), but {model.name} takes columns.")
    paths = [Path(path) for path in paths_by_row if path is not None]
    if not len(paths) == len(paths_by_row) == len(dataset):
        raise InputError(
            f"--model-input bytes needs a file for every row, but {len(dataset):,} rows have {len(paths):,}. "
            "Audit the directory or manifest itself."
        )
    scores, malicious_index = np.empty(len(paths)), find_malicious_index(model, dataset)

    def score_bytes(files: list[bytes], rows: Array | None = None) -> Array:
        origin = "" if rows is None else f", from {paths[rows[0]].name}"
        with reraise_as_input_error(f"{model.name} failed on the bytes of {len(files):,} files{origin}"):
            output = model.predict(list(files))
        return extract_scores(model, output, np.arange(len(files)) if rows is None else rows, malicious_index)

    batch: list[bytes] = []
    for row, path in enumerate(paths):
        try:
            batch.append(path.read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read {path.name}: {error.strerror}.") from None
        if len(batch) == MAX_BATCH_FILES or sum(map(len, batch)) >= MAX_BATCH_BYTES or row == len(paths) - 1:
            rows = np.arange(row + 1 - len(batch), row + 1)
            scores[rows], batch = score_bytes(batch, rows), []
    detector = _build_lookup_detector(model.name, "bytes", scores, dataset.inputs)
    digest = {"sha256": model.sha256} if model.sha256 else {}
    return replace(detector, score_bytes=score_bytes, paths=paths, settings={**detector.settings, **digest})


def _build_lookup_detector(name: str, kind: str, scores: Array, columns: Array) -> Detector:
    def get_scores(table: Table, rows: Array) -> Array:
        if table.n_rows != len(scores):
            raise ValueError(f"{name} has scores for the dataset's {len(scores):,} rows, not for {table.n_rows:,}.")
        return scores[rows]

    scale = infer_score_scale(scores)
    return Detector(name, columns, get_scores, scale.threshold, {"kind": kind, "scale": scale.name}, can_rescore=False)
