import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.attribution.intervention import InterventionInput
from dehusk.attribution.registry import measure_interventions
from dehusk.data.loading import load
from tests.planted import CERTIFICATE, ENTROPY


def measure_effects(groups, packed, scores):
    rows = np.arange(len(scores))
    dataset = load(pd.DataFrame({"CheckSum": rows, "label": 0, "packed": packed, "group": groups}), group="group")
    return measure_interventions(InterventionInput(dataset, rows, scores[None], np.array([0.5]))).effects


def test_effect_counts_each_direction():
    original, packed = [0.1, 0.1, 0.1, 0.9, 0.1, 0.9], [0.9, 0.9, 0.9, 0.1, 0.1, 0.9]
    (effect,) = measure_effects([*range(6), *range(6)], [1] * 6 + [0] * 6, np.array(packed + original))
    assert (effect.pairs, effect.to_malicious, effect.to_benign) == (6, 3, 1)
    assert (effect.changed.value, effect.mean_score_change) == pytest.approx((4 / 6, 1.6 / 6))


def test_families_give_no_pairs():
    rows = np.arange(40)
    assert measure_effects(rows // 4, rows % 2, rows % 2 * 1.0) == ()


def build_wrapped_table():
    """Forty programs, each as an original and under three wrappers. Packing hides the import that half of them have."""
    wrappers = np.repeat(["none", "upx", "nsis", "self-signed"], 40)
    programs = np.tile(np.arange(40), 4)
    return pd.DataFrame(
        {
            "label": 0,
            "group": programs,
            "Wrapper": wrappers,
            "packed": (wrappers == "upx") * 1,
            "imp_createremotethread": (programs < 20) & np.isin(wrappers, ["none", "self-signed"]),
            CERTIFICATE[0]: wrappers == "self-signed",
            ENTROPY: np.where(wrappers == "upx", 7.5, 5.5) + programs / 100,
            "CheckSum": np.arange(160),
        }
    )


def test_each_wrapper_gets_counts_and_causes():
    summary = dehusk.audit(build_wrapped_table(), lambda rows: (rows[ENTROPY] > 7.695) * 1.0, runs=1).summary
    counts = {name: (effect.pairs, effect.to_malicious, effect.to_benign) for name, effect in summary.wrappers.items()}
    assert counts == {"upx": (40, 20, 0), "nsis": (40, 0, 0), "self-signed": (40, 0, 0)}
    assert summary.wrappers["upx"].concepts == {"packing": pytest.approx(1)}
    assert summary.wrappers["upx"].features == {ENTROPY: pytest.approx(1)}
    assert (summary.twins.pairs, summary.conclusion, summary.leading_concept) == (40, "artifact", "packing")


def test_model_blinded_by_packing_is_behaviour_with_alert():
    result = dehusk.audit(
        build_wrapped_table(), lambda rows: rows["imp_createremotethread"] * 1.0, runs=1, max_artifact_reliance=0.3
    )
    assert (result.summary.conclusion, result.limit.outcome) == ("behaviour", "within")
    assert result.summary.wrappers["upx"].to_benign_rate.value == 1
    assert any(alert.startswith("Packing hides what the model reads") for alert in result.summary.alerts)


def test_missing_pairs_are_explained():
    table = build_wrapped_table().query("Wrapper != 'none'")
    summary = dehusk.audit(table, lambda rows: (rows[ENTROPY] > 7) * 1.0, runs=1).summary
    assert (summary.wrappers, "exactly one original" in summary.undefined["wrappers"]) == ({}, True)
