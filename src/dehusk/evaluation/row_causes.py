"""Name the causes of single predictions: feature labels and values, and concepts that act by their absence."""

from collections.abc import Sequence

import numpy as np

from dehusk.attribution.row_contributions import RowContributions
from dehusk.core.taxonomy import CONCEPTS, Concept
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.hash_buckets import format_feature_label
from dehusk.schema.causes import ABSENT_CONCEPT_NAMES, FeatureCause


class CauseFormatter:
    """Looks up the labels and values of the table of `classifier`."""

    def __init__(self, classifier: ColumnClassifier) -> None:
        self.dataset, self._classifier = classifier.dataset, classifier
        self._labels: dict[int, str] = {}

    def build_cause(self, column: int, concept: Concept, rows: Sequence[int], contribution: float) -> FeatureCause:
        """Describe the table column `column`, with its median value in `rows` (for text, its most frequent)."""
        table, feature = self.dataset.table, self._classifier.get_feature(column)
        if column not in self._labels:
            self._labels[column] = format_feature_label(feature, self._classifier.classify_column(column)[1])
        numbers = np.sort(table.read_numbers([column], np.array(rows))[0])  # NaN sorts last
        value: float | str | None = float(numbers[len(numbers) // 2])
        if np.isnan(numbers[len(numbers) // 2]):
            value = None
        elif levels := table.columns[column].categories:
            value = levels[np.bincount(numbers[~np.isnan(numbers)].astype(np.int64)).argmax()]
        return FeatureCause(
            feature=feature.name, label=self._labels[column], concept=concept, value=value, contribution=contribution
        )

    def find_absent_concepts(self, row: int, contributions: RowContributions) -> tuple[Concept, ...]:
        """Return the concepts that contribute to the table row `row` because the file lacks them."""
        signed = self.dataset.attributes.get("signed")
        absent_concepts = []
        for concept in ABSENT_CONCEPT_NAMES:
            index = CONCEPTS.index(concept)
            if not (total := contributions.by_concept[index]):
                continue
            if concept is Concept.CERTIFICATE and signed and signed.values[row] >= 0:
                is_absent = signed.values[row] == 0
            else:
                is_absent = contributions.absent_by_concept[index] / total > 0.5
            if is_absent:
                absent_concepts.append(concept)
        return tuple(absent_concepts)

    def get_text(self, column_name: str, row: int) -> str | None:
        """Return the value of the text column `column_name`; None if it is missing or there is no such column."""
        table = self.dataset.table
        if (column := table.column_index.get(column_name)) is None or not (levels := table.columns[column].categories):
            return None
        code = table.get_stored_values(column)[row]
        return levels[code] if code >= 0 else None

    def get_row_name(self, row: int) -> str:
        return self.get_text("path", row) or self.dataset.ids[row]
