import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk import InputError
from dehusk.data.leaks import _score_best_thresholds

RNG = np.random.default_rng(0)
ROW_COUNT = 1200
LABEL, PACKED = RNG.integers(0, 2, (2, ROW_COUNT))
NOISE = RNG.random(ROW_COUNT)
VALID_COLUMNS = {
    "SizeOfCode": np.arange(ROW_COUNT),  # a recognised feature, so it is kept although it is monotonic
    "imp_sleep": LABEL,
    "E_text": 4 * PACKED + NOISE,
    "strong": LABEL + 1.1 * NOISE,
    "kind": RNG.choice(["dll", "exe"], ROW_COUNT),
}
LEAKS = {
    "md5": ([f"{row:032x}" for row in range(ROW_COUNT)], "hash"),
    "malicious_vt": (LABEL, "antivirus"),
    "similarity": (NOISE, "corpus"),
    "packer_name": (np.where(PACKED, "upx", "none"), "packing label"),
    "Unnamed: 0": (np.arange(ROW_COUNT), "row number"),
    "n": (np.arange(ROW_COUNT) * 7, "row number"),
    "shuffled": (RNG.permutation(ROW_COUNT), "row number"),
    "title": ([f"sample {row}" for row in range(ROW_COUNT)], "identifier"),
    "flag": (1 - LABEL, "restates the label"),
    "corrected": (np.where(np.arange(ROW_COUNT) < 3, 1 - LABEL, LABEL), "restates the label"),
    "engines": (LABEL * 20 + RNG.integers(0, 4, ROW_COUNT), "restates the label"),
    "looked_up": (np.where(LABEL, NOISE, np.nan), "restates the label"),
    "strain": (np.where(LABEL, RNG.choice(["zbot", "emotet"], ROW_COUNT), "ok"), "restates the label"),
    "wrapped": (PACKED * 2.5, "restates the packing label"),
}
FRAME = pd.DataFrame(
    VALID_COLUMNS | {name: values for name, (values, _) in LEAKS.items()} | {"label": LABEL, "packed": PACKED}
)


def test_load_excludes_leaks_with_reasons():
    data = dehusk.load(FRAME)
    assert data.feature_names == list(VALID_COLUMNS)
    assert [name for name, (_, reason) in LEAKS.items() if reason not in data.left_out[name]] == []
    assert len(data.table.columns) == FRAME.shape[1]


def test_load_keeps_and_reports_perfect_static_separator():
    assert dehusk.load(FRAME).perfect_separators == ("imp_sleep",)


def test_keep_option_restores_leak_and_records_it():
    data = dehusk.load(FRAME, keep=["ENGINES", "similarity"], drop="kind")
    assert data.feature_names == [*list(VALID_COLUMNS)[:-1], "similarity", "engines"]
    assert set(data.kept_leaks) == {"similarity", "engines"}
    assert data.left_out["kind"] == "It was dropped on request."


@pytest.mark.parametrize(
    ("options", "message"), [({"keep": "label"}, "is the label"), ({"keep": "n", "drop": "n"}, "both")]
)
def test_keep_option_rejects_label_and_dropped_columns(options, message):
    with pytest.raises(InputError, match=message):
        dehusk.load(FRAME, **options)


def test_leak_detection_ignores_separation_in_tiny_tables():
    assert dehusk.load(pd.DataFrame({"x": [0, 0, 1, 1], "label": [0, 0, 1, 1]})).feature_names == ["x"]


def test_threshold_score_matches_exhaustive_search():
    rng = np.random.default_rng(1)
    numbers, targets = rng.choice([0, 1, 2, 3, np.inf, np.nan], (40, 30)), rng.permutation(30) % 3 // 2

    def score_naively(values):
        masks = [
            (values <= threshold) | (np.isnan(values) & include_missing)
            for threshold in (0, 1, 2, 3, np.inf)
            for include_missing in (False, True)
        ]
        return max((1 + abs(mask[targets == 1].mean() - mask[targets == 0].mean())) / 2 for mask in masks)

    np.testing.assert_allclose(_score_best_thresholds(numbers, targets), list(map(score_naively, numbers)))


def test_load_detects_clamp_roles(shared):
    data = dehusk.load(shared / "data/clamp/ClaMP_Integrated-5184.csv")
    assert (data.roles.label, data.roles.packed) == ("class", "packer")
    assert set(data.left_out) == {"class", "packer", "packer_type"}
