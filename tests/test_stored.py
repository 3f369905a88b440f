"""Files stored by each release must open without loss. They hold synthetic data and are never regenerated."""

import gzip
import json
from pathlib import Path

import jsonschema
import pytest

import dehusk
from dehusk.evidence.overrides import Overrides

STORED = Path(__file__).parent / "stored/version-1"
SCHEMA = json.loads((Path(__file__).parents[1] / "docs/result.schema.json").read_text())


def has_stored_values(current, stored):
    """Return whether `current` contains everything in `stored`. Later releases may add fields."""
    if isinstance(stored, dict):
        return all(has_stored_values(current[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(current) == len(stored) and all(map(has_stored_values, current, stored, strict=True))
    return current == stored


@pytest.mark.parametrize("kind", ["audit", "study", "mitigate"])
def test_stored_result_opens_renders_and_matches_schema(kind, tmp_path):
    content = gzip.decompress((STORED / f"{kind}.json.gz").read_bytes())
    (tmp_path / "result.json").write_bytes(content)
    result = dehusk.rejudge(tmp_path)
    rewritten = json.loads((tmp_path / "result.json").read_text())
    expected = json.loads(content) | {"schema_version": 2}
    if expected["limit"] and expected["limit"]["outcome"] == "passed":
        expected["limit"]["outcome"] = "exceeded"
    assert has_stored_values(rewritten, expected)
    assert result.runs[0].model in (tmp_path / "report.html").read_text()
    jsonschema.validate(rewritten, SCHEMA)


def test_result_read_rejects_newer_version(tmp_path):
    (tmp_path / "result.json").write_text('{"schema_version": 99}')
    with pytest.raises(dehusk.InputError, match="Upgrade"):
        dehusk.Result.read(tmp_path)


def test_stored_verdict_file_opens():
    (override,) = Overrides.read_file(STORED / "verdicts.toml").get_classifications().values()
    assert (override.concept, override.reason, override.bears_on_security) == ("indicator", "An example.", True)


@pytest.mark.parametrize("model", ["model.ubj", "model.tabnet"])
def test_stored_model_reproduces_predictions(model):
    pytest.importorskip("torch" if model == "model.tabnet" else "xgboost")
    confusion = dehusk.audit(STORED / "rows.csv.gz", STORED / model, runs=1).runs[0].confusion
    assert list(map(list, confusion)) == json.loads((STORED / "confusions.json").read_text())[model]
