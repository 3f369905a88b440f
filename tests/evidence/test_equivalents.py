"""Whichever member of a group of equivalent columns a trainer keeps, the group has one concept."""

import hashlib

import numpy as np
import pandas as pd
import pytest

from dehusk import load
from dehusk.core.condition import SplitCondition
from dehusk.core.sample import Sample
from dehusk.core.taxonomy import Concept
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.findings import CandidateFeature, build_findings
from dehusk.evidence.located import observe as observe_module
from dehusk.evidence.overrides import Overrides
from dehusk.pe.synthetic import PeSpec, build_pe
from dehusk.rules.book import load_rules

IMPORT, CERTIFICATE = "imp_createremotethread", r"ngram_b'\x01\x05\x05\x07\x03\x08'"
TOOLCHAIN, SECOND_TOOLCHAIN, PACKER_NAME = "imp__initterm", "string_b'__CxxFrameHandler3'", "string_b'UPX0'"
ROW_COUNT = 400
TRAIT, COIN = np.random.default_rng(0).random((2, ROW_COUNT)) < 0.5


def classify_each_choice(columns, names, samples=None, **options):
    """Return, for each of `names` as the trainer's choice, the concept of its finding and those of all `names`."""
    dataset = load(pd.DataFrame(columns))
    classifier = ColumnClassifier(dataset, dataset.inputs, load_rules(), Overrides())
    indices = [dataset.table.column_index[name] for name in names]
    results = [
        build_findings([CandidateFeature(SplitCondition(index))], classifier, samples, **options) for index in indices
    ]
    return [(evidence.findings[0].concept, {evidence.concepts[index] for index in indices}) for evidence in results]


@pytest.mark.parametrize(
    ("members", "label", "packed", "expected"),
    [
        ({IMPORT: TRAIT, CERTIFICATE: TRAIT}, TRAIT, COIN, Concept.UNKNOWN),
        ({IMPORT: TRAIT, CERTIFICATE: ~TRAIT, "x1": TRAIT}, COIN, COIN, Concept.UNKNOWN),
        ({CERTIFICATE: TRAIT, TOOLCHAIN: TRAIT, SECOND_TOOLCHAIN: TRAIT}, TRAIT, COIN, Concept.TOOLCHAIN),
        ({IMPORT: ~TRAIT, TOOLCHAIN: ~TRAIT, PACKER_NAME: TRAIT}, TRAIT, TRAIT, Concept.PACKING),
        ({IMPORT: TRAIT, PACKER_NAME: TRAIT}, TRAIT, TRAIT, Concept.UNKNOWN),
        ({IMPORT: TRAIT, PACKER_NAME: TRAIT}, COIN, TRAIT, Concept.PACKING),
    ],
)
def test_group_concept_ignores_the_trainers_choice(members, label, packed, expected):
    results = classify_each_choice({"label": label, "packed": packed} | members, members)
    assert results == [(expected, {expected})] * len(members)


@pytest.mark.parametrize(("flipped_count", "is_supplied"), [(0, True), (10, False)])
def test_supplied_model_and_weaker_proxies_keep_their_concepts(flipped_count, is_supplied):
    members = {IMPORT: TRAIT, CERTIFICATE: TRAIT ^ (np.arange(ROW_COUNT) < flipped_count)}
    results = classify_each_choice({"label": TRAIT, "packed": COIN} | members, members, is_supplied=is_supplied)
    assert [concept for concept, _ in results] == [Concept.API, Concept.CERTIFICATE]


def test_observation_overrides_inferred_verdict_across_group(tmp_path, monkeypatch):
    monkeypatch.setattr(observe_module, "map_isolated", lambda function, items, **_: ((i, function(i)) for i in items))
    labels, samples = np.arange(24) % 2, []
    for index, label in enumerate(labels):
        path = tmp_path / f"{index}.exe"
        imports = {"kernel32.dll": ["CreateRemoteThread" if label else "CreateFileA"]}
        path.write_bytes(build_pe(PeSpec(imports=imports, seed=index, timestamp=index)))
        samples.append(Sample(path, path.name, bool(label), False))
    members = {IMPORT: labels, "has_signature": labels}
    columns = {"sha256": [hashlib.sha256(sample.path.read_bytes()).hexdigest() for sample in samples], "label": labels}
    assert classify_each_choice(columns | members, members) == [(Concept.UNKNOWN, {Concept.UNKNOWN})] * 2
    assert classify_each_choice(columns | members, members, samples) == [(Concept.API, {Concept.API})] * 2


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["header_SizeOfImage", "header_CheckSum"], Concept.TOOLCHAIN),
        (["header_SizeOfImage", "has_signature", "has_debug"], Concept.METADATA),
        (["header_SizeOfImage", "has_debug", "cape_api:ntwritevirtualmemory"], Concept.UNKNOWN),
    ],
)
@pytest.mark.parametrize("follows_toolchain", [True, False])
def test_group_that_separates_toolchains_is_toolchain(tmp_path, monkeypatch, names, expected, follows_toolchain):
    monkeypatch.setattr(observe_module, "map_isolated", lambda function, items, **_: ((i, function(i)) for i in items))
    labels, samples = np.arange(24) % 2, []
    for index, label in enumerate(labels):
        path = tmp_path / f"{index}.exe"
        library = "msvcrt.dll" if (label if follows_toolchain else index < 12) else "ucrtbase.dll"
        path.write_bytes(build_pe(PeSpec(imports={library: ["malloc"]}, seed=index, timestamp=index)))
        samples.append(Sample(path, path.name, bool(label), False))
    columns = {"sha256": [hashlib.sha256(sample.path.read_bytes()).hexdigest() for sample in samples], "label": labels}
    if expected is Concept.TOOLCHAIN and not follows_toolchain:
        expected = Concept.METADATA
    results = classify_each_choice(columns | dict.fromkeys(names, labels), names, samples)
    assert results == [(expected, {expected})] * len(names)


@pytest.mark.parametrize(("stray_count", "expected"), [(1, Concept.TOOLCHAIN), (6, Concept.METADATA)])
def test_header_bytes_that_follow_the_toolchain_are_toolchain(tmp_path, monkeypatch, stray_count, expected):
    monkeypatch.setattr(observe_module, "map_isolated", lambda function, items, **_: ((i, function(i)) for i in items))
    name, labels, samples = r"ngram_b'\x11\x93\xa7\x5c\x00\x00'", np.arange(32) % 2, []
    has_bytes = (labels == 1) | (np.arange(32) < 2 * stray_count)
    for index, label in enumerate(labels):
        path = tmp_path / f"{index}.exe"
        imports = {"msvcrt.dll" if label else "ucrtbase.dll": ["malloc", f"function{index}"]}
        path.write_bytes(build_pe(PeSpec(imports=imports, seed=index, timestamp=0x5CA79311 * int(has_bytes[index]))))
        samples.append(Sample(path, path.name, bool(label), False))
    columns = {"sha256": [hashlib.sha256(sample.path.read_bytes()).hexdigest() for sample in samples], "label": labels}
    columns[name] = has_bytes
    assert classify_each_choice(columns, [name], samples) == [(expected, {expected})]
    assert classify_each_choice(columns, [name], samples, is_supplied=True)[0][0] is Concept.METADATA
