import numpy as np
import pandas as pd
import pytest

import dehusk


def count_groups(frame, **columns):
    return int(dehusk.load(pd.DataFrame(frame).add_prefix("x").assign(**columns)).groups.max()) + 1


@pytest.mark.parametrize("column_count", [1, 4, 8])
def test_equal_inputs_of_narrow_table_form_no_groups(column_count):
    flags = np.random.default_rng(0).integers(0, 2, (600, column_count))
    assert count_groups(flags) == 600
    assert count_groups(flags, sha256=[f"{row % 500:064x}" for row in range(600)]) == 500


def test_few_patterns_of_correlated_columns_form_no_groups():
    rng = np.random.default_rng(0)
    assert count_groups(rng.integers(0, 2, (12, 20))[rng.integers(0, 12, 600)]) == 600


@pytest.mark.parametrize("kind", ["floats", "sparse flags", "integers with missing values"])
@pytest.mark.parametrize("distinct_count", [20, 300])
def test_copies_in_detailed_table_form_groups_despite_distinct_hashes(kind, distinct_count):
    rng = np.random.default_rng(0)
    rows = {
        "floats": rng.random((distinct_count, 8)),
        "sparse flags": (rng.random((distinct_count, 600)) < 0.05) * 1,
        "integers with missing values": np.where(
            rng.random((distinct_count, 20)) < 0.1, np.nan, rng.integers(0, 500, (distinct_count, 20))
        ),
    }[kind]
    copies = rows[np.arange(600) % distinct_count]
    assert count_groups(copies, sha256=[f"{row:064x}" for row in range(600)]) == distinct_count


def test_dominant_set_forms_group_only_with_identifying_value():
    rng = np.random.default_rng(0)
    flags = np.vstack([np.zeros((200, 600), int), rng.random((300, 600)) < 0.05])
    assert count_groups(flags) == 500
    dataset = dehusk.load(pd.DataFrame(flags).add_prefix("x").assign(entropy=[*[7.25] * 200, *rng.random(300)]))
    assert dataset.groups.max() + 1 == 301
    assert "The largest group has 200 of the 500 rows" in dataset.notes[0]
