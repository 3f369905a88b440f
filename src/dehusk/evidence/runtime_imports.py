"""Detection, from a table alone, of the rows whose imports show that a language runtime is linked.

A runtime imports a fixed set of functions whatever the program does. MinGW's winpthreads imports SetThreadContext, so
that import is toolchain in a row that has the whole of winpthreads' set, and the program's own call in any other row.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array, split_into_batches
from dehusk.core.feature import Family
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.features.ember.columns import get_ember_column
from dehusk.features.ember.common_names import list_function_libraries
from dehusk.features.ember.hashing import BlockKind, HashBlock
from dehusk.pe.signatures import load_runtimes

MIN_SET_COVERAGE = 0.75  # of a required set, that a table must have columns for; injectors use half of winpthreads' set
MAX_COLLISION_PROBABILITY = 0.01  # that other imports fill every hash bucket of a required set
MIN_STRATUM_ROWS = 5
# The share of a runtime's rows that have an optional import: from the first it may be the runtime's, and from the
# second it is. Below the first, the program's choice of library calls decides whether it is linked.
MIN_POSSIBLE_PREVALENCE, MIN_CERTAIN_PREVALENCE = 0.5, 0.9


class LinkedRuntime(NamedTuple):
    name: str
    mask: Array  # (table rows,) bool
    required_functions: frozenset[str]  # lower-cased
    functions: frozenset[str]


class RuntimeImports:
    """The runtimes in the rows of `classifier`'s table, from named import columns or from EMBER's import buckets."""

    def __init__(self, classifier: ColumnClassifier) -> None:
        self._classifier, self._table = classifier, classifier.dataset.table
        self._named_columns: dict[str, list[int]] = defaultdict(list)
        self._bucket_columns: dict[int, int] = {}  # table column by bucket number
        self._block: HashBlock | None = None
        self._prevalences: dict[tuple[int, str], float] = {}  # by index into `runtimes`, and function
        for column, definition in enumerate(self._table.columns):
            ember_column = get_ember_column(definition.name)
            if ember_column and ember_column.block and ember_column.block.kind is BlockKind.FUNCTIONS:
                self._block, self._bucket_columns[ember_column.number or 0] = ember_column.block, column
            elif not ember_column and not definition.name.startswith(("ngram_", "string_", "opcode_")):
                feature = classifier.get_feature(column)
                if feature.family is Family.IMPORT and definition.categories is None:
                    self._named_columns[feature.token].append(column)

    def estimate_runtime_shares(self, function: str, rows: Array) -> tuple[Array, Array]:
        """Return the (rows,) shares of the lower-cased `function` that are a runtime's, and that may be."""
        prevalences = np.zeros(len(rows))
        for index, runtime in enumerate(self.runtimes):
            if function in runtime.functions and (mask := runtime.mask[rows]).any():
                is_required = function in runtime.required_functions
                if (key := (index, function)) not in self._prevalences:
                    self._prevalences[key] = 1.0 if is_required else self._measure_prevalence(runtime, function)
                prevalences = np.maximum(prevalences, mask * self._prevalences[key])
        prevalences[prevalences >= MIN_CERTAIN_PREVALENCE] = 1
        is_possible = prevalences >= MIN_POSSIBLE_PREVALENCE
        return is_possible * prevalences, is_possible * (1 - prevalences)

    def list_bucket_functions(self, column: int) -> list[str]:
        """Return the lower-cased functions of the linked runtimes that hash into the table column `column`."""
        return self._functions_by_bucket_column.get(column, [])

    @cached_property
    def runtimes(self) -> list[LinkedRuntime]:
        """One entry for each required set that some row has."""
        linked = []
        for runtime in load_runtimes():
            functions = frozenset(map(str.lower, runtime.imports))
            for required in runtime.required_imports:
                required_functions = frozenset(map(str.lower, required))
                if (mask := self._find_rows(sorted(required_functions))).any():
                    linked.append(LinkedRuntime(runtime.name, mask, required_functions, functions))
        return linked

    def _find_rows(self, functions: Sequence[str]) -> Array:
        """Return the (table rows,) mask of rows that import all of those `functions` that the table can show."""
        column_lists = [columns for function in functions if (columns := self._get_columns(function))]
        mask = np.full(self._table.n_rows, len(column_lists) >= MIN_SET_COVERAGE * len(functions))
        for columns in column_lists:
            if not mask.any():
                return mask
            mask &= self._read_presence(columns)
        if self._block and not self._named_columns:
            collision_rates = [1 - (1 - self._fill_rates) ** len(columns) for columns in column_lists]
            mask &= np.prod(collision_rates, axis=0) <= MAX_COLLISION_PROBABILITY
        return mask

    def _measure_prevalence(self, runtime: LinkedRuntime, function: str) -> float:
        """Return the lowest share, over classes, of the sampled rows with `runtime` that import `function`."""
        rows = self._classifier.sample.rows[runtime.mask[self._classifier.sample.rows]]
        if not len(rows) or not (columns := self._get_columns(function)):
            return 0.0
        presence, labels = self._read_presence(columns, rows), self._classifier.dataset.labels[rows]
        strata = [presence[labels == label] for label in (0, 1) if (labels == label).sum() >= MIN_STRATUM_ROWS]
        return float(min(stratum.mean() for stratum in strata or [presence]))

    def _get_columns(self, function: str) -> list[int]:
        return self._named_columns.get(function) or self._hashed_columns.get(function, [])

    def _read_presence(self, columns: Sequence[int], rows: Array | None = None) -> Array:
        return np.asarray(np.nan_to_num(self._table.read_numbers(list(columns), rows)).any(axis=0))

    @cached_property
    def _hashed_columns(self) -> dict[str, list[int]]:
        """The bucket columns of each runtime function, under each library that exports it."""
        if self._block is None:
            return {}
        names = sorted({name for runtime in load_runtimes() for name in runtime.imports})
        pairs = [(name, library) for name in names for library in list_function_libraries(name)]
        buckets, _ = self._block.hash_tokens([f"{library}:{name}" for name, library in pairs])
        columns = defaultdict(list)
        for (name, _), bucket in zip(pairs, buckets.tolist(), strict=True):
            if bucket in self._bucket_columns:
                columns[name.lower()].append(self._bucket_columns[bucket])
        return columns

    @cached_property
    def _functions_by_bucket_column(self) -> dict[int, list[str]]:
        functions = defaultdict(list)
        for function in sorted({function for runtime in self.runtimes for function in runtime.functions}):
            for column in self._hashed_columns.get(function, ()):
                functions[column].append(function)
        return functions

    @cached_property
    def _fill_rates(self) -> Array:
        """(table rows,) the share of import buckets that are non-zero."""
        columns, counts = list(self._bucket_columns.values()), np.zeros(self._table.n_rows)
        for batch in split_into_batches(len(columns), 8 * self._table.n_rows):
            counts += np.count_nonzero(np.nan_to_num(self._table.read_numbers(columns[batch])), axis=0)
        return counts / len(columns)
