"""The rules that reclassify a column as packing, at and next to each threshold."""

import numpy as np
import pytest

from dehusk.core.taxonomy import Concept, Grade
from dehusk.evidence.associations import Associations
from dehusk.schema.findings import FeatureClassification

API = FeatureClassification.from_concept(Concept.API, Grade.INFERRED, "By name.")
UNKNOWN = FeatureClassification.from_concept(Concept.UNKNOWN, Grade.NONE, "By name.")
# Sizes and counts are in the order UB, PB, UM, PM.
ALL_CATEGORIES = (1000, 1000, 1000, 1000)
BENIGN_ONLY = (1000, 1000, 0, 0)
CONFOUNDED = (1000, 0, 0, 1000)
PACKED_ONLY_COUNTS = (0, 1000, 0, 1000)


def reclassify_counts(counts, sizes, classification, packing_inferred=False):
    associations = Associations.from_counts(np.array([counts]), np.array(sizes))
    return associations.reclassify_column(0, classification, packing_inferred=packing_inferred)


@pytest.mark.parametrize(
    ("classification", "sizes", "counts", "is_packing"),
    [
        pytest.param(API, ALL_CATEGORIES, (0, 100, 0, 100), True, id="behaviour-at-0.1"),
        pytest.param(API, ALL_CATEGORIES, (100, 0, 100, 0), True, id="behaviour-at-minus-0.1"),
        pytest.param(API, ALL_CATEGORIES, (0, 99, 0, 100), False, id="behaviour-below-0.1-in-benign"),
        pytest.param(API, ALL_CATEGORIES, (0, 100, 0, 99), False, id="behaviour-below-0.1-in-malicious"),
        pytest.param(UNKNOWN, ALL_CATEGORIES, (0, 300, 0, 300), True, id="unknown-at-0.3"),
        pytest.param(UNKNOWN, ALL_CATEGORIES, (0, 299, 0, 300), False, id="unknown-below-0.3"),
        pytest.param(API, BENIGN_ONLY, (0, 300, 0, 0), True, id="one-class-at-0.3"),
        pytest.param(API, BENIGN_ONLY, (0, 299, 0, 0), False, id="one-class-below-0.3"),
        pytest.param(API, (1024,) * 4, (0, 512, 256, 768), True, id="twice-the-label-difference"),
        pytest.param(API, (1024,) * 4, (0, 512, 257, 769), False, id="below-twice-the-label-difference"),
        pytest.param(API, (100,) * 4, (40, 61, 40, 61), True, id="above-3-standard-errors"),
        pytest.param(API, (100,) * 4, (40, 60, 40, 60), False, id="below-3-standard-errors"),
        pytest.param(API, (20, 20, 0, 0), (0, 20, 0, 0), True, id="20-rows"),
        pytest.param(API, (20, 19, 0, 0), (0, 19, 0, 0), False, id="19-rows"),
        pytest.param(API, (1000, 0, 1000, 0), (0, 0, 1000, 0), False, id="no-packed-rows"),
    ],
)
def test_packing_association_reclassifies_at_thresholds(classification, sizes, counts, is_packing):
    result = reclassify_counts(counts, sizes, classification)
    if is_packing:
        assert (result.concept_shares, result.grade) == ({Concept.PACKING: 1.0}, Grade.MEASURED)
    else:
        assert result is classification


@pytest.mark.parametrize(("malicious_difference", "expected"), [(0.5, Concept.PACKING), (-0.5, Concept.API)])
def test_packing_association_requires_same_sign_in_both_classes(malicious_difference, expected):
    zeros = np.zeros((1, 2))
    associations = Associations(np.array([[0.5, malicious_difference]]), zeros, zeros, np.array([np.nan]))
    assert associations.reclassify_column(0, API, packing_inferred=False).concept is expected


@pytest.mark.parametrize(
    ("classification", "sizes", "counts", "is_split"),
    [
        pytest.param(API, CONFOUNDED, (100, 0, 0, 0), True, id="at-0.1"),
        pytest.param(API, CONFOUNDED, (99, 0, 0, 0), False, id="below-0.1"),
        pytest.param(API, CONFOUNDED, (0, 0, 0, 1000), False, id="present-in-packed-malicious"),
        pytest.param(API, (1000, 19, 19, 1000), (100, 0, 0, 0), True, id="19-control-rows"),
        pytest.param(API, (1000, 20, 0, 1000), (100, 2, 0, 0), False, id="20-packed-benign-rows"),
        pytest.param(API, (1000, 0, 20, 1000), (100, 0, 0, 0), False, id="20-unpacked-malicious-rows"),
        pytest.param(UNKNOWN, CONFOUNDED, (1000, 0, 0, 0), False, id="not-behaviour"),
    ],
)
def test_confounded_table_splits_behaviour_with_packing(classification, sizes, counts, is_split):
    result = reclassify_counts(counts, sizes, classification)
    if is_split:
        assert result.concept_shares == {Concept.API: 0.5, Concept.PACKING: 0.5}
        assert (result.concept, result.grade) == (Concept.UNKNOWN, Grade.MEASURED)
    else:
        assert result is classification


@pytest.mark.parametrize(
    ("shares", "grade", "packing_inferred", "is_reclassified"),
    [
        ({Concept.API: 1.0}, Grade.OBSERVED, False, True),
        ({Concept.API: 1.0}, Grade.INFERRED, True, True),
        ({Concept.API: 1.0}, Grade.ANALYST, False, False),
        ({Concept.LEAK: 1.0}, Grade.MEASURED, False, False),
        ({Concept.TOOLCHAIN: 1.0}, Grade.INFERRED, False, False),
        ({Concept.TOOLCHAIN: 0.6, Concept.PACKING: 0.4}, Grade.INFERRED, False, True),
        ({Concept.TOOLCHAIN: 0.6, Concept.PACKING: 0.4}, Grade.OBSERVED, False, False),
        ({Concept.API: 0.5, Concept.PACKING: 0.5}, Grade.INFERRED, False, True),
        ({Concept.API: 0.49, Concept.PACKING: 0.51}, Grade.INFERRED, False, False),
        ({Concept.API: 0.6, Concept.PACKING: 0.4}, Grade.INFERRED, True, False),
    ],
)
def test_reclassification_respects_prior_classification(shares, grade, packing_inferred, is_reclassified):
    classification = FeatureClassification.from_shares(shares, grade, "By name.")
    result = reclassify_counts(PACKED_ONLY_COUNTS, ALL_CATEGORIES, classification, packing_inferred)
    assert (result is not classification) == is_reclassified


@pytest.mark.parametrize(
    ("sizes", "packing_inferred", "expected_text"),
    [
        (ALL_CATEGORIES, False, "by +50 points; among files packed alike, the label changes it by +10. So it mainly"),
        (BENIGN_ONLY, True, "by +50 points. So it mainly tracks packing, as inferred from the files."),
    ],
)
def test_reason_reports_measured_differences(sizes, packing_inferred, expected_text):
    reason = reclassify_counts((0, 500, 100, 600), sizes, API, packing_inferred).reason
    assert expected_text in reason and reason.endswith(API.reason)


@pytest.mark.parametrize("sizes", [ALL_CATEGORIES, BENIGN_ONLY, CONFOUNDED, (30, 200, 0, 50)])
def test_candidate_columns_include_every_reclassified_column(sizes):
    counts = np.random.default_rng(0).integers(0, np.array(sizes) + 1, (500, 4))
    associations = Associations.from_counts(counts, np.array(sizes))
    changed = {
        column
        for column in range(len(counts))
        for classification in (API, UNKNOWN)
        if associations.reclassify_column(column, classification, packing_inferred=False) is not classification
    }
    assert changed and changed <= set(associations.find_candidate_columns().tolist())
