from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.attribution.mixed_rows import CHECKED_SCORE_COUNT, RowMixture, score_mixture
from dehusk.data.cohorts import Cohort
from dehusk.evaluation.runs import build_training_input
from dehusk.models.trainers import fit

ROW_COUNT, PAIR_COUNT, GROUP_COUNT = 300, 70, 4


def train_detector(model_name):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"x{index}": rng.normal(size=ROW_COUNT).round(1) for index in range(4)})
    frame["flag"], frame["name"] = rng.integers(0, 2, ROW_COUNT), rng.choice(["a", "b", "c"], ROW_COUNT)
    labels = frame.x0 * frame.x1 + frame.flag + (frame.name == "b") + frame.x2 > 1
    frame.loc[rng.random(ROW_COUNT) < 0.2, "x2"] = np.nan
    dataset, rows = dehusk.load(frame, label=labels), np.arange(ROW_COUNT)
    training_input = build_training_input(
        dataset, Cohort(rows, rows, rows, 0), dataset.inputs, {"n_estimators": 30}, "cpu"
    )
    return dataset, fit(model_name, training_input).build_detector(dataset.table)


def draw_mixture(dataset, variant_count):
    rng = np.random.default_rng(variant_count)
    groups = rng.integers(GROUP_COUNT, size=len(dataset.table.columns))
    pair_groups = {column: rng.integers(GROUP_COUNT, size=PAIR_COUNT) for column in dataset.inputs[::2].tolist()}
    is_moved = rng.random((variant_count, GROUP_COUNT, PAIR_COUNT)) < 0.5
    return RowMixture(*rng.integers(ROW_COUNT, size=(2, PAIR_COUNT)), groups, pair_groups, is_moved)


def score_reference(detector, table, mixture):
    """Build each variant of each pair on its own."""
    scores = np.empty(mixture.is_moved.shape[::2])
    for variant, pair in np.ndindex(scores.shape):
        groups = [
            mixture.pair_groups[column][pair] if column in mixture.pair_groups else group
            for column, group in enumerate(mixture.groups)
        ]
        source, target = (table.take_rows(rows[[pair]]) for rows in (mixture.source_rows, mixture.target_rows))
        mixed = source.replace_columns(target, np.flatnonzero(mixture.is_moved[variant, groups, pair]))
        scores[variant, pair] = detector.score(mixed, np.arange(1)).item()
    return scores


def count_scored_rows(detector, row_counts):
    return replace(detector, score=lambda table, rows: (row_counts.append(len(rows)), detector.score(table, rows))[1])


@pytest.mark.parametrize("model_name", ["xgboost", "lightgbm", "forest"])
def test_tree_scores_match_model_on_each_variant(model_name):
    (dataset, detector), row_counts = train_detector(model_name), []
    mixture = draw_mixture(dataset, 3).select_pairs(slice(20))
    scores = score_mixture(count_scored_rows(replace(detector, threshold=-1), row_counts), dataset.table, mixture)
    assert scores == pytest.approx(score_reference(detector, dataset.table, mixture), abs=1e-6)
    assert row_counts == [CHECKED_SCORE_COUNT]


def test_score_at_threshold_is_the_models_own():
    dataset, detector = train_detector("xgboost")
    mixture = draw_mixture(dataset, 40)  # more than one traversal holds
    expected = score_mixture(replace(detector, load_trees=None), dataset.table, mixture)
    assert score_mixture(detector, dataset.table, mixture) == pytest.approx(expected, abs=1e-6)
    for threshold in expected[-1, :10]:
        scores = score_mixture(replace(detector, threshold=threshold), dataset.table, mixture)
        assert np.array_equal(scores >= threshold, expected >= threshold)


def test_model_scores_every_variant_if_trees_disagree():
    dataset, detector = train_detector("lightgbm")
    calibrated, mixture = replace(detector, score=lambda *rows: detector.score(*rows) ** 2), draw_mixture(dataset, 3)
    expected = score_reference(calibrated, dataset.table, mixture)
    assert np.array_equal(score_mixture(calibrated, dataset.table, mixture), expected)
