import json
import sys

import numpy as np
import pytest

import dehusk
from dehusk.cli.main import main
from dehusk.core.errors import InputError, MissingExtraError
from dehusk.evidence.findings import build_findings
from dehusk.evidence.overrides import Overrides
from dehusk.report.terminal import print_result
from tests.experiments.tables import BEHAVIOUR, CERTIFICATE, ENTROPY, FAST_OPTIONS, make_study_table

SINGLE_MIX_OPTIONS = FAST_OPTIONS | {"mix": "0:5:0:5", "runs": 3}


def list_answers(result):
    return [answer.answer for answer in result.study.answers]


@pytest.fixture(scope="module")
def sweep_result():
    params = {"xgboost": FAST_OPTIONS["params"], "forest.n_estimators": 10}
    mixes = ["5:0:0:5", "2:3:0:5", "0:5:0:5"]
    return dehusk.study(make_study_table(), ["xgboost", "forest"], mix=mixes, runs=2, params=params, workers=1)


def test_leading_concept_follows_planted_cause(sweep_result):
    cells = {cell.composition: cell for cell in sweep_result.study.cells if cell.model == "xgboost"}
    assert [cell.summary.leading_concept for cell in cells.values()] == ["packing", "certificate", "certificate"]
    assert list_answers(sweep_result) == ["artifact", "yes", "cannot tell"]
    assert "moves from packing (from 5:0:0:5) to certificate" in sweep_result.study.answers[0].sentence
    assert (sweep_result.summary.conclusion, sweep_result.summary.basis) == ("artifact", "model")
    assert sweep_result.summary.decisions.verdicts["artifact"].low > 0.8
    assert all(cell.summary.evidence == "decisions" for cell in sweep_result.study.cells)
    assert sum(sweep_result.summary.share.values()) == pytest.approx(1)
    assert {finding.feature for finding in sweep_result.findings} >= {
        feature.name for run in sweep_result.runs for feature in run.features
    }


def test_all_cells_share_common_test_set(sweep_result):
    biased, *_, packed = (cell for cell in sweep_result.study.cells if cell.model == "xgboost")
    assert biased.achieved["PB"] == 0
    assert biased.errors["PB"].rows == packed.errors["PB"].rows == 80
    assert biased.errors["PB"].value > 0.9 > 0.2 > packed.errors["PB"].value


def test_answers_follow_overrides_reversibly(sweep_result, tmp_path):
    verdicts = tmp_path / "verdicts.toml"
    entry = "[[verdict]]\nfeature = {}\nconcept = 'code'\nreason = 'Seen.'\n"
    verdicts.write_text("".join(entry.format(json.dumps(name)) for name in (CERTIFICATE, ENTROPY)))
    changed = dehusk.rejudge(sweep_result, verdicts)
    assert (list_answers(changed)[0], changed.summary.basis) == ("behaviour", "surrogate")
    assert all("reliance" in cell.summary.stale for cell in changed.study.cells)
    verdicts.write_text("")
    assert dehusk.rejudge(changed, verdicts) == sweep_result


def test_limit_applies_to_worst_cell(sweep_result):
    worst = max(cell.summary.decisions.wrapper.low for cell in sweep_result.study.cells)
    assert dehusk.rejudge(sweep_result, max_artifact_reliance=worst - 1e-6).limit.outcome == "exceeded"


def test_datasets_with_same_name_get_separate_results(tmp_path):
    paths = [tmp_path / directory / "train.csv" for directory in "ab"]
    for path, cause in zip(paths, (CERTIFICATE, BEHAVIOUR), strict=True):
        path.parent.mkdir()
        make_study_table(cause=cause).to_csv(path, index=False)
    result = dehusk.study(paths, **SINGLE_MIX_OPTIONS)
    conclusions = {cell.dataset: cell.summary.conclusion for cell in result.study.cells}
    assert conclusions == {"train.csv (1)": "artifact", "train.csv (2)": "behaviour"}
    assert list_answers(result) == ["mixed", "cannot tell", "no"]
    assert [agreement.grain for agreement in result.study.between_datasets] == ["column", "group", "concept"]
    with pytest.raises(InputError, match="same data"):
        dehusk.study([paths[0]] * 2, **SINGLE_MIX_OPTIONS)


def test_different_feature_sets_compare_by_concept():
    imports = [f"imp_{name}" for name in ("virtualallocex", "setwindowshookexa", "getasynckeystate", "winexec")]
    imports += [
        f"imp_{name}{suffix}" for name in ("createfile", "deletefile", "copyfile", "movefile") for suffix in "aw"
    ]
    imports += [
        f"imp_reg{name}{suffix}" for name in ("setvalueex", "openkeyex", "deletekey", "enumkey") for suffix in "aw"
    ]
    first = make_study_table().rename(columns={f"unknown{index}": name for index, name in enumerate(imports)})
    second = make_study_table(seed=1).rename(columns={f"unknown{index}": name for index, name in enumerate(imports)})
    second = second.rename(columns={CERTIFICATE: "ngram_b'\\x01\\x05\\x05\\x07\\x03\\x08'"})
    second = second.assign(**{f"other{index}": second["unknown29"] for index in range(60)})
    result = dehusk.study([first, second], **SINGLE_MIX_OPTIONS)
    assert [agreement.grain for agreement in result.study.between_datasets] == ["concept"]
    assert list_answers(result)[2] == "yes"
    assert "Table VIII recurs for xgboost" in result.study.answers[2].sentence


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (make_study_table(cause=None), "better than chance"),
        (make_study_table(cause="unknown0"), "unknown meaning"),
    ],
)
def test_weak_evidence_gives_no_answer(data, reason):
    params = {"xgboost": FAST_OPTIONS["params"]}
    result = dehusk.study(data, **SINGLE_MIX_OPTIONS | {"model": ["xgboost", "logistic"], "params": params})
    assert list_answers(result) == ["cannot tell"] * 3
    assert all(reason in answer.sentence for answer in result.study.answers[:2])
    assert result.summary.conclusion == "undecided"


def test_table_without_behaviour_answers_rq2_but_not_rq1():
    options = SINGLE_MIX_OPTIONS | {"model": ["xgboost", "logistic"], "params": {"xgboost": FAST_OPTIONS["params"]}}
    result = dehusk.study(make_study_table().filter(regex="^(?!imp_)"), **options)
    assert list_answers(result) == ["cannot tell", "yes", "cannot tell"]
    assert "behavioural columns" in result.study.answers[0].sentence
    assert "agreement by proxy group is significantly above chance" in result.study.answers[1].sentence


def test_paper_mode_uses_published_settings(capsys):
    data = make_study_table()
    data["similarity"] = np.where(data["label"], 80, 20) + np.random.default_rng(0).normal(0, 15, len(data))
    result = dehusk.study(data, paper=True, **SINGLE_MIX_OPTIONS | {"runs": 1})
    (run,) = result.runs
    assert (run.counts["PB"], run.errors, run.surrogate.method, run.settings["screen"]) == (400, {}, "published", 0)
    assert (run.features[0].name, list_answers(result)[0]) == ("similarity", "leak")
    assert ("0 : 4,396 : 0 : 4,396", "0 : 400 : 0 : 400") in [
        (metric.paper, metric.ours) for metric in result.study.paper_figures
    ]
    assert "depart from the paper: runs, mix, params" in result.study.notes[-1]
    print_result(result)
    assert "0 : 4,396 : 0 : 4,396" in capsys.readouterr().out


def test_paper_comparison_omits_top_feature_of_chance_model():
    metrics = dehusk.study(
        make_study_table(cause=None), paper=True, **SINGLE_MIX_OPTIONS | {"runs": 1}
    ).study.paper_figures
    assert [metric.ours for metric in metrics if "feature" in metric.what] == [
        "the model is not clearly better than chance"
    ]


def test_sweep_accepts_any_boolean_column():
    data = make_study_table().assign(signed=lambda rows: rows[CERTIFICATE].map({True: "yes", False: "no"}))
    result = dehusk.study(data, sweep="signed", **FAST_OPTIONS | {"mix": "0:5:5:0", "runs": 1})
    (cell,) = result.study.cells
    assert (cell.composition, cell.attribute) == ("signed 0:5:5:0", "signed")
    assert (cell.errors["UB"].value, cell.errors["PB"].value) == (1, 0)  # unsigned is predicted malicious
    assert "certificate throughout the sweep of signed" in result.study.answers[0].sentence
    with pytest.raises(InputError, match="other values than yes and no"):
        dehusk.study(data, sweep=ENTROPY, **FAST_OPTIONS)


def test_reclassification_marks_permutation_scores_stale(monkeypatch):
    def build_reclassified_findings(candidates, classifier, *args, **kwargs):
        behaviour, _ = classifier.classify_column(classifier.dataset.table.column_index[BEHAVIOUR])
        classifier.overrides = Overrides({CERTIFICATE: behaviour})
        return build_findings(candidates, classifier, *args, **kwargs)

    monkeypatch.setattr("dehusk.experiments.aggregation.build_findings", build_reclassified_findings)
    summary = dehusk.study(make_study_table(), **SINGLE_MIX_OPTIONS | {"runs": 1}).study.cells[0].summary
    assert (summary.conclusion, summary.basis, summary.stale[0]) == ("behaviour", "surrogate", "reliance")


def test_default_models_require_tabnet_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MissingExtraError, match=r'Without --model.*"tabnet" extra'):
        dehusk.study(make_study_table())


def test_command_exits_with_3_for_chance_model(tmp_path, monkeypatch, no_figures):
    make_study_table(cause=None).to_csv(tmp_path / "noise.csv", index=False)
    options = ["--model", "logistic", "--mix", "0:5:0:5", "--runs", "1", "--out", str(tmp_path / "out")]
    monkeypatch.setattr(sys, "argv", ["dehusk", "study", str(tmp_path / "noise.csv"), *options])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit, match="3"):
        main()
    assert dehusk.Result.read(tmp_path / "out").kind == "study"
