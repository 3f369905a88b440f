import dehusk
from dehusk.attribution import registry
from tests.extensions.toy_intervention import PaddingIntervention
from tests.pe.samples import build_sample


def score_by_size(contents):
    return [float(len(content) > 30_000) for content in contents]


def test_registered_intervention_appears_in_result_and_report(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "FILE_INTERVENTIONS", [*registry.FILE_INTERVENTIONS, PaddingIntervention()])
    for index in range(24):
        directory = tmp_path / "files" / ("malicious" if index < 6 else "benign")
        directory.mkdir(parents=True, exist_ok=True)
        overlay = b"x" * (40_000 if index < 6 else 0)
        (directory / f"{index}.exe").write_bytes(build_sample(timestamp=index + 1, overlay=overlay))
    result = dehusk.audit(tmp_path / "files", score_by_size, model_input="bytes", runs=1, out=tmp_path / "out")
    (effect,) = (effect for effect in result.summary.interventions if effect.intervention == "toy padding")
    assert (effect.change, effect.pairs, effect.to_malicious, effect.to_benign) == ("zero padding", 24, 18, 0)
