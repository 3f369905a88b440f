"""An import is toolchain in the rows that have a runtime's whole import set, and the program's call in the others."""

import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.core.taxonomy import CONCEPTS, Concept
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.import_shares import ImportShares
from dehusk.evidence.overrides import Overrides
from dehusk.features.ember.columns import get_hash_blocks, list_column_names
from dehusk.features.ember.hashing import BlockKind
from dehusk.features.ember.vectors import vectorise_records
from dehusk.rules.book import load_rules
from tests.features.ember.records import encode_jsonl, make_record

INJECTION = ["GetThreadContext", "ResumeThread", "SetThreadContext", "SuspendThread"]
WINPTHREADS = [
    *INJECTION,
    "GetHandleInformation",
    "GetProcessAffinityMask",
    "GetThreadPriority",
    "SetProcessAffinityMask",
]
ROW_COUNT = 120
KINDS = np.arange(ROW_COUNT) % 3  # 0 has neither set, 1 links winpthreads, 2 calls the injection functions itself
RUNTIME_ROW, PROGRAM_ROW = 1, 2


def make_named_table(functions=WINPTHREADS):
    columns = {f"imp_{name.lower()}": (KINDS == 1) | ((KINDS == 2) & (name in INJECTION)) for name in functions}
    return pd.DataFrame(columns | {"generic_fileSize": np.arange(ROW_COUNT), "label": KINDS > 0, "packed": False})


def make_records(version):
    imports = [{"KERNEL32.dll": ["Beep", *[[], WINPTHREADS, INJECTION][kind]]} for kind in KINDS[:30]]
    return [
        make_record(version=version, number=index, imports=entry, label=index % 2)
        for index, entry in enumerate(imports)
    ]


def find_bucket_column(token, version):
    library, function = token.split(":")
    names, (vector,) = (
        list_column_names(version),
        vectorise_records([make_record(version=version, imports={library: [function]})], version),
    )
    return next(names[index] for index in np.flatnonzero(vector) if "import_functions" in names[index])


def compute_row_shares(data, name, rows):
    dataset = dehusk.load(data)
    source = ImportShares(ColumnClassifier(dataset, dataset.inputs, load_rules(), Overrides.read_file(None)))
    shares = source(dataset.table.column_index[name], np.array(rows))
    return [{CONCEPTS[index]: pytest.approx(line[index]) for index in np.flatnonzero(line)} for line in shares]


def test_import_is_toolchain_only_beside_whole_runtime_set():
    shares = compute_row_shares(make_named_table(), "imp_setthreadcontext", [RUNTIME_ROW, PROGRAM_ROW])
    assert shares == [{Concept.TOOLCHAIN: 1}, {}]


def test_table_with_half_of_runtime_set_shows_no_runtime():
    assert compute_row_shares(make_named_table(INJECTION), "imp_setthreadcontext", [RUNTIME_ROW]) == [{}]


@pytest.mark.parametrize(
    ("prevalence", "expected"),
    [(1, {Concept.TOOLCHAIN: 1}), (0.6, {Concept.TOOLCHAIN: 0.6, Concept.UNKNOWN: 0.4}), (0.3, {})],
)
def test_optional_import_follows_its_prevalence_beside_runtime(prevalence, expected):
    table = make_named_table().assign(imp_openprocess=(KINDS == 1) & (np.arange(ROW_COUNT) < prevalence * ROW_COUNT))
    assert compute_row_shares(table, "imp_openprocess", [RUNTIME_ROW]) == [expected]


@pytest.mark.parametrize("version", [2, 3])
def test_vectors_without_names_show_runtime(version):
    table = pd.DataFrame(vectorise_records(make_records(version), version), columns=list_column_names(version))
    name = find_bucket_column("kernel32.dll:SetThreadContext", version)
    assert compute_row_shares(table, name, [RUNTIME_ROW, PROGRAM_ROW]) == [{Concept.TOOLCHAIN: 1}, {}]


def test_bucket_tokens_separate_runtime_from_program(tmp_path):
    (path := tmp_path / "records.jsonl").write_bytes(encode_jsonl(make_records(3)))
    name = find_bucket_column("kernel32.dll:SetThreadContext", 3)
    assert compute_row_shares(path, name, [RUNTIME_ROW, PROGRAM_ROW]) == [{Concept.TOOLCHAIN: 1}, {Concept.API: 1}]


def test_bucket_takes_concept_of_token_whose_library_row_imports(tmp_path):
    name, colliding = "ember3_import_functions_bucket_867", [f"f{index}" for index in range(3000)]
    block = get_hash_blocks(3)[BlockKind.FUNCTIONS]
    function = colliding[block.hash_tokens([f"other.dll:{function}" for function in colliding])[0].tolist().index(867)]
    imports = [{"USER32.dll": ["GetDC"]}, {"other.dll": [function]}, {"other.dll": [function]}, {}] * 5
    records = [make_record(number=index, imports=entry, label=index // 4 % 2) for index, entry in enumerate(imports)]
    (path := tmp_path / "records.jsonl").write_bytes(encode_jsonl(records))
    assert compute_row_shares(path, name, [0, 1]) == [{Concept.API: 1}, {Concept.UNKNOWN: 1}]


@pytest.mark.parametrize(("flagged_kind", "concept"), [(1, "toolchain"), (2, "api")])
def test_audit_attributes_import_by_row(flagged_kind, concept):
    table = make_named_table()[np.isin(KINDS, (0, flagged_kind))].assign(imp_beep=False)
    index = list(table.columns).index("imp_setthreadcontext")
    result = dehusk.audit(table, model=lambda values: np.asarray(values, float)[:, index], runs=1, ablations=0)
    assert (result.summary.leading_concept, result.findings[0].concept) == (concept, concept)
