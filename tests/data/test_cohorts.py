import itertools

import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk import InputError
from dehusk.data.cohorts import Mix, Population, compute_mean_overlap
from dehusk.data.groups import find_duplicate_sets


def build_population(counts, seed=0, **columns):
    """Return a Population with `counts` rows of UB, PB, UM and PM, and each row's category index."""
    category = np.repeat(np.arange(4), counts)
    frame = pd.DataFrame({"SizeOfCode": np.arange(len(category)), "label": category // 2, "packed": category % 2})
    data = dehusk.load(frame.assign(**columns))
    return Population(data, np.arange(len(data)), seed), category


def count_categories(category, rows):
    return np.bincount(category[rows], minlength=4).tolist()


def test_population_reserves_common_test_set_and_splits_remainder():
    population, category = build_population([500, 250, 125, 1000])
    assert count_categories(category, population.common_test) == [100, 50, 25, 200]
    (cohort,) = population.build_cohorts(None, None, 1)
    assert count_categories(category, cohort.rows) == [400, 200, 100, 800]
    assert [len(part) for part in (cohort.train, cohort.validation, cohort.test)] == [960, 240, 300]


@pytest.mark.parametrize(
    ("mix", "rows", "expected"),
    [
        ("3:2:0:5", None, [300, 200, 0, 500]),
        ("0.3:.2:0:0.5", 101, [30, 20, 0, 51]),
        ("5:0:0:5", None, [400, 0, 0, 400]),
        (None, 150, [40, 20, 10, 80]),
    ],
)
def test_cohorts_match_mix_and_row_count(mix, rows, expected):
    population, category = build_population([500, 250, 125, 1000])
    for cohort in population.build_cohorts(mix and Mix.from_ratios(mix), rows, 3):
        assert count_categories(category, cohort.rows) == expected


@pytest.mark.parametrize(("rows", "expected"), [(160, 0), (320, 0.25), (800, 1)])
def test_draw_rows_minimises_overlap_between_runs(rows, expected):
    drawn = build_population([500, 0, 0, 500])[0].draw_rows(Mix.from_ratios("1:0:0:1"), rows, 5)
    draw_counts = np.unique(np.concatenate(drawn), return_counts=True)[1]
    assert draw_counts.min() == draw_counts.max() == rows * 5 // 800
    assert compute_mean_overlap(drawn) == expected


@pytest.mark.parametrize(
    ("mix", "rows", "runs", "message"),
    [
        ("1:1:1:1", None, 1, "requires UM rows, and there are none. There are UB 80, PB 40, PM 80"),
        ("1:1:0:2", 161, 1, "can supply 160 rows, not 161"),
        (None, 201, 1, "can supply 200"),
        ("1:1:0:0", None, 1, "0 distinct malicious"),
        ("1:1:1", None, 1, "four ratios"),
        ("1:-1:1:1", None, 1, "four ratios"),
        ("0:0:0:0", None, 1, "must be positive"),
        (None, 0, 1, "at least 1"),
        (None, None, 1001, "from 1 to 1000"),
    ],
)
def test_build_cohorts_rejects_unsatisfiable_requests(mix, rows, runs, message):
    with pytest.raises(InputError, match=message):
        build_population([100, 50, 0, 100])[0].build_cohorts(mix and Mix.from_ratios(mix), rows, runs)


def test_mix_requires_packing_labels():
    with pytest.raises(InputError, match="--packed"):
        build_population([50, 0, 0, 50], packed=None)[0].build_cohorts(Mix.from_ratios("1:0:0:1"), None, 1)


def test_seed_determines_cohort():
    first, repeated, other = (
        build_population([99] * 4, seed)[0].build_cohorts(None, 200, 1)[0].train.tolist() for seed in (0, 0, 1)
    )
    assert first == repeated != other


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mix", [None, Mix.from_ratios("3:2:0:5")])
def test_splits_never_divide_duplicates_groups_or_packed_pairs(seed, mix):
    rng = np.random.default_rng(seed)
    content = rng.permutation(800) % 700
    group = np.where(rng.random(800) < 0.2, rng.integers(0, 60, 800), -1)
    hashes = np.array([f"{row:064x}" for row in range(800)], object)
    original = np.where(np.arange(800) % 10 == 0, np.roll(hashes, 201), None)
    population, _ = build_population(
        [200] * 4,
        seed,
        SizeOfCode=content,
        SizeOfImage=content * 3,
        group=group,
        sha256=hashes,
        unpacked_sha256=original,
    )
    for cohort in population.build_cohorts(mix, None, 3):
        parts = population.common_test, cohort.train, cohort.validation, cohort.test
        for first, other in itertools.permutations(parts, 2):
            assert not set(content[first]) & set(content[other])
            assert set(group[first]) & set(group[other]) <= {-1}
            assert not set(original[first]) & set(hashes[other])


def test_duplicate_detection_compares_all_types_and_ignores_kept_identifiers():
    rng = np.random.default_rng(0)
    choices = {"a": [0, 1], "b": [0.0, -0.0, 0.1, np.nan], "c": [2**32 - 1, 2**32 - 2], "d": ["x", "y", None]}
    frame = pd.DataFrame({name: rng.choice(values, 90) for name, values in choices.items()})
    data = dehusk.load(frame.assign(id=range(90)), keep="id")
    assert data.duplicate_count == frame.duplicated().sum()
    duplicate_ids = find_duplicate_sets(data.table, data.inputs[:-1])
    assert pd.Series(duplicate_ids).duplicated().tolist() == frame.duplicated().tolist()
