"""Small tables with a planted cause, and options under which a study of them is fast."""

import numpy as np
import pandas as pd

CERTIFICATE = "ngram_b'\\x06\\x03U\\x04\\x0b\\x13'"
ENTROPY = "sectionsMaxEntropy"
BEHAVIOUR = "imp_createremotethread"
FAST_OPTIONS = {"model": "xgboost", "params": {"n_estimators": 8, "max_depth": 3, "learning_rate": 0.5}, "workers": 1}


def make_study_table(counts=(400, 400, 0, 400), *, cause=CERTIFICATE, seed=0):
    """Return a table in which entropy tracks packing and the column `cause` tracks the label.

    `counts` are the UB, PB, UM and PM row counts.
    """
    rng = np.random.default_rng(seed)
    category = rng.permutation(np.repeat(np.arange(4), counts))
    malicious, packed = category >= 2, category % 2 == 1

    def draw_noise():
        return rng.random(len(category))

    flag_names = [CERTIFICATE, BEHAVIOUR, "imp_writeprocessmemory", "imp_enablewindow"]
    flag_names += [f"unknown{index}" for index in range(30)]
    columns = {"label": malicious, "packed": packed, ENTROPY: np.where(packed, 7, 5) + draw_noise()}
    columns |= {name: draw_noise() < 0.3 for name in flag_names}
    if cause:
        columns[cause] = (malicious ^ (cause == CERTIFICATE)) ^ (draw_noise() < 0.08)
    return pd.DataFrame(columns)
