"""Train a registered model on the screened columns of a matrix."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.core.matrix import Matrix
from dehusk.models.registry import get_trainer, get_training_backend
from dehusk.models.screening import ColumnSelection, coarsen_minor_columns, find_distinct_columns, screen_columns
from dehusk.models.training import TrainedModel, TrainingInput
from dehusk.runtime.threads import map_concurrently


class ConstantInputError(InputError):
    """Every input column is constant in the training rows."""


def fit(name: str, training_input: TrainingInput) -> TrainedModel:
    """Train the model `name` on the distinct columns, screened down to the `screen` setting unless that is 0."""
    limit = get_screening_limit(name, training_input.settings)
    train, labels = training_input.train, training_input.train_labels
    columns, pilot_gains = select_training_columns(train, labels, limit, training_input.seed)
    train = train.select_columns(columns)
    if pilot_gains is not None and get_trainer(name).splits_at_values and "max_bin" not in training_input.settings:
        train = coarsen_minor_columns(train, pilot_gains)
    screened = replace(
        training_input,
        train=train,
        validation=training_input.validation.select_columns(columns),
        settings={key: value for key, value in training_input.settings.items() if key != "screen"},
        column_weights=None if training_input.column_weights is None else training_input.column_weights[columns],
    )
    result = get_training_backend(name).train_model(name, screened)
    screening = {"screen": limit, "columns_offered": training_input.train.n_columns, "columns_kept": len(columns)}
    effective_settings = {**result.settings, **screening}
    return TrainedModel(name, replace(result, settings=effective_settings), columns, screened.train.layout)


def get_screening_limit(name: str, settings: Mapping[str, Any]) -> int:
    """Return the validated `settings["screen"]`, or the default of the model `name`. 0 disables screening."""
    limit = settings.get("screen", get_trainer(name).screening_limit)
    if not isinstance(limit, int) or limit < 0:
        raise InputError(f"screen is {limit!r}; it is the number of columns to keep, or 0 for all.")
    return limit


def select_training_columns(train: Matrix, labels: Array, limit: int, seed: int) -> ColumnSelection:
    """Return the distinct columns of `train`, screened down to `limit` unless that is 0.

    `labels` has the shape (rows,). Raises ConstantInputError if no column varies.
    """
    columns = find_distinct_columns(train, seed)
    if not len(columns):
        raise ConstantInputError("No input column varies among the training rows, so there is nothing to learn from.")
    # Up to 1.5 times the limit, screening would change the model and save no time.
    if limit and len(columns) > 1.5 * limit:
        indices, pilot_gains = screen_columns(train.select_columns(columns), labels, limit, seed)
        return ColumnSelection(columns[indices], pilot_gains)
    return ColumnSelection(columns)


def map_fits[T, R](name: str, device: str, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `function(item)`, which trains the model `name` on `device`, concurrently if its library allows that."""
    if get_trainer(name).is_thread_safe and device == "cpu":
        return map_concurrently(function, items)
    return map(function, items)
