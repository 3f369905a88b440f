from dataclasses import replace

import numpy as np
import pytest

import dehusk
from dehusk.mitigation import transforms
from dehusk.models.training import TrainingInput
from tests.mitigation.tables import ENTROPY, IMPORTS, make_confounded_table

DATASET = dehusk.load(make_confounded_table(100))


def make_training_set(category_sizes, baseline_importances=None):
    category_rows = [np.flatnonzero(DATASET.categories == code)[:size] for code, size in enumerate(category_sizes)]
    rows = np.sort(np.concatenate(category_rows))
    matrix, labels = DATASET.table.build_matrix(DATASET.table.build_layout(DATASET.inputs), rows), DATASET.labels[rows]
    training_input = TrainingInput(matrix, labels, matrix, labels, 0)
    return transforms.TrainingSet(DATASET, rows, training_input, baseline_importances or {})


def test_reweighting_equalises_categories_above_minimum_size():
    result = transforms.create_reweighting(DATASET.categories)(make_training_set([100, 20, 2, 50]))
    totals = np.bincount(DATASET.categories[result.rows], result.training_input.weights)
    assert totals / totals[0] == pytest.approx([1, 1, 2 / transforms.MIN_STRATUM_ROWS, 1])
    assert result.training_input.weights.mean() == pytest.approx(1)


def test_offsets_equal_log_odds_of_strata_with_both_classes():
    result = transforms.create_logit_adjustment(DATASET.categories)(make_training_set([100, 20, 0, 80]))
    assert result.training_input.offsets == pytest.approx(np.log(4) * (DATASET.categories[result.rows] % 2))


def test_undersampling_keeps_rows_aligned_with_labels_and_values():
    result = transforms.create_undersampling(DATASET.categories)(make_training_set([100, 20, 2, 50]))
    assert np.bincount(DATASET.categories[result.rows]).tolist() == [20, 20, 2, 20]
    assert np.array_equal(result.training_input.train_labels, DATASET.labels[result.rows])
    expected = DATASET.table.build_matrix(result.training_input.train.layout, result.rows)
    assert np.array_equal(result.training_input.train.to_dense(), expected.to_dense())


def test_permutation_moves_only_selected_columns_jointly():
    training_set = make_training_set([100] * 4)
    columns = np.array([DATASET.table.column_index[name] for name in (ENTROPY, "has_signature")])
    is_selected = np.isin(training_set.training_input.train.layout.sources, columns)
    before = training_set.training_input.train.to_dense()
    after = transforms.create_permutation(columns)(training_set).training_input.train.to_dense()
    assert np.array_equal(before[:, ~is_selected], after[:, ~is_selected])
    assert (before != after).any(axis=1).mean() == pytest.approx(0.5, abs=0.1)
    assert set(map(tuple, after[:, is_selected])) <= set(map(tuple, before[:, is_selected]))


def test_family_penalty_equals_baseline_importance():
    training_set = make_training_set([20] * 4, {IMPORTS[0]: 0.75, ENTROPY: 0.25})
    training_input = transforms.penalise_families(training_set).training_input
    names = [DATASET.table.columns[source].name for source in training_input.train.layout.sources]
    weights = dict(zip(names, training_input.column_weights, strict=True))
    assert weights[IMPORTS[1]] / weights[ENTROPY] == pytest.approx(0.25 / 0.75)


@pytest.mark.parametrize(("user_fraction", "expected"), [(0.05, 0.05), (0.9, 0.378)])
def test_column_sampling_never_exceeds_user_fraction(user_fraction, expected):
    training_set = make_training_set([20] * 4)
    training_set = training_set.replace_input(replace(training_set.training_input, settings={"share": user_fraction}))
    assert transforms.create_column_sampling("share")(training_set).training_input.settings == {"share": expected}
