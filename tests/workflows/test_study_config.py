import pytest

import dehusk
from dehusk.core.errors import InputError
from tests.experiments.tables import FAST_OPTIONS, make_study_table


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("runz = 3", "no key runz. Did you mean runs"),
        ("runs = 0", "runs is 0"),
        ("model = ['xgboost', 'oracle']", "model is .*not 'oracle'"),
        ("mix = ['1:2']", "mix is .*four ratios"),
        ("[mix]\nsigned = '1:1:1:1'", "mix.signed is for an attribute that is not swept"),
        ("[params.forest]\nmax_depth = 3", "params.forest is for none"),
        ("[[data]]\nlable = 'y'", r"no key data\[1\].lable. Did you mean label"),
        ("data = 3", "data is 3"),
        ("drop = 3", "drop is 3"),
        ("runs = ", "not TOML"),
        ("model = 'xgboost'", "needs data"),
    ],
)
def test_config_errors_name_the_key(tmp_path, text, message):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        dehusk.study(config=tmp_path / "config.toml")


def test_saved_config_reproduces_study_only_on_same_inputs(tmp_path, monkeypatch, no_figures):
    data, verdicts, config = tmp_path / "rows.csv", tmp_path / "verdicts.toml", tmp_path / "out" / "study.toml"
    make_study_table().rename(columns={"label": "bad"}).to_csv(data, index=False)
    verdicts.write_text("")
    options = {"label": "bad", "drop": "unknown0", "mix": "3:2:0:5", "runs": 1, "seed": 7, "verdicts": verdicts}
    first = dehusk.study(data, out=config.parent, **FAST_OPTIONS | options)
    dehusk.rejudge(config.parent)
    assert tmp_path.name not in config.read_text() + first.model_dump_json()

    monkeypatch.chdir(tmp_path)
    assert dehusk.study(config=config) == first
    assert dehusk.study(data, config=config, seed=8).runs != first.runs
    with pytest.raises(InputError, match=r"remove data\[1\].digest"):
        dehusk.study(make_study_table(seed=1).rename(columns={"label": "bad"}), config=config)
    verdicts.write_text("version = 1")
    with pytest.raises(InputError, match=r"remove digests\.verdicts"):
        dehusk.study(config=config)


def test_study_does_not_overwrite_user_config(tmp_path):
    (tmp_path / "study.toml").write_text("runs = 1")
    with pytest.raises(InputError, match="not written by dehusk"):
        dehusk.study(make_study_table(), config=tmp_path / "study.toml", out=tmp_path, **FAST_OPTIONS)
