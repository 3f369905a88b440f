import subprocess
import sys

import pytest

from dehusk.core.errors import InputError
from dehusk.features.ember.columns import list_column_names
from dehusk.features.names import parse_feature
from dehusk.features.packware.feature_set import PackwareFeatureSet
from dehusk.features.protocols import ModelInputs
from dehusk.features.registry import (
    create_locators,
    detect_feature_set,
    get_feature_set,
    match_feature_set,
    register_feature_set,
)
from dehusk.pe.image import Image
from tests.pe.samples import load_sample


@pytest.mark.parametrize(
    ("names", "column_count", "requested", "expected", "unused_count"),
    [
        ([], 2351, None, "ember2", 30),
        ([], 2351, "ember2", "ember2", 30),
        ([], 2351, "ember3", "ember3", 0),
        ([], 2381, None, "ember2", 0),
        ([], 2568, None, "ember3", 0),
        ([], 7, "ember3", "ember3", 0),
        ([], None, None, "packware", 0),
        (["ember_histogram_1"], 1, None, "ember3", 0),
        (["ember_histogram_1", "ember2_strings_MZ"], 2, None, "ember2", 0),
        (["ember_histogram_1"], 1, "packware", "packware", 0),
        (["imp_sleep"], 1, None, "packware", 0),
    ],
)
def test_match_feature_set_uses_names_then_column_count(names, column_count, requested, expected, unused_count):
    plan = match_feature_set(ModelInputs("model", names, column_count), requested)
    assert (plan.feature_set, len(plan.unused_columns)) == (expected, unused_count)
    assert plan.vocabulary == (names if names and expected == "packware" else None)


@pytest.mark.parametrize(("column_count", "requested"), [(7, None), (2568, "packware")])
def test_match_feature_set_rejects_unidentified_columns(column_count, requested):
    with pytest.raises(InputError, match=f"model has {column_count:,} unnamed columns"):
        match_feature_set(ModelInputs("model", [], column_count), requested)


@pytest.mark.parametrize("replaces_spaces", [False, True])
def test_plan_notes_ambiguous_underscores(replaces_spaces):
    plan = match_feature_set(ModelInputs("model", ["string_b'two_words'", "imp__open"], 2, replaces_spaces))
    assert ["1 of its strings" in note for note in plan.notes] == [True] * replaces_spaces


@pytest.mark.parametrize(("version", "expected"), [(1, "ember2"), (2, "ember2"), (3, "ember3")])
def test_detect_feature_set_identifies_ember_version(version, expected):
    assert detect_feature_set(["label", *list_column_names(version)]) == expected


def test_registry_rejects_unknown_and_duplicate_names():
    with pytest.raises(InputError, match="'ember4'; choose packware, ember2, ember3"):
        get_feature_set("ember4")
    with pytest.raises(ValueError, match="already registered"):
        register_feature_set(PackwareFeatureSet())


@pytest.mark.parametrize("preferred", [None, "packware", "ember3", "unregistered"])
def test_locators_partition_columns_of_several_feature_sets(preferred):
    names, data = ["ember_histogram_0", "generic_fileSize", "imp_sleep"], load_sample("plain32")
    locators = create_locators([parse_feature(name) for name in [*names, "label"]], 4, preferred)
    assert sorted(name for locator in locators for name in locator.names) == names
    hits = {name: hit for locator in locators for name, hit in locator.locate_features(Image(data)).items()}
    assert hits["generic_fileSize"] == ((), len(data))
    assert hits["imp_sleep"] == ([(data.index(b"Sleep"), 5)], None)
    assert (len(hits["ember_histogram_0"].ranges), hits["ember_histogram_0"].value) == (4, data.count(0) / len(data))


def test_registry_imports_no_heavy_library():
    code = "import sys, dehusk.features.names; print(*sorted({'numba', 'pyarrow', 'pefile'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
