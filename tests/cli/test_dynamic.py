"""An audit with CAPE reports and capa results, through the command."""

import json

import numpy as np
import pandas as pd

from tests.formats.behaviour.sample_reports import make_cape_report, make_caps_record, make_digest, write_reports


def test_audit_compares_static_with_dynamic_features(dehusk, tmp_path):
    rows = np.arange(300)
    label, noise = rows % 2, np.random.default_rng(0).random(len(rows))
    table = {"sha256": list(map(make_digest, rows)), "label": label, "CheckSum": 1000 * noise + 200 * label}
    pd.DataFrame(table).to_csv(tmp_path / "table.csv", index=False)
    (tmp_path / "cape").mkdir()
    for row in rows.tolist():
        injects = bool(label[row]) != (row % 50 < 2)
        write_reports(
            tmp_path / f"cape/{row}.json", make_cape_report(row, ["NtClose", *["WriteProcessMemory"] * injects])
        )
    write_reports(tmp_path / "caps.jsonl", *(make_caps_record(row, "read file") for row in rows[:280].tolist()))
    report_options = ("--cape", tmp_path / "cape", "--capa", tmp_path / "caps.jsonl")
    quick_options = ("--runs", 1, "--ablations", 0, "--model", "logistic")

    code, printed = dehusk("audit", tmp_path / "table.csv", *report_options, *quick_options, "--out", tmp_path / "out")
    result = json.loads((tmp_path / "out/result.json").read_text())
    summary, dynamic = result["summary"], result["summary"]["dynamic"]
    assert (code, summary["conclusion"], summary["leading_concept"]) == (0, "behaviour", "dynamic")
    assert (result["datasets"][0]["rows"], dynamic["static"]["columns"], dynamic["joined"]["columns"]) == (280, 1, 4)
    assert (
        dynamic["static"]["balanced_accuracy"]["value"] < 0.75 < 0.9 < dynamic["joined"]["balanced_accuracy"]["value"]
    )
    assert dynamic["gain"]["low"] > 0.1
    assert "static plus dynamic" in printed
    assert "Static against static plus dynamic" in (tmp_path / "out/report.html").read_text()
