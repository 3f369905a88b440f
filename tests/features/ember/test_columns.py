import pytest

from dehusk.core.errors import InputError
from dehusk.core.taxonomy import Concept, Grade
from dehusk.features.bookkeeping import get_bookkeeping_kind
from dehusk.features.descriptions import describe_feature
from dehusk.features.ember.columns import WIDTHS, get_columns, get_ember_column, get_version_by_width, list_column_names
from dehusk.features.names import parse_feature
from dehusk.rules.book import load_rules

EXPECTED_NAMES = {
    2: {
        131: "ember_histogram_131",
        333: "ember_byteentropy_77",
        615: "ember2_strings_MZ",
        623: "ember2_general_has_signature",
        626: "ember_header_timestamp",
        743: "ember2_section_entropy_bucket_0",
        843: "ember2_section_entry_name_bucket_0",
        1199: "ember2_import_functions_bucket_0",
        2223: "ember2_export_names_bucket_0",
        2359: "ember_directory_security_size",
    },
    3: {
        138: "ember_histogram_131",
        340: "ember_byteentropy_77",
        696: "ember_header_timestamp",
        701: "ember3_header_machine",
        724: "ember_header_checksum",
        881: "ember3_section_entropy_bucket_0",
        991: "ember3_overlay_size",
        1252: "ember3_import_functions_bucket_0",
        2413: "ember_directory_security_size",
        2472: "ember3_signature_num_certs",
        2567: "ember3_warning_count",
    },
}


@pytest.mark.parametrize("version", EXPECTED_NAMES)
def test_column_indices_match_format(version):
    names = list_column_names(version)
    assert {index: names[index] for index in EXPECTED_NAMES[version]} == EXPECTED_NAMES[version]


@pytest.mark.parametrize(("version", "width"), WIDTHS.items())
def test_columns_have_unique_names_and_titles(version, width):
    columns = get_columns(version)
    assert len({column.name for column in columns}) == len({column.title for column in columns}) == width
    assert get_version_by_width(width) == version
    assert all(get_ember_column(column.name) == column for column in columns)


def test_version_1_is_prefix_of_version_2():
    assert list_column_names(1) == list_column_names(2)[:2351]
    assert get_version_by_width(2380) is None
    with pytest.raises(InputError, match="no EMBER version 4"):
        list_column_names(4)


@pytest.mark.parametrize("version", [2, 3])
def test_rules_classify_every_column(version):
    rules = load_rules()
    for column in get_columns(version):
        feature = parse_feature(column.name)
        assert get_bookkeeping_kind(column.name) is None
        assert (feature, describe_feature(feature)) == (column.feature, column.title)
        assert column.token == "import_list" or rules.judge(feature).grade is Grade.INFERRED, column.name


@pytest.mark.parametrize(
    ("name", "words", "concept"),
    [
        ("ember_byteentropy_77", "0xD0-0xDF in windows of entropy 2.0-2.5", Concept.LAYOUT),
        ("ember_byteentropy_250", "0xA0-0xAF in windows of entropy 7.5-8.0", Concept.PACKING),
        ("ember_histogram_131", "byte 0x83", Concept.LAYOUT),
        ("ember_directory_security_size", "certificate table", Concept.CERTIFICATE),
        ("ember3_rich_tools_bucket_3", "Rich header", Concept.TOOLCHAIN),
        ("ember3_section_min_entropy", "always 0", Concept.METADATA),
        ("ember3_strings_with_email_address", "MAC address", Concept.UNKNOWN),
    ],
)
def test_title_describes_measured_quantity(name, words, concept):
    feature = parse_feature(name)
    assert words in describe_feature(feature)
    assert load_rules().judge(feature).concept is concept
