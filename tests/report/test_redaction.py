"""Markers are planted in every kind of sample content, and every byte of every output is searched for them."""

import shutil

import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.report.redaction import _Redactor, redact_result
from dehusk.schema.base import Document

MARKER = "zqmark"
PUBLIC_COLUMN = "imp_createremotethread"
PRIVATE_COLUMNS = (
    f"string_b'{MARKER} short'",
    f'string_b"it\'s a long one, {MARKER} {"x" * 80} {MARKER}"',
    f"ngram_b'{MARKER}'",
    f"imp_{MARKER}connect",
    f"exp_{MARKER}main",
    f"{MARKER}.dll",
    f"cape_domain:{MARKER}.example",
    f"CompanyName={MARKER} corp",
)
OPTIONS = {"params": {"n_estimators": 12, "max_depth": 10, "learning_rate": 0.6}, "workers": 1}


def make_marked_table(row_count=1200):
    """Each marked column is a cause of the label, so each appears in findings, trees and sentences."""
    rng = np.random.default_rng(0)
    causes = {name: rng.random(row_count) < 0.07 for name in (*PRIVATE_COLUMNS, PUBLIC_COLUMN)}
    section_names = rng.choice([f".{MARKER}", ".text", ".data"], row_count, p=[0.2, 0.4, 0.4])
    label = np.any([*causes.values(), section_names == f".{MARKER}"], axis=0)
    return pd.DataFrame(
        causes
        | {
            "label": label,
            "packed": rng.random(row_count) < np.where(label, 0.7, 0.3),
            "pesection_1_name": section_names,
            "sectionsMaxEntropy": rng.random(row_count),
            "sha256": [f"{MARKER.encode().hex()}{row:052x}" for row in range(row_count)],
            "filename": [f"{MARKER}{row}.exe" for row in range(row_count)],
        }
    )


def find_marked_files(directory):
    forms = [MARKER.encode(), MARKER.encode().hex().encode(), MARKER.encode().hex(" ").encode()]
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.name for path in paths if any(form in path.read_bytes().lower() for form in forms)}


@pytest.fixture(scope="module")
def mitigation_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mitigation")
    dehusk.mitigate(make_marked_table(), remedies="reweight-packing", out=directory, **OPTIONS)
    assert find_marked_files(directory) >= {"result.json", "report.html", "model.ubj", "test-rows.csv"}
    return directory


def test_audit_redacts_markers_and_keeps_metrics(tmp_path):
    original = dehusk.audit(make_marked_table(), runs=1, ablations=1, **OPTIONS)
    redacted = dehusk.rejudge(original, out=tmp_path, redact=True)
    assert {finding.feature for finding in original.findings} >= {*PRIVATE_COLUMNS, "pesection_1_name"}
    assert find_marked_files(tmp_path) == set()
    names = [finding.feature for finding in redacted.findings]
    assert len(set(names)) == len(original.findings)
    assert {PUBLIC_COLUMN, "pesection_1_name"} <= set(names)
    assert {feature.name for feature in redacted.runs[0].features} <= set(names)
    assert [finding.importance for finding in redacted.findings] == [item.importance for item in original.findings]
    assert redacted.summary.sentence == original.summary.sentence
    assert redact_result(redacted) == redacted == redact_result(original)


def test_study_redacts_markers(tmp_path, monkeypatch):
    monkeypatch.setattr("dehusk.report.figures.render_figures", lambda *_: {})  # they draw the tables' labels
    dehusk.study(make_marked_table(), "xgboost", mix=["5:0:0:5"], runs=1, redact=True, out=tmp_path, **OPTIONS)
    assert (tmp_path / "study.toml").exists()
    assert find_marked_files(tmp_path) == set()


def test_mitigate_omits_model_with_marked_columns(tmp_path):
    result = dehusk.mitigate(make_marked_table(), remedies="reweight-packing", out=tmp_path, redact=True, **OPTIONS)
    assert find_marked_files(tmp_path) == set()
    assert "No model was saved" in result.summary.alerts[-1]
    assert all((tmp_path / name).exists() for name in result.mitigation.saved)


@pytest.mark.parametrize("ignored_pattern", ["", ".*"], ids=["with index", "without index"])
def test_redaction_removes_leftovers_of_earlier_rendering(mitigation_directory, tmp_path, ignored_pattern):
    shutil.copytree(mitigation_directory, tmp_path / "copy", ignore=shutil.ignore_patterns(ignored_pattern))
    (tmp_path / "copy/notes.txt").write_text("The user's own.")
    dehusk.rejudge(mitigation_directory, out=tmp_path / "copy", redact=True)
    assert find_marked_files(tmp_path) == set()
    assert (tmp_path / "copy/notes.txt").exists()


def test_rendering_again_keeps_saved_model(mitigation_directory, tmp_path):
    shutil.copytree(mitigation_directory, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    result = dehusk.rejudge(tmp_path / "copy")
    assert all((tmp_path / "copy" / name).exists() for name in result.mitigation.saved)


def test_redaction_rejects_source_as_output(mitigation_directory, tmp_path):
    (tmp_path / "link").symlink_to(mitigation_directory)
    for out in (None, mitigation_directory, tmp_path / "link", mitigation_directory / "absent/.."):
        with pytest.raises(dehusk.InputError, match="only unredacted copy"):
            dehusk.rejudge(mitigation_directory / "result.json", out=out, redact=True)
    assert not dehusk.Result.read(mitigation_directory).redacted


@pytest.mark.parametrize("name", ["summary.md", "files.csv", "report.html", "tables/findings.csv"])
def test_report_preserves_user_file_beside_copied_result(get_result_directory, tmp_path, name):
    shutil.copy(get_result_directory("files") / "result.json", tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("The user's own.")
    with pytest.raises(dehusk.InputError, match="not written by dehusk"):
        dehusk.rejudge(tmp_path)
    assert (tmp_path / name).read_text() == "The user's own."


def test_undeclared_field_is_redacted_by_default():
    class Addition(Document):
        vendor: str
        counts_by_vendor: dict[str, int]

    redacted = _Redactor(set()).redact_document(Addition(vendor=MARKER, counts_by_vendor={MARKER: 1, "PB": 2}))
    assert redacted == Addition(vendor="redacted_value_1", counts_by_vendor={"redacted_value_1": 1, "PB": 2})


@pytest.mark.parametrize("name", [*PRIVATE_COLUMNS[:-1], f"string_b'{MARKER} trunc...", f"'{MARKER} cell value'"])
def test_sentence_withholds_name_that_no_other_field_contains(name):
    class Message(Document):
        sentence: str

    redacted = _Redactor(set()).redact_document(Message(sentence=f"Leaks: {name}, {PUBLIC_COLUMN} and 3 more."))
    assert redacted.sentence == f"Leaks: (withheld), {PUBLIC_COLUMN} and 3 more."
