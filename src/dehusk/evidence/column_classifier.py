"""Classify every column of a table from its name, its hashed tokens and its association with packing."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from dehusk.core.arrays import Array, count_bits, pack_bits
from dehusk.core.dataset import Dataset
from dehusk.core.feature import Family, Feature
from dehusk.core.matrix import NO_LEVEL
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import CATEGORIES, Concept, Grade, Verdict
from dehusk.evidence.associations import MIN_CATEGORY_ROWS, Associations
from dehusk.evidence.hash_buckets import TokenClassification, classify_feature
from dehusk.evidence.overrides import Overrides
from dehusk.features.names import infer_table_context, parse_feature
from dehusk.kernels.bit_matrix import count_masked_bits
from dehusk.kernels.cart import encode_sort_keys, score_numeric_columns
from dehusk.rules.book import RuleBook
from dehusk.schema.findings import FeatureClassification
from dehusk.stats.sampling import subsample_rows

MAX_ROWS_PER_CATEGORY = 2000
MIN_SUPPORT = 10  # rows that meet a condition, and rows that do not; with fewer, a correlation is chance
MIN_MISSING_RATE_DIFFERENCE = 0.5  # between the classes, from which missing values reveal the label
MIN_UBIQUITOUS_RATE = 0.9  # of each class's rows, from which an opcode sequence cannot name an action of either
OPCODE_FREQUENCY_SHARES = {Concept.LAYOUT: 0.6, Concept.TOOLCHAIN: 0.25, Concept.PACKING: 0.15}

type ConceptShares = Mapping[Concept, float]


class StratifiedSample:
    """A fixed sample of each category's rows, on which columns are compared with each other and with packing."""

    def __init__(self, dataset: Dataset, columns: Array, row_indices: Array | None = None) -> None:
        rng = create_rng(0, "panel")
        row_indices = np.arange(len(dataset)) if row_indices is None else row_indices
        strata = (row_indices[dataset.categories[row_indices] == code] for code in range(len(CATEGORIES)))
        sampled = [subsample_rows(rows, np.zeros_like(rows), MAX_ROWS_PER_CATEGORY, rng) for rows in strata]
        self.rows = np.sort(np.concatenate(sampled))
        self.categories = dataset.categories[self.rows]
        self.matrix = dataset.table.build_matrix(dataset.table.build_layout(columns), self.rows)
        self.category_sizes = np.bincount(self.categories, minlength=len(CATEGORIES))

    def count_present_rows(self, masks: Array | None = None, use_magnitude: Array | None = None) -> Array:
        """Return (matrix columns, masks) counts of the rows with a flag set, or a number above its median.

        `masks` is (masks, rows), by default one for each category. `use_magnitude` is (numeric columns,), and selects
        the columns whose sign is ignored.
        """
        masks = self.categories == np.arange(len(CATEGORIES))[:, None] if masks is None else masks
        numbers = self.matrix.clip_numbers(np.float64)
        numbers[:, ~masks.any(axis=0)] = np.nan  # the median is that of the counted rows
        if use_magnitude is not None:
            numbers[use_magnitude] = np.abs(numbers[use_magnitude])
        sorted_numbers = np.sort(numbers, axis=1)
        value_counts = np.maximum((~np.isnan(sorted_numbers)).sum(axis=1, keepdims=True), 1)
        median = np.take_along_axis(sorted_numbers, value_counts // 2, axis=1)
        maximum = np.take_along_axis(sorted_numbers, value_counts - 1, axis=1)
        is_high = np.where(median < maximum, numbers > median, numbers >= maximum)
        return count_masked_bits(np.concatenate([self.matrix.bits, pack_bits(is_high)]), pack_bits(masks))

    def compute_correlations(self, mask: Array, min_support: int = MIN_SUPPORT) -> Array:
        """Return the (matrix columns,) phi coefficients with `mask`, a boolean array parallel to `rows`.

        A numeric column is binarised at its best threshold, and its coefficient is unsigned. All are 0 unless `mask`
        has `min_support` rows of each value.
        """
        row_count, true_count = len(mask), int(mask.sum())
        false_count = row_count - true_count
        if min(true_count, false_count) < min_support:
            return np.zeros(self.matrix.n_columns)
        flag_counts = self._flag_counts
        joint_counts = count_masked_bits(self.matrix.bits, pack_bits(mask[None]))[:, 0]
        flag_variances = np.maximum(flag_counts * (row_count - flag_counts), 1)
        covariances = joint_counts * row_count - true_count * flag_counts
        flag_correlations = covariances / np.sqrt(flag_variances * float(true_count * false_count))
        split_scores = np.maximum(score_numeric_columns(self._sort_keys, mask.astype(np.uint8), 1), 0)
        return np.concatenate([flag_correlations, np.sqrt(split_scores / (true_count * false_count))])

    @cached_property
    def _flag_counts(self) -> Array:
        return count_bits(self.matrix.bits)

    @cached_property
    def _sort_keys(self) -> Array:
        keys = encode_sort_keys(self.matrix.numbers, np.arange(len(self.rows)), np.zeros(len(self.rows), np.uint8))
        keys.sort(axis=1)
        return keys


class ColumnClassifier:
    """Classifies the table columns `columns` of `dataset`. With `row_indices`, statistics use only those rows."""

    def __init__(
        self, dataset: Dataset, columns: Array, rules: RuleBook, overrides: Overrides, row_indices: Array | None = None
    ) -> None:
        self.dataset, self.columns, self.rules, self.overrides = dataset, columns, rules, overrides
        self._table_context = infer_table_context(column.name for column in dataset.table.columns)
        self.sample = StratifiedSample(dataset, columns, row_indices)
        self._category_sizes = np.bincount(dataset.categories, minlength=len(CATEGORIES)).tolist()
        packed = dataset.attributes.get("packed")
        self.packing_inferred = bool(packed and packed.inferred)

    def get_feature(self, column: int) -> Feature:
        return parse_feature(self.dataset.table.columns[column].name, self._table_context)

    def classify_column(self, column: int) -> TokenClassification:
        """Classify the table column `column` on its own, before associations with packing and overrides apply."""
        feature = self.get_feature(column)
        name, dataset = feature.name, self.dataset
        leak_reason = dataset.kept_leaks.get(name) or (
            None if name in dataset.roles.drop else dataset.left_out.get(name)
        )
        if leak_reason:
            grade = Grade.INFERRED if feature.family is Family.BOOKKEEPING else Grade.MEASURED
            return FeatureClassification.from_concept(Concept.LEAK, grade, leak_reason), ()
        classification, tokens = classify_feature(feature, self.rules, dataset.source.tokens, self._category_sizes)
        if classification.verdict is Verdict.BEHAVIOUR and column in self._leaking_missing_rates:
            benign_rate, malicious_rate = self._leaking_missing_rates[column]
            reason = (
                f"It is missing in {benign_rate:.0%} of benign and {malicious_rate:.0%} of malicious rows, so a model "
                f"can read the label from how the data were collected. Taken alone: {classification.reason}"
            )
            return FeatureClassification.from_concept(Concept.UNKNOWN, Grade.MEASURED, reason), tokens
        if feature.family is Family.OPCODE and column in self._ubiquitous_counts and not self.rules.has_match(feature):
            reason = (
                f"At least {self._ubiquitous_counts[column]:.0%} of each class has this sequence, so only its "
                "frequency varies. Like a byte's frequency, that follows the compiler, the libraries and packing."
            )
            return FeatureClassification.from_shares(OPCODE_FREQUENCY_SHARES, Grade.MEASURED, reason), tokens
        return classification, tokens

    def has_behaviour_column(self) -> bool:
        """Whether any input column is behaviour on its own, even one that the model ignores or that tracks packing."""
        return any(
            self.classify_column(column)[0].verdict is Verdict.BEHAVIOUR for column in self.dataset.inputs.tolist()
        )

    @cached_property
    def _leaking_missing_rates(self) -> dict[int, tuple[float, float]]:
        """The (benign, malicious) missing-value rates of the table columns in which they reveal the label."""
        matrix, labels = self.sample.matrix, self.dataset.labels[self.sample.rows]
        if min((labels == 0).sum(), (labels == 1).sum()) < MIN_CATEGORY_ROWS:
            return {}
        is_missing = np.isnan(matrix.numbers)
        benign_rates, malicious_rates = (is_missing[:, labels == label].mean(axis=1) for label in (0, 1))
        table_columns = matrix.layout.sources[matrix.layout.n_flags :]
        indices = np.flatnonzero(np.abs(benign_rates - malicious_rates) >= MIN_MISSING_RATE_DIFFERENCE)
        return {int(table_columns[index]): (benign_rates[index], malicious_rates[index]) for index in indices}

    @cached_property
    def _ubiquitous_counts(self) -> dict[int, float]:
        """The numeric table columns that nearly every row of each class has, with the lower of the two rates.

        Packed rows are excluded. A column with a negative value was rescaled, so its zero does not mean absence.
        """
        matrix, categories = self.sample.matrix, self.sample.categories
        class_masks = [np.isin(categories, [CATEGORIES.index(name), CATEGORIES.index(f"U{name}")]) for name in "BM"]
        if min(mask.sum() for mask in class_masks) < MIN_CATEGORY_ROWS:
            return {}
        is_positive = matrix.numbers > 0
        rates = np.minimum(*(is_positive[:, mask].mean(axis=1) for mask in class_masks))
        indices = np.flatnonzero((rates >= MIN_UBIQUITOUS_RATE) & ~(matrix.numbers < 0).any(axis=1))
        table_columns = matrix.layout.sources[matrix.layout.n_flags :]
        return dict(zip(table_columns[indices].tolist(), rates[indices].tolist(), strict=True))

    @property
    def concepts(self) -> dict[int, Concept]:
        """The concept of each of `columns`, after associations with packing and overrides apply."""
        return self._column_concepts[0]

    @property
    def named_shares(self) -> dict[int, ConceptShares]:
        """The shares of each of `columns` from `classify_column`. A guess, which has no grade, is wholly unknown."""
        return self._column_concepts[1]

    @cached_property
    def overridden_concepts(self) -> dict[int, Concept]:
        """The analyst's concept for each of `columns` that has an override."""
        definitions = self.dataset.table.columns
        overrides = {
            column: self.overrides.get_classification(definitions[column].name) for column in self.columns.tolist()
        }
        return {column: override.concept for column, override in overrides.items() if override}

    @cached_property
    def _column_concepts(self) -> tuple[dict[int, Concept], dict[int, ConceptShares]]:
        classifications = {column: self.classify_column(column)[0] for column in self.columns.tolist()}
        named_shares: dict[int, ConceptShares] = {}
        distinct_shares: dict[tuple[tuple[Concept, float], ...], ConceptShares] = {}  # a study pickles these
        for column, classification in classifications.items():
            shares = {Concept.UNKNOWN: 1.0} if classification.grade is Grade.NONE else classification.concept_shares
            named_shares[column] = distinct_shares.setdefault(tuple(shares.items()), shares)
        layout = self.sample.matrix.layout
        associations = Associations.from_counts(self.sample.count_present_rows(), self.sample.category_sizes)
        for matrix_column in associations.find_candidate_columns().tolist():
            if layout.levels[matrix_column] == NO_LEVEL:  # one level does not represent a whole categorical column
                column = int(layout.sources[matrix_column])
                classifications[column] = associations.reclassify_column(
                    matrix_column, classifications[column], packing_inferred=self.packing_inferred
                )
        concepts = {column: classification.concept for column, classification in classifications.items()}
        return concepts | self.overridden_concepts, named_shares


def group_columns_by_concept(concepts: dict[int, Concept], columns: Array) -> dict[Concept, Array]:
    """Partition the table column indices `columns` by `concepts`, in the order of Concept, without empty groups."""
    groups: dict[Concept, list[int]] = {concept: [] for concept in Concept}
    for column in columns.tolist():
        groups[concepts[column]].append(column)
    return {concept: np.array(members) for concept, members in groups.items() if members}
