import json
from itertools import compress, pairwise

import numpy as np
import pytest

from dehusk.kernels.json_lists import UNPARSED, parse_count_lists, parse_string_lists


def parse_counts(text, shape):
    counts = np.empty(shape, np.int64)
    return counts[: parse_count_lists(np.frombuffer(text.encode(), np.uint8), counts)].tolist()


@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": "\t"}])
def test_count_parser_matches_json_module(layout):
    rng = np.random.default_rng(0)
    lists = rng.integers(0, 10 ** rng.integers(1, 19, (40, 7))).tolist()
    assert parse_counts("".join(json.dumps(value, **layout) for value in lists), (40, 7)) == lists


@pytest.mark.parametrize(
    "value", [[1], [1, 2, 3], [1, -2], [1, 2.5], [1, "2"], [1, None], [1, [2]], [[1, 2]], [1, 10**18], [], 7, "[1,2]"]
)
def test_count_parser_stops_at_unsupported_value(value):
    assert parse_counts(f"[3,4]{json.dumps(value)}[5,6]", (3, 2)) == [[3, 4]]


def test_string_parser_matches_json_module_or_skips_list():
    rng = np.random.default_rng(0)
    items = ["", "a", "Load, [Library]", "?x@@Y", 'a"b', "é", "a\\b", "\0", 7, None, ["a"], {}]
    values = [[items[index] for index in rng.integers(0, rng.choice([4, 12]), rng.integers(5))] for _ in range(500)]
    values += ["a", 7, {}, {"a": "b"}, []]
    texts = [
        json.dumps(value, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5).encode() for value in values
    ]
    data, offsets, counts = parse_string_lists(
        np.frombuffer(b"".join(texts), np.uint8), np.cumsum(list(map(len, texts)))
    )
    supported = [isinstance(value, list) and all(name in items[:4] for name in value) for value in values]
    assert counts.tolist() == [
        len(value) if is_supported else UNPARSED for value, is_supported in zip(values, supported, strict=True)
    ]
    names = [data[start:end].tobytes().decode() for start, end in pairwise(offsets)]
    assert names == [name for value in compress(values, supported) for name in value]
