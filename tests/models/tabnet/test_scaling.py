import numpy as np
import pytest

from dehusk.models.tabnet.scaling import MISSING_RANK, Scaler
from tests.models.tabnet.matrices import build_matrix


def scale_values(training, values, ranked):
    matrix = build_matrix(np.empty((len(training), 0), bool), np.array(training, np.float64)[:, None])
    return Scaler.fit(matrix, ranked=ranked).transform(np.array([values], np.float64))[:, 0].tolist()


def test_rank_scaling_returns_clamped_quantiles():
    assert scale_values([0, 0, 10, 1e9], [-np.inf, 0, 5, 10, 1e9, 1e300], True) == [
        0.25,
        0.25,
        0.4375,
        0.625,
        0.875,
        0.875,
    ]


def test_rank_scaling_separates_timestamps_beyond_float32():
    timestamps = 1_700_000_000 + np.arange(4)
    assert scale_values(timestamps, timestamps, True) == [0.125, 0.375, 0.625, 0.875]


def test_rank_scaling_separates_missing_and_infinite_values():
    values = [np.nan, -np.inf, 1, 2, np.inf]
    assert scale_values(values, values, True) == [MISSING_RANK, 0.125, 0.375, 0.625, 0.875]


def test_unranked_scaling_only_replaces_non_finite_values():
    assert scale_values([1, 2, 9, np.inf, np.nan], [1, 4, np.inf, -np.inf, np.nan], False) == [1, 4, 9, 1, 2]


@pytest.mark.parametrize("ranked", [True, False])
@pytest.mark.parametrize("training", [[np.nan], [np.inf], [-1e308, 1e308], [7], [0, 5e-324]])
def test_scaling_bounds_output_magnitude(training, ranked):
    assert np.abs(scale_values(training, [np.nan, -np.inf, 0, 5e-324, 1e308], ranked)).max() < 1e16
