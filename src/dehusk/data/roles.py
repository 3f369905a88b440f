"""Detection and parsing of the label, packing, group and attribute columns."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN, Roles, RowAttribute
from dehusk.core.errors import InputError
from dehusk.core.feature import Family, Feature
from dehusk.core.table import Table
from dehusk.data.labels import normalise_value, parse_booleans, parse_labels, parse_packed_labels

ATTRIBUTE_PREFIX = "attribute_"
LABEL_KINDS = ("malicious", "label", "benign")


def resolve_column_name(names: Sequence[str], requested_name: str, option: str) -> str:
    """Return the entry of `names` equal to `requested_name`, or the only one equal up to case and outer whitespace.

    Otherwise raise InputError, naming the command-line `option` and suggesting similar names.
    """
    if requested_name in names:
        return requested_name
    matches = [name for name in names if name.strip().lower() == requested_name.strip().lower()]
    if len(matches) == 1:
        return matches[0]
    suggestions = matches or difflib.get_close_matches(requested_name, names[:5000], n=3)
    hint = f" Did you mean {' or '.join(map(repr, suggestions))}?" if suggestions else ""
    raise InputError(f"{option} names {requested_name!r}, and the table has no such column.{hint}")


class RoleFinder:
    """Finds the role columns of `table`. Columns in `roles.drop` are never candidates.

    `features` has one entry per table column, and `roles` contains exact column names.
    """

    def __init__(self, table: Table, features: Sequence[Feature], roles: Roles) -> None:
        self._table, self._roles = table, roles
        self._columns_by_kind: dict[str, list[str]] = defaultdict(list)
        assigned = {*roles.drop, roles.label, roles.packed, roles.group}
        for feature in features:
            if feature.family is Family.BOOKKEEPING and feature.name not in assigned:
                self._columns_by_kind[feature.token].append(feature.name)
        self._inverted_columns = {
            feature.name for feature in features if feature.family is Family.BOOKKEEPING and feature.token == "benign"
        }

    def get_columns_of_kind(self, kind: str) -> list[str]:
        """Return the unassigned bookkeeping columns of `kind`, such as "hash" or "path"."""
        return self._columns_by_kind[kind]

    def find_label(self) -> tuple[str | None, Array]:
        """Return the label column's name (None if there is none) and (rows,) int8 labels: 1, 0 or UNKNOWN."""

        def parse(name: str, values: list[str]) -> list[int]:
            return parse_labels(name, values, inverted=name in self._inverted_columns, malicious=self._roles.malicious)

        candidates = [name for kind in LABEL_KINDS for name in self.get_columns_of_kind(kind)]
        return self._parse_candidates([self._roles.label] if self._roles.label else candidates, parse, "--label")

    def find_packed(self) -> tuple[str | None, RowAttribute | None]:
        """Return the packing column's name and values, or (None, None). Boolean columns take priority."""
        candidates = self.get_columns_of_kind("packed")
        boolean_columns = [name for name in candidates if parse_booleans(self._factorize_column(name)[0]) is not None]
        name, values = self._parse_candidates(
            [self._roles.packed] if self._roles.packed else boolean_columns or candidates,
            parse_packed_labels,
            "--packed",
        )
        if name is None:
            return None, None
        inferred = self._find_inferred_rows() & (values != UNKNOWN)
        if name == "packed" and inferred.any():
            return name, RowAttribute(values, f"inferred from the files for {inferred.sum():,} rows", inferred=True)
        return name, RowAttribute(values, f"the column {name!r}")

    def find_group_columns(self) -> list[str]:
        """Return the group column that the user named, or else all columns recognised as groups."""
        return [self._roles.group] if self._roles.group else self.get_columns_of_kind("group")

    def find_other_attributes(self) -> dict[str, RowAttribute]:
        """Return the boolean `attribute_*` columns, keyed by name without the prefix."""
        attributes = {
            name[len(ATTRIBUTE_PREFIX) :]: self.read_attribute(name) for name in self.get_columns_of_kind("attribute")
        }
        return {name: attribute for name, attribute in attributes.items() if attribute}

    def read_attribute(self, name: str) -> RowAttribute | None:
        """Return the column `name` as an attribute, or None if it is not boolean."""
        values, codes = self._factorize_column(name)
        parsed_values = parse_booleans(values)
        return (
            None if parsed_values is None else RowAttribute(_expand_codes(parsed_values, codes), f"the column {name!r}")
        )

    def _factorize_column(self, name: str) -> tuple[list[str], Array]:
        return self._table.factorize_column(self._table.column_index[name])

    def _find_inferred_rows(self) -> Array:
        """Return (rows,) bool, true where the `packed_source` column written by extraction is "inferred"."""
        if "packed_source" not in self._table.column_index:
            return np.zeros(self._table.n_rows, bool)
        values, codes = self._factorize_column("packed_source")
        return _expand_codes([normalise_value(value) == "inferred" for value in values], codes) == 1

    def _parse_candidates(
        self, candidates: list[str], parse: Callable[[str, list[str]], list[int]], option: str
    ) -> tuple[str | None, Array]:
        """Parse the columns `candidates`, and return the first valid one's name and (rows,) values.

        Several candidates are accepted if they agree, as `malicious` and `benign` do. Otherwise raise InputError,
        naming `option`.
        """
        values_by_column, errors = {}, []
        for name in candidates:
            values, codes = self._factorize_column(name)
            try:
                values_by_column[name] = _expand_codes(parse(name, values), codes)
            except InputError as error:
                # Many distinct values suggest other data, such as families; two may be a label in another encoding.
                errors.append((len(values) <= 2, error))
        if not candidates:
            return None, np.full(self._table.n_rows, UNKNOWN, np.int8)
        if len(candidates) == 1 and errors:
            raise errors[0][1]
        parsed_columns = list(values_by_column.values())
        if (
            not parsed_columns
            or any(is_binary for is_binary, _ in errors)
            or any((other != parsed_columns[0]).any() for other in parsed_columns)
        ):
            names = " and ".join(map(repr, candidates))
            raise InputError(f"The columns {names} are all candidates, and they differ. Choose one with {option}.")
        return next(iter(values_by_column.items()))


def _expand_codes(parsed_values: Sequence[int], codes: Array) -> Array:
    return np.array([*parsed_values, UNKNOWN], np.int8)[codes]
