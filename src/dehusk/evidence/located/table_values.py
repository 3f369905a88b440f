"""Match files to the rows of a feature table, and count where their feature values agree."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.core.taxonomy import CATEGORIES
from dehusk.features.protocols import FieldValue

HASH_ALGORITHMS = {64: "sha256", 40: "sha1", 32: "md5"}  # by the length of a hexadecimal digest
RELATIVE_TOLERANCE = 1e-4  # tables are often stored as float32, or rounded


@dataclass(frozen=True)
class TableValues:
    """The row ids, categories and selected columns of a table."""

    ids: Sequence[str]  # hexadecimal sha256, sha1 or md5, or else `Sample.name`
    categories: Sequence[str]  # of each row, from CATEGORIES
    values: Mapping[str, Array]  # by feature name: (rows,) numbers with NaN for a missing value, or text
    feature_set: str | None = None  # its locator takes precedence

    def __post_init__(self) -> None:
        for name, column in (("the categories", self.categories), *self.values.items()):
            if len(column) != len(self.ids):
                raise InputError(f"The table has {len(self.ids):,} ids, but {len(column):,} values for {name}.")

    @classmethod
    def from_dataset(cls, dataset: Dataset, names: Iterable[str]) -> TableValues:
        """Copy the columns `names` from `dataset`, ignoring any name that is not one of its columns."""
        table, values = dataset.table, {}
        for name in names:
            if (column := table.column_index.get(name)) is None:
                continue
            if table.columns[column].categories is None:
                values[name] = table.read_numbers([column])[0]
            else:
                levels, codes = table.factorize_column(column)
                values[name] = np.array([*levels, math.nan], object)[codes]
        return cls(dataset.ids, [CATEGORIES[code] for code in dataset.categories.tolist()], values, dataset.feature_set)

    @cached_property
    def algorithms(self) -> list[str]:
        """The hash algorithms whose digest length matches some id."""
        return [HASH_ALGORITHMS[length] for length in sorted(set(map(len, self.ids)) & HASH_ALGORITHMS.keys())]

    @cached_property
    def category_counts(self) -> Counter[str]:
        return Counter(self.categories)

    def find_rows(self, keys: Iterable[str]) -> list[int]:
        """Return the row indices of the first of `keys` (a file's digests and name) that is an id. Ids may repeat."""
        return next((self._rows_by_id[key] for key in keys if key in self._rows_by_id), [])

    @cached_property
    def _rows_by_id(self) -> dict[str, list[int]]:
        rows_by_id: dict[str, list[int]] = {}
        for row, row_id in enumerate(self.ids):
            for alias in get_id_aliases(row_id):
                rows_by_id.setdefault(alias, []).append(row)
        return rows_by_id


def get_id_aliases(row_id: str) -> set[str]:
    """Return `row_id`, and its lower-case form if it has a digest's length, because computed digests are lower case."""
    return {row_id, row_id.lower()} if len(row_id) in HASH_ALGORITHMS else {row_id}


def is_value_present(value: object) -> bool:
    return bool(value) and value != "none"  # "none" is the name of an absent section


@dataclass
class AgreementCounts:
    """How often one feature has the same value in a file and in its row."""

    compared_count: int = 0
    agreeing_count: int = 0
    present_count: int = 0  # present in either source; zeros agree trivially, so a rare feature is checked on these

    def add_row(self, file_value: FieldValue, table_value: object, is_presence: bool) -> None:
        """Compare one pair of values; with `is_presence`, only whether each is non-zero. Missing values are skipped."""
        is_label_encoded = isinstance(file_value, str) and not isinstance(table_value, str)
        if table_value is None or table_value != table_value or is_label_encoded:
            return
        self.compared_count += 1
        self.present_count += is_value_present(file_value) or is_value_present(table_value)
        if is_presence:  # some tables weight an n-gram by its frequency
            is_equal = is_value_present(file_value) == is_value_present(table_value)
        elif isinstance(file_value, str) or isinstance(table_value, str):
            is_equal = str(file_value) == str(table_value)
        else:
            is_equal = math.isclose(file_value, float(table_value), rel_tol=RELATIVE_TOLERANCE)  # type: ignore[arg-type]
        self.agreeing_count += is_equal

    @property
    def disagreeing_count(self) -> int:
        return self.compared_count - self.agreeing_count
