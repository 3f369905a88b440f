import pytest

from dehusk.attribution.structure_edits import STRUCTURE_EDITORS, apply_splices, find_structure_edits
from dehusk.pe.image import Image
from dehusk.pe.synthetic.spec import Signature
from tests.pe.samples import build_sample

COMPLETE_SAMPLE = build_sample(signature=Signature(), overlay=b"installer's payload" * 8)


def read_code(data):
    image = Image(data)
    return image.pe.sections[0].get_data()


@pytest.mark.parametrize("structure", STRUCTURE_EDITORS)
def test_edit_removes_only_its_structure(structure):
    edited = apply_splices(COMPLETE_SAMPLE, find_structure_edits(Image(COMPLETE_SAMPLE))[structure])
    assert find_structure_edits(Image(edited)).keys() == STRUCTURE_EDITORS.keys() - {structure}
    assert read_code(edited) == read_code(COMPLETE_SAMPLE)
    assert Image(edited).is_signed == (structure != "signature")
    assert (b"installer's payload" in edited) == (structure != "other overlay")
    assert ("CompanyName".encode("utf-16-le") in edited) == (structure != "version resource")


def test_file_without_structures_has_no_edits():
    assert find_structure_edits(Image(build_sample(rich=(), version_info={}, timestamp=0))) == {}


def test_edit_ignores_signature_of_appended_program():
    edits = find_structure_edits(Image(build_sample(overlay=build_sample(signature=Signature()))))
    assert ("signature" in edits, "other overlay" in edits) == (False, True)
