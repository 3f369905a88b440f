from collections import Counter

import numpy as np
import pandas as pd
import pytest

from dehusk import load
from dehusk.core.taxonomy import Concept, Grade
from dehusk.evidence.associations import choose_default_condition
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.findings import CandidateFeature, build_findings
from dehusk.evidence.located.observe import ObservedFeatures
from dehusk.evidence.overrides import Overrides
from dehusk.evidence.pair_concepts import PairClassifier
from dehusk.features.names import parse_feature
from dehusk.rules.book import load_rules
from dehusk.schema.findings import FeatureClassification
from dehusk.schema.observations import FileCoverage, Observation

IMPORT, STUB_IMPORT, MIXED_IMPORT = "imp_createremotethread", "imp_getprocaddress", "imp_virtualalloc"
INDEPENDENT_IMPORT, CERTIFICATE = "imp_getasynckeystate", r"ngram_b'\x01\x05\x05\x07\x03\x08'"
ENTROPY, UNKNOWN_NAME, IMPORT_PROXY = "pesection_1_entropy", "x1", "x2"
RUNTIME_IMPORT, SECTION_SIZE = "imp__initterm", "pesection_2_size"
ROW_COUNT, PAIR_COUNT = 1200, 600


def create_frame(is_confounded=False):
    """Packing removes IMPORT, CERTIFICATE and UNKNOWN_NAME, and adds STUB_IMPORT. Packing and signing add entropy."""
    rng = np.random.default_rng(0)
    label, packed, signed, *coins = rng.random((7, ROW_COUNT)) < 0.5
    packed = label if is_confounded else packed
    signed &= ~packed
    columns = {"label": label, "packed": packed, "attribute_signed": signed, CERTIFICATE: signed}
    columns |= {IMPORT: coins[0] & ~packed, STUB_IMPORT: coins[1] | packed, MIXED_IMPORT: coins[2]}
    columns |= {INDEPENDENT_IMPORT: coins[3], UNKNOWN_NAME: (rng.random(ROW_COUNT) < 0.6) & ~packed}
    columns[IMPORT_PROXY] = columns[IMPORT] ^ (rng.random(ROW_COUNT) < 0.15)
    entropy = rng.normal(5 + 2.5 * packed + 2 * signed, 0.2)
    columns |= {RUNTIME_IMPORT: (rng.random(ROW_COUNT) < 0.6) & ~packed}
    columns |= {SECTION_SIZE: rng.integers(1, 50, ROW_COUNT) + 100 * packed}
    return pd.DataFrame(columns).astype(np.int64).assign(**{ENTROPY: entropy})


def classify_queried_pairs(frame, name, flagged_query, unflagged_query, overrides=None):
    """Return the concept shares of the column `name` over pairs of rows that match the queries, and its finding."""
    dataset, rng = load(frame), np.random.default_rng(1)
    column, values = dataset.table.column_index[name], frame.assign(value=frame[name], signed=frame.attribute_signed)
    flagged, unflagged = (
        rng.choice(values.query(query).index.to_numpy(), PAIR_COUNT) for query in (flagged_query, unflagged_query)
    )
    classifier = ColumnClassifier(dataset, dataset.inputs, load_rules(), Overrides(overrides))
    candidate = CandidateFeature(
        choose_default_condition(dataset, column), contribution=1.0, flagged_rows=flagged, unflagged_rows=unflagged
    )
    evidence = build_findings([candidate], classifier, is_supplied=True)
    indices = evidence.classify_pairs(flagged, unflagged, rng).get(column)
    concepts = [evidence.concepts[column]] * PAIR_COUNT if indices is None else [list(Concept)[i] for i in indices]
    return {concept: count / PAIR_COUNT for concept, count in Counter(concepts).items()}, evidence.findings[0]


@pytest.mark.parametrize(
    ("name", "flagged_query", "unflagged_query", "expected"),
    [
        (IMPORT, "value == 1", "value == 0", Concept.API),
        (IMPORT, "value == 0 and packed == 1", "value == 1", Concept.PACKING),
        (IMPORT, "value == 0 and packed == 0", "value == 1", Concept.API),
        (INDEPENDENT_IMPORT, "value == 0 and packed == 1", "value == 1", Concept.API),
        (STUB_IMPORT, "packed == 1", "value == 0", Concept.PACKING),
        (STUB_IMPORT, "value == 0", "packed == 1", Concept.PACKING),
        (CERTIFICATE, "packed == 1", "value == 1", Concept.CERTIFICATE),
        (UNKNOWN_NAME, "packed == 1", "value == 1", Concept.PACKING),
        (UNKNOWN_NAME, "value == 1", "value == 0", Concept.UNKNOWN),
        (RUNTIME_IMPORT, "packed == 1", "value == 1", Concept.PACKING),
        (RUNTIME_IMPORT, "value == 1", "value == 0", Concept.TOOLCHAIN),
        (RUNTIME_IMPORT, "value == 0 and packed == 0", "value == 1", Concept.TOOLCHAIN),
        (SECTION_SIZE, "packed == 1", "packed == 0", Concept.PACKING),
        (SECTION_SIZE, "25 < value < 50", "value < 25", Concept.METADATA),
        (ENTROPY, "packed == 1", "packed == 0", Concept.PACKING),
        (ENTROPY, "signed == 1", "packed == 0 and signed == 0", Concept.CERTIFICATE),
        (ENTROPY, "5.1 < value < 6 and signed == 0", "value < 5", Concept.LAYOUT),
    ],
)
def test_pair_concept_and_finding_follow_the_rows(name, flagged_query, unflagged_query, expected):
    shares, finding = classify_queried_pairs(create_frame(), name, flagged_query, unflagged_query)
    assert (shares, finding.concept) == ({expected: 1}, expected)


@pytest.mark.parametrize("name", [STUB_IMPORT, MIXED_IMPORT])
def test_unpacked_rows_split_mixed_column_among_its_other_concepts(name):
    shares, _ = classify_queried_pairs(create_frame(), name, "value == 1 and packed == 0", "value == 0")
    expected = load_rules().judge(parse_feature(name)).concept_shares.copy()
    remainder = 1 - expected.pop(Concept.PACKING)
    assert shares == pytest.approx({concept: share / remainder for concept, share in expected.items()}, abs=0.06)


def test_absence_in_confounded_table_classifies_as_unknown():
    shares, finding = classify_queried_pairs(create_frame(is_confounded=True), IMPORT, "packed == 1", "value == 1")
    assert (shares, finding.concept) == ({Concept.UNKNOWN: 1}, Concept.UNKNOWN)


@pytest.mark.parametrize("name", [ENTROPY, SECTION_SIZE, "header_BaseOfCode"])
def test_few_packed_rows_suffice_for_a_column_that_packers_write(name):
    frame = create_frame().query("attribute_signed == 0")
    frame = pd.concat([frame.query("packed == 1")[:8], frame.query("packed == 0")[:140]], ignore_index=True)
    frame["header_BaseOfCode"] = 4096 + 65536 * frame.packed
    shares, finding = classify_queried_pairs(frame, name, "packed == 1", "packed == 0")
    assert (shares, finding.concept) == ({Concept.PACKING: 1}, Concept.PACKING)


def test_field_that_packers_keep_stays_metadata_in_confounded_table():
    frame = create_frame(is_confounded=True)
    frame["header_SizeOfStackReserve"] = 4096 + 65536 * frame.packed
    shares, _ = classify_queried_pairs(frame, "header_SizeOfStackReserve", "packed == 1", "packed == 0")
    assert shares == {Concept.METADATA: 1}


@pytest.mark.parametrize(
    ("region", "expected"), [("import table", Concept.PACKING), ("Rich header", Concept.TOOLCHAIN)]
)
def test_absence_in_packed_rows_is_packing_only_in_a_compressed_region(region, expected):
    name, frame = "ngram_b'ize_na'", create_frame(is_confounded=True)
    dataset = load(frame.assign(**{name: 1 - frame.packed}))
    column = dataset.table.column_index[name]
    observation = Observation.model_construct(regions={region: 1.0}, withheld=None)
    pair_classifier = PairClassifier(
        ColumnClassifier(dataset, dataset.inputs, load_rules(), Overrides()),
        {column: {Concept.TOOLCHAIN: 0.99, Concept.LAYOUT: 0.01}},
        {},
        ObservedFeatures({name: observation}, {}, FileCoverage(read={}), {}, {}, {}),
    )
    packed_rows, unpacked_rows = (np.flatnonzero(frame.packed == value)[:50] for value in (1, 0))
    assert pair_classifier.compute_mean_shares(column, packed_rows, unpacked_rows)[expected] == pytest.approx(
        1, abs=0.02
    )


def test_override_applies_to_every_pair():
    overrides = {IMPORT: FeatureClassification.from_concept(Concept.TOOLCHAIN, Grade.ANALYST, "Our runtime.")}
    shares, finding = classify_queried_pairs(create_frame(), IMPORT, "packed == 1", "value == 1", overrides)
    assert (shares, finding.concept) == ({Concept.TOOLCHAIN: 1}, Concept.TOOLCHAIN)


def test_unused_surrogate_feature_names_its_correlated_finding():
    dataset = load(create_frame())
    importances_and_contributions = {
        CERTIFICATE: (0.0, 0.6),
        IMPORT: (0.1, 0.4),
        IMPORT_PROXY: (0.8, 0.0),
        INDEPENDENT_IMPORT: (0.1, 0.0),
    }
    candidates = [
        CandidateFeature(
            choose_default_condition(dataset, dataset.table.column_index[name]), importance, contribution=share
        )
        for name, (importance, share) in importances_and_contributions.items()
    ]
    findings = build_findings(candidates, ColumnClassifier(dataset, dataset.inputs, load_rules(), Overrides())).findings
    assert [finding.proxy_for for finding in findings] == [None, None, IMPORT, None]
    assert [finding.contribution for finding in findings] == [0.6, 0.4, 0, 0]


@pytest.mark.parametrize(("majority", "expected"), [(Concept.CERTIFICATE, 0.05), (Concept.LAYOUT, 1)])
def test_located_signature_feature_keeps_its_concept_in_packed_rows(majority, expected):
    frame = create_frame()
    dataset = load(frame)
    column = dataset.table.column_index[ENTROPY]
    classifier = ColumnClassifier(dataset, dataset.inputs, load_rules(), Overrides())
    pair_classifier = PairClassifier(classifier, {column: {majority: 0.95, Concept.PACKING: 0.05}}, {})
    packed_rows, unpacked_rows = (np.flatnonzero(frame.packed == value)[:50] for value in (1, 0))
    shares = pair_classifier.compute_mean_shares(column, packed_rows, unpacked_rows)
    assert shares[Concept.PACKING] == pytest.approx(expected)
