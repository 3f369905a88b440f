"""A small table in which imports predict the label, and a skewed mix confounds the label with packing."""

import hashlib

import numpy as np
import pandas as pd

IMPORTS = ["imp_createremotethread", "imp_writeprocessmemory", "imp_setwindowshookexa", "imp_urldownloadtofilea"]
ENTROPY = "pesectionProcessed_sectionsMaxEntropy"
FAST_OPTIONS = {"inner": 2, "outer": 1}
FEW_TREES = {"n_estimators": 12, "learning_rate": 0.4, "max_depth": 3}


def make_confounded_table(rows_per_category=400, seed=0):
    """Return a table with `rows_per_category` rows in each of UB, PB, UM and PM."""
    rng = np.random.default_rng(seed)
    category = rng.permutation(np.arange(4 * rows_per_category) % 4)
    malicious, packed, row_count = category >= 2, category % 2 == 1, 4 * rows_per_category
    return pd.DataFrame(
        {
            "sha256": [hashlib.sha256(b"%d" % row).hexdigest() for row in range(row_count)],
            "label": malicious.astype(int),
            "packed": packed.astype(int),
            ENTROPY: rng.normal(np.where(packed, 7.5, 5.5), 0.15),
            "MajorLinkerVersion": rng.integers(6, 15, row_count),
            "has_signature": (rng.random(row_count) < np.where(malicious, 0.3, 0.5)).astype(int),
            **{name: (rng.random(row_count) < np.where(malicious, 0.6, 0.15)).astype(int) for name in IMPORTS},
        }
    )


def index_mitigations(result):
    return {mitigation.name: mitigation for mitigation in result.remedies}
