"""A located string has the concept of its hits in the file of the row that has it."""

import hashlib

import numpy as np
import pandas as pd

from dehusk import load
from dehusk.core.condition import SplitCondition
from dehusk.core.sample import Sample
from dehusk.core.taxonomy import CONCEPTS, Concept
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.findings import CandidateFeature, build_findings
from dehusk.evidence.located import observe as observe_module
from dehusk.evidence.located.row_shares import RowShares
from dehusk.evidence.overrides import Overrides
from dehusk.pe.synthetic import PeSpec, build_pe
from dehusk.rules.book import load_rules


def test_excluded_concept_moves_in_every_row():
    row_shares = RowShares(3)
    row_shares.set_shares([0, 2], {Concept.CODE: 0.75, Concept.TOOLCHAIN: 0.25})
    row_shares.move_concepts([Concept.CODE], Concept.UNKNOWN)
    lines = row_shares.get_shares(np.array([1, 2]))
    shares = [{CONCEPTS[index]: line[index] for index in np.flatnonzero(line)} for line in lines]
    assert shares == [{}, {Concept.UNKNOWN: 0.75, Concept.TOOLCHAIN: 0.25}]


def test_pair_takes_the_concept_in_the_flagged_file(tmp_path, monkeypatch):
    monkeypatch.setattr(observe_module, "map_isolated", lambda function, items, **_: ((i, function(i)) for i in items))
    name, kinds, samples = "string_b'fetch_remote_thing'", np.arange(24) % 3, []
    imports = [
        {"kernel32.dll": ["Beep"]},
        {"widgets.dll": ["fetch_remote_thing"]},
        {"msvcrt.dll": ["fetch_remote_thing"]},
    ]
    for index, kind in enumerate(kinds):
        path = tmp_path / f"{index}.exe"
        path.write_bytes(build_pe(PeSpec(imports=imports[kind], seed=index, timestamp=index)))
        samples.append(Sample(path, path.name, bool(kind), False))
    digests = [hashlib.sha256(sample.path.read_bytes()).hexdigest() for sample in samples]
    dataset = load(pd.DataFrame({"sha256": digests, "label": kinds > 0, "packed": False, name: kinds > 0}))
    classifier = ColumnClassifier(dataset, dataset.inputs, load_rules(), Overrides())
    column = dataset.table.column_index[name]
    evidence = build_findings([CandidateFeature(SplitCondition(column))], classifier, samples)
    shares = [evidence.pair_classifier.compute_mean_shares(column, np.array([row]), np.array([0])) for row in (1, 2)]
    assert shares == [{Concept.API: 1}, {Concept.TOOLCHAIN: 1}]
