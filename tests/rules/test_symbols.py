import pytest

from dehusk.core.taxonomy import Concept
from dehusk.features.ember.hashing import BlockKind
from dehusk.rules.book import load_rules
from dehusk.rules.hashed_tokens import classify_token
from dehusk.rules.symbols import demangle_name


@pytest.mark.parametrize(
    ("symbol", "expected"),
    [
        ("?start@QProcess@@QEAAXAEBVQString@@@Z", "qprocess::start"),
        ("??1QString@@QEAA@XZ", "qstring::"),
        ("??_7QObject@@6B@", "qobject::"),
        ("??6@YAAEAVQDataStream@@AEAV0@AEBVQFile@@@Z", "operator"),
        ("?remove@detail@filesystem@boost@@YA_NXZ", "boost::filesystem::detail::remove"),
        ("?size@?$QList@VQProcess@@@@QEBA_JXZ", "qlist::size"),
        ("_ZNK5QFile6existsEv", "qfile::exists"),
        ("_ZN8QProcessC1EP7QObject", "qprocess::"),
        ("_ZTV7QObject", "qobject::"),
        ("_Z9wxExecuteRK8wxString", "wxexecute"),
        ("_ZN999", "::"),
        ("CreateFileW", "createfilew"),
    ],
)
def test_demangled_name_omits_parameter_types(symbol, expected):
    assert demangle_name(symbol.lower()) == expected


@pytest.mark.parametrize(
    ("token", "concept", "bears_on_security"),
    [
        ("qt6core.dll:?startDetached@QProcess@@QEAA_NPEA_J@Z", Concept.API, True),
        ("qt5network.dll:_ZN21QNetworkAccessManager3getERK15QNetworkRequest", Concept.API, True),
        ("qt6core.dll:?remove@QFile@@QEAA_NXZ", Concept.API, False),
        ("qt6core.dll:?toUtf8@QString@@QEGBA?AVQByteArray@@XZ", Concept.TOOLCHAIN, None),
        ("qt6core.dll:?value@QEasingCurve@@QEBANN@Z", Concept.UNKNOWN, None),
        ("libglib-2.0-0.dll:g_spawn_async", Concept.API, True),
        ("libopenblas.dll:dgemm_", Concept.TOOLCHAIN, None),
        ("msvbvm60.dll:rtcShell", Concept.API, True),
    ],
)
def test_library_function_has_the_concept_of_its_action(token, concept, bears_on_security):
    classification = classify_token(BlockKind.FUNCTIONS, token, load_rules())
    assert (classification.concept, classification.bears_on_security) == (concept, bears_on_security)
