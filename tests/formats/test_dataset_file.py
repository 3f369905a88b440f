from pathlib import Path

import numpy as np
import pytest

import dehusk
from dehusk import InputError
from dehusk.core.dataset import Bucket, BucketTokens, Roles, TokenCount

VERSION_1_PATH = Path(__file__).parent / "stored" / "version-1.dehusk"  # never regenerate: it pins the released format


def test_load_reads_every_field_of_format_version_1():
    data = dehusk.load(VERSION_1_PATH)
    expected = {
        "imp_sleep": [True, False, True],
        "CheckSum": [4294967295, 16777217, 0],
        "ImageBase": [2**64 - 1, 1, 2],
        "offset": [-5, np.nan, 7],
        "E_text": [0.5, np.nan, np.inf],
        "ratio": [0.1, 0.2, 0.3],
        "linker é": ["gcc", np.nan, "Borland"],
        "similarity": [1, 2, 3],
    }
    np.testing.assert_equal(data.to_pandas().to_dict("list"), expected)
    assert (data.ids, data.labels.tolist(), data.groups.tolist()) == (["aa", "bb", "cc"], [0, 1, -1], [0, 0, 1])
    assert data.attributes["packed"].values.tolist() == [1, 0, 1]
    source = data.source
    assert source.roles == Roles("outcome", "B", "wrapped", "kin", ("spare",), ("similarity",))
    assert (source.synthetic, source.skipped, source.notes) == (True, {"x.txt": "not a PE file"}, ("A note.",))
    assert (source.original_names, source.derived) == ({"ratio": "f5"}, ("wrapped",))
    assert source.tokens == BucketTokens((1, 2), {"ratio": Bucket(3, (TokenCount("sleep", (1, 1), 0),))})
    assert all(isinstance(block, np.memmap) for block in data.table.blocks.values())


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        (b'"version": 1', b'"version": 2', "has format version 2; this release reads version 1"),
        (b'"rows": 3', b'"rows": 9', "does not have 9 rows"),
        (b'"<f8"', b'"|O8"', "has the invalid dtype"),
        (b'"float64", 0', b'"float64", 7', "is inconsistent with its block"),
        (b'["Borland", "gcc"]', b'["Borland"]       ', "is inconsistent with its block"),
    ],
)
def test_load_rejects_inconsistent_header(original, replacement, message, tmp_path):
    (tmp_path / "t").write_bytes(VERSION_1_PATH.read_bytes().replace(original, replacement))
    with pytest.raises(InputError, match=message):
        dehusk.load(tmp_path / "t")


@pytest.mark.parametrize("length", [8, 100, -1])
def test_load_rejects_truncated_file(length, tmp_path):
    (tmp_path / "t").write_bytes(VERSION_1_PATH.read_bytes()[:length])
    with pytest.raises(InputError, match="malformed or truncated"):
        dehusk.load(tmp_path / "t")
