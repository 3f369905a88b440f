import random

import pytest

from dehusk.evidence.families import stitch
from dehusk.features.names import parse_feature


def create_ngrams(*sources, step=1):
    windows = (source[offset : offset + 6] for source in sources for offset in range(0, len(source) - 5, step))
    return [parse_feature(f"ngram_{window!r}") for window in dict.fromkeys(windows)]


def is_always_linked(first, second):
    return True


@pytest.mark.parametrize("step", [1, 2, 3])
def test_stitch_reconstructs_source_from_shuffled_windows(step):
    source = random.Random(step).randbytes(36)
    ordered = create_ngrams(source, step=step)
    (run,) = stitch(random.Random(0).sample(ordered, len(ordered)), is_always_linked)
    assert (run.payload, run.members) == (source, tuple(feature.name for feature in ordered))


def test_stitch_separates_unlinked_ngrams():
    runs = stitch([*create_ngrams(b"abcdefg"), parse_feature("string_b'bcdefgh'")], lambda first, second: False)
    assert [run.payload for run in runs] == [b"abcdef", b"bcdefg"]


def test_stitch_stops_at_branch_unless_links_resolve_it():
    features = create_ngrams(b"_abcdefXY", b"_abcdefZW")
    assert {run.payload for run in stitch(features, is_always_linked)} == {b"_abcdef", b"bcdefXY", b"bcdefZW"}
    runs = stitch(features, lambda first, second: ("Z" in first) == ("Z" in second))
    assert {run.payload for run in runs} == {b"_abcdefXY", b"bcdefZW"}


def test_stitch_adds_no_bytes_for_cycles_or_padding():
    (run,) = stitch(create_ngrams(b"abcdefgh" * 3), is_always_linked)
    assert run.payload == b"abcdefghabcde"
    features = create_ngrams(b"A\0\0\0\0\0", b"\0" * 6, b"\0\0\0\0\0B")
    assert [run.payload for run in stitch(features, is_always_linked)] == [feature.payload for feature in features]


def test_run_contains_only_input_ngrams():
    rng = random.Random(0)
    for _ in range(300):
        source = bytes(rng.choices(b"abc\0", k=rng.randint(6, 80)))
        features = create_ngrams(source)
        runs = stitch(features, is_always_linked)
        assert sorted(name for run in runs for name in run.members) == sorted(feature.name for feature in features)
        input_payloads = {feature.payload for feature in features}
        for run in runs:
            assert {feature.payload for feature in create_ngrams(run.payload)} <= input_payloads


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        (bytes.fromhex("300a06082b06010505070308"), "time-stamping key purpose"),
        (bytes.fromhex("04061302555331133011060355040813") + b"\nWashing", '"Washing"'),
        ("FileVersion".encode("utf-16-le")[1:], 'UTF-16 text "ileVersion"'),
        (b"asInvoker", 'text "asInvoker"'),
        (bytes.fromhex("f1e2d3c4b5a697"), "bytes f1 e2 d3 c4 b5 a6 97"),
    ],
)
def test_stitch_decodes_run_payload(source, expected_text):
    (run,) = stitch(create_ngrams(source), is_always_linked)
    assert expected_text in run.decoded
