import pytest

from dehusk.core.dataset import Bucket, BucketTokens, TokenCount
from dehusk.core.taxonomy import CATEGORIES, Concept, Grade, Verdict
from dehusk.evidence.hash_buckets import classify_feature, format_feature_label
from dehusk.features.names import parse_feature
from dehusk.rules.book import load_rules

IMPORT_BUCKET = parse_feature("ember3_import_functions_bucket_639")
INJECTION_IMPORT, RUNTIME_IMPORT = "kernel32.dll:CreateRemoteThread", "vcruntime140.dll:memcpy"
LOADER_IMPORT = "kernel32.dll:GetProcAddress"


def create_row_counts(**counts):
    return tuple(counts.get(name, 0) for name in CATEGORIES)


CATEGORY_SIZES = create_row_counts(UB=100, PB=100, UM=100, PM=100)


def create_token(name, stub_row_count=0, **counts):
    return TokenCount(name, create_row_counts(**counts), stub_row_count)


def classify_bucket(*tokens, feature=IMPORT_BUCKET, unlisted_count=0, counted_sizes=CATEGORY_SIZES):
    bucket = Bucket(unlisted_count + sum(sum(token.row_counts) for token in tokens), tokens)
    return classify_feature(
        feature, load_rules(), BucketTokens(counted_sizes, {feature.name: bucket} if tokens else {}), CATEGORY_SIZES
    )


def test_bucket_takes_concept_and_label_from_its_token():
    classification, (share,) = classify_bucket(create_token(INJECTION_IMPORT, UB=1, UM=60))
    assert (classification.concept, classification.grade, classification.bears_on_security) == (
        Concept.API,
        Grade.INFERRED,
        True,
    )
    assert (share.share, share.guessed) == (1, False)
    assert share.presence == {"UB": 0.01, "PB": 0, "UM": 0.6, "PM": 0}
    assert format_feature_label(IMPORT_BUCKET, [share]) == f"imported functions: {INJECTION_IMPORT} (bucket 639)"


def test_mixed_bucket_splits_concept_shares():
    classification, _ = classify_bucket(create_token(INJECTION_IMPORT, UM=50), create_token(RUNTIME_IMPORT, UB=50))
    assert classification.concept_shares == pytest.approx({Concept.API: 0.5, Concept.TOOLCHAIN: 0.5})
    assert classification.verdict is Verdict.UNKNOWN
    assert "split among them" in classification.reason


def test_bucket_discounts_token_present_in_every_row():
    classification, shares = classify_bucket(
        create_token(RUNTIME_IMPORT, UB=100, PB=100, UM=100, PM=100), create_token(INJECTION_IMPORT, UM=60)
    )
    assert (classification.concept, shares[0].token) == (Concept.API, INJECTION_IMPORT)


def test_import_counts_as_packing_only_in_stub_rows():
    assert (
        classify_bucket(create_token(LOADER_IMPORT, stub_row_count=200, UB=10, PB=100, PM=100))[0].concept
        is Concept.PACKING
    )
    assert Concept.PACKING not in classify_bucket(create_token(LOADER_IMPORT, UB=10, UM=80))[0].concept_shares


def test_unlisted_token_majority_makes_bucket_unknown():
    classification, shares = classify_bucket(create_token(INJECTION_IMPORT, UM=20), unlisted_count=200)
    assert classification.verdict is Verdict.UNKNOWN
    assert format_feature_label(IMPORT_BUCKET, shares).endswith(" and others (bucket 639)")


def test_tokens_from_one_class_leave_bucket_unknown():
    classification, _ = classify_bucket(create_token(INJECTION_IMPORT, UB=50), counted_sizes=create_row_counts(UB=100))
    assert (classification.verdict, classification.grade) == (Verdict.UNKNOWN, Grade.NONE)
    assert "0 of the 200 malicious rows" in classification.reason


def test_empty_bucket_skips_dictionary_lookup():
    classification, shares = classify_bucket()
    assert (classification.grade, shares) == (Grade.NONE, ())


def test_dictionary_tokens_label_bucket_without_classifying_it():
    classification, shares = classify_feature(IMPORT_BUCKET, load_rules())
    assert (classification.verdict, classification.grade) == (Verdict.UNKNOWN, Grade.NONE)
    assert all(share.guessed and not share.presence for share in shares)
    assert format_feature_label(IMPORT_BUCKET, shares).startswith(f"imported functions: perhaps {LOADER_IMPORT}")


def test_packer_section_makes_size_bucket_packing():
    size_bucket = parse_feature("ember3_section_vsize_bucket_1")
    assert classify_bucket(create_token("upx0", PM=90), feature=size_bucket)[0].concept is Concept.PACKING
    assert classify_bucket(create_token(".data", UB=90), feature=size_bucket)[0].concept is Concept.METADATA


def test_bucket_formats_tokens_as_printable_text():
    rich = parse_feature("ember3_rich_tools_bucket_1")
    assert (
        classify_bucket(create_token(str(261 << 16 | 30133), UB=9), feature=rich)[1][0].token
        == "C++ compiler build 30133"
    )
    classification, shares = classify_bucket(create_token("a.dll:\x1b[2J", UB=9))
    assert "\x1b" not in classification.reason + format_feature_label(IMPORT_BUCKET, shares)


@pytest.mark.parametrize(
    ("single_file", "source", "has_row_statistics"), [(False, "these data", True), (True, "this file", False)]
)
def test_single_file_reason_omits_row_statistics(single_file, source, has_row_statistics):
    sizes = create_row_counts(PB=1)
    buckets = {IMPORT_BUCKET.name: Bucket(1, (create_token(LOADER_IMPORT, stub_row_count=1, PB=1),))}
    filled, empty = (
        classify_feature(IMPORT_BUCKET, load_rules(), BucketTokens(sizes, contents), single_file=single_file)[0]
        for contents in (buckets, {})
    )
    assert filled.reason.startswith(f"In {source} the bucket is filled by {LOADER_IMPORT} (100%, packing).")
    assert filled.reason.endswith("an unpacking stub lists it." if has_row_statistics else "(100%, packing).")
    assert empty.reason == f"No name in {source} falls into this bucket."
