import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.mitigation.cross_validation import CrossValidator
from tests.mitigation.tables import ENTROPY, FAST_OPTIONS, FEW_TREES, IMPORTS, make_confounded_table


def run_mitigate(table, **options):
    return dehusk.mitigate(table, params=FEW_TREES, remedies="drop-packing", **FAST_OPTIONS, **options)


def test_packing_changes_predictions_unless_packing_columns_are_dropped():
    unpacked = make_confounded_table().query("packed == 0")
    packed = unpacked.assign(packed=1, sha256=unpacked.sha256.str[::-1], **{ENTROPY: unpacked[ENTROPY] + 2})
    pairs = pd.concat([table.assign(original=unpacked.index) for table in (unpacked, packed)], ignore_index=True)
    baseline, dropped = run_mitigate(pairs, group="original", mix="9:1:1:9").remedies
    assert baseline.shifts["twins"].value > 0.4
    assert dropped.shifts["twins"].value == 0


def make_dated_table():
    """Return a dated table whose import columns are inverted in the last fifth of the days."""
    table = make_confounded_table()
    days = np.arange(len(table)) // 16
    table.loc[days >= 80, IMPORTS] = 1 - table.loc[days >= 80, IMPORTS]
    return table.assign(first_seen=(np.datetime64("2020-01-01") + days).astype(str))


def test_temporal_shift_excludes_latest_rows_from_training(monkeypatch):
    training_row_sets, train_model = [], CrossValidator.train_model
    monkeypatch.setattr(
        CrossValidator,
        "train_model",
        lambda self, plan, rows: training_row_sets.append(rows) or train_model(self, plan, rows),
    )
    result = run_mitigate(make_dated_table())
    assert min(rows.max() for rows in training_row_sets) < 80 * 16
    assert "320 rows of the latest dates" in result.mitigation.shifts["later dates"]
    assert all(mitigation.shifts["later dates"].value > 0.6 > 1 - mitigation.accuracy for mitigation in result.remedies)


def test_time_split_tests_on_latest_rows():
    result = run_mitigate(make_dated_table(), split="time")
    assert result.remedies[0].accuracy < 0.4 < 0.7 < result.remedies[0].validation.mean_accuracy
    assert "already the latest" in result.mitigation.not_tried["later dates"]


@pytest.mark.parametrize("column", ["packer_name", "packed"])
def test_packer_shift_holds_out_whole_family(column):
    table = make_confounded_table()
    names = np.where(table.packed, np.array(["UPX 2.90", "upx v3", "ASPack"])[table.index % 3], "none")
    is_upx = np.char.startswith(np.char.lower(names), "upx")
    table[column] = names
    table.loc[is_upx, IMPORTS] = 0
    result = run_mitigate(table, packed="packed")
    assert f"the {is_upx.sum()} rows of the packer" in result.mitigation.shifts["unseen packer"]
    assert result.remedies[0].shifts["unseen packer"].value == pytest.approx(0.5, abs=0.05)
