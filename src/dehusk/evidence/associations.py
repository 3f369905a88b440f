"""The distribution of a column over the categories, and its association with packing and with the label.

A column's presence in a category is the share of that category's rows that meet the column's condition.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.condition import SplitCondition
from dehusk.core.dataset import Dataset
from dehusk.core.table import BITS
from dehusk.core.taxonomy import CATEGORIES, Concept, Grade, Verdict, map_counts_to_categories
from dehusk.schema.findings import FeatureClassification, FeatureProfile

UB, PB, UM, PM = range(4)  # indices into CATEGORIES
MIN_CATEGORY_ROWS = 20  # a smaller category is not compared
# The minimum difference in presence that reclassifies a column as packing. It is higher for an unknown column, whose
# verdict then has no other evidence.
MIN_BEHAVIOUR_DIFFERENCE = 0.1
MIN_UNKNOWN_DIFFERENCE = 0.3
MIN_PACKING_TO_LABEL_RATIO = 2
MIN_STANDARD_ERRORS = 3
MAX_PROFILE_ROWS = 100_000
MIN_DIRECTION_SCORE = 0.02  # in absolute value, for a direction other than "neither"


@dataclass(frozen=True)
class Associations:
    """Differences in presence, from -1 to 1. NaN where a category has fewer than MIN_CATEGORY_ROWS rows."""

    packing: Array  # (columns, 2): packed minus unpacked, within benign and within malicious rows
    label: Array  # (columns, 2): malicious minus benign, within unpacked and within packed rows
    packing_standard_error: Array  # (columns, 2)
    confounded: Array  # (columns,): UB minus PM; NaN unless both PB and UM are too small to compare

    @classmethod
    def from_counts(cls, present_counts: Array, category_sizes: Array) -> Associations:
        """`present_counts` is (columns, categories), and counts rows out of the (categories,) `category_sizes`."""
        sizes = np.where(category_sizes[:4] >= MIN_CATEGORY_ROWS, category_sizes[:4], np.nan)
        presence = present_counts[:, :4] / sizes
        smoothed_presence = (present_counts[:, :4] + 1) / (sizes + 2)
        variance = smoothed_presence * (1 - smoothed_presence) / sizes
        return cls(
            packing=presence[:, [PB, PM]] - presence[:, [UB, UM]],
            label=presence[:, [UM, PM]] - presence[:, [UB, PB]],
            packing_standard_error=np.sqrt(variance[:, [PB, PM]] + variance[:, [UB, UM]]),
            confounded=(presence[:, UB] - presence[:, PM]) * (1 if np.isnan(sizes[[PB, UM]]).all() else np.nan),
        )

    def find_candidate_columns(self) -> Array:
        """Return the indices of all columns whose classification `reclassify_column` could change."""
        is_associated = self._packing_differences >= MIN_BEHAVIOUR_DIFFERENCE
        return np.flatnonzero(is_associated | (self.confounded >= MIN_BEHAVIOUR_DIFFERENCE))

    def reclassify_column(
        self, column: int, classification: FeatureClassification, *, packing_inferred: bool
    ) -> FeatureClassification:
        """Return packing if `column` is mainly associated with packing, else `classification`.

        A leak, another artifact and an analyst's override are never changed. `packing_inferred` is whether the
        packing labels were inferred rather than supplied.
        """
        packing_share = classification.concept_shares.get(Concept.PACKING, 0)
        has_minor_packing_share = classification.grade is Grade.INFERRED and 0 < packing_share <= 0.5
        is_eligible = has_minor_packing_share or classification.verdict in (Verdict.BEHAVIOUR, Verdict.UNKNOWN)
        if classification.grade is Grade.ANALYST or not is_eligible:
            return classification
        if packing_inferred and packing_share:
            return classification  # the packing labels may have been inferred from this column
        is_behaviour = classification.verdict is Verdict.BEHAVIOUR
        if is_behaviour and self.confounded[column] >= MIN_BEHAVIOUR_DIFFERENCE:
            reason = (
                f"{classification.reason} But it marks unpacked benign files, and nearly every malicious file here is "
                "packed, which hides imports, code and strings. The data cannot tell behaviour from packing."
            )
            shares = {classification.concept: 0.5, Concept.PACKING: 0.5}
            return FeatureClassification.from_shares(shares, Grade.MEASURED, reason)
        has_both_classes = not np.isnan(self.label[column]).all()
        min_difference = MIN_BEHAVIOUR_DIFFERENCE if is_behaviour and has_both_classes else MIN_UNKNOWN_DIFFERENCE
        if self._packing_differences[column] < min_difference:
            return classification
        reason = f"Within a class, packing changes its presence by {_format_points(self.packing[column])} points"
        if has_both_classes:
            reason += f"; among files packed alike, the label changes it by {_format_points(self.label[column])}"
        reason += ". So it mainly tracks packing" + (", as inferred from the files." if packing_inferred else ".")
        reason += f" Taken alone: {classification.reason}"
        return FeatureClassification.from_concept(Concept.PACKING, Grade.MEASURED, reason)

    @cached_property
    def _packing_differences(self) -> Array:
        """(columns,) the smallest magnitude in `packing`; 0 unless each is significant, and they dominate `label`."""
        packing, magnitudes = self.packing, np.abs(self.packing)
        is_significant = ~(magnitudes < MIN_STANDARD_ERRORS * self.packing_standard_error).any(axis=1)
        has_same_sign = ~(packing[:, 0] * packing[:, 1] < 0)
        is_dominant = _compute_mean_magnitude(packing) >= MIN_PACKING_TO_LABEL_RATIO * _compute_mean_magnitude(
            self.label
        )
        return np.asarray(
            np.nan_to_num(np.fmin.reduce(magnitudes, axis=1)) * (is_significant & has_same_sign & is_dominant)
        )


def compute_feature_profile(
    dataset: Dataset, condition: SplitCondition, direction_score: float | None = None
) -> tuple[FeatureProfile, Associations]:
    """Return the profile of the column of `condition`, and its associations as the only column, at index 0.

    `direction_score` is positive if the model treats the condition as malicious. By default it is the condition's
    presence in malicious rows minus its presence in benign rows.
    """
    table, column = dataset.table, dataset.table.columns[condition.column]
    # Reading one column of a row-major file touches all its pages, so a long table is sampled at a fixed stride.
    rows = np.arange(0, len(dataset), -(-len(dataset) // MAX_PROFILE_ROWS))
    categories, labels, is_met = dataset.categories[rows], dataset.labels[rows], condition.evaluate_rows(table, rows)

    def count_by_category(mask: Array | None = None) -> Array:
        return np.bincount(categories, mask, minlength=len(CATEGORIES))

    sizes, present_counts = count_by_category(), count_by_category(is_met)
    associations = Associations.from_counts(present_counts[None], sizes)
    if direction_score is None:
        has_both_classes = {0, 1} <= set(np.unique(labels))
        direction_score = is_met[labels == 1].mean() - is_met[labels == 0].mean() if has_both_classes else 0
    quartiles = None
    if column.block != BITS and column.categories is None:
        values = table.read_numbers([condition.column], rows)[0]
        groups = {name: values[(categories == code) & np.isfinite(values)] for code, name in enumerate(CATEGORIES)}
        quartiles = {name: tuple(np.quantile(group, [0.25, 0.5, 0.75])) for name, group in groups.items() if len(group)}
    is_directed = abs(direction_score) > MIN_DIRECTION_SCORE
    profile = FeatureProfile(
        condition=condition.format_text(table),
        rows=map_counts_to_categories(sizes),
        counts=map_counts_to_categories(count_by_category(condition.is_nonzero(table, rows))),
        presence={name: present_counts[code] / sizes[code] for code, name in enumerate(CATEGORIES) if sizes[code]},
        quartiles=quartiles,
        direction="neither" if not is_directed else "malicious" if direction_score > 0 else "benign",
        packing_tie=_map_differences(("benign", "malicious"), associations.packing[0]),
        label_tie=_map_differences(("unpacked", "packed"), associations.label[0]),
    )
    return profile, associations


def choose_default_condition(dataset: Dataset, column: int) -> SplitCondition:
    """Return a condition for a column that no tree uses: its most frequent level, non-zero, or above its median."""
    definition = dataset.table.columns[column]
    values = dataset.table.read_numbers([column])[0]
    values = np.sort(values[~np.isnan(values)])
    if definition.categories:
        return SplitCondition(column, level=int(np.bincount(values.astype(np.int64)).argmax()))
    below_maximum = values[values < values[-1]] if len(values) else values
    if definition.block == BITS or not len(below_maximum):
        return SplitCondition(column)
    return SplitCondition(column, threshold=float(min(values[len(values) // 2], below_maximum[-1])))


def _compute_mean_magnitude(differences: Array) -> Array:
    """Return the mean absolute value of each row of `differences`, ignoring NaN; 0 for a row of NaN."""
    return np.nansum(np.abs(differences), axis=1) / np.maximum((~np.isnan(differences)).sum(axis=1), 1)


def _format_points(differences: Array) -> str:
    measured = [value for value in differences.tolist() if value == value]
    return f"{100 * (sum(measured) / len(measured)):+.0f}"


def _map_differences(keys: tuple[str, str], differences: Array) -> dict[str, float | None]:
    return {key: None if np.isnan(value) else float(value) for key, value in zip(keys, differences, strict=True)}
