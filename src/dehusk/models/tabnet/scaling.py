"""Scale numeric columns, which may hold missing values, infinities and extreme ranges, to finite network inputs."""

from dataclasses import dataclass

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.matrix import Matrix

MAX_KNOTS = 256
MAX_RAW_MAGNITUDE = 1e15  # a batch's sum of squares must fit float32
MISSING_RANK = -0.25  # outside [0, 1], because missingness can be informative


@dataclass(frozen=True)
class Scaler:
    """One piecewise linear map for each numeric column, constant outside the range of the finite training values."""

    knots: list[tuple[Array, Array]]  # (raw values, scaled values) for each column
    missing: Array  # (numeric columns,) the replacement for a missing value

    @classmethod
    def fit(cls, matrix: Matrix, *, ranked: bool) -> Scaler:
        """Fit the maps to the numeric columns of `matrix`.

        If `ranked`, a value maps to its quantile and a missing value to MISSING_RANK. Otherwise values are only
        clipped, and a missing value maps to the median.
        """
        knots, missing = [], []
        for raw, clipped in zip(matrix.numbers, matrix.clip_numbers(np.float64), strict=True):
            present = np.sort(clipped[~np.isnan(raw) if ranked else np.isfinite(raw)])
            if not len(present):
                present = np.zeros(1)
            if ranked:
                values = np.unique(present[np.linspace(0, len(present) - 1, MAX_KNOTS).round().astype(np.int64)])
                ranks = np.searchsorted(present, values, "left") + np.searchsorted(present, values, "right")
                knots.append((values, ranks / (2 * len(present))))
                missing.append(MISSING_RANK)
            else:
                present = present.clip(-MAX_RAW_MAGNITUDE, MAX_RAW_MAGNITUDE)
                knots.append((present[[0, -1]], present[[0, -1]]))
                missing.append(np.median(present))
        return cls(knots, np.array(missing))

    def transform(self, numbers: Array) -> Array:
        """Convert `numbers`, (numeric columns, rows), to finite float32 of shape (rows, numeric columns)."""
        scaled = np.empty(numbers.shape, np.float32)
        for index, (values, knots) in enumerate(zip(numbers, self.knots, strict=True)):
            scaled[index] = np.where(np.isnan(values), self.missing[index], np.interp(values, *knots))
        return np.ascontiguousarray(scaled.T)
