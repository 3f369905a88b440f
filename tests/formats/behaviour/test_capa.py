import json

from dehusk.features.names import parse_feature
from dehusk.formats.behaviour import capa
from dehusk.rules.book import load_rules
from tests.formats.behaviour.sample_reports import make_capa_result


def test_read_capa_keeps_only_capabilities(tmp_path):
    rules = {
        "Check Mutex": {"namespace": "host-interaction/mutex", "maec": {}},
        "helper": {"lib": True},
        "x/1f": {"capa/subscope-rule": True},
        "match a family": {"namespace": "malware-family/plugx"},
        "new": {"maec": {"malware_family": "X"}},
        "old": {"maec/analysis-conclusion": "malicious"},
    }
    path = tmp_path / "a.json"
    path.write_text(json.dumps(make_capa_result(0, rules)), "utf-16")  # as PowerShell redirects it
    from_utf16 = capa.read_capa(path)
    assert list(capa.read_capa_lines(path)) == [from_utf16]
    path.write_text(json.dumps(make_capa_result(0, rules)), "utf-8-sig")
    parsed = capa.read_capa(path)
    assert parsed.observed_columns == ["capa:host-interaction/mutex:check mutex"]
    assert len(parsed.excluded_columns) == 3
    assert parsed == from_utf16


def test_read_capa_reads_published_ember_record(shared):
    parsed = capa.read_capa(shared / "data/ember2024/example_row.json")
    concepts = {name.split(":")[2]: load_rules().judge(parse_feature(name)).concept for name in parsed.observed_columns}
    assert len(concepts) == 35
    assert concepts.pop("contains pdb path") == "toolchain"
    assert set(concepts.values()) == {"code", "indicator"}
