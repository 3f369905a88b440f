import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.core.taxonomy import Concept

IMPORT, TIMESTAMP = "imp_createremotethread", "header_TimeDateStamp"


@pytest.mark.parametrize(("offset", "sign", "label"), [(0.05, 1, 0), (0.95, -1, 1)])
def test_rows_nearest_the_threshold_name_the_concept_of_constant_predictions(offset, sign, label):
    """The rare import moves the score by 0.3, and the timestamp by 0.1 but in every second pair."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({IMPORT: rng.random(2000) < 0.06, TIMESTAMP: rng.random(2000) < 0.5}).astype(int)
    summary = dehusk.audit(
        frame.assign(label=label), lambda rows: offset + sign * (0.3 * rows[IMPORT] + 0.1 * rows[TIMESTAMP]), runs=1
    ).summary
    assert next(iter(summary.swaps.concepts)) is Concept.METADATA
    assert (summary.conclusion, summary.leading_concept) == ("undecided", Concept.API)
    assert sum(summary.swaps.near_threshold.values()) == pytest.approx(1)
