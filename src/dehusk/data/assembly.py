"""Construction of a Dataset from a Source: roles, leak exclusion, duplicates and groups."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN, Dataset, Roles, RowAttribute, Source
from dehusk.core.errors import InputError
from dehusk.core.feature import Family, Feature
from dehusk.core.table import MAX_LEVELS, Table
from dehusk.core.text import format_count
from dehusk.data.collection_leaks import describe_collection_leak, find_collection_leaks
from dehusk.data.groups import MISSING_GROUP_VALUES, assign_groups, find_duplicate_sets, split_coincidental_sets
from dehusk.data.label_checks import (
    can_hint_at_class,
    check_label_polarity,
    count_conflicting_hashes,
    describe_label_reading,
)
from dehusk.data.labels import CodedColumn, normalise_value
from dehusk.data.leaks import find_leaks
from dehusk.data.roles import RoleFinder, resolve_column_name
from dehusk.features.names import parse_features
from dehusk.features.registry import detect_feature_set

NUMERIC_TEXT_PATTERN = re.compile(
    r"[-+(]?(\d+([.,]\d+)?([eE][-+]?\d+)?|\d{1,3}([,. ']\d{2,3})*[,. ']\d{3}([.,]\d+)?|0[xX][0-9a-fA-F]+)( ?%|[-)])?"
)
MIN_DOMINANT_GROUP_SHARE = 0.1  # of the rows; a larger group gets a note
MIN_NUMERIC_SHARE = 0.8  # a text column with this share of numeric-looking values is a malformed numeric column


def assemble_dataset(source: Source, requested_roles: Roles) -> Dataset:
    """Resolve the column roles of `source`, and return the dataset. `requested_roles` override `source.roles`."""
    table = source.table
    names = [column.name for column in table.columns]
    current_names = {old: new for new, old in source.original_names.items()}
    drop, keep = (
        tuple(current_names.get(name, name) for name in columns)
        for columns in (requested_roles.drop, requested_roles.keep)
    )
    roles = _merge_roles(source.roles, replace(requested_roles, drop=drop, keep=keep), names)
    features = parse_features(names)
    finder = RoleFinder(table, features, roles)
    label, labels = finder.find_label()
    packed_name, packed = finder.find_packed()
    group_columns = finder.find_group_columns()
    if label in roles.keep:
        raise InputError(f"{label!r} is the label, and cannot be kept as an input.")
    # A label that the source stores as its role was checked when it was first read.
    if label is not None and roles.malicious is None and label != source.roles.label:
        hint_columns = _iterate_hint_columns(table, features, {label, *roles.drop})
        check_label_polarity(_read_coded_column(table, label), labels, hint_columns)

    left_out = {
        name: "It holds lists, which became presence columns." for name in source.expanded if name not in roles.keep
    }
    left_out |= dict.fromkeys(roles.drop, "It was dropped on request.")
    leaks = dict.fromkeys(group_columns, "It is the group.") | (
        {packed_name: "It is the packing label."} if packed_name else {}
    )
    if label is not None:
        left_out[label] = "It is the label."
    candidates = np.array([index for index, name in enumerate(names) if name not in left_out], np.int64)
    detected_leaks, perfect_separators = find_leaks(
        table, features, candidates, labels, packed.values if packed else None
    )
    collection_leaks = find_collection_leaks(table, features, candidates, labels)
    detected_leaks |= {name: describe_collection_leak(leak) for leak in collection_leaks[::-1] for name in leak.columns}
    leaks = {name: reason for name, reason in (detected_leaks | leaks).items() if name not in left_out}
    kept_leaks = {name: reason for name, reason in leaks.items() if name in roles.keep}
    left_out |= {name: reason for name, reason in leaks.items() if name not in kept_leaks}
    inputs = np.array([index for index, name in enumerate(names) if name not in left_out], np.int64)
    exempt_columns = {*roles.keep, *group_columns, packed_name}
    for index in candidates.tolist():
        is_bookkeeping = features[index].family is Family.BOOKKEEPING
        if table.columns[index].categories and names[index] not in exempt_columns and not is_bookkeeping:
            _reject_malformed_numbers(table, index)

    # A kept identifier would make every row distinct and hide the duplicates.
    compared_columns = np.array([index for index in inputs.tolist() if names[index] not in kept_leaks], np.int64)
    duplicate_ids = find_duplicate_sets(table, compared_columns) if len(compared_columns) else np.arange(table.n_rows)
    hash_columns = sorted(finder.get_columns_of_kind("hash"), key=lambda name: "256" not in name)
    copy_ids = split_coincidental_sets(table, compared_columns, duplicate_ids)
    groups = assign_groups(table, copy_ids, group_columns + hash_columns)
    is_reading_known = source.label_reading and label == source.roles.label and roles.malicious is None
    return Dataset(
        source=source if source.feature_set else replace(source, feature_set=detect_feature_set(names)),
        roles=replace(roles, label=label, packed=packed_name, group=next(iter(group_columns), None)),
        labels=labels,
        ids=_build_row_ids(table, hash_columns + finder.get_columns_of_kind("path")),
        groups=groups,
        attributes=({"packed": packed} if packed else {}) | finder.find_other_attributes(),
        inputs=inputs,
        left_out={name: left_out[name] for name in names if name in left_out},
        kept_leaks=kept_leaks,
        duplicate_count=table.n_rows - int(duplicate_ids.max()) - 1,
        perfect_separators=tuple(perfect_separators),
        label_reading=source.label_reading if is_reading_known else _describe_label(table, label, labels),
        conflicting_hash_count=count_conflicting_hashes(table, hash_columns[0], labels) if hash_columns else 0,
        collection_leaks=collection_leaks,
        notes=(
            *_describe_unknown_packers(table, packed_name, packed),
            *_describe_groups(duplicate_ids, copy_ids, groups),
        ),
    )


def _merge_roles(stored: Roles, requested: Roles, names: Sequence[str]) -> Roles:
    """Overlay `requested` on `stored`, resolving each column name against `names`."""

    def resolve_role(role: str) -> str | None:
        name = getattr(requested, role) or getattr(stored, role)
        return name and resolve_column_name(names, name, f"--{role}")

    drop, keep = (
        [resolve_column_name(names, name, f"--{role}") for name in getattr(requested, role)]
        for role in ("drop", "keep")
    )
    if conflicts := set(drop) & set(keep):
        raise InputError(f"{min(conflicts)!r} is both dropped and kept.")
    drop, keep = (
        [name for name in stored.drop if name not in keep] + drop,
        [name for name in stored.keep if name not in drop] + keep,
    )
    label = resolve_role("label")
    malicious = requested.malicious or (stored.malicious if stored.label in (None, label) else None)
    return Roles(label, malicious, resolve_role("packed"), resolve_role("group"), tuple(drop), tuple(keep))


def _reject_malformed_numbers(table: Table, index: int) -> None:
    """Raise InputError if the text column `index` is mostly numeric.

    Otherwise one non-numeric cell would silently turn a measurement into a categorical column.
    """
    values, codes = table.factorize_column(index)
    is_numeric = np.array([bool(NUMERIC_TEXT_PATTERN.fullmatch(value)) for value in values])
    present_rows = np.flatnonzero(codes >= 0)
    if is_numeric[codes[present_rows]].mean() < MIN_NUMERIC_SHARE and (
        is_numeric.mean() < MIN_NUMERIC_SHARE or len(values) <= 10
    ):
        return
    is_malformed = ~is_numeric if not is_numeric.all() else np.array([not value.isdigit() for value in values])
    if not is_malformed.any() and len(values) <= MAX_LEVELS:  # integer codes that the source stores as text
        return
    row = present_rows[is_malformed[codes[present_rows]].argmax()]
    problem = "is not a number"
    if is_numeric.all():
        problem = "is stored as text or is ambiguous: use a decimal point, and no unit or thousands separator"
    raise InputError(
        f"Column {table.columns[index].name!r} is numeric, but {values[codes[row]]!r} in row {row + 1} {problem}. "
        "Correct it, exclude the column with --drop, or treat it as categorical with --keep."
    )


def _build_row_ids(table: Table, candidates: list[str]) -> list[str]:
    """Return each row's value in the first of the columns `candidates`, falling back to its row index."""
    if not candidates:
        return [str(row) for row in range(table.n_rows)]
    values, codes = table.factorize_column(table.column_index[candidates[0]])
    return [values[code] if code >= 0 else str(row) for row, code in enumerate(codes.tolist())]


def _read_coded_column(table: Table, name: str) -> CodedColumn:
    return CodedColumn(name, *table.factorize_column(table.column_index[name]))


def _iterate_hint_columns(table: Table, features: Sequence[Feature], ignored: set[str]) -> Iterator[CodedColumn]:
    for feature in features:
        if not feature.is_static and feature.name not in ignored and can_hint_at_class(feature.name):
            yield _read_coded_column(table, feature.name)


def _describe_label(table: Table, label: str | None, labels: Array) -> str | None:
    if label is None:
        return None
    values, codes = table.factorize_column(table.column_index[label])
    present_codes, first_rows, counts = np.unique(codes, return_index=True, return_counts=True)
    value_counts = [
        (values[code] if code >= 0 else "", int(labels[row]), int(count))
        for code, row, count in zip(present_codes, first_rows, counts, strict=True)
    ]
    return describe_label_reading(f"the column {label!r}", value_counts, "row")


def _describe_unknown_packers(table: Table, name: str | None, packed: RowAttribute | None) -> Iterator[str]:
    if name is None or packed is None:
        return
    values, codes = table.factorize_column(table.column_index[name])
    has_text = np.array([*(normalise_value(value) not in MISSING_GROUP_VALUES for value in values), False])[codes]
    if count := int((has_text & (packed.values == UNKNOWN)).sum()):
        yield (
            f"In {format_count(count, 'row')}, {name!r} names neither a known packer nor a compiler, so their packing "
            "is unknown. A column of 0 and 1 in --packed settles them."
        )


def _describe_groups(duplicate_ids: Array, copy_ids: Array, groups: Array) -> Iterator[str]:
    if count := int(copy_ids.max() - duplicate_ids.max()):
        yield (
            f"In {format_count(count, 'row')} the inputs equal an earlier row's, but are too coarse to show that the "
            "file is a copy, so these rows are not grouped. A hash column or --group links true copies."
        )
    if (size := int(np.bincount(groups).max())) > max(10, MIN_DOMINANT_GROUP_SHARE * len(groups)):
        yield (
            f"The largest group has {size:,} of the {len(groups):,} rows. No split divides a group, so a trained "
            "model is tested mainly on the smaller groups."
        )
