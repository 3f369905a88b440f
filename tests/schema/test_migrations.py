import gzip
import json
from pathlib import Path

import pytest

from dehusk.schema.migrations import migrate_result
from dehusk.schema.result import ResultDocument

STORED_AUDIT = Path(__file__).parents[1] / "stored/version-1/audit.json.gz"


def test_version_1_limit_and_file_interventions_are_migrated():
    stored = json.loads(gzip.decompress(STORED_AUDIT.read_bytes()))
    counts = {"changed": {"value": 0.4, "low": 0.3, "high": 0.5, "rows": 100}, "mean_score_change": 0.1}
    counts |= {"to_malicious": 30, "to_benign": 10}
    stored["summary"] |= {"twins": counts | {"pairs": 100}, "parts": {"signature": counts | {"files": 100}}}
    stored["limit"] = {"limit": 0.2, "outcome": "passed", "sentence": "Above the limit."}
    result = ResultDocument.model_validate(migrate_result(stored))
    packing, signature = result.summary.interventions
    assert (result.schema_version, result.limit.outcome, result.summary.decisions) == (2, "exceeded", None)
    assert (packing.concept, packing.artifact_share.value) == ("packing", pytest.approx(0.3))
    assert (signature.concept, signature.pairs, signature.changed.value) == ("certificate", 100, 0.4)
    assert result.summary.conclusion == stored["summary"]["conclusion"]
