import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.attribution import row_contributions
from dehusk.attribution.row_contributions import compute_row_contributions
from dehusk.core.taxonomy import CONCEPTS, Concept
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.findings import build_findings
from dehusk.evidence.overrides import Overrides
from dehusk.models.detector import Detector
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec, Signature
from dehusk.rules.book import load_rules

IMPORT, SIGNATURE, TOOLCHAIN = "imp_createremotethread", r"ngram_b'\x01\x05\x05\x07\x03\x08'", "imp__initterm"
WEIGHTS = {IMPORT: 0.7, SIGNATURE: -0.6, TOOLCHAIN: 0.0}


def create_frame(row_count=300):
    """A third of the rows have IMPORT, and another third lack SIGNATURE."""
    kinds = np.arange(row_count) % 3
    columns = {IMPORT: kinds == 0, SIGNATURE: kinds != 1, TOOLCHAIN: np.arange(row_count) % 2 == 0}
    return pd.DataFrame(columns).astype(np.int64).assign(label=0, sha256=[f"{row:064x}" for row in range(row_count)])


def score_rows(rows):
    return 0.6 + sum(weight * rows[name] for name, weight in WEIGHTS.items())


@pytest.mark.parametrize(
    ("batch_pairs", "max_pairs", "expected_count"), [(1000, 4000, 300), (64, 4000, 300), (64, 50, 100)]
)
def test_row_contributions_equal_additive_weights(monkeypatch, batch_pairs, max_pairs, expected_count):
    monkeypatch.setattr(row_contributions, "BATCH_PAIRS", batch_pairs)
    monkeypatch.setattr(row_contributions, "MAX_SAMPLED_PAIRS", max_pairs)
    frame = create_frame()
    dataset, flagged = dehusk.load(frame), score_rows(frame).to_numpy() >= 0.5
    detector = Detector(
        "additive", dataset.inputs, lambda table, rows: score_rows(table.to_dataframe(dataset.inputs, rows)).to_numpy()
    )
    evidence = build_findings([], ColumnClassifier(dataset, dataset.inputs, load_rules(), Overrides()))
    results = compute_row_contributions(
        detector, dataset.table, evidence, np.flatnonzero(flagged), np.flatnonzero(~flagged), 0
    )
    assert len(results) == expected_count
    api, certificate = (CONCEPTS.index(concept) for concept in (Concept.API, Concept.CERTIFICATE))
    for row, result in results.items():
        if flagged[row]:
            name, index, value = (IMPORT, api, 0.7) if row % 3 == 0 else (SIGNATURE, certificate, 0.6)
            assert result.by_concept == pytest.approx(value * (np.arange(len(CONCEPTS)) == index))
            assert result.absent_by_concept[index] == pytest.approx(value * (name == SIGNATURE))
            assert result.columns.tolist() == [dataset.table.column_index[name]]
        else:  # its partners are a mixture of the two kinds of flagged row
            assert result.by_concept[api] / 0.7 + result.by_concept[certificate] / 0.6 == pytest.approx(-1)


def test_audit_clusters_false_positives_by_cause():
    frame = create_frame()
    clusters = dehusk.audit(frame, model=score_rows, runs=1).summary.false_positive_clusters
    by_feature = {cluster.features[0].feature: cluster for cluster in clusters}
    assert (len(clusters), by_feature.keys()) == (2, {IMPORT, SIGNATURE})
    assert set(by_feature[IMPORT].files) == set(frame.sha256[frame[IMPORT] == 1])
    assert (by_feature[IMPORT].share, by_feature[IMPORT].concepts) == (0.5, {Concept.API: 1})
    assert "100 false positives" in by_feature[SIGNATURE].description
    assert "are flagged for no signature (100%)" in by_feature[SIGNATURE].description


def test_override_marks_file_causes_stale_until_reverted(tmp_path):
    result, verdicts = dehusk.audit(create_frame(), model=score_rows, runs=1), tmp_path / "verdicts.toml"
    verdicts.write_text(f'[[verdict]]\nfeature = "{IMPORT}"\nconcept = "toolchain"\nreason = "Our runtime."\n')
    overridden = dehusk.rejudge(result, verdicts)
    assert "file_causes" in overridden.summary.stale
    verdicts.write_text("")
    assert dehusk.rejudge(overridden, verdicts).summary.stale == ()


def test_file_causes_name_absent_signature(tmp_path):
    for index in range(12):
        spec = PeSpec(seed=index, timestamp=index, signature=Signature() if index % 2 else None)
        (tmp_path / f"{index}.exe").write_bytes(build_pe(spec))
    column = "ember3_signature_num_certs"
    result = dehusk.audit(tmp_path, model=lambda rows: 0.9 - 0.8 * (rows[column] > 0), features="ember3", runs=1)
    assert {(row.flagged, row.format_causes()) for row in result.files} == {
        (True, "no signature (+0.8)"),
        (False, "certificate (-0.8)"),
    }
    assert {tuple(cause.feature for cause in row.features) for row in result.files} == {(column,)}
