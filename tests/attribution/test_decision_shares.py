import itertools

import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.attribution.decision_shares import RowPairs, compute_decision_credits, estimate_decision_shares
from dehusk.core.taxonomy import CONCEPTS, Concept
from dehusk.models.detector import Detector
from tests.planted import CAPABILITIES, CERTIFICATE, ENTROPY, make_planted_table

COLUMN_CONCEPTS = [Concept.CERTIFICATE, Concept.PACKING, Concept.PACKING, Concept.API, Concept.CODE, Concept.UNKNOWN]


def compute_owen_values(predict, flagged_row, unflagged_row):
    """Average the credits over every order of the concepts that keeps each verdict adjacent."""
    orders = [
        order
        for order in itertools.permutations(dict.fromkeys(COLUMN_CONCEPTS))
        if len(list(itertools.groupby(order, lambda concept: concept.verdict))) == 3
    ]
    values = dict.fromkeys(COLUMN_CONCEPTS, 0.0)
    for order in orders:
        row = unflagged_row
        for concept in order:
            moved = np.where([member is concept for member in COLUMN_CONCEPTS], flagged_row, row)
            values[concept] += (int(predict(moved[None])[0]) - int(predict(row[None])[0])) / len(orders)
            row = moved
    return values


def create_random_model(seed):
    """Return a dataset with bit, float and nullable integer columns, and a nonlinear detector of it."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({f"x{index}": rng.normal(size=40) for index in range(6)})
    frame["x0"] = rng.integers(0, 2, 40)
    frame["x3"] = pd.array(np.where(rng.random(40) < 0.3, None, rng.integers(-2, 3, 40)), "Int64")
    dataset = dehusk.load(frame, label=np.arange(40) % 2)
    weights = rng.normal(size=(6, 6))

    def compute_scores(values):
        values = np.nan_to_num(values, nan=1.5)
        return ((values @ weights) * values).sum(axis=1)

    threshold = np.median(compute_scores(dataset.to_numpy()))
    detector = Detector(
        "quadratic",
        dataset.inputs,
        lambda table, rows: compute_scores(table.read_numbers(dataset.inputs, rows).T),
        threshold,
    )
    return dataset, detector, lambda values: compute_scores(values) >= threshold


@pytest.mark.parametrize("seed", range(4))
def test_shares_match_brute_force(seed):
    dataset, detector, predict = create_random_model(seed)
    values = dataset.to_numpy()
    flagged_rows, unflagged_rows = np.flatnonzero(predict(values))[:5], np.flatnonzero(~predict(values))[:5]
    expected = pd.DataFrame(
        map(compute_owen_values, [predict] * 5, values[flagged_rows], values[unflagged_rows], strict=True)
    ).mean()
    credits = compute_decision_credits(
        detector,
        dataset.table,
        RowPairs(np.tile(flagged_rows, 4000), np.tile(unflagged_rows, 4000)),
        dict(zip(dataset.inputs.tolist(), COLUMN_CONCEPTS, strict=True)),
        {},
        np.random.default_rng(seed),
    )
    assert (credits.credits.sum(axis=1) == 1).all()
    shares = estimate_decision_shares([credits], dataset.groups)
    assert {concept: shares.concepts[concept].value for concept in expected.index} == pytest.approx(
        expected.to_dict(), abs=0.015
    )
    assert sum(share.value for share in shares.verdicts.values()) == pytest.approx(1)


@pytest.mark.parametrize("column", ["x0", "x1"])
def test_pair_concepts_replace_column_concept(column):
    dataset, _, _ = create_random_model(0)
    index = dataset.table.column_index[column]
    detector = Detector("one column", dataset.inputs, lambda table, rows: table.read_numbers([index], rows)[0])
    flagged = detector.score(dataset.table, np.arange(40)) >= 0.5
    pairs = RowPairs(np.resize(np.flatnonzero(flagged), 100), np.resize(np.flatnonzero(~flagged), 100))
    expected = np.where(np.arange(100) < 30, CONCEPTS.index(Concept.TOOLCHAIN), CONCEPTS.index(Concept.API))
    concepts = dict.fromkeys(dataset.inputs.tolist(), Concept.LAYOUT)
    rng = np.random.default_rng(0)
    credits = compute_decision_credits(detector, dataset.table, pairs, concepts, {index: expected}, rng).credits
    assert (credits.argmax(axis=1) == expected).all()


def compute_mixed_margin(rows):
    return 1.1 * rows[CAPABILITIES].sum(axis=1) - 1.7 * rows[CERTIFICATE[0]] + 0.4 * (rows[ENTROPY] - 6) - 0.7


def test_increasing_transform_changes_no_share():
    table = make_planted_table(600)
    transforms = [lambda margin: margin, np.exp, lambda margin: 1 / (1 + np.exp(-margin)), lambda margin: margin**3]
    first, *others = (
        dehusk.audit(
            table,
            lambda rows, transform=transform: transform(compute_mixed_margin(rows)),
            threshold=float(transform(0.0)),
            runs=1,
        ).summary.decisions
        for transform in transforms
    )
    assert 0.2 < first.verdicts["artifact"].value < 0.8
    assert all(decisions == first for decisions in others)


def test_noise_is_reported_and_not_attributed():
    table, rng = make_planted_table(600), np.random.default_rng(0)
    summary = dehusk.audit(
        table, lambda rows: 1 - rows[CERTIFICATE[0]] + rng.normal(0, 0.3, len(rows)), threshold=0.5, runs=1
    ).summary
    assert (summary.conclusion, summary.leading_concept, summary.reliance) == ("artifact", "certificate", None)
    assert abs(summary.decisions.verdicts["behaviour"].value) < 0.05
    assert any("not deterministic" in alert for alert in summary.alerts)
