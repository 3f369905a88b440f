import pandas as pd

from dehusk.formats.behaviour.collection import RowIndex
from dehusk.formats.reading import read_source
from tests.formats.behaviour.sample_reports import make_digest


def test_row_index_compares_strongest_shared_digest():
    index = RowIndex(
        read_source(
            pd.DataFrame({"md5": [make_digest(0, "md5")] * 3, "sha256": [make_digest(1), make_digest(2), None]})
        )
    )
    assert index.find_rows([make_digest(1), make_digest(0, "md5")]) == [0, 2]
    assert index.find_rows([make_digest(0, "md5")]) == [0, 1, 2]
