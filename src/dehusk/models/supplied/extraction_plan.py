"""Selection of the feature set and vocabulary to extract from files for a supplied model."""

from dehusk.features.protocols import ExtractionPlan, ModelInputs
from dehusk.features.registry import match_feature_set
from dehusk.models.supplied.model import SuppliedModel


def plan_extraction(model: SuppliedModel, requested: str | None = None) -> ExtractionPlan:
    """Return the plan that gives the input columns of `model`. `requested` is the value of --features, if any."""
    inputs = ModelInputs(model.name, model.feature_names or [], model.width, replaces_spaces=model.kind == "lightgbm")
    return match_feature_set(inputs, requested)
