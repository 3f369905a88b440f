import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet
from scipy import sparse

import dehusk
from dehusk import InputError

VALUES = np.array([[0, 4294967295, 0.1], [1, 16777217, np.nan], [1, 0, -np.inf]])
NAMES = ["f0", "f1", "f2"]
FRAME = pd.DataFrame(VALUES, columns=NAMES)


@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda values: values.astype(object),
        lambda values: values.astype(">f8"),
        lambda values: np.ma.masked_array(np.where(np.isnan(values), 5, values), np.isnan(values)),
        sparse.csr_matrix,
        sparse.coo_array,
        lambda values: FRAME,
        lambda values: FRAME.astype({"f0": "boolean", "f1": "UInt32", "f2": "Float64"}),
        lambda values: FRAME.astype(pd.SparseDtype(float, 0)),
        lambda values: pa.table(FRAME),
    ],
)
def test_load_reads_equal_values_from_every_container(convert):
    data = dehusk.load(convert(VALUES), label=np.array([[0], [1], [1]]), packed=[True, False, None])
    np.testing.assert_array_equal(data.to_numpy(), VALUES)
    assert (data.feature_names, data.labels.tolist()) == (NAMES, [0, 1, 1])
    assert data.attributes["packed"].values.tolist() == [1, 0, -1]


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
def test_columnar_reader_preserves_names_types_and_missing_values(write, tmp_path):
    columns = [pa.array([2**64 - 1, 0], pa.uint64()), pa.array([None, 7]), pa.array(["b", None]).dictionary_encode()]
    write(pa.table(columns, names=["a.b", "a.b", " <\n> "]), tmp_path / "table")
    actual = dehusk.load(tmp_path / "table").to_pandas().to_dict("list")
    np.testing.assert_equal(actual, {"a.b": [2**64 - 1, 0], "a.b.1": [np.nan, 7], " <\n> ": ["b", np.nan]})


def test_load_excludes_pandas_index_from_inputs(tmp_path):
    FRAME.set_axis([7, 3, 4]).to_parquet(tmp_path / "table.parquet")
    assert dehusk.load(tmp_path / "table.parquet").feature_names == NAMES


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([[1, 2], [3]], {}, "rows differ in length"),
        ([1, 2], {}, "1 dimensions"),
        (VALUES[:0], {}, "is empty"),
        (VALUES, {"label": [0, 1]}, "differ in length"),
        (VALUES, {"feature_names": ["a"]}, "1 feature names for 3 columns"),
        (pd.DataFrame({"a": [[1], [2]]}), {}, "nested"),
        (pd.DataFrame({"SizeOfCode": map(str, range(300))}), {}, "is stored as text"),
        ("table.csv", {"feature_names": ["a"]}, "only to an in-memory table"),
        ("no such file.csv", {}, "does not exist"),
    ],
)
def test_load_rejects_invalid_input(data, options, message):
    with pytest.raises(InputError, match=message):
        dehusk.load(data, **options)
