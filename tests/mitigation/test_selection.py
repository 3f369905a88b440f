import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.mitigation.selection import MitigationSelector, is_confounded

SKEWED_SIZES, BALANCED_SIZES = (400, 40, 40, 400), (1000, 1000, 1000, 1000)


def make_dataset(sizes):
    category = np.repeat(np.arange(4), sizes)
    table = {"label": category // 2, "packed": category % 2, "CheckSum": np.random.default_rng(0).random(len(category))}
    return dehusk.load(pd.DataFrame(table))


def select_from_errors(sizes, expected_to_help=(), **errors):
    """Run the selector on models that are each specified by their error counts in UB, PB, UM and PM."""
    dataset, scores = make_dataset(sizes), {}
    for name, counts in errors.items():
        is_error = np.concatenate([np.arange(size) < count for size, count in zip(sizes, counts, strict=True)])
        scores[name] = np.where(is_error != dataset.labels, 0.9, 0.1)
    return MitigationSelector(dataset, np.arange(len(dataset)), scores, 0).select_name(expected_to_help)


def test_selector_prefers_earlier_of_equivalent_improvements():
    errors = {"none": (10, 200, 200, 10), "first": (60, 60, 60, 60), "second": (58, 58, 58, 58)}
    assert select_from_errors(BALANCED_SIZES, **errors) == ("first", False)
    assert select_from_errors(BALANCED_SIZES, **errors, third=(20, 20, 20, 20)) == ("third", False)


@pytest.mark.parametrize(
    "errors", [(10, 195, 195, 10), (150, 150, 150, 150)], ids=["small reduction", "lower mean accuracy"]
)
def test_selector_rejects_expected_mitigation_without_net_benefit(errors):
    assert select_from_errors(BALANCED_SIZES, ["mitigation"], none=(10, 200, 200, 10), mitigation=errors) == (
        "none",
        False,
    )


def test_small_sample_selects_only_expected_mitigation_provisionally():
    errors = {"none": (4, 4, 4, 4), "mitigation": (8, 2, 3, 8)}
    assert select_from_errors(SKEWED_SIZES, **errors) == ("none", False)
    assert select_from_errors(SKEWED_SIZES, ["mitigation"], **errors) == ("mitigation", True)


@pytest.mark.parametrize(
    ("baseline", "mitigation"),
    [((4, 3, 3, 4), (4, 9, 3, 4)), ((0, 0, 0, 0), (0, 0, 0, 0)), ((20, 1, 1, 4), (18, 0, 0, 4))],
    ids=["worse", "no errors", "worst category is common"],
)
def test_small_sample_can_refute_expected_mitigation(baseline, mitigation):
    assert select_from_errors(SKEWED_SIZES, ["mitigation"], none=baseline, mitigation=mitigation) == ("none", False)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [(SKEWED_SIZES, True), ((40, 400, 400, 40), True), ((400, 40, 400, 40), False), ((400, 40, 0, 400), False)],
)
def test_confounding_requires_label_packing_association(sizes, expected):
    assert is_confounded(make_dataset(sizes), np.arange(sum(sizes))) is expected
