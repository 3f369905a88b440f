from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier

import dehusk
from dehusk.core.errors import InputError
from dehusk.core.taxonomy import Concept
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec, Signature
from dehusk.report.why import print_attribution
from dehusk.runtime import isolation

IMPORT, SIGNATURE = "imp_createremotethread", r"ngram_b'\x01\x05\x05\x07\x03\x08'"
INJECTOR = PeSpec(imports={"kernel32.dll": ["CreateRemoteThread"]})
SPECS = {
    "injector": INJECTOR,
    "packed": replace(INJECTOR, packed=True),
    "signed": PeSpec(imports={"kernel32.dll": ["CreateFileA"]}, signature=Signature()),
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("why")
    for name, spec in SPECS.items():
        (directory / name).write_bytes(build_pe(spec))
    return {name: directory / name for name in SPECS}


def score_rows(rows):
    return 0.3 + 0.4 * rows[IMPORT] - 0.2 * rows[SIGNATURE]


def test_why_contrasts_function_with_reference_in_one_worker(paths, capsys, monkeypatch):
    started, start_process = [], isolation._start_process
    monkeypatch.setattr(isolation, "_start_process", lambda: started.append(1) or start_process())
    result = dehusk.why(paths["injector"], score_rows, reference=paths["signed"], vocabulary=[IMPORT, SIGNATURE])
    assert result.concepts == pytest.approx({Concept.API: 0.4, Concept.CERTIFICATE: 0.2})
    assert (result.base, result.score, result.reference.flagged) == (pytest.approx(0.1), pytest.approx(0.7), False)
    assert [(item.value, item.reference_value, item.excerpt.file) for item in result.features] == [
        (1, 0, "injector"),
        (0, 1, "signed"),
    ]
    assert len(started) == 1
    print_attribution(result)
    printed = capsys.readouterr().out
    assert "+0.200  no signature (artifact)" in printed and "of the reference" in printed


def test_why_attributes_import_hidden_by_packing_to_packing(paths):
    result = dehusk.why(paths["packed"], score_rows, reference=paths["injector"], vocabulary=[IMPORT, SIGNATURE])
    assert result.concepts == pytest.approx({Concept.PACKING: -0.4})


def test_why_generates_reference_for_forest(paths):
    rows = pd.DataFrame({IMPORT: np.arange(40) % 2, SIGNATURE: 0})
    result = dehusk.why(paths["injector"], RandomForestClassifier(5, random_state=0).fit(rows, rows[IMPORT]))
    assert (result.method, result.output, result.reference.file) == ("exact", "score", "a generated empty program")
    assert (result.base, result.concepts) == (0, pytest.approx({Concept.API: 1}))


def test_why_prints_shared_sentence_once(paths, capsys):
    columns = ["header_SizeOfImage", "header_SizeOfCode", "header_AddressOfEntryPoint"]
    result = dehusk.why(
        paths["packed"], lambda rows: rows[columns].sum(axis=1), reference=paths["signed"], vocabulary=columns
    )
    print_attribution(result)
    assert sum("describes the file's form" in item.finding.reason for item in result.features) >= 2
    assert capsys.readouterr().out.count("describes the file's form") == 1


@pytest.mark.parametrize("reference", [None, "signed"])
def test_why_occludes_file_for_byte_model(paths, reference):
    def score_files(files):
        return [0.9 if b"CreateRemoteThread" in data else 0.1 for data in files]

    result = dehusk.why(paths["injector"], score_files, model_input="bytes", reference=paths.get(reference))
    assert (result.base, result.concepts) == (pytest.approx(0.1), pytest.approx({Concept.API: 0.8}))
    assert [(effect.structure, effect.score) for effect in result.structures] == [("import table", pytest.approx(0.1))]


def test_why_rejects_malformed_reference(paths, tmp_path):
    (tmp_path / "truncated").write_bytes(b"MZ")
    with pytest.raises(InputError, match="truncated cannot be read"):
        dehusk.why(paths["injector"], score_rows, reference=tmp_path / "truncated", vocabulary=[IMPORT, SIGNATURE])
