"""Plan the compositions that a study samples from one dataset."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.core.taxonomy import CATEGORIES, MIX_CATEGORIES, map_counts_to_categories
from dehusk.data.cohorts import Cohort, Mix, Population
from dehusk.evaluation.trained_runs import create_population
from dehusk.experiments.paper import EXPERIMENTS, PAPER_ROW_COUNT
from dehusk.experiments.settings import PACKED, StudySettings

NATURAL_COMPOSITION = "all"  # the name of a composition with the dataset's own proportions
MIN_COMPOSITION_ROWS = 200  # of a default composition, of which a fifth are test rows
PAPER_MIXES = tuple(map(Mix.from_ratios, EXPERIMENTS))
# Controls that the paper lacks: no packed rows, and packing independent of the label.
CONTROL_MIXES = (Mix.from_ratios("5:0:5:0"), Mix.from_ratios("1:1:1:1"))


@dataclass(frozen=True)
class Composition:
    name: str
    attribute: str
    requested_counts: dict[str, int]  # rows by category
    actual_counts: dict[str, int]
    cohorts: Sequence[Cohort]  # one for each run


@dataclass(frozen=True)
class StudyPlan:
    common_test: Array  # row indices; empty with --paper
    compositions: Sequence[Composition]
    notes: Sequence[str]


def plan_study(dataset: Dataset, settings: StudySettings) -> StudyPlan:
    """Return the compositions of each attribute in `settings.sweep`, or the natural one if none can be sampled."""
    compositions, notes = [], []
    for attribute in settings.sweep:
        strata = dataset.compute_strata(attribute)
        population = create_population(dataset, settings, strata=strata, reserve=not settings.paper)
        prefix = f"{dataset.source.name}, by {attribute}"
        try:
            sizes, size_notes = _choose_sizes(population, attribute, settings)
            compositions += [_build_composition(population, attribute, mix, sizes[mix], settings) for mix in sizes]
        except InputError as error:
            raise InputError(f"{prefix}: {error}") from None
        notes += [f"{prefix}: {note}" for note in size_notes]
    if not compositions:
        row_count = settings.rows or min(PAPER_ROW_COUNT, len(population.pool))
        population = create_population(dataset, settings, reserve=not settings.paper)
        compositions.append(_build_composition(population, PACKED, None, row_count, settings))
        notes.append(f"{dataset.source.name} is studied on its own composition, with {row_count:,} rows in each run.")
    return StudyPlan(population.common_test, compositions, notes)


def _choose_sizes(population: Population, attribute: str, settings: StudySettings) -> tuple[dict[Mix, int], list[str]]:
    """Return the row count of each mix, and notes on any shortfall.

    All mixes of the sweep have the same size, so that only the proportions differ between them.
    """
    available, requested_size = population.available_counts, settings.rows or PAPER_ROW_COUNT
    controls: Sequence[Mix] = ()
    notes = []
    if sweep := settings.get_mixes(attribute):
        if settings.rows or not all(mix.compute_max_rows(available) for mix in sweep):
            return dict.fromkeys(sweep, requested_size), []  # sampling rejects a mix that cannot be filled
    elif not available[:4].any():
        return {}, ["no column records this attribute. Name one with --packed, to sweep the paper's compositions."]
    else:
        sweep, controls = _choose_default_mixes(available, attribute)
        controls = () if settings.paper else controls
        min_size = settings.rows or MIN_COMPOSITION_ROWS
        if unfilled := [str(mix) for mix in (*sweep, *controls) if mix.compute_max_rows(available) < min_size]:
            counts = ", ".join(f"{name} {count:,}" for name, count in zip(MIX_CATEGORIES, available, strict=False))
            notes.append(f"{', '.join(unfilled)} cannot be filled to {min_size:,} rows from {counts}, and are omitted.")
        sweep, controls = ([mix for mix in mixes if str(mix) not in unfilled] for mixes in (sweep, controls))
    size = min([requested_size, *(mix.compute_max_rows(available) for mix in sweep)])
    if size < requested_size:
        condition = " once a fifth is reserved as the common test set" if len(population.common_test) else ""
        limiting_mix = min(sweep, key=lambda mix: mix.compute_max_rows(available))
        notes.append(
            f"each run has {size:,} rows, not the paper's {requested_size:,}: "
            f"that is the maximum for {limiting_mix}{condition}."
        )
    sizes = dict.fromkeys(sweep, size) | {mix: min(size, mix.compute_max_rows(available)) for mix in controls}
    notes += [f"{mix} is limited to {row_count:,} rows." for mix, row_count in sizes.items() if row_count < size]
    return sizes, notes


def _choose_default_mixes(available_counts: Array, attribute: str) -> tuple[list[Mix], list[Mix]]:
    """Return the default sweep and its controls.

    The paper fixes malware at its majority value of the attribute, and moves benign rows towards that value. Where
    the majority value is false, as for `signed`, the mixes are inverted.
    """
    if attribute == PACKED or available_counts[3] >= available_counts[2]:
        return list(PAPER_MIXES), list(CONTROL_MIXES)

    def invert_attribute(mixes: Sequence[Mix]) -> list[Mix]:
        return [Mix(tuple(mix.ratios[index] for index in (1, 0, 3, 2))) for mix in mixes]

    return invert_attribute(PAPER_MIXES), invert_attribute(CONTROL_MIXES)


def _build_composition(
    population: Population, attribute: str, mix: Mix | None, row_count: int, settings: StudySettings
) -> Composition:
    cohorts = population.build_cohorts(mix, row_count, settings.runs)
    counts = map_counts_to_categories(np.bincount(population.strata[cohorts[0].rows], minlength=len(CATEGORIES)))
    if mix is None:
        return Composition(NATURAL_COMPOSITION, attribute, counts, counts, cohorts)
    name = str(mix) if attribute == PACKED else f"{attribute} {mix}"
    requested_counts = map_counts_to_categories(mix.allocate_rows(settings.rows or PAPER_ROW_COUNT))
    return Composition(name, attribute, requested_counts, counts, cohorts)
