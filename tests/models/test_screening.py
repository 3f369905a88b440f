import numpy as np
import pytest

from dehusk.core.arrays import pack_bits
from dehusk.core.matrix import NO_LEVEL, Matrix, MatrixLayout
from dehusk.models.screening import COARSE_LEVEL_COUNT, FINE_COLUMN_COUNT, coarsen_minor_columns
from dehusk.models.trainers import fit
from dehusk.models.training import TrainingInput

ROW_COUNT, FLAG_COUNT, NUMERIC_COUNT = 2000, 40, 60


def make_matrix():
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(NUMERIC_COUNT, ROW_COUNT)).astype(np.float32)
    numbers[::3] = numbers[::3].clip(min=0)
    numbers[1::3][rng.random(numbers[1::3].shape) < 0.1] = np.nan
    layout = MatrixLayout(
        np.arange(FLAG_COUNT + NUMERIC_COUNT), np.full(FLAG_COUNT + NUMERIC_COUNT, NO_LEVEL), FLAG_COUNT
    )
    return Matrix(layout, pack_bits(rng.random((FLAG_COUNT, ROW_COUNT)) < 0.3), numbers)


def test_coarsening_keeps_major_columns_zeros_and_missing_values():
    matrix = make_matrix()
    numbers = coarsen_minor_columns(matrix, np.arange(matrix.n_columns)).numbers
    assert np.array_equal(numbers[-FINE_COLUMN_COUNT:], matrix.numbers[-FINE_COLUMN_COUNT:], equal_nan=True)
    assert max(len(np.unique(column)) for column in numbers[:-FINE_COLUMN_COUNT]) <= COARSE_LEVEL_COUNT + 1
    assert np.array_equal(np.isnan(numbers), np.isnan(matrix.numbers))
    assert np.array_equal(numbers == 0, matrix.numbers == 0)


def test_xgboost_scores_coarsened_and_original_rows_alike():
    matrix = make_matrix()
    coarse = coarsen_minor_columns(matrix, np.zeros(matrix.n_columns))
    labels = (np.nansum(matrix.numbers[-8:], axis=0) > 1).astype(np.int8)
    score = fit("xgboost", TrainingInput(coarse, labels, coarse, labels, 0, {"n_estimators": 20})).fit.score
    assert np.array_equal(score(matrix), score(coarse))


@pytest.mark.parametrize("threshold", [-0.61, 0.27])
def test_screening_keeps_resolution_of_deciding_column(threshold):
    matrix = make_matrix()
    labels = (matrix.numbers[-1] > threshold).astype(np.int8)
    trained = fit(
        "xgboost",
        TrainingInput(
            matrix, labels, matrix, labels, 0, {"n_estimators": 1, "screen": 64, "max_depth": 1, "learning_rate": 1}
        ),
    )
    assert ((trained.fit.score(matrix.select_columns(trained.columns)) >= 0.5) != labels).sum() <= ROW_COUNT / 256
