import numpy as np
import pytest

from dehusk.core.sample import Sample
from dehusk.evidence.located.observe import observe
from dehusk.evidence.located.table_values import TableValues
from dehusk.features.names import parse_feature
from dehusk.rules.book import load_rules
from tests.pe.samples import build_sample

GET_DC = "ember2_import_functions_bucket_867"  # user32.dll:GetDC hashes to -1


@pytest.mark.parametrize(("value", "expected"), [(-1, "reproduced"), (-0.69, "reproduced"), (1, "contradicted")])
def test_reproduction_check_compares_bucket_sign(tmp_path, value, expected):
    (path := tmp_path / "a.exe").write_bytes(build_sample(imports={"USER32.dll": ["GetDC"]}))
    table = TableValues(["a.exe"], ["UB"], {GET_DC: np.array([value], np.float64)})
    observed = observe([parse_feature(GET_DC)], [Sample(path, "a.exe")], rules=load_rules(), table=table, workers=1)
    assert observed.observations[GET_DC].reproduction.status == expected
