import pytest

from dehusk.core.feature import Family
from dehusk.features.names import parse_feature

KINDS = {
    "malicious": ["malicious", "Malware", "is_malware"],
    "benign": ["benign", "legitimate", "goodware"],
    "label": ["Label", "class", "target", "y", "verdict"],
    "packed": ["packed", "packer", "is_packed"],
    "packer_name": ["packer_type", "packer_name", "dpi_cmpx", "packed_static_manalyze", "packed_source", "unpacked"],
    "hash": ["sha256", "MD5", "sample_sha1", "hash"],
    "group": ["group", "unpacked_sample_sha1"],
    "identifier": ["id", "Name", "filename", "sample_id", "unpacked_sample_id", "most_similar_sha1", "tlsh", "ssdeep"],
    "path": ["path", "file_path"],
    "row_number": ["index", "Unnamed: 0", "__index_level_0__", ""],
    "antivirus": ["malicious_vt", "benign_vt", "detection_ratio", "positives", "avclass", "family"],
    "source": ["source"],
    "date": ["FirstSeenDate", "appeared", "first_submission_date"],
    "corpus": ["similarity", "unpacked_similarity", "corrupted"],
    "attribute": ["attribute_signed", "attribute_x.dll"],
}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, names in KINDS.items() for name in names])
def test_parse_feature_recognises_bookkeeping_kind(kind, name):
    feature = parse_feature(name)
    assert (feature.family, feature.token) == (Family.BOOKKEEPING, kind)


@pytest.mark.parametrize(
    "name", ["pesection_1_name", "timestamp", "imphash", "imp_index", "string_b'label'", "\u5927\u5c0f", "%", "???"]
)
def test_parse_feature_keeps_features_out_of_bookkeeping(name):
    assert parse_feature(name).family is not Family.BOOKKEEPING
