import random
from collections import Counter, defaultdict

import numpy as np
from sklearn.utils import murmurhash3_32

from dehusk.core.taxonomy import CATEGORIES
from dehusk.features.ember import token_counts as tokens
from dehusk.features.ember.columns import get_ember_column
from dehusk.features.ember.common_names import get_common_tokens
from dehusk.features.ember.vectors import validate_records, vectorise_validated_records
from tests.features.ember.records import make_record

GET_DC = "ember3_import_functions_bucket_867"


def count_tokens(records, categories, version=3, batch_size=7):
    counter, codes = tokens.TokenCounter(version), np.array([CATEGORIES.index(item) for item in categories])
    for start in range(0, len(records), batch_size):
        vectors = vectorise_validated_records(validate_records(records[start : start + batch_size], version), version)
        counter.add_batch(vectors, codes[start : start + batch_size])
    return counter.build_bucket_tokens()


def test_token_counts_match_naive_loop():
    rng = random.Random(0)
    exports = [[f"f{rng.randrange(300)}" for _ in range(30)] for _ in range(40)]
    categories, expected = rng.choices(CATEGORIES, k=40), defaultdict(Counter)
    for names, category in zip(exports, categories, strict=True):
        for name in set(names):
            expected[f"ember3_export_names_bucket_{abs(murmurhash3_32(name)) % 128}"][name, category] += 1
    result = count_tokens([make_record(exports=item) for item in exports], categories)
    assert result.row_counts == tuple(map(categories.count, CATEGORIES))
    assert {column for column in result.buckets if "export" in column} == expected.keys()
    for column, counts in expected.items():
        uses, listed = result.buckets[column]
        actual = {
            (item.token, name): count
            for item in listed
            for name, count in zip(CATEGORIES, item.row_counts, strict=True)
            if count
        }
        assert (uses, actual) == (counts.total(), counts)
        assert list(listed) == sorted(listed, key=lambda item: -sum(item.row_counts))


def test_eviction_keeps_common_token(monkeypatch):
    monkeypatch.setattr(tokens, "MAX_TRACKED_TOKENS", 2048)
    imports = [{"USER32.dll": ["GetDC"], "a.dll": [f"f{row}_{count}" for count in range(500)]} for row in range(40)]
    buckets = count_tokens([make_record(imports=item) for item in imports], ["U"] * 40, batch_size=2).buckets
    assert buckets[GET_DC].tokens[0] == ("user32.dll:GetDC", (0, 0, 0, 0, 0, 0, 40), 0)
    assert sum(item.occurrence_count for name, item in buckets.items() if "functions" in name) == 40 * 501


def test_stub_import_count_excludes_unpacked_rows():
    buckets = count_tokens([make_record("packed32")] * 3, ["PM", "M", "UB"]).buckets
    (resolver,) = buckets["ember3_import_functions_bucket_639"].tokens
    assert (resolver.token, sum(resolver.row_counts), resolver.stub_row_count) == ("kernel32.dll:GetProcAddress", 3, 2)


def test_letter_token_includes_entry_name():
    buckets = count_tokens([make_record(version=2)], ["UB"], version=2).buckets
    assert [item.token for item in buckets["ember2_section_entry_name_bucket_39"].tokens] == ["t in .text"]


def test_dictionary_maps_common_names_to_buckets():
    assert "user32.dll:GetDC" in get_common_tokens(get_ember_column(GET_DC))
    assert get_common_tokens(get_ember_column("ember2_import_functions_bucket_639"))[0] == "kernel32.dll:GetProcAddress"
    assert "kernel32.dll" in get_common_tokens(get_ember_column("ember2_import_libraries_bucket_117"))
    assert ".text" in get_common_tokens(get_ember_column("ember2_section_entry_name_bucket_41"))
    assert get_common_tokens(get_ember_column("ember_histogram_1")) == []
