import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.evaluation.performance import choose_imbalance_threshold


@pytest.mark.parametrize(
    ("benign_scores", "malicious_scores", "expected"),
    [
        ([0.7] * 4, [0.9] * 96, 0.8),
        ([0.1] * 96, [0.3] * 4, 0.2),
        ([0.1] * 4, [0.9] * 96, None),  # 0.5 works
        ([0.7] * 50, [0.9] * 50, None),  # no class is rare
        ([0.9] * 4, [0.7] * 96, None),  # no threshold helps
        ([0.9] * 4, [0.9] * 96, None),
    ],
)
def test_imbalance_threshold_replaces_only_useless_default(benign_scores, malicious_scores, expected):
    labels = np.repeat([0, 1], [len(benign_scores), len(malicious_scores)])
    assert choose_imbalance_threshold(labels, np.array(benign_scores + malicious_scores), 0.5) == pytest.approx(
        expected
    )


def test_audit_of_imbalanced_classes_reaches_conclusion():
    rng = np.random.default_rng(1)
    labels = (rng.random(4000) < 0.04) * 1
    table = pd.DataFrame({"generic_fileEntropy": 5 + 0.7 * labels + rng.normal(0, 0.5, 4000), "label": labels})
    summary = dehusk.audit(table, runs=1, ablations=0).summary
    assert (summary.conclusion, summary.operating_point.origin) == ("artifact", "validation")
