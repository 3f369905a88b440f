import re
import subprocess
import sys
from pathlib import Path

import pytest

from dehusk.core.errors import InputError
from dehusk.models.tabnet.settings import PAPER_SETTINGS, TabNetSettings


@pytest.mark.parametrize(
    "overrides",
    [{"n_d": 0}, {"n_d": "16"}, {"n_steps": True}, {"learning_rate": float("nan")}, {"schedule": "x"}, {"depth": 3}],
)
def test_error_names_invalid_setting(overrides):
    with pytest.raises(InputError, match=next(iter(overrides))):
        TabNetSettings.from_overrides(overrides)


def test_float_setting_accepts_integer():
    assert TabNetSettings.from_overrides({"shrinkage": 0}).shrinkage == 0


def test_manual_lists_default_and_paper_values():
    manual = (Path(__file__).parents[3] / "docs" / "tabnet.md").read_text()
    listed = {name: values for name, *values in re.findall(r"^\| `(\w+)` \| (\S+) \| (\S+) \|", manual, re.MULTILINE)}
    paper = TabNetSettings.from_overrides(PAPER_SETTINGS).model_dump()
    for name, default in TabNetSettings().model_dump().items():
        assert [type(default)(value) for value in listed[name]] == [default, paper[name]]


def test_settings_import_without_torch():
    code = "import sys; sys.modules['torch'] = None; import dehusk.models.tabnet.settings"
    subprocess.run([sys.executable, "-c", code], check=True)
