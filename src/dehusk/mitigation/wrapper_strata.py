"""Partition rows by wrapper and class, and find the wrappers that a repair can safely train on."""

from dataclasses import dataclass

import numpy as np

from dehusk.attribution.wrapped_pairs import ORIGINAL_NAMES, read_text_column
from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.mitigation.metrics import Strata
from dehusk.mitigation.transforms import MIN_STRATUM_ROWS
from dehusk.schema.mitigation import WrapperErrors
from dehusk.stats.intervals import estimate_rate

CLASS_NAMES = ("benign", "malicious")
MIN_AFFECTED_RATE = 0.05  # of false positives; the wrapper with the highest rate is affected in any case


@dataclass(frozen=True)
class Wrappers:
    """The wrapper of each row of `dataset`."""

    dataset: Dataset
    names: tuple[str, ...]
    codes: Array  # (dataset rows,) indices into `names`

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Wrappers:
        """Read the `wrapper` column or, without one, the packing labels."""
        if (values := read_text_column(dataset, "wrapper")) is not None:
            values = np.where(np.isin(values, ORIGINAL_NAMES), "none", values)
        elif packed := dataset.attributes.get("packed"):
            values = np.select([packed.values == 0, packed.values == 1], ["unpacked", "packed"], "unknown")
        else:
            values = np.full(len(dataset), "unknown")
        names, codes = np.unique(values, return_inverse=True)
        return cls(dataset, tuple(names.tolist()), codes)

    @property
    def strata(self) -> Strata:
        """By wrapper and class. The codes of unlabelled rows are meaningless."""
        names = [f"{wrapper} {label}" for wrapper in self.names for label in CLASS_NAMES]
        return Strata(2 * self.codes + (self.dataset.labels == 1), names)

    def count_rows(self, rows: Array, row_mask: Array | None = None) -> Array:
        """Return (wrappers, 2) the benign and malicious counts of `rows`, or of those that `row_mask` selects."""
        return np.bincount(self.strata.codes[rows], row_mask, minlength=2 * len(self.names)).reshape(-1, 2)

    def find_trainable(self, rows: Array) -> Array:
        """Return (wrappers,) bool: true where `rows` have enough of both classes.

        Rows of one class alone would teach the model that their wrapper implies that class.
        """
        return self.count_rows(rows).min(axis=1) >= MIN_STRATUM_ROWS

    def find_affected(self, rows: Array, is_flagged: Array) -> Array:
        """Return (wrappers,) bool: true where the predictions `is_flagged` of `rows` have many false positives."""
        rates = self.count_rows(rows, is_flagged)[:, 0] / np.maximum(self.count_rows(rows)[:, 0], 1)
        return (rates > 0) & (rates >= min(MIN_AFFECTED_RATE, rates.max()))

    def compute_errors(self, rows: Array, is_flagged: Array) -> dict[str, WrapperErrors]:
        """Return the error rates of the predictions `is_flagged` of `rows`, for each wrapper that has rows."""
        labels, groups, errors = self.dataset.labels[rows], self.dataset.groups[rows], {}
        for code in np.unique(self.codes[rows]).tolist():
            masks = [(self.codes[rows] == code) & (labels == label) for label in (0, 1)]
            rates = [
                estimate_rate((is_flagged != labels)[mask], groups[mask]) if mask.any() else None for mask in masks
            ]
            errors[self.names[code]] = WrapperErrors(false_positives=rates[0], false_negatives=rates[1])
        return errors
