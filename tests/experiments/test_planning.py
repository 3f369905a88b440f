import numpy as np
import pytest

import dehusk
from dehusk.core.errors import InputError
from dehusk.experiments.planning import plan_study
from dehusk.experiments.settings import StudySettings
from tests.experiments.tables import CERTIFICATE, make_study_table

PAPER_COMPOSITIONS = ["5:0:0:5", "4:1:0:5", "3:2:0:5", "2:3:0:5", "1:4:0:5", "0:5:0:5"]


def summarise_plan(data, **options):
    plan = plan_study(dehusk.load(data), StudySettings.from_options(options))
    return (
        {composition.name: sum(composition.actual_counts.values()) for composition in plan.compositions},
        " ".join(plan.notes),
        plan,
    )


def test_paper_mode_uses_all_rows_and_only_published_compositions():
    sizes, notes, plan = summarise_plan(make_study_table((4396, 5000, 500, 5000)), paper=True)
    assert (sizes, notes, len(plan.common_test)) == (dict.fromkeys(PAPER_COMPOSITIONS, 8792), "", 0)


def test_compositions_shrink_to_common_size_with_note():
    sizes, notes, plan = summarise_plan(make_study_table((1000, 250, 100, 1000)))
    assert sizes == dict.fromkeys(PAPER_COMPOSITIONS, 400) | {"1:1:1:1": 320}
    assert "400 rows, not the paper's 8,792" in notes
    assert "5:0:5:0 cannot be filled" in notes
    assert not any(
        np.isin(cohort.rows, plan.common_test).any()
        for composition in plan.compositions
        for cohort in composition.cohorts
    )


def test_scarce_category_drops_compositions_and_keeps_size():
    assert summarise_plan(make_study_table((1000, 10, 0, 1000)))[0] == {"5:0:0:5": 1600}


def test_unlabelled_packing_selects_natural_composition():
    sizes, notes, _ = summarise_plan(make_study_table().drop(columns="packed"))
    assert sizes == {"all": 960}
    assert "--packed" in notes


def test_signed_sweep_keeps_malware_unsigned():
    sizes = summarise_plan(make_study_table().assign(attribute_signed=lambda rows: rows[CERTIFICATE]), sweep="signed")[
        0
    ]
    assert list(sizes)[:2] == ["signed 0:5:5:0", "signed 1:4:5:0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mix": "1:1:1:1"}, "requires UM rows"), ({"mix": "5:0:0:5", "rows": 5000}, "can supply 640 rows")],
)
def test_planner_rejects_unfillable_requested_mix(options, message):
    with pytest.raises(InputError, match=message):
        summarise_plan(make_study_table(), **options)
