import re

import lightgbm
import numpy as np
import pytest

from dehusk.core.errors import InputError
from dehusk.models.backends.fast_scoring import MIN_ROWS, FastScorer
from dehusk.models.backends.lightgbm import _export_trees


def train_booster(seed, **settings):
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((1500, 6)).round(1)
    rows[:, 0] = rng.integers(0, 40, len(rows))
    labels = (rows[:, 0] % 3 == 0) ^ (rows[:, 1] + rows[:, 2] > 0)
    rows[rng.random(rows.shape) < 0.1] = np.nan
    parameters = {"objective": "binary", "sigmoid": 0.7, "verbosity": -1, "num_threads": 1, **settings}
    booster = lightgbm.train(parameters, lightgbm.Dataset(rows, labels, categorical_feature=[0]), 30)
    rows[:6, 0] = -0.5, -1, 0.9, 1e6, np.inf, -np.inf
    return booster, rows


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "settings", [{}, {"zero_as_missing": True}, {"use_missing": False}, {"min_gain_to_split": 1e9}]
)
@pytest.mark.parametrize("raw_score", [False, True])
def test_kernel_equals_lightgbm_bit_for_bit(dtype, settings, raw_score):
    booster, rows = train_booster(0, **settings)
    rows, batch_sizes = rows.astype(dtype), []

    def predict_rows(batch):
        batch_sizes.append(len(batch))
        return booster.predict(batch, raw_score=raw_score)

    scorer = FastScorer(predict_rows, lambda: _export_trees(booster.model_to_string()), 0.0 if raw_score else 0.7)
    assert np.array_equal(scorer(rows), booster.predict(rows, raw_score=raw_score))
    assert max(batch_sizes) < MIN_ROWS


def test_library_scores_batch_where_kernel_disagrees():
    booster, rows = train_booster(1)
    scorer = FastScorer(booster.predict, lambda: _export_trees(booster.model_to_string()), slope=1.0)
    assert np.array_equal(scorer(rows), booster.predict(rows))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("left_child", "0", "two parents"), ("left_child", "999", "no valid child"), ("split_feature", "6", "index 6")],
)
def test_malformed_tree_never_reaches_kernel(field, value, message):
    booster, rows = train_booster(0)
    text = re.sub(rf"(?m)^{field}=\S+", f"{field}={value}", booster.model_to_string(), count=1)
    with pytest.raises(InputError, match=message):
        FastScorer(booster.predict, lambda: _export_trees(text), 0.7)(rows)
