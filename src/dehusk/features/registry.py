"""The registry of feature sets, and the operations that consult all of them."""

from collections.abc import Sequence

from dehusk.core.errors import InputError
from dehusk.core.feature import Feature
from dehusk.features.ember.feature_set import EmberFeatureSet
from dehusk.features.packware.feature_set import PackwareFeatureSet
from dehusk.features.protocols import ExtractionPlan, FeatureSet, Locator, ModelInputs

DEFAULT_FEATURE_SET = PackwareFeatureSet.name

# In order of precedence. The default accepts any named columns, so it is last.
FEATURE_SETS: list[FeatureSet] = [EmberFeatureSet(2), EmberFeatureSet(3), PackwareFeatureSet()]


def register_feature_set(feature_set: FeatureSet) -> None:
    """Add `feature_set` with precedence over those already registered. Raises ValueError if its name is in use."""
    if feature_set.name in list_feature_set_names():
        raise ValueError(f"A feature set named {feature_set.name!r} is already registered.")
    FEATURE_SETS.insert(0, feature_set)


def unregister_feature_set(name: str) -> None:
    FEATURE_SETS.remove(get_feature_set(name))


def list_feature_set_names() -> list[str]:
    """Return the registered names: the default, then the others in alphabetical order."""
    names = [feature_set.name for feature_set in FEATURE_SETS]
    return sorted(names, key=lambda name: (name != DEFAULT_FEATURE_SET, name))


def get_feature_set(name: str | None) -> FeatureSet:
    """Return the feature set `name`, or the default for None. Raises InputError if it is not registered."""
    for feature_set in FEATURE_SETS:
        if feature_set.name == (DEFAULT_FEATURE_SET if name is None else name):
            return feature_set
    raise InputError(f"--features is {name!r}; choose {', '.join(list_feature_set_names())}.")


def match_feature_set(inputs: ModelInputs, requested: str | None = None) -> ExtractionPlan:
    """Return the plan of the first feature set that matches `inputs`, or that of the set named `requested`.

    Raises InputError if `inputs` are unnamed and no set has that many columns.
    """
    for feature_set in FEATURE_SETS if requested is None else [get_feature_set(requested)]:
        if plan := feature_set.match_model_inputs(inputs):
            return plan
    if inputs.names or not get_feature_set(requested).accepts_vocabulary:
        return ExtractionPlan(requested or DEFAULT_FEATURE_SET)  # binding the model reports any missing column
    raise InputError(
        f"{inputs.model_name} has {inputs.column_count or 0:,} unnamed columns, so it is not known what to extract "
        "from a file. Only EMBER's widths (2,351, 2,381 and 2,568) identify a feature set. Give a table of the model's "
        "columns: as the data of `audit`, with --files, or as the --vocabulary of `why`."
    )


def detect_feature_set(column_names: Sequence[str]) -> str:
    """Return the name of the feature set for a table that records none; the default if no other set matches."""
    return match_feature_set(ModelInputs("the table", column_names, None)).feature_set


def create_locators(features: Sequence[Feature], max_hits: int, preferred: str | None = None) -> list[Locator]:
    """Return locators with disjoint `names` that cover every locatable feature in `features`.

    The feature set named `preferred` selects its features first. The others follow, because a table can join the
    columns of several sets.
    """
    locators = []
    for feature_set in sorted(FEATURE_SETS, key=lambda feature_set: feature_set.name != preferred):
        if features and (locator := feature_set.create_locator(features, max_hits)).names:
            locators.append(locator)
            features = [feature for feature in features if feature.name not in locator.names]
    return locators
