"""Evaluate mitigations under distribution shifts that had no part in their design or selection.

To add a shift, write a function that returns its `DistributionShift` and register it in SHIFT_BUILDERS.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dehusk.attribution.effects import compute_effect
from dehusk.attribution.intervention import InterventionInput
from dehusk.attribution.wrapped_pairs import MIN_PACKED_PAIRS, PackedPairIntervention, find_packed_pairs
from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.data.cohorts import COMMON_TEST_FRACTION
from dehusk.data.dates import compute_date_ranks, has_dates
from dehusk.data.labels import MISSING_VALUES, UNPACKED_VALUES, normalise_value, parse_booleans
from dehusk.data.selection import find_columns_of_kind
from dehusk.mitigation.context import NotApplicableError
from dehusk.mitigation.cross_validation import BASELINE_PLAN, CrossValidator, MitigationPlan
from dehusk.mitigation.transforms import MIN_STRATUM_ROWS
from dehusk.models.detector import Detector
from dehusk.models.trainers import ConstantInputError
from dehusk.runtime.progress import track_progress
from dehusk.schema.base import Estimate, Rate
from dehusk.stats.intervals import estimate_balanced_rate, estimate_rate
from dehusk.stats.sampling import draw_latest_groups

MIN_SHIFT_ROWS = 20
PACKER_COLUMN_PATTERN = re.compile(r"packer[\W_]*(name|type|family|id|signature)?s?|peid.*|protector", re.IGNORECASE)
# "UPX v2.0" and "UPX 2.90 LZMA" must map to one family. Merging two distinct packers causes no leak.
FAMILY_PREFIX_LENGTH = 3


class DistributionShift(NamedTuple):
    description: str
    training_rows: Array  # a subset of the cohort
    evaluate_detector: Callable[[Detector], Estimate]  # lower is better


class ShiftResults(NamedTuple):
    descriptions: dict[str, str]  # by shift name
    metrics: dict[str, dict[str, Estimate]]  # by mitigation name, then shift name
    skip_reasons: dict[str, str]  # by shift name


def evaluate_shifts(
    validator: CrossValidator, plans: Mapping[str, MitigationPlan], labelled_rows: Array, test_rows: Array
) -> ShiftResults:
    """Evaluate each of `plans` under each applicable shift. `labelled_rows` includes rows outside the cohort."""
    results = ShiftResults({}, {name: {} for name in plans}, {})
    for shift_name, build_shift in SHIFT_BUILDERS.items():
        try:
            shift = build_shift(validator, labelled_rows, test_rows)
        except NotApplicableError as error:
            results.skip_reasons[shift_name] = str(error)
            continue
        results.descriptions[shift_name] = shift.description
        if any(plan.transforms for plan in plans.values()):
            validator.train_concurrently([(BASELINE_PLAN, shift.training_rows)])
        validator.train_concurrently((plan, shift.training_rows) for plan in plans.values())
        for name, plan in track_progress(plans.items(), f"Evaluating the shift {shift_name!r}", len(plans)):
            with suppress(ConstantInputError):
                detector = validator.train_model(plan, shift.training_rows).detector
                results.metrics[name][shift_name] = shift.evaluate_detector(detector)
    return results


def _build_packing_shift(validator: CrossValidator, labelled_rows: Array, test_rows: Array) -> DistributionShift:
    dataset = validator.dataset
    pair_count = int(np.isin(find_packed_pairs(dataset), test_rows).all(axis=0).sum())
    if pair_count < MIN_PACKED_PAIRS:
        raise NotApplicableError(
            "The test rows have too few pairs of an unpacked file and its packed copy, linked by a group column."
        )

    def evaluate_detector(detector: Detector) -> Estimate:
        scores, thresholds = detector.score(dataset.table, test_rows)[None], np.array([detector.threshold])
        intervention = PackedPairIntervention()
        inputs = InterventionInput(dataset, test_rows, scores, thresholds)
        ((change, pairs),) = intervention.score_pairs(inputs).items()
        return _convert_to_estimate(compute_effect(intervention.name, change, pairs, inputs).changed)

    description = f"The share of {pair_count:,} test files whose prediction changes when they are packed."
    return DistributionShift(description, validator.final_rows, evaluate_detector)


def _build_temporal_shift(validator: CrossValidator, labelled_rows: Array, test_rows: Array) -> DistributionShift:
    dataset = validator.dataset
    if validator.settings.split == "time":
        raise NotApplicableError("With --split time, the test rows are already the latest.")
    if not has_dates(dataset):
        raise NotApplicableError("The rows have no dates.")
    try:
        date_ranks = compute_date_ranks(dataset)
    except InputError as error:
        raise NotApplicableError(str(error)) from None
    dated_rows = labelled_rows[date_ranks[labelled_rows] >= 0]
    if len(dated_rows) < MIN_SHIFT_ROWS:
        raise NotApplicableError("Too few rows have dates.")
    is_latest = draw_latest_groups(date_ranks[dated_rows], dataset.groups[dated_rows], COMMON_TEST_FRACTION)
    training_rows = np.intersect1d(validator.final_rows, dated_rows[~is_latest])
    shift = _build_holdout_shift(validator, training_rows, dated_rows[is_latest], "the latest dates")
    if shift is None:
        raise NotApplicableError("The dates leave too few rows of both classes before the latest ones.")
    return shift


def _build_unseen_packer_shift(validator: CrossValidator, labelled_rows: Array, test_rows: Array) -> DistributionShift:
    """Hold out the most frequent packer family that leaves enough training rows."""
    dataset, table, final_rows = validator.dataset, validator.dataset.table, validator.final_rows
    columns = [name for name in find_columns_of_kind(dataset, "packer_name") if PACKER_COLUMN_PATTERN.fullmatch(name)]
    factorized = (table.factorize_column(table.column_index[name]) for name in [*columns, dataset.roles.packed] if name)
    packer_names, codes = next(
        ((levels, codes) for levels, codes in factorized if parse_booleans(levels) is None),
        ([], np.full(len(dataset), -1)),
    )
    families = np.array([*map(_derive_packer_family, packer_names), ""])[codes]  # code -1 is a missing value
    if "packed" in dataset.attributes:
        families[dataset.attributes["packed"].values == 0] = ""
    labelled_families = families[labelled_rows]
    distinct_families, counts = np.unique(labelled_families[labelled_families != ""], return_counts=True)
    if not len(distinct_families):
        raise NotApplicableError("No column, such as 'packer_name', names each row's packer.")
    for family in distinct_families[np.argsort(-counts, kind="stable")]:
        training_rows = final_rows[families[final_rows] != family]
        family_rows = labelled_rows[labelled_families == family]
        subject = f"the packer {packer_names[np.bincount(codes[family_rows]).argmax()][:40]!r} and its variants"
        if np.count_nonzero(families[training_rows]) >= MIN_SHIFT_ROWS and (
            shift := _build_holdout_shift(validator, training_rows, family_rows, subject)
        ):
            return shift
    raise NotApplicableError("No packer has enough rows to test, and leaves enough of other packers to train on.")


def _derive_packer_family(packer_name: str) -> str:
    """Return the normalised prefix of `packer_name`, or "" if the value means missing or unpacked."""
    name = normalise_value(packer_name)
    return "" if name in MISSING_VALUES | UNPACKED_VALUES else re.sub(r"[\W_]", "", name)[:FAMILY_PREFIX_LENGTH]


def _build_holdout_shift(
    validator: CrossValidator, training_rows: Array, holdout_rows: Array, subject: str
) -> DistributionShift | None:
    """Return a shift that measures the error on `holdout_rows`, or None if either set of rows is too small."""
    dataset = validator.dataset
    rows = holdout_rows[~np.isin(dataset.groups[holdout_rows], dataset.groups[training_rows])]
    if len(rows) < MIN_SHIFT_ROWS or np.bincount(dataset.labels[training_rows], minlength=2).min() < MIN_SHIFT_ROWS:
        return None
    labels, groups = dataset.labels[rows], dataset.groups[rows]
    has_both_classes = np.bincount(labels, minlength=2).min() >= MIN_STRATUM_ROWS

    def evaluate_detector(detector: Detector) -> Estimate:
        is_error = (detector.score(dataset.table, rows) >= detector.threshold) != labels
        balanced_error = estimate_balanced_rate(is_error, labels, groups) if has_both_classes else None
        return balanced_error or _convert_to_estimate(estimate_rate(is_error, groups))

    metric_name = "mean error of the two classes" if has_both_classes else "error"
    description = (
        f"The {metric_name} on the {len(rows):,} rows of {subject} ({labels.sum():,} malicious), "
        "after training without any."
    )
    return DistributionShift(description, training_rows, evaluate_detector)


def _convert_to_estimate(rate: Rate) -> Estimate:
    return Estimate(value=rate.value, low=rate.low, high=rate.high)


# The keys are stored in result.json.
SHIFT_BUILDERS: dict[str, Callable[[CrossValidator, Array, Array], DistributionShift]] = {
    "twins": _build_packing_shift,
    "later dates": _build_temporal_shift,
    "unseen packer": _build_unseen_packer_shift,
}
