import hashlib
import random
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from dehusk.core.condition import SplitCondition
from dehusk.core.errors import InputError
from dehusk.core.sample import Sample
from dehusk.core.taxonomy import Concept, Grade
from dehusk.data.loading import load
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.findings import CandidateFeature, build_findings
from dehusk.evidence.located import observe as observe_module
from dehusk.evidence.located import search
from dehusk.evidence.located.observe import observe
from dehusk.evidence.located.table_values import TableValues
from dehusk.evidence.overrides import Overrides
from dehusk.features.names import parse_feature
from dehusk.pe.image import Image
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec, RichEntry, Signature
from dehusk.rules.book import load_rules
from dehusk.schema.observations import Observation

QQSV, TIME_STAMPING = "string_b'QQSV'", r"ngram_b'\x01\x05\x05\x07\x03\x08'"
FRAGMENT, DISTINCTIVE_OPCODES, COMMON_OPCODES = (
    r"ngram_b'\x00a\x00c\x00t'",
    "opcode_rdtsc_cpuid_xor",
    "opcode_add_cmp_imul",
)
HISTOGRAM_CELL = "ember_histogram_90"
RUN_KEY = "Software\\Microsoft\\Windows\\CurrentVersion\\Run"
BODY = bytes.fromhex("8b4508 03450c 3b4510 0fafc1")
BENIGN = PeSpec(
    code=bytes.fromhex("558bec 51515356") + BODY,
    rich=[RichEntry(259, 30133, 4)],
    signature=Signature(),
    version_info={"FileDescription": "Transaction viewer"},
    imports={"user32.dll": ["EnableWindow"]},
)
MALICIOUS = PeSpec(
    code=BODY + bytes.fromhex("0f31 0fa2 31d8") + BODY,
    strings=[RUN_KEY],
    imports={"kernel32.dll": ["CreateRemoteThread"]},
)


def write_samples(directory, specs, malicious=None, prefix=""):
    samples = []
    for index, spec in enumerate(specs):
        path = directory / f"{prefix}{index}.exe"
        path.write_bytes(build_pe(replace(spec, seed=index, timestamp=index)))
        samples.append(Sample(path, path.name, malicious, spec.packed))
    return samples


def observe_names(names, samples, table=None, **options):
    return observe([*map(parse_feature, names)], samples, rules=load_rules(), table=table, **options)


def create_table(samples, values, algorithm="sha256"):
    ids = [hashlib.new(algorithm, sample.path.read_bytes()).hexdigest() for sample in samples]
    return TableValues(
        ids, [sample.category for sample in samples], {name: np.array(column) for name, column in values.items()}
    )


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("synthetic")
    malicious = [MALICIOUS] * 6 + [replace(MALICIOUS, packed=True)] * 6
    return write_samples(directory, [BENIGN] * 12, False, "b") + write_samples(directory, malicious, True, "m")


@pytest.fixture(scope="module")
def observed(corpus, tmp_path_factory):
    """The only search that runs in worker processes."""
    malformed = tmp_path_factory.mktemp("malformed") / "notes.exe"
    malformed.write_text("not a program")
    names = [
        QQSV,
        TIME_STAMPING,
        FRAGMENT,
        DISTINCTIVE_OPCODES,
        COMMON_OPCODES,
        r"ngram_b'on\\Run'",
        "ngram_b'absent'",
        "similarity",
    ]
    names += ["imp_enablewindow", "imp_createremotethread", "imp_virtualprotect", "generic_fileSize"]
    return observe_names(names, [*corpus, Sample(malformed, "notes.exe")])


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(
        observe_module, "map_isolated", lambda function, items, workers: ((item, function(item)) for item in items)
    )


def test_observe_assigns_concepts_by_location(observed):
    assert {name: classification.concept for name, classification in observed.judgements.items()} == {
        QQSV: Concept.TOOLCHAIN,
        TIME_STAMPING: Concept.CERTIFICATE,
        FRAGMENT: Concept.TEXT,
        DISTINCTIVE_OPCODES: Concept.CODE,
        COMMON_OPCODES: Concept.UNKNOWN,
        r"ngram_b'on\\Run'": Concept.INDICATOR,
        "imp_enablewindow": Concept.API,
        "imp_createremotethread": Concept.API,
        "imp_virtualprotect": Concept.PACKING,
    }
    assert {classification.grade for classification in observed.judgements.values()} == {Grade.OBSERVED}
    security = [observed.judgements[f"imp_{name}"].bears_on_security for name in ("enablewindow", "createremotethread")]
    assert security == [False, True]


def test_prologue_observation_includes_disassembly_and_toolchain(observed):
    observation = observed.observations[QQSV]
    assert (observation.regions, observation.sections) == ({"code": 1}, {".text": 1})
    assert (observation.searched, observation.with_hits) == ({"UB": 12, "UM": 6, "PM": 6}, {"UB": 12, "UM": 0, "PM": 0})
    assert ("Rich header", 1, 0) in [(share.mark, share.with_hit, share.without_hit) for share in observation.marks]
    excerpt = observation.excerpts[0]
    assert excerpt.text[slice(*excerpt.hit_range)] == "QQSV"
    reason = observed.judgements[QQSV].reason
    assert "push ecx; push ecx; push ebx; push esi" in reason and "Rich header" in reason
    assert Observation.model_validate_json(observation.model_dump_json()) == observation


def test_excerpts_decode_certificate_fields_strings_and_calls(observed):
    assert observed.observations[TIME_STAMPING].excerpts[0].certificate.oid_name == "time-stamping key purpose"
    assert observed.observations[FRAGMENT].strings == {"Transaction viewer": 12}
    call = [line.text for line in observed.observations["imp_enablewindow"].excerpts[0].disassembly if line.in_hit]
    assert call[0].startswith("call dword ptr")


def test_observe_reports_no_verdict_reasons_and_skipped_files(observed):
    assert "none of the 24 files" in observed.observations["ngram_b'absent'"].withheld
    assert observed.observations["generic_fileSize"].withheld
    assert "similarity" not in observed.observations
    assert [(skipped.file, skipped.reason[:13]) for skipped in observed.coverage.skipped] == [
        ("notes.exe", "not a PE file")
    ]


@pytest.mark.usefixtures("in_process")
class TestInProcess:
    def test_observe_ignores_sample_order_and_reads_files_once(self, corpus, observed, monkeypatch):
        reads, read_file = [], search.read_file
        monkeypatch.setattr(search, "read_file", lambda path: reads.append(path) or read_file(path))
        repeated = observe_names(observed.observations, random.Random(0).sample(corpus, len(corpus)))
        assert (repeated.observations, repeated.judgements) == (observed.observations, observed.judgements)
        assert sorted(reads) == sorted(sample.path for sample in corpus)

    def test_location_overrides_name_classification(self, tmp_path):
        samples = write_samples(tmp_path, [PeSpec(manifest="<a>\x01\x05\x05\x07\x03\x08</a>", strings=["QQSV"])] * 2)
        assert [
            classification.concept
            for classification in observe_names([TIME_STAMPING, QQSV], samples).judgements.values()
        ] == [Concept.TEXT] * 2

    def test_observe_weights_files_equally(self, tmp_path):
        specs = [PeSpec(manifest="<Zebras/>" * 500), PeSpec(signature=Signature(subject="Zebras"))]
        classification = observe_names(["ngram_b'Zebras'"], write_samples(tmp_path, specs)).judgements[
            "ngram_b'Zebras'"
        ]
        assert classification.concept_shares == pytest.approx({Concept.TEXT: 0.5, Concept.CERTIFICATE: 0.5})
        assert classification.concept is Concept.UNKNOWN

    def test_compressed_data_hit_gives_no_verdict(self, corpus):
        data = corpus[-1].path.read_bytes()
        name = f"ngram_{data[Image(data).entry_section.offset + 999 :][:6]!r}"
        observed = observe_names([name], corpus)
        assert observed.observations[name].regions == {"compressed data": 1}
        assert not observed.judgements

    def test_repeated_or_rare_code_classifies_as_unknown(self, corpus, tmp_path):
        repeating_samples = write_samples(tmp_path, [replace(MALICIOUS, code=MALICIOUS.code * 10)] * 6, True)
        assert (
            "recurs"
            in observe_names([DISTINCTIVE_OPCODES], corpus[:12] + repeating_samples)
            .judgements[DISTINCTIVE_OPCODES]
            .reason
        )
        assert (
            observe_names([DISTINCTIVE_OPCODES], corpus[:14]).judgements[DISTINCTIVE_OPCODES].concept is Concept.UNKNOWN
        )

    def test_code_common_to_both_classes_classifies_as_unknown(self, tmp_path):
        specs = [MALICIOUS] * 3 + [BENIGN] * 9
        samples = write_samples(tmp_path, specs, False, "b") + write_samples(tmp_path, specs, True, "m")
        classification = observe_names([DISTINCTIVE_OPCODES], samples).judgements[DISTINCTIVE_OPCODES]
        assert (classification.concept, classification.reason.count("25%")) == (Concept.UNKNOWN, 2)

    def test_fragment_of_many_imports_classifies_as_text(self, tmp_path):
        functions = "CreateFileA CreateMutexA CreateThread CreateEventA CreatePipe CreateProcessA CreateServiceA"
        samples = write_samples(tmp_path, [PeSpec(imports={"kernel32.dll": functions.split()})])
        judgements = observe_names(["ngram_b'Create'", "ngram_b'teMute'"], samples).judgements
        assert [classification.concept for classification in judgements.values()] == [Concept.TEXT, Concept.API]

    @pytest.mark.parametrize("algorithm", ["sha256", "sha1", "md5"])
    def test_observe_matches_rows_by_digest(self, corpus, algorithm):
        sizes = np.float32([sample.path.stat().st_size for sample in corpus])
        table = create_table(corpus[1:], {QQSV: [1] * 11 + [0] * 12, "generic_fileSize": sizes[1:]}, algorithm)
        observed = observe_names(
            [QQSV, "generic_fileSize"], [Sample(sample.path, sample.name) for sample in corpus * 2], table
        )
        assert {observation.reproduction.status for observation in observed.observations.values()} == {"reproduced"}
        assert observed.observations[QQSV].with_hits == {"UB": 11, "UM": 0, "PM": 0}
        assert observed.observations[QQSV].excerpts[0].category == "UB"
        assert observed.coverage.rows_with_file == observed.coverage.rows == {"UB": 11, "UM": 6, "PM": 6}
        assert observed.coverage.files_without_row == 2
        assert QQSV in observed.judgements

    def test_contradicted_table_gives_no_verdict(self, corpus):
        observed = observe_names([QQSV], corpus, create_table(corpus, {QQSV: [1] * 8 + [0] * 16}))
        assert observed.observations[QQSV].reproduction.status == "contradicted"
        assert "4 of the 12 rows" in observed.observations[QQSV].withheld
        assert not observed.judgements

    @pytest.mark.parametrize(
        ("sample_slice", "expected_reason"),
        [
            (slice(0, 12), "0 of the table's 12 malicious"),
            (slice(0), "No file"),
            (slice(5, 24), "Only 1 of the 6 rows"),
        ],
    )
    def test_low_file_coverage_gives_no_verdict(self, corpus, tmp_path, sample_slice, expected_reason):
        samples = write_samples(tmp_path, [BENIGN] * 6 + [PeSpec()] * 6, False) + corpus[12:]
        observed = observe_names([QQSV], samples[sample_slice], create_table(samples, {QQSV: [1] * 6 + [0] * 18}))
        assert expected_reason in observed.observations[QQSV].withheld
        assert not observed.judgements

    def test_coverage_counts_contradicted_packing_labels(self, corpus):
        coverage = observe_names([QQSV], [replace(sample, packed=False) for sample in corpus]).coverage
        assert (coverage.packing_labels_checked, coverage.packing_labels_contradicted) == (24, 6)


def test_table_values_reject_unequal_column_lengths():
    with pytest.raises(InputError, match="1 values for a"):
        TableValues(["x", "y"], ["B", "M"], {"a": np.zeros(1)})


@pytest.mark.usefixtures("in_process")
def test_table_values_copy_ids_categories_and_text_columns(corpus):
    columns = {
        "sha256": create_table(corpus, {}).ids,
        "label": [int(sample.malicious) for sample in corpus],
        "packed": [int(sample.packed) for sample in corpus],
        QQSV: [not sample.malicious for sample in corpus],
        "pesection_1_name": [None, *("UPX0" if sample.packed else ".text" for sample in corpus[1:])],
    }
    names = [QQSV, "pesection_1_name", TIME_STAMPING]
    observed = observe_names(names, corpus, TableValues.from_dataset(load(pd.DataFrame(columns)), names))
    assert observed.coverage.rows_with_file == {"UB": 12, "UM": 6, "PM": 6}
    checks = [
        (observation.reproduction.status, observation.reproduction.agreeing)
        for observation in observed.observations.values()
    ]
    assert checks == [("reproduced", 24), ("reproduced", 23), ("no table", 0)]


def test_table_values_match_upper_case_digests():
    table = TableValues(["AB" * 32, "A.exe"], ["B", "M"], {})
    assert [table.find_rows([key]) for key in ("ab" * 32, "A.exe", "a.exe")] == [[0], [1], []]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("name", "file_statistics"),
    [
        ("ngram_b'Zebras'", "Found in 1 of 1 files. With each file"),
        (HISTOGRAM_CELL, "It is above zero in 1 of 1 files."),
    ],
)
def test_single_file_reason_omits_file_statistics(tmp_path, name, file_statistics):
    samples = write_samples(tmp_path, [PeSpec(manifest="<Zebras/>", signature=Signature(subject="Zebras"))])
    default, single = (observe_names([name], samples, single_file=flag).judgements[name] for flag in (False, True))
    assert default.reason.startswith(file_statistics)
    assert "1 of 1" not in single.reason and "each file" not in single.reason
    assert single.concept_shares == default.concept_shares


def test_build_findings_passes_worker_count_to_file_search(corpus, monkeypatch):
    worker_counts = []

    def map_in_process(function, items, workers):
        worker_counts.append(workers)
        return ((item, function(item)) for item in items)

    monkeypatch.setattr(observe_module, "map_isolated", map_in_process)
    labels = [int(sample.malicious) for sample in corpus]
    columns = {"sha256": create_table(corpus, {}).ids, "label": labels, QQSV: [not label for label in labels]}
    dataset = load(pd.DataFrame(columns))
    column = dataset.table.column_index[QQSV]
    classifier = ColumnClassifier(dataset, np.array([column]), load_rules(), Overrides())
    evidence = build_findings([CandidateFeature(SplitCondition(column))], classifier, corpus, workers=3)
    assert (worker_counts, evidence.findings[0].grade) == ([3, 3], Grade.OBSERVED)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rescaled_import_bucket_agrees_by_sign(corpus, dtype):
    feature = parse_feature("ember3_import_libraries_bucket_117")  # kernel32.dll
    has_library = [b"kernel32.dll" in sample.path.read_bytes().lower() for sample in corpus]
    assert any(has_library)
    values = {feature.name: np.array(has_library, dtype) / 4}
    table = TableValues([sample.name for sample in corpus], [sample.category for sample in corpus], values)
    reproduction = observe([feature], corpus, rules=load_rules(), table=table).observations[feature.name].reproduction
    assert (reproduction.compared, reproduction.agreeing) == (len(corpus), len(corpus))
