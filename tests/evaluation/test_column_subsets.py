import numpy as np
import pandas as pd

import dehusk


def test_audit_reports_accuracy_of_behaviour_and_artifact_columns():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    table = pd.DataFrame(
        {
            "imp_createremotethread": labels ^ (rng.random(400) < 0.05),
            "TimeDateStamp": rng.integers(1, 1 << 30, 400),
            "CheckSum": rng.integers(1, 1 << 30, 400),
            "label": labels,
        }
    )
    subsets = dehusk.audit(table, runs=1, ablations=1, swaps=False).summary.column_subsets
    assert {name: subset.columns for name, subset in subsets.items()} == {"all": 3, "behaviour": 1, "artifact": 2}
    assert subsets["behaviour"].balanced_accuracy.low > 0.8 > subsets["artifact"].balanced_accuracy.high
