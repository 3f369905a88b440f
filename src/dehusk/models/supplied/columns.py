"""Match a supplied model's inputs to a dataset's columns, by name or by position."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.core.text import format_count
from dehusk.features.ember.columns import WIDTHS
from dehusk.models.supplied.model import InputForm, SuppliedModel, find_generated_prefix

EMBER_NAME_BY_WIDTH = {width: f"EMBER v{version}" for version, width in WIDTHS.items()}


class ColumnMatch(NamedTuple):
    columns: Array  # table column indices, in the model's input order
    method: Literal["offered", "name", "position"]


def match_columns(model: SuppliedModel, dataset: Dataset) -> ColumnMatch:
    """Return the columns of `dataset` that `model` reads. Raises InputError if they are absent or ambiguous."""
    if model.form is InputForm.TABLE:
        return ColumnMatch(_find_offered_columns(dataset), "offered")
    if (names := model.stored_names) is not None:
        prefix = find_generated_prefix(names) if model.may_generate_names else None
        # Generated names carry only a position, unless the table has exactly the same numbered columns.
        if prefix is None or set(names) == _filter_numbered_names(get_original_names(dataset), prefix):
            return ColumnMatch(_match_by_name(model, names, dataset), "name")
    return ColumnMatch(_match_by_position(model, dataset), "position")


def get_original_names(dataset: Dataset) -> list[str]:
    """Return each table column's name in the user's file."""
    return [dataset.source.original_names.get(column.name, column.name) for column in dataset.table.columns]


def get_source_column_names(dataset: Dataset) -> list[str]:
    """Return each table column's name in the user's file, or its table name if the file repeats that name."""
    original_names = get_original_names(dataset)
    counts = Counter(original_names)
    pairs = zip(original_names, dataset.table.columns, strict=True)
    return [name if counts[name] == 1 else column.name for name, column in pairs]


def _find_offered_columns(dataset: Dataset) -> Array:
    """Return the indices of all columns except the label, the group, and dropped or derived columns."""
    excluded = {dataset.roles.label, dataset.roles.group, *dataset.roles.drop, *dataset.source.derived}
    return np.flatnonzero([column.name not in excluded for column in dataset.table.columns])


def _filter_numbered_names(names: Sequence[str], prefix: str) -> set[str]:
    return {name for name in names if name.startswith(prefix) and name[len(prefix) :].isdigit()}


def _match_by_name(model: SuppliedModel, required_names: Sequence[str], dataset: Dataset) -> Array:
    table_names, original_names = [column.name for column in dataset.table.columns], get_original_names(dataset)
    indices_by_name: dict[str, set[int]] = defaultdict(set)
    for names in (original_names, table_names):
        for index, name in enumerate(names):
            indices_by_name[name].add(index)
            indices_by_name[model.sanitize_name(name)].add(index)
    if absent := [name for name in required_names if name not in indices_by_name]:
        matched = {index for name in required_names for index in indices_by_name.get(name, ())}
        unused = [original_names[index] for index in _find_offered_columns(dataset).tolist() if index not in matched]
        raise InputError(
            f"{model.name} was trained on {_format_width(len(required_names))}, and {dataset.source.name}, which has "
            f"{_format_width(len(dataset.inputs))} as inputs, lacks {len(absent):,} of them: {_format_names(absent)}. "
            + (f"The table has these, which the model does not know: {_format_names(unused)}. " if unused else "")
            + "Use the table that the model was made for, or wrap it in a function that prepares its columns."
        )
    for name in required_names:
        if len(indices_by_name[name]) > 1:
            remaining = indices_by_name[name] & set(_find_offered_columns(dataset).tolist())
            if len(remaining) != 1:
                candidates = _format_names([table_names[index] for index in sorted(indices_by_name[name])])
                raise InputError(f"{model.name}'s column {name!r} may be any of {candidates}. --drop the others.")
            indices_by_name[name] = remaining
    return np.array([min(indices_by_name[name]) for name in required_names])


def _match_by_position(model: SuppliedModel, dataset: Dataset) -> Array:
    if model.width is None:
        return dataset.inputs
    columns, inputs, offered = dataset.table.columns, dataset.inputs, _find_offered_columns(dataset)
    excluded = np.setdiff1d(offered, inputs)
    is_text = np.array([column.categories is not None for column in columns])
    # A text column that leak detection excluded, such as a hash, cannot be an input of a numeric model.
    has_unusable_text = model.get_categories is None and is_text[excluded].any()
    candidates = [inputs, offered[~is_text[offered]], *([] if has_unusable_text else [offered])]
    matching = sorted({tuple(candidate.tolist()) for candidate in candidates if len(candidate) == model.width})
    if len(matching) == 1:
        return np.array(matching[0])
    if matching:
        differing = [columns[index].name for index in sorted(set(matching[0]) ^ set(matching[1]))]
        raise InputError(
            f"{model.name} takes {_format_width(model.width)} and has no names for them, and two different sets of the "
            f"table's columns have that width. They differ in {_format_names(differing)}: --drop those that it was not "
            "trained on."
        )
    excluded_names = [columns[index].name for index in excluded.tolist()]
    raise InputError(
        f"{model.name} takes {_format_width(model.width)}, but {dataset.source.name} has "
        f"{_format_width(len(inputs))} as inputs"
        + (f", or {len(offered):,} with those left out ({_format_names(excluded_names)}). " if excluded_names else ". ")
        + (
            "The EMBER versions differ in most columns: extract the files again in the model's version."
            if model.width in EMBER_NAME_BY_WIDTH and len(inputs) in EMBER_NAME_BY_WIDTH
            else "The model has no column names, so they are matched by position: use --drop and --keep to leave "
            "exactly those that it was trained on, or wrap it in a function that selects them."
        )
    )


def _format_width(width: int) -> str:
    return format_count(width, "column") + (f" ({EMBER_NAME_BY_WIDTH[width]})" if width in EMBER_NAME_BY_WIDTH else "")


def _format_names(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:5])
    return shown + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
