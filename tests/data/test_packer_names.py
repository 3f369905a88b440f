import pandas as pd
import pytest

import dehusk
from dehusk.data.packer_names import classify_packer_name

EXPECTED = {
    1: "UPX|UPXv20MarkusLaszloReiser|['ASPack 2.12']|themida-v2|MEW 11 SE|Microsoft Visual C++, UPX|custom crypter|"
    "PE-Compact|tElock09910privatetE|Armadillo 4.40|.NET Reactor",
    0: "Not detected|[]|Microsoft Visual C++ 8|NoPacker|no packer found|Nothing found *|MinGWGCC3x|Go|UPX (unpacked)|"
    "NETexecutableMicrosoft|Borland Delphi 7",
    -1: "not scanned|Not a valid PE file|not UPX|Armadillo v1.71|Armadillov1xxv2xx|"
    "InstallShield2000|Mewtwo|Google|error",
}


@pytest.mark.parametrize("expected", EXPECTED)
def test_classify_packer_name_requires_named_packer(expected):
    values = EXPECTED[expected].split("|")
    assert {value: classify_packer_name(value) for value in values} == dict.fromkeys(values, expected)


def test_load_notes_rows_with_unrecognised_packer_text():
    dataset = dehusk.load(pd.DataFrame({"x": range(5), "packer": ["UPX", "MSVC", "inhouse", "inhouse", None]}))
    assert dataset.attributes["packed"].values.tolist() == [1, 0, -1, -1, -1]
    assert dataset.notes[0].startswith("In 2 rows, 'packer' names neither")
