import json

import pytest

from tests.mitigation.tables import make_confounded_table


@pytest.fixture
def table(tmp_path):
    make_confounded_table().to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


def test_mitigate_prints_choice_and_saves_listed_files(dehusk, table, tmp_path):
    out, options = tmp_path / "out", ["--mix", "9:1:1:9", "--remedy", "combined", "--param", "n_estimators=15"]
    code, printed = dehusk("mitigate", table, "--out", out, *options)
    stored = json.loads((out / "result.json").read_text())
    assert code == 0 and "combined" in printed
    assert [(mitigation["name"], mitigation["chosen"]) for mitigation in stored["remedies"]] == [
        ("none", False),
        ("combined", True),
    ]
    assert stored["runs"][0]["settings"]["n_estimators"] == 15
    assert all((out / name).stat().st_size for name in stored["mitigation"]["saved"])


@pytest.mark.parametrize(("option", "message"), [("--remedy", "is unknown"), ("--param", "KEY=VALUE")])
def test_mitigate_exits_2_on_invalid_option(dehusk, table, tmp_path, option, message):
    code, printed = dehusk("mitigate", table, "--out", tmp_path / "out", option, "x")
    assert code == 2 and message in printed
