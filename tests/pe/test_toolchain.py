import pytest

from dehusk.pe.image import Image
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec, RichEntry
from dehusk.pe.toolchain import identify_toolchain


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (PeSpec(), {"x86"}),
        (
            PeSpec(is_64=True, rich=[RichEntry(170, 40219, 3)], linker=(10, 0)),
            {"x64", "Rich header", "Visual Studio 2010"},
        ),
        (PeSpec(linker=(2, 41)), {"x86", "GNU linker"}),
        (PeSpec(linker=(2, 25), section_names={".text": "CODE"}), {"x86", "Borland or Delphi"}),
        (PeSpec(imports={"MSVBVM60.DLL": [100]}), {"x86", "Visual Basic runtime"}),
        (PeSpec(data=b"runtime.goexit"), {"x86", "Go"}),
    ],
)
def test_identify_toolchain_returns_expected_labels(spec, expected):
    assert identify_toolchain(Image(build_pe(spec))) == expected
