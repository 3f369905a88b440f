"""Serialise the selected model, and the files that reproduce its training and its test metrics."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.taxonomy import CATEGORIES, Concept
from dehusk.core.text import escape_formula
from dehusk.data.selection import serialise_row_list
from dehusk.mitigation.cross_validation import MitigatedModel
from dehusk.models.registry import get_trainer
from dehusk.models.saving import serialize_trained_model
from dehusk.models.supplied.columns import get_source_column_names

FILE_DESCRIPTIONS = {
    "row-weights.csv": "The training rows, each with its weight and the offset of its log-odds.",
    "dropped-columns.csv": "The columns that the mitigation drops.",
    "column-weights.csv": "The training columns, in order, each with its weight.",
    "test-rows.csv": "The test rows, each with its score.",
    "exclude.txt": "Every other row: pass it to `dehusk audit --exclude` to reproduce the test metrics.",
}


def describe_exported_files(model_name: str) -> dict[str, str]:
    """Return a description of each file that `export_model` produces for the trainer `model_name`, by file name."""
    trainer = get_trainer(model_name)
    description = f"The chosen model, in {trainer.file_format}, with its column names."
    return {trainer.file_name: description} | FILE_DESCRIPTIONS


def export_model(
    dataset: Dataset, model: MitigatedModel, dropped_columns: Mapping[int, Concept], test_rows: Array, *, redact: bool
) -> dict[str, bytes]:
    """Return the contents of the model file and of FILE_DESCRIPTIONS, by file name.

    `dropped_columns` maps column indices to concepts. `redact` omits the row ids.
    """
    column_names = get_source_column_names(dataset)
    weights = np.ones(len(model.rows)) if model.weights is None else model.weights
    offsets = np.zeros(len(model.rows)) if model.offsets is None else model.offsets
    training_columns = dict.fromkeys(model.trained.layout.sources.tolist())
    weight_records = ((column_names[column], model.column_weights.get(column, 1.0)) for column in training_columns)
    dropped_records = ((column_names[column], concept) for column, concept in dropped_columns.items())
    return {
        get_trainer(model.trained.name).file_name: serialize_trained_model(model.trained, dataset),
        "row-weights.csv": serialise_rows(dataset, model.rows, redact, weight=weights, offset=offsets),
        "dropped-columns.csv": serialise_csv(["column", "concept"], dropped_records),
        "column-weights.csv": serialise_csv(["column", "weight"], weight_records),
        "test-rows.csv": serialise_rows(
            dataset, test_rows, redact, score=model.detector.score(dataset.table, test_rows)
        ),
        "exclude.txt": serialise_row_list(dataset, np.setdiff1d(np.arange(len(dataset)), test_rows)),
    }


def serialise_rows(dataset: Dataset, rows: Array, redact: bool, **columns: Array) -> bytes:
    """Return a CSV file of the index, id and category of each of `rows`, then `columns`. `redact` omits the ids."""
    ids = ["" if redact else dataset.ids[row] for row in rows.tolist()]
    categories = [CATEGORIES[code] for code in dataset.categories[rows]]
    records = zip(rows.tolist(), ids, categories, *(values.tolist() for values in columns.values()), strict=True)
    return serialise_csv(["row", "id", "category", *columns], records)


def serialise_csv(header: Sequence[str], records: Iterable[Sequence[object]]) -> bytes:
    """Return a CSV file in which no text cell can be read as a formula."""
    buffer = io.StringIO()
    escaped = ([escape_formula(cell) if isinstance(cell, str) else cell for cell in record] for record in records)
    csv.writer(buffer).writerows([header, *escaped])
    return buffer.getvalue().encode()
