from dehusk.mitigation.messages import SHIFT_METRIC_NAMES, describe_cost
from dehusk.mitigation.shifts import SHIFT_BUILDERS
from dehusk.schema.base import Estimate
from dehusk.schema.mitigation import MitigationResult


def build_result(error):
    shifts = {"unseen packer": Estimate(value=error, low=error - 0.05, high=error + 0.05)}
    return MitigationResult.model_construct(error_intervals={}, shifts=shifts)


def test_cost_names_shift_error_above_baseline_interval():
    expected = "The cost: the error on an unseen packer rises from 10.0% to 23.0%."
    assert describe_cost(build_result(0.1), build_result(0.23)) == expected
    assert describe_cost(build_result(0.1), build_result(0.14)) is None


def test_every_shift_has_metric_name():
    assert SHIFT_METRIC_NAMES.keys() == SHIFT_BUILDERS.keys()
