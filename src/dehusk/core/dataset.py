"""A table with the roles of its columns, and the labels and groups of its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.table import Table
from dehusk.core.taxonomy import CATEGORIES, get_category

if TYPE_CHECKING:
    import pandas as pd

UNKNOWN = -1  # a missing label or attribute value


def compute_category_indices(labels: Array, packed: Array | int) -> Array:
    """Return (rows,) indices into CATEGORIES. `labels` (rows,) and `packed` (rows, or a scalar) are 1, 0 or UNKNOWN."""
    states = (False, True, None)  # UNKNOWN, which is -1, indexes the last entry
    lookup = np.array([[CATEGORIES.index(get_category(label, is_packed)) for is_packed in states] for label in states])
    return lookup[labels, packed]


@dataclass(frozen=True)
class Roles:
    """The column roles that the user specified. Unspecified roles are detected from column names."""

    label: str | None = None
    malicious: str | None = None  # the label's value that means malicious
    packed: str | None = None
    group: str | None = None
    drop: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()


class TokenCount(NamedTuple):
    """The number of rows that contain one hashed token."""

    token: str
    row_counts: tuple[int, ...]  # in the order of CATEGORIES
    stub_row_count: int  # rows with the token whose import table belongs to an unpacking stub


class Bucket(NamedTuple):
    """The tokens that hash to one column."""

    occurrence_count: int  # (row, token) pairs, including those of rare tokens omitted from `tokens`
    tokens: tuple[TokenCount, ...]  # most frequent first


class BucketTokens(NamedTuple):
    """The tokens that were hashed into each bucket column."""

    row_counts: tuple[int, ...]  # rows examined, in the order of CATEGORIES
    buckets: Mapping[str, Bucket]  # by column name; empty buckets are omitted


@dataclass(frozen=True)
class Source:
    """A table as it is read or stored, before column roles are resolved."""

    name: str
    table: Table
    roles: Roles = Roles()
    synthetic: bool = False
    skipped: Mapping[str, str] = field(default_factory=dict)  # file name -> why it produced no row
    notes: tuple[str, ...] = ()  # sentences for the report
    tokens: BucketTokens | None = None
    original_names: Mapping[str, str] = field(default_factory=dict)  # current name -> name in the input, if renamed
    derived: tuple[str, ...] = ()  # columns computed during reading, which are absent from the input
    feature_set: str | None = None  # the name of the FeatureSet that computes the columns; None until known
    label_reading: str | None = None  # how the labels of extracted files were read; not stored in a dataset file
    expanded: tuple[str, ...] = ()  # columns of lists, which presence columns replace as inputs


@dataclass(frozen=True)
class RowAttribute:
    """A boolean property of each row, such as packed or signed."""

    values: Array  # (rows,) int8: 1, 0 or UNKNOWN
    source: str  # where the values came from, as text for the report
    inferred: bool = False  # derived from files or features, so circular as evidence about packing columns


class CollectionLeak(NamedTuple):
    """An identifier of the machine that analysed the samples, whose frequency differs by class."""

    kind: str  # "account SID", "volume GUID"
    identifier: str
    columns: tuple[str, ...]  # that contain it
    benign_count: int  # rows
    malicious_count: int


@dataclass(frozen=True)
class Dataset:
    """A table whose labels, groups and model inputs are resolved. `dehusk.load` returns one."""

    source: Source
    roles: Roles  # with detected column names filled in
    labels: Array  # (rows,) int8: 1 malicious, 0 benign, or UNKNOWN
    ids: Sequence[str]
    groups: Array  # (rows,) ids from 0; duplicates and wrapped copies share one, and no split divides a group
    attributes: Mapping[str, RowAttribute]
    inputs: Array  # ascending indices of the table columns that models may train on
    left_out: Mapping[str, str]  # name -> exclusion reason, for every other column
    kept_leaks: Mapping[str, str]  # name -> reason, for leaking columns that are inputs because of `keep`
    duplicate_count: int  # rows whose inputs equal those of an earlier row
    perfect_separators: tuple[str, ...] = ()  # static features that each separate the classes perfectly
    label_reading: str | None = None  # a sentence on which label values mean which class; None without a label
    conflicting_hash_count: int = 0  # hashes that occur with both labels
    collection_leaks: tuple[CollectionLeak, ...] = ()
    notes: tuple[str, ...] = ()  # sentences on packing labels and groups, for the report

    @property
    def table(self) -> Table:
        return self.source.table

    @property
    def feature_set(self) -> str | None:
        """The name of the feature set that extracted the columns, or else the one detected when they were loaded."""
        return self.source.feature_set

    @property
    def feature_names(self) -> list[str]:
        return [self.table.columns[index].name for index in self.inputs]

    @cached_property
    def categories(self) -> Array:
        """(rows,) indices into CATEGORIES."""
        return self.compute_strata("packed")

    def compute_strata(self, attribute: str) -> Array:
        """Return (rows,) indices into CATEGORIES, with the attribute named `attribute` substituted for packing."""
        row_attribute = self.attributes.get(attribute)
        return compute_category_indices(self.labels, row_attribute.values if row_attribute else UNKNOWN)

    def __len__(self) -> int:
        return self.table.n_rows

    def __repr__(self) -> str:
        return f"<Dataset {self.source.name!r}: {len(self):,} rows, {len(self.inputs):,} inputs>"

    def to_numpy(self) -> Array:
        """Return the exact inputs as (rows, inputs). Missing is NaN; text is an index into the sorted categories."""
        return self.table.read_numbers(self.inputs).T

    def to_pandas(self) -> pd.DataFrame:
        """Return the input columns with their source types."""
        return self.table.to_dataframe(self.inputs)
