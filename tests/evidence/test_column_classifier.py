"""An opcode sequence is a frequency statistic only if nearly every row of each class has it."""

import numpy as np
import pandas as pd
import pytest

from dehusk import load
from dehusk.core.taxonomy import Concept, Grade
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.overrides import Overrides
from dehusk.rules.book import load_rules

LABELS = np.arange(200) % 2
COUNTS = np.random.default_rng(0).integers(1, 500, len(LABELS))


@pytest.mark.parametrize(
    ("name", "values", "concept", "grade"),
    [
        ("push call mov", COUNTS, Concept.LAYOUT, Grade.MEASURED),
        ("push call mov", COUNTS * LABELS, Concept.UNKNOWN, Grade.NONE),
        ("push call mov", COUNTS - 10, Concept.UNKNOWN, Grade.NONE),
        ("push call mov", COUNTS > 10, Concept.UNKNOWN, Grade.NONE),
        ("rdtsc mov", COUNTS, Concept.UNKNOWN, Grade.NONE),
    ],
)
def test_opcode_sequence_is_classified_by_its_prevalence(name, values, concept, grade):
    dataset = load(pd.DataFrame({name: values, "label": LABELS, "packed": False}))
    classifier = ColumnClassifier(dataset, dataset.inputs, load_rules(), Overrides())
    classification, _ = classifier.classify_column(dataset.table.column_index[name])
    assert (classification.concept, classification.grade) == (concept, grade)
