import pytest

from dehusk.core.taxonomy import Concept
from dehusk.pe.regions.spans import Region, RegionLabel
from dehusk.rules.book import load_rules
from dehusk.rules.locations import HitContext, HitRole, classify_hit

RUN_KEY = "Software\\Microsoft\\Windows\\CurrentVersion\\Run"
DATA, IMPORTS = RegionLabel(Region.DATA), RegionLabel(Region.IMPORTS)


@pytest.mark.parametrize(
    ("context", "concept"),
    [
        (HitContext(DATA, HitRole.READABLE_STRING, RUN_KEY), Concept.INDICATOR),
        (HitContext(RegionLabel(Region.RESOURCE, "version"), HitRole.READABLE_STRING, RUN_KEY), Concept.TEXT),
        (HitContext(RegionLabel(Region.CERTIFICATE), HitRole.READABLE_STRING, RUN_KEY), Concept.CERTIFICATE),
        (HitContext(DATA, HitRole.READABLE_STRING, "DigiCert Assured ID Root CA"), Concept.TEXT),
        (HitContext(DATA, HitRole.UNREADABLE_STRING, "QQSV"), Concept.TEXT),
        (HitContext(DATA, HitRole.UNREADABLE_STRING, "GCC: (GNU) 12.2.0"), Concept.TOOLCHAIN),
        (HitContext(DATA), Concept.UNKNOWN),
        (HitContext(RegionLabel(Region.RESOURCE, "icon")), Concept.LAYOUT),
        (HitContext(RegionLabel(Region.RESOURCE, "version"), HitRole.DATA_AS_CODE), Concept.LAYOUT),
        (HitContext(RegionLabel(Region.CODE), HitRole.POSSIBLE_RUNTIME_CODE), Concept.UNKNOWN),
        (HitContext(IMPORTS, HitRole.PROGRAM_IMPORT, "IsDebuggerPresent", "KERNEL32.dll"), Concept.API),
        (HitContext(IMPORTS, HitRole.POSSIBLE_RUNTIME_IMPORT, "IsDebuggerPresent", "KERNEL32.dll"), Concept.TOOLCHAIN),
        (HitContext(IMPORTS, HitRole.STARTUP_IMPORT, "WriteFile", "KERNEL32.dll"), Concept.TOOLCHAIN),
        (HitContext(IMPORTS, HitRole.PROGRAM_IMPORT, "__vbaStrCat", "MSVBVM60.DLL"), Concept.TOOLCHAIN),
        (HitContext(IMPORTS, HitRole.PROGRAM_IMPORT, "?start@QProcess@@QEAAXXZ", "Qt6Core.dll"), Concept.API),
        (HitContext(IMPORTS, HitRole.PROGRAM_IMPORT, "??1QString@@QEAA@XZ", "Qt6Core.dll"), Concept.TOOLCHAIN),
        (HitContext(IMPORTS, HitRole.PROGRAM_IMPORT, "?mix@QEasing@@QEAAXXZ", "Qt6Core.dll"), Concept.UNKNOWN),
        (HitContext(IMPORTS, HitRole.PROGRAM_IMPORT, "dgemm_", "libopenblas.dll"), Concept.TOOLCHAIN),
        (HitContext(IMPORTS, HitRole.UNCALLED_IMPORT, "CreateRemoteThread", "KERNEL32.dll"), Concept.UNKNOWN),
        (HitContext(IMPORTS, HitRole.STUB_IMPORT, "WriteFile", "KERNEL32.dll"), Concept.PACKING),
    ],
)
def test_hit_location_takes_precedence_over_name(context, concept):
    shares = classify_hit(context, load_rules()).concept_shares
    assert shares[concept] > 0.5
    assert sum(shares.values()) == pytest.approx(1)


def test_only_free_form_regions_classify_as_unknown():
    unknown_regions = {
        region
        for region in Region
        if Concept.UNKNOWN in classify_hit(HitContext(RegionLabel(region)), load_rules()).concept_shares
    }
    assert unknown_regions == {Region.DATA, Region.CODE, Region.MANAGED_CODE, Region.OVERLAY, Region.COMPRESSED}
