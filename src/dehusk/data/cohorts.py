"""Selection of each run's rows: a common test set first, then mixes with the minimum overlap between runs."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.core.seeds import create_rng, derive_seed
from dehusk.core.taxonomy import CATEGORIES, MIX_CATEGORIES
from dehusk.stats.sampling import draw_fraction, draw_latest_groups, subsample_rows

COMMON_TEST_FRACTION = 0.2
TEST_FRACTION = VALIDATION_FRACTION = (
    0.2  # applied in turn to the remaining rows, which gives the paper's 64:16:20 split
)
MAX_RUNS = 1000


@dataclass(frozen=True)
class Mix:
    """Ratios of unpacked benign, packed benign, unpacked malicious and packed malicious rows."""

    ratios: tuple[Fraction, ...]

    @classmethod
    def from_ratios(cls, mix: str | Sequence[float]) -> Mix:
        """Parse `mix`, a string such as "3:2:0:5" or four numbers. Raise InputError if it is invalid."""
        fields = mix.split(":") if isinstance(mix, str) else [str(ratio) for ratio in mix]
        if len(fields) != 4 or not all(
            re.fullmatch(r"\s*(\d{1,12}(\.\d{1,20})?|\.\d{1,20})\s*", field) for field in fields
        ):
            raise InputError(f"The mix is {mix!r}; expected four ratios UB:PB:UM:PM, such as 3:2:0:5.")
        ratios = tuple(map(Fraction, fields))
        if not any(ratios):
            raise InputError(f"The mix is {mix!r}; at least one ratio must be positive.")
        return cls(ratios)

    def __str__(self) -> str:
        return ":".join(f"{float(ratio):g}" for ratio in self.ratios)

    def compute_max_rows(self, available: Array) -> int:
        """Return the largest cohort size that the per-category row counts `available` permit at these ratios."""
        pairs = zip(available.tolist(), self.ratios, strict=False)
        return min(math.floor(count * sum(self.ratios) / ratio) for count, ratio in pairs if ratio)

    def allocate_rows(self, total: int) -> list[int]:
        """Return the UB, PB, UM and PM row counts, rounded by largest remainder so that they sum to `total`."""
        exact_counts = [ratio * total / sum(self.ratios) for ratio in self.ratios]
        counts = [math.floor(share) for share in exact_counts]
        for index in sorted(range(4), key=lambda index: counts[index] - exact_counts[index])[: total - sum(counts)]:
            counts[index] += 1
        return counts


@dataclass(frozen=True)
class Cohort:
    """The row indices of one run's splits, each in ascending order, and the run's seed."""

    train: Array
    validation: Array
    test: Array
    seed: int

    @property
    def rows(self) -> Array:
        return np.sort(np.concatenate([self.train, self.validation, self.test]))


class Population:
    """The labelled `rows` of `dataset`, divided into `common_test` and the `pool` from which cohorts are drawn.

    `strata` (dataset rows,) are indices into CATEGORIES, for mixing by an attribute other than packing. With `dates`
    (dataset rows,), each split holds out the latest groups instead of a random sample.
    """

    def __init__(
        self,
        dataset: Dataset,
        rows: Array,
        seed: int,
        *,
        strata: Array | None = None,
        reserve_common_test: bool = True,
        dates: Array | None = None,
    ) -> None:
        self._dataset, self._seed, self._dates = dataset, seed, dates
        self.strata = dataset.categories  # the common test set must not depend on `strata`
        self.common_test, self.pool = self._split_rows(
            rows, COMMON_TEST_FRACTION if reserve_common_test else 0, create_rng(seed, "common")
        )
        self.strata = dataset.categories if strata is None else strata
        self.available_counts = np.bincount(self.strata[self.pool], minlength=len(CATEGORIES))

    def draw_rows(self, mix: Mix | None, row_count: int | None, run_count: int) -> list[Array]:
        """Return `run_count` sorted arrays of `row_count` row indices (None: as many as possible) in the ratios `mix`.

        If `mix` is None, the pool's proportions are used. Raise InputError if the pool is too small.
        """
        validate_run_count(run_count)
        counts = self._compute_stratum_counts(mix, row_count)
        drawn: list[list[Array]] = [[] for _ in range(run_count)]
        # A group's rows are adjacent in one shuffled order, and the runs take evenly spaced windows of it.
        order = create_rng(self._seed, "order").permutation(len(self._dataset))[self._dataset.groups]
        for stratum, count in enumerate(counts):
            members = self.pool[self.strata[self.pool] == stratum]
            members = members[np.argsort(order[members], kind="stable")]
            for run_index, parts in enumerate(drawn):
                parts.append(np.roll(members, -(run_index * len(members) // run_count))[:count])
        return [np.sort(np.concatenate(parts)) for parts in drawn]

    def build_cohorts(self, mix: Mix | None, row_count: int | None, run_count: int) -> list[Cohort]:
        """Split each result of `draw_rows` into training, validation and test rows, without dividing a group."""
        cohorts = []
        for run_index, drawn in enumerate(self.draw_rows(mix, row_count, run_count)):
            seed = derive_seed(self._seed, "run", str(mix), run_index)
            test, remaining = self._split_rows(drawn, TEST_FRACTION, create_rng(seed, "test"))
            validation, train = self._split_rows(remaining, VALIDATION_FRACTION, create_rng(seed, "validation"))
            self._check_classes(drawn, (train, validation, test))
            cohorts.append(Cohort(train, validation, test, seed))
        return cohorts

    def _split_rows(self, rows: Array, fraction: float, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return (about `fraction` of `rows`, the remaining rows)."""
        if self._dates is None or not fraction:
            drawn = draw_fraction(self.strata[rows], self._dataset.groups[rows], fraction, rng)
        else:
            drawn = draw_latest_groups(self._dates[rows], self._dataset.groups[rows], fraction)
        return rows[drawn], rows[~drawn]

    def _compute_stratum_counts(self, mix: Mix | None, row_count: int | None) -> list[int]:
        availability = ", ".join(
            f"{name} {count:,}" for name, count in zip(CATEGORIES, self.available_counts, strict=True) if count
        )
        availability += " once the common test set is reserved" if len(self.common_test) else ""
        if row_count is not None and row_count < 1:
            raise InputError(f"--rows is {row_count}; it must be at least 1.")
        if mix is None:
            if row_count is not None and row_count > len(self.pool):
                raise InputError(
                    f"--rows is {row_count:,}, but the data can supply {len(self.pool):,}: {availability}."
                )
            subsample = subsample_rows(self.pool, self.strata[self.pool], row_count or len(self.pool), create_rng(0))
            return np.bincount(self.strata[subsample]).tolist()
        if not self.available_counts[:4].any():
            raise InputError("A mix requires packing labels. Name their column with --packed.")
        empty_categories = [
            name
            for name, ratio, count in zip(MIX_CATEGORIES, mix.ratios, self.available_counts, strict=False)
            if ratio and not count
        ]
        if empty_categories:
            raise InputError(
                f"The mix {mix} requires {' and '.join(empty_categories)} rows, and there are none. "
                f"There are {availability}."
            )
        max_rows = mix.compute_max_rows(self.available_counts)
        if row_count is not None and row_count > max_rows:
            raise InputError(
                f"At the mix {mix} the data can supply {max_rows:,} rows, not {row_count:,}. There are {availability}."
            )
        return mix.allocate_rows(row_count or max_rows)

    def _check_classes(self, rows: Array, parts: Sequence[Array]) -> None:
        labels, groups = self._dataset.labels, self._dataset.groups
        benign, malicious = (len(np.unique(groups[rows[labels[rows] == label]])) for label in (0, 1))
        if any(len(np.unique(labels[part])) < 2 for part in parts):
            raise InputError(
                f"A run has {benign} distinct benign and {malicious} distinct malicious rows or groups: "
                "too few for both classes to be in each of training, validation and test"
                + ("." if self._dates is None else ", or their dates do not overlap.")
            )


def validate_run_count(runs: int) -> None:
    """Raise InputError unless `runs` is from 1 to MAX_RUNS."""
    if not 1 <= runs <= MAX_RUNS:
        raise InputError(f"--runs is {runs}; it must be from 1 to {MAX_RUNS}.")


def compute_mean_overlap(drawn: Sequence[Array]) -> float | None:
    """Return the mean share of rows common to two runs, over at most 1,000 pairs of `drawn`; None for one run."""
    pairs = itertools.islice(itertools.combinations(drawn, 2), 1000)
    shares = [len(np.intersect1d(first, second, assume_unique=True)) / len(first) for first, second in pairs]
    return float(np.mean(shares)) if shares else None
