import numpy as np
import pandas as pd
import pytest

from dehusk.core.dataset import Roles
from dehusk.core.errors import InputError
from dehusk.data.assembly import assemble_dataset
from dehusk.data.dynamic_features import find_dynamic_columns, join_dynamic_features
from dehusk.features.descriptions import describe_feature
from dehusk.features.names import parse_feature
from dehusk.formats.reading import read_source
from dehusk.rules.book import load_rules
from tests.formats.behaviour.sample_reports import (
    make_capa_result,
    make_cape_report,
    make_caps_record,
    make_digest,
    write_reports,
)


def build_source(n_rows, kind="sha256"):
    rows = range(n_rows)
    columns = {kind: [make_digest(row, kind).upper() for row in rows], "has_debug": [row % 3 == 0 for row in rows]}
    return read_source(pd.DataFrame({**columns, "label": [row % 2 for row in rows]}))


def test_join_drops_rows_without_valid_report_and_aligns_flags(tmp_path):
    for row in range(70):
        apis = ["NtClose", *["WriteProcessMemory"] * (row % 3 == 1), *["Once"] * (row == 9)]
        write_reports(tmp_path / f"{row}.json{'.gz' * (row % 2)}", make_cape_report(row, apis))
    write_reports(tmp_path / "again.json", make_cape_report(0, ["WriteProcessMemory"]))
    write_reports(tmp_path / "other.json", make_cape_report(999))
    write_reports(tmp_path / "2.json", make_cape_report(2) | {"behavior": {"processes": [], "summary": {"files": []}}})
    (tmp_path / "4.json").write_text('{"behavior": {"processes": [')
    joined = join_dynamic_features(build_source(80, "md5"), cape=[tmp_path])

    dataset, kept = assemble_dataset(joined, Roles()), np.setdiff1d(np.arange(70), [2, 4])
    frame = dataset.table.to_dataframe(find_dynamic_columns(dataset))
    assert list(frame) == ["cape_api:ntclose", "cape_api:writeprocessmemory"]
    assert frame.iloc[:, 1].tolist() == (kept % 3 == 1).tolist()
    assert dataset.labels.tolist() == (kept % 2).tolist()
    assert dataset.to_pandas()["has_debug"].tolist() == (kept % 3 == 0).tolist()
    assert "nothing ran" in joined.skipped[f"{tmp_path.name}/2.json"]
    assert "not valid JSON" in joined.skipped[f"{tmp_path.name}/4.json"]
    notes = " ".join(joined.notes)
    assert "33 of 40 benign and 35 of 40 malicious" in notes
    assert "1 are about other files, and 1 repeat" in notes
    assert "2 report files were skipped" in notes
    assert str(tmp_path) not in notes
    assert "2.json" not in notes


def test_join_rejects_single_class_coverage_and_notes_imbalance(tmp_path):
    malicious = [make_caps_record(row, "A") for row in range(1, 20, 2)]
    with pytest.raises(InputError, match="0 of 10 benign and 10 of 10 malicious"):
        join_dynamic_features(
            build_source(20), capa=[write_reports(tmp_path / "a.jsonl", *malicious, make_caps_record(0))]
        )
    joined = join_dynamic_features(
        build_source(20), capa=[write_reports(tmp_path / "a.jsonl.gz", *malicious, make_capa_result(0, {}))]
    )
    assert joined.table.n_rows == 11
    assert any("much better" in note for note in joined.notes)
    assert any("different versions" in note for note in joined.notes)


def test_join_does_not_substitute_dynamic_for_static_capa(tmp_path):
    results = [make_capa_result(row, {"a": {}}, "static" if row < 4 else "dynamic") for row in range(6)]
    joined = join_dynamic_features(build_source(6), capa=[write_reports(tmp_path / "a.jsonl", *results)])
    assert (joined.table.n_rows, joined.table.columns[-1].name) == (4, "capa::a")


def test_join_excludes_signatures_that_name_family_in_any_report(tmp_path):
    signatures = [
        {"name": "antivirus_virustotal"},
        {"name": "procmem_yara"},
        {"name": "cape_detected_threat"},
        {"name": "somebot_mutexes", "families": []},
        {"name": "network_somebot", "categories": ["bot"]},
        {"name": "packer_upx"},
        {"name": "persistence_autorun", "categories": ["persistence"], "families": []},
    ]
    write_reports(
        tmp_path / "0.json", make_cape_report(0, [], [*signatures, {"name": "infostealer_x", "families": []}])
    )
    write_reports(tmp_path / "1.json", make_cape_report(1, [], [{"name": "infostealer_x", "families": ["Pony"]}]))
    joined = join_dynamic_features(build_source(2), cape=[tmp_path])
    assert [column.name for column in joined.table.columns[3:]] == [
        "cape_signature:packer_upx",
        "cape_signature:persistence_autorun",
    ]


def test_join_rejects_missing_hashes_and_reports(tmp_path):
    path = write_reports(tmp_path / "a.jsonl", make_caps_record(99, "A"))
    with pytest.raises(InputError, match="no sha256, sha1 or md5 column"):
        join_dynamic_features(read_source(np.eye(3)), capa=[path])
    with pytest.raises(InputError, match="1 have other hashes"):
        join_dynamic_features(build_source(4), capa=[path])
    with pytest.raises(InputError, match="not a file or directory"):
        join_dynamic_features(build_source(4), cape=[tmp_path / "absent"])


def test_rules_classify_antivirus_signature_column_as_leak():
    assert load_rules().judge(parse_feature("cape_signature:antivirus_virustotal")).concept == "leak"
    assert describe_feature(parse_feature("cape_file_read:c:\\*.dll")) == "at run time, reads c:\\*.dll"
