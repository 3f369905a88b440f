"""A small synthetic table, and shortcuts for scoring it with a supplied model."""

import numpy as np
import pandas as pd

from dehusk.data.loading import load
from dehusk.models.supplied.binding import BoundModel
from dehusk.models.supplied.loading import open_model


def make_rows(n_rows=400, seed=0):
    """Return a DataFrame of inputs and (rows,) labels. The column `stamp` needs float64 precision."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "file size": rng.normal(size=n_rows),
            "stamp": 1_700_000_000 + rng.integers(0, 60, n_rows),
            "flag": rng.integers(0, 2, n_rows),
            "count": rng.poisson(1, n_rows),
        }
    )
    signal = frame["file size"] + (frame["stamp"] - 1_700_000_030) / 20 + 2 * frame["flag"] - frame["count"]
    return frame, (signal + rng.normal(size=n_rows) > 0).astype(int).to_numpy()


def build_detector(model, dataset):
    return BoundModel(model, dataset).build_detector()


def score_dataset(spec, data, **options):
    dataset = load(data)
    return build_detector(open_model(spec, **options), dataset).score(dataset.table, np.arange(len(dataset)))
