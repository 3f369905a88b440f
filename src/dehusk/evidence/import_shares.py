"""The concept of an import column in one row: a linked runtime's import, or the names that fill a hash bucket there."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Bucket, BucketTokens
from dehusk.core.feature import Family
from dehusk.core.taxonomy import CATEGORIES, CONCEPTS, Concept
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.hash_buckets import MIN_REPORTED_SHARE, classify_counted_token
from dehusk.evidence.runtime_imports import RuntimeImports
from dehusk.features.ember.columns import get_columns, get_ember_column, get_hash_blocks
from dehusk.features.ember.hashing import BlockKind

TOOLCHAIN_INDEX, UNKNOWN_INDEX = CONCEPTS.index(Concept.TOOLCHAIN), CONCEPTS.index(Concept.UNKNOWN)
_ONES = np.ones((len(CONCEPTS), 1))


class _WeightedTokens(NamedTuple):
    """What the tokens of one bucket have in common over all rows."""

    weights: Array  # (tokens, categories), in a row that imports from the token's library
    library_indices: Array  # (tokens,) into `library_masks`
    library_masks: list[Array]  # for each distinct library, (table rows,) whether the row imports from it
    shares: Array  # (tokens, concepts), from the names
    runtime_functions: dict[int, str]  # by token index, for the functions that a linked runtime lists
    unlisted_weight: float


class ImportShares:
    """A `RowShareSource` for the import columns and import buckets of `classifier`'s table."""

    def __init__(self, classifier: ColumnClassifier) -> None:
        self._classifier, self._dataset = classifier, classifier.dataset
        self._runtime_imports = RuntimeImports(classifier)
        self._weighted_tokens: dict[str, _WeightedTokens] = {}

    def __call__(self, column: int, rows: Array) -> Array | None:
        """Return the (rows, concepts) shares of `column` in `rows`, which have it; zeros where the row adds nothing."""
        feature = self._classifier.get_feature(column)
        if feature.family is Family.IMPORT:
            return self._compute_runtime_shares(feature.token, rows)
        ember_column = get_ember_column(feature.name)
        if ember_column is None or ember_column.block is None or ember_column.block.kind is not BlockKind.FUNCTIONS:
            return None
        if self._tokens and (bucket := self._tokens.buckets.get(feature.name)):
            if not bucket.tokens:  # all are too rare to be listed
                return np.tile(np.eye(len(CONCEPTS))[UNKNOWN_INDEX], (len(rows), 1))
            return self._weigh_tokens(feature.name, bucket, 2 if ember_column.block.signed else 3, rows)
        return self._explain_bucket_by_runtimes(column, rows)

    def _compute_runtime_shares(self, function: str, rows: Array) -> Array:
        shares = np.zeros((len(rows), len(CONCEPTS)))
        shares[:, TOOLCHAIN_INDEX], shares[:, UNKNOWN_INDEX] = self._runtime_imports.estimate_runtime_shares(
            function, rows
        )
        return shares

    def _explain_bucket_by_runtimes(self, column: int, rows: Array) -> Array | None:
        """Without the bucket's names: the runtimes' functions account for their part of its count in each row."""
        if not (functions := self._runtime_imports.list_bucket_functions(column)):
            return None
        runtime_counts = sum(self._runtime_imports.estimate_runtime_shares(name, rows)[0] for name in functions)
        name_counts = np.maximum(np.abs(np.nan_to_num(self._dataset.table.read_numbers([column], rows)[0])), 1)
        shares = np.zeros((len(rows), len(CONCEPTS)))
        shares[:, TOOLCHAIN_INDEX] = np.minimum(runtime_counts / name_counts, 1)
        shares[:, UNKNOWN_INDEX] = (shares[:, TOOLCHAIN_INDEX] > 0) * (1 - shares[:, TOOLCHAIN_INDEX])
        return shares

    def _weigh_tokens(self, bucket_name: str, bucket: Bucket, version: int, rows: Array) -> Array:
        """Weight each token by the probability that the row has it and another row does not.

        That probability is conditional on the row's category, and on whether the row imports from the token's library.
        """
        if bucket_name not in self._weighted_tokens:
            self._weighted_tokens[bucket_name] = self._prepare_tokens(bucket, version)
        tokens = self._weighted_tokens[bucket_name]
        weights = tokens.weights.take(self._dataset.categories[rows], axis=1)
        weights *= np.array([mask.take(rows) for mask in tokens.library_masks]).take(tokens.library_indices, axis=0)
        shares = np.zeros((len(rows), len(CONCEPTS)))
        for index, function in tokens.runtime_functions.items():
            certain, possible = self._runtime_imports.estimate_runtime_shares(function, rows)
            shares[:, TOOLCHAIN_INDEX] += weights[index] * certain
            shares[:, UNKNOWN_INDEX] += weights[index] * possible
            weights[index] *= 1 - certain - possible
        shares += weights.T @ tokens.shares
        shares[:, UNKNOWN_INDEX] += tokens.unlisted_weight
        shares *= shares >= MIN_REPORTED_SHARE * (shares @ _ONES)  # far faster than a sum along the short axis
        totals = shares @ _ONES
        return np.asarray(shares / np.where(totals > 0, totals, 1))

    def _prepare_tokens(self, bucket: Bucket, version: int) -> _WeightedTokens:
        row_count, shares = len(self._dataset), np.zeros((len(bucket.tokens), len(CONCEPTS)))
        index_by_library: dict[str, int] = {}
        library_indices, runtime_functions = [], {}
        for index, token in enumerate(bucket.tokens):
            library, _, function = token.token.partition(":")
            library_indices.append(index_by_library.setdefault(library, len(index_by_library)))
            classification = classify_counted_token(BlockKind.FUNCTIONS, token, self._classifier.rules, False)
            for concept, share in (classification.concept_shares if classification else {Concept.UNKNOWN: 1}).items():
                shares[index, CONCEPTS.index(concept)] = share
            if function.lower() in self._runtime_functions:
                runtime_functions[index] = function.lower()
        masks, library_counts = zip(*(self._find_library_rows(name, version) for name in index_by_library), strict=True)
        counts = np.array([token.row_counts for token in bucket.tokens])
        probabilities = np.minimum(counts / np.maximum(library_counts, 1)[library_indices], 1)
        weights = probabilities * (1 - counts.sum(axis=1, keepdims=True) / (row_count + 1))
        unlisted_weight = max(0, bucket.occurrence_count - int(counts.sum())) / row_count
        return _WeightedTokens(
            weights, np.array(library_indices), list(masks), shares, runtime_functions, unlisted_weight
        )

    @cached_property
    def _runtime_functions(self) -> set[str]:
        return {function for runtime in self._runtime_imports.runtimes for function in runtime.functions}

    def _find_library_rows(self, library: str, version: int) -> tuple[Array, Array]:
        """Return the (table rows,) mask of rows whose bucket for `library` is non-zero, and their count by category."""
        if library not in self._library_rows:
            block, table = get_hash_blocks(version)[BlockKind.LIBRARIES], self._dataset.table
            (bucket,), _ = block.hash_tokens([library])
            column = table.column_index.get(get_columns(version)[block.start + bucket].name)
            mask = np.ones(table.n_rows, bool) if column is None else table.read_numbers([column])[0] != 0
            self._library_rows[library] = mask, np.bincount(self._dataset.categories[mask], minlength=len(CATEGORIES))
        return self._library_rows[library]

    @cached_property
    def _library_rows(self) -> dict[str, tuple[Array, Array]]:
        return {}

    @cached_property
    def _tokens(self) -> BucketTokens | None:
        """The dataset's bucket tokens, if they were counted over the same rows and categories."""
        tokens, sizes = self._dataset.source.tokens, np.bincount(self._dataset.categories, minlength=len(CATEGORIES))
        return tokens if tokens and list(tokens.row_counts) == sizes.tolist() else None
