import numpy as np
import pefile
import pytest

import dehusk
from dehusk.attribution.occlusion import occlude_file
from dehusk.attribution.occlusion_plan import label_bytes, plan_occlusion
from dehusk.core.errors import InputError
from dehusk.core.taxonomy import CONCEPTS, Concept
from dehusk.kernels.entropy import compute_entropy
from dehusk.pe.image import Image
from dehusk.pe.synthetic import build_pe, demo_corpus
from dehusk.pe.synthetic.spec import PeSpec, Signature
from dehusk.rules.book import load_rules
from dehusk.rules.locations import classify_hit
from tests.pe.mutations import ReferencePE
from tests.pe.samples import LAUNCHERS, load_sample

ROUTINE = bytes.fromhex("0f31 0fa2 0f31 29c8")
SAMPLE = build_pe(
    PeSpec(
        code=bytes.fromhex("03c1 33d2") * 200 + ROUTINE,
        imports={"KERNEL32.dll": ["CreateRemoteThread", "Sleep"], "WS2_32.dll": [4], "msvcrt.dll": ["memcpy"]},
        strings=[demo_corpus.RUN_KEY, "Nothing to undo"],
        version_info={"CompanyName": "Example Vendor"},
        pdb_path=r"C:\build\example.pdb",
        signature=Signature(),
    )
)


def list_imports(data):
    libraries = getattr(ReferencePE(data=data), "DIRECTORY_ENTRY_IMPORT", ())
    return [entry.name or entry.ordinal for library in libraries for entry in library.imports]


def occlude(data, predict):
    def score_bytes(files):
        try:
            return np.array([float(predict(content)) for content in files])
        except pefile.PEFormatError as error:
            raise InputError(str(error)) from error

    plan = plan_occlusion(Image(data))
    labels = label_bytes(plan, lambda context: classify_hit(context, load_rules()).concept_shares)
    return occlude_file(data, plan, labels, score_bytes, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("predict", "expected"),
    [
        (lambda data: "Example Vendor".encode("utf-16-le") in data, Concept.TEXT),
        (lambda data: b"Nothing to undo" in data, Concept.TEXT),
        (lambda data: b"Code Signing CA" in data, Concept.CERTIFICATE),
        (lambda data: ReferencePE(data=data).OPTIONAL_HEADER.DATA_DIRECTORY[4].Size > 0, Concept.CERTIFICATE),
        (lambda data: b"CreateRemoteThread" in data, Concept.API),
        (lambda data: b"CreateRemoteThread" in list_imports(data), Concept.API),
        (lambda data: b"connect" in list_imports(data), Concept.API),
        (lambda data: b"memcpy" in list_imports(data), Concept.TOOLCHAIN),
        (lambda data: b"CurrentVersion\\Run" in data, Concept.INDICATOR),
        (lambda data: b"example.pdb" in data, Concept.TOOLCHAIN),
        (lambda data: ReferencePE(data=data).FILE_HEADER.TimeDateStamp == 1_600_000_000, Concept.METADATA),
        (lambda data: ROUTINE in data, Concept.UNKNOWN),
    ],
)
def test_path_credits_concept_that_model_reads(predict, expected):
    credits, remainders = occlude(SAMPLE, predict).compute_credits(0.5)
    assert credits.tolist() == [[int(concept is expected) for concept in CONCEPTS]] * 2
    assert remainders.tolist() == [0, 0]


@pytest.mark.parametrize("name", [*LAUNCHERS, "packed32"])
def test_path_keeps_file_parseable(name):
    data = load_sample(name)
    occlusion = occlude(data, lambda version: len(list_imports(version)))
    assert (occlusion.path_scores == occlusion.original_score).all()
    assert np.isnan(
        next(scores for key, scores in occlusion.structure_scores.items() if key.label == "PE headers")
    ).all()


def test_path_does_not_credit_code_for_its_byte_statistics():
    text = Image(SAMPLE).entry_section
    occlusion = occlude(SAMPLE, lambda data: data.count(0xD2, text.offset, text.offset + text.size) > 100)
    credits, remainders = occlusion.compute_credits(0.5)
    assert (credits.any(), remainders.tolist()) == (False, [1, 1])


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo_corpus, "FILES_PER_CLASS", 30)
        return demo_corpus.write_demo_corpus(tmp_path_factory.mktemp("corpus"))


def audit_byte_model(manifest, predict):
    """Audit `predict` on a copy of `manifest` that its own predictions label."""
    paths = [line.split(",")[0] for line in manifest.read_text().splitlines()[1:]]
    rows = [f"{path},{int(predict((manifest.parent / path).read_bytes()))}" for path in paths]
    labelled = manifest.with_name("labelled.csv")
    labelled.write_text("\n".join(["path,label", *rows]))
    options = {"model_input": "bytes", "features": "ember3", "runs": 1, "inner": 2, "outer": 1, "workers": 1}
    return dehusk.audit(labelled, model=lambda files: [float(predict(data)) for data in files], **options)


def test_audit_attributes_absent_signature_to_certificate(manifest):
    result = audit_byte_model(manifest, lambda data: b"Signing CA" not in data)
    summary = result.summary
    assert "Predictions changed by overwriting a structure" in result._repr_html_()
    assert len(result.tables()["structures"]) == len(summary.structures)
    assert (summary.conclusion, summary.leading_concept) == ("artifact", Concept.CERTIFICATE)
    assert (summary.decisions.method, summary.decisions.concepts[Concept.CERTIFICATE].value) == ("occlusion", 1)
    name, structure = next(iter(summary.structures.items()))
    assert (name, structure.changed.value, structure.flagged) == ("certificate", 1, 0)
    assert structure.to_malicious == {"zeros": structure.files, "random": structure.files}


def test_audit_ignores_parse_failures_of_import_model(manifest):
    def predict(data):
        try:
            return b"GetFileSize" in list_imports(data)
        except pefile.PEFormatError:
            return True

    summary = audit_byte_model(manifest, predict).summary
    assert (summary.conclusion, summary.decisions.concepts[Concept.API].value) == ("behaviour", 1)
    assert summary.structures["PE headers"].is_parsed
    assert summary.structures["PE headers"].changed.value > 0.5


def test_audit_attributes_entropy_model_to_artifacts(manifest):
    summary = audit_byte_model(manifest, lambda data: compute_entropy(data) > 6).summary
    assert summary.conclusion == "artifact"
