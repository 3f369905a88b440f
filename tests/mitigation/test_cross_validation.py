from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.mitigation.cross_validation import BASELINE_PLAN, CrossValidator, MitigationPlan
from dehusk.mitigation.settings import MitigationSettings
from dehusk.models.registry import TRAINERS
from tests.mitigation.tables import make_confounded_table


def make_validator(dataset, **params):
    return CrossValidator(dataset, np.arange(len(dataset)), "xgboost", MitigationSettings(params=params), 0)


@pytest.mark.parametrize(("rows_per_category", "fold_count"), [(50, 5), (200, 2), (400, 1)])
def test_folds_cover_smallest_category_and_keep_groups_whole(rows_per_category, fold_count):
    table = make_confounded_table(rows_per_category)
    dataset = dehusk.load(table.assign(family=np.arange(len(table)) // 2), group="family")
    validator = make_validator(dataset)
    assert len(validator.folds) == fold_count
    assert len(np.unique(validator.validation_rows)) == len(validator.validation_rows)
    for fold_index, rows in enumerate(validator.folds):
        assert not set(dataset.groups[rows]) & set(dataset.groups[validator.get_training_rows(fold_index)])


@pytest.mark.parametrize(
    ("params", "expected"), [({}, (8, 32)), ({"max_bin": 64}, (8, 64)), ({"screen": 16}, (16, None))]
)
def test_wide_table_reduces_training_budget_unless_overridden(monkeypatch, params, expected):
    monkeypatch.setitem(TRAINERS, "xgboost", replace(TRAINERS["xgboost"], screening_limit=16))
    flags = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (200, 40))).add_prefix("imp_call")
    validator = make_validator(dehusk.load(make_confounded_table(50).join(flags)), n_estimators=2, **params)
    baseline, mitigated = (
        validator.train_model(plan, validator.cohort).detector.settings for plan in (BASELINE_PLAN, MitigationPlan(""))
    )
    assert (baseline["columns_kept"], baseline.get("max_bin")) == (16, params.get("max_bin"))
    assert (mitigated["columns_kept"], mitigated.get("max_bin")) == expected
