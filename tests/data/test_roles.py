import pandas as pd
import pytest

import dehusk
from dehusk import InputError
from dehusk.data.selection import select_trainable_rows, select_usable_rows


def load_columns(columns, **options):
    n_rows = len(next(iter(columns.values())))
    return dehusk.load(pd.DataFrame({"SizeOfCode": range(n_rows), **columns}), **options)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("label", [0, 1, -1]),
        (" CLASS ", [0.0, 1.0, None]),
        ("is_malware", [False, True, None]),
        ("Label", [" Benign", "MALWARE ", "unknown"]),
        ("legitimate", [1, 0, None]),
        ("Benign", ["yes", "no", "?"]),
        ("benign", ["benign", "malicious", ""]),
    ],
)
def test_load_detects_label_column_and_polarity(column, values):
    data = load_columns({column: values})
    assert (data.labels.tolist(), data.feature_names) == ([0, 1, -1], ["SizeOfCode"])


@pytest.mark.parametrize(
    ("column", "values"),
    [("label", [1, 2]), ("label", [-1, 1]), ("class", ["A", "B"]), ("is_safe", [False, True]), ("not_malware", [0, 1])],
)
def test_ambiguous_polarity_requires_malicious_option(column, values):
    with pytest.raises(InputError, match="--malicious"):
        load_columns({column: values}, label=column)
    assert load_columns({column: values}, label=column, malicious=values[0]).labels.tolist() == [1, 0]


def test_load_accepts_multiple_label_columns_only_if_they_agree():
    columns = {"label": [0, 1], "class": [1, 1]}
    with pytest.raises(InputError, match="'label' and 'class' are all candidates"):
        load_columns(columns)
    data = load_columns(columns, label="Class")
    assert (data.labels.tolist(), data.feature_names) == ([1, 1], ["SizeOfCode"])
    assert load_columns({"malicious": [0, 1], "benign": [1, 0]}).labels.tolist() == [0, 1]


def test_load_rejects_conflicting_duplicate_label_columns():
    with pytest.raises(InputError, match="Choose one with --label"):
        dehusk.load(pd.DataFrame([[5, 0, 1], [6, 1, 1]], columns=["x", "label", "label"]))


def test_unknown_column_error_suggests_similar_name():
    with pytest.raises(InputError, match="Did you mean 'outcome'"):
        load_columns({"outcome": [0, 1]}, label="outcom")


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("packed", ["No", "YES", None], [0, 1, -1]),
        ("packer", ["NoPacker", "UPX", "?"], [0, 1, -1]),
        ("packer", ["upx", "aspack"], [1, 1]),
    ],
)
def test_load_parses_packing_labels(column, values, expected):
    assert load_columns({column: values}).attributes["packed"].values.tolist() == expected


@pytest.mark.parametrize("values", [["WAHR", "FALSCH"], [0.2, 0.9], [0, 1, 2]])
def test_load_rejects_ambiguous_packing_labels(values):
    with pytest.raises(InputError, match="The packed column"):
        load_columns({"packed": values})


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"x": [0, 1]}, "no label column"), ({"label": [1, -1, 1, None]}, "-1 and 1"), ({"label": [1, 1]}, "one class")],
)
def test_training_requires_two_classes(columns, message):
    with pytest.raises(InputError, match=message):
        data = load_columns(columns)
        select_trainable_rows(data, select_usable_rows(data, None))


def test_hash_exclusion_removes_whole_group(tmp_path):
    hashes = [letter * 64 for letter in "abc"]
    (tmp_path / "seen.txt").write_text(f"{hashes[0].upper()}  a.exe\r\n")
    data = load_columns({"sha256": hashes, "unpacked_sha256": [None, None, hashes[0]]})
    assert select_usable_rows(data, tmp_path / "seen.txt").tolist() == [1]
