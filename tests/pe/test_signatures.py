import pytest

from dehusk.core.errors import InputError
from dehusk.evidence.located.hit_context import HitContextResolver
from dehusk.features.names import parse_feature
from dehusk.pe.image import Image
from dehusk.pe.packing import assess_packing
from dehusk.pe.signatures import SIGNATURES_VARIABLE, get_signatures_digest, load_runtimes
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec, RichEntry, Signature
from dehusk.pe.toolchain import identify_compiler, identify_container, identify_wrapper
from dehusk.rules.locations import HitRole

RICH = [RichEntry(260, 30133, 3)]
NSIS_OVERLAY = b"\0\0\0\0\xef\xbe\xad\xdeNullsoftInst"


def identify_spec(**fields):
    image = Image(build_pe(PeSpec(**fields)))
    return identify_compiler(image), identify_wrapper(image, assess_packing(image), identify_container(image))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("unknown", "none")),
        ({"rich": RICH, "signature": Signature()}, ("MSVC", "signed")),
        ({"rich": RICH, "strings": ["/rustc/0123/library/core"]}, ("Rust", "none")),
        ({"rich": RICH, "raw_resource": b"/rustc/0123", "overlay": b"/rustc/0123"}, ("MSVC", "none")),
        ({"linker": (2, 40), "packed": True}, ("MinGW", "UPX")),
        ({"packed": True, "section_names": {"UPX0": "a", "UPX1": "b", "UPX2": "c"}}, ("unknown", "unknown packer")),
        ({"packed": True, "overlay": NSIS_OVERLAY, "signature": Signature()}, ("unknown", "NSIS+UPX+signed")),
        ({"strings": ["NullsoftInst", "Inno Setup Setup Data"]}, ("unknown", "none")),
        ({"overlay": b"Rar!\x1a\x07\0"}, ("unknown", "none")),
        (
            {"overlay": bytes(9000) + b"MEI\x0c\x0b\n\x0b\x0e", "signature": Signature()},
            ("unknown", "PyInstaller+signed"),
        ),
    ],
)
def test_signatures_identify_compiler_and_wrapper(fields, expected):
    assert identify_spec(**fields) == expected


def test_installer_imports_belong_to_its_stub():
    data = build_pe(PeSpec(imports={"advapi32.dll": ["RegSetValueExW"]}, overlay=NSIS_OVERLAY))
    feature, offset = parse_feature("imp_regsetvalueexw"), data.index(b"RegSetValueExW")
    assert HitContextResolver(Image(data)).resolve_hit(feature, offset, 14).role is HitRole.CONTAINER_STUB


def test_user_file_precedes_built_in_signatures(tmp_path, monkeypatch):
    built_in_digest = get_signatures_digest()
    (tmp_path / "user.toml").write_text(
        '[[compiler]]\nname = "Nim"\nmatch = [{ strings = ["fatal.nim"], rich_header = true }]\n'
        '[[packer]]\nname = "Fork"\nmatch = [{ stubs = ["31 c0 ?? cc"] }]\n'
        '[[runtime]]\nname = "Nim"\nrequired_imports = ["A B"]\nimports = "C"\n'
    )
    monkeypatch.setenv(SIGNATURES_VARIABLE, str(tmp_path / "user.toml"))
    assert identify_spec(rich=RICH, strings=["fatal.nim"]) == ("Nim", "none")
    assert identify_spec(rich=RICH, packed=True) == ("MSVC", "Fork")
    assert load_runtimes()[0].imports == {"A", "B", "C"}
    assert get_signatures_digest() != built_in_digest


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[[linker]]", "unknown key 'linker'"),
        ("[packer]", "'packer' must be a non-empty list of tables"),
        ('[[packer]]\nname = "A"', "entry 1: the key 'match' is required"),
        ('[[packer]]\nname = "A"\nmatch = [{}]', "no condition"),
        ('[[packer]]\nname = "A"\nmatch = [{ sections = "a" }]', "'sections' must be a non-empty list"),
        ('[[packer]]\nname = "A"\nmatch = [{ strings = [""] }]', "non-empty strings"),
        ('[[packer]]\nname = "A"\nmatch = [{ stubs = ["6 (a"] }]', "not hex bytes"),
        ('[[runtime]]\nname = "A"\nrequired_imports = [" "]', "non-empty strings"),
        ("name = ", "not TOML"),
    ],
)
def test_malformed_user_file_raises_input_error(tmp_path, monkeypatch, content, message):
    (tmp_path / "user.toml").write_text(content)
    monkeypatch.setenv(SIGNATURES_VARIABLE, str(tmp_path / "user.toml"))
    with pytest.raises(InputError, match=message):
        get_signatures_digest()
