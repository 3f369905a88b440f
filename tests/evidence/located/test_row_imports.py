"""The difference between two rows in an import bucket has the concept of the imports that only one file has."""

from itertools import count

import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.core.taxonomy import CONCEPTS, Concept
from dehusk.evidence.located.row_imports import RowImports
from dehusk.features.ember.columns import get_columns, get_hash_blocks
from dehusk.features.ember.hashing import BlockKind
from dehusk.pe.regions.spans import Region, RegionLabel
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec
from dehusk.rules.book import load_rules
from dehusk.rules.locations import HitContext, HitRole, classify_hit

IMPORT_TABLE = RegionLabel(Region.IMPORTS)
PROGRAM_CALL = HitContext(IMPORT_TABLE, HitRole.PROGRAM_IMPORT, "CreateRemoteThread", "KERNEL32.dll")
RUNTIME_CALL = HitContext(IMPORT_TABLE, HitRole.STARTUP_IMPORT, "GetLastError", "KERNEL32.dll")
KEPT_BY_PACKER = HitContext(IMPORT_TABLE, HitRole.PAYLOAD_IMPORT, "GetDC", "USER32.dll")


@pytest.mark.parametrize(
    ("holder", "other", "expected"),
    [
        ([PROGRAM_CALL, RUNTIME_CALL], [RUNTIME_CALL], {Concept.API: 1}),
        ([PROGRAM_CALL, RUNTIME_CALL], [PROGRAM_CALL._replace(library="kernel32.dll")], {Concept.TOOLCHAIN: 1}),
        ([PROGRAM_CALL, RUNTIME_CALL], [], {Concept.API: 0.5, Concept.TOOLCHAIN: 0.5}),
        ([RUNTIME_CALL], [PROGRAM_CALL, RUNTIME_CALL], {Concept.API: 1}),
        ([KEPT_BY_PACKER], [], {}),
        ([PROGRAM_CALL], None, {}),
    ],
)
def test_pair_shares_come_from_differing_imports(holder, other, expected):
    row_imports = RowImports(2, lambda context: classify_hit(context, load_rules()))
    row_imports.add_file([0], holder)
    if other is not None:
        row_imports.add_file([1], other)
    shares = row_imports.compute_pair_shares(np.array([0]), np.array([1]))[0]
    assert {CONCEPTS[index]: shares[index] for index in np.flatnonzero(shares)} == expected


def test_bucket_shared_with_a_runtime_import_is_behaviour(tmp_path):
    block = get_hash_blocks(3)[BlockKind.FUNCTIONS]
    (bucket,), _ = block.hash_tokens(["kernel32.dll:CreateRemoteThread"])
    names = (f"__vbaHelper{number}" for number in count())
    colliding = next(name for name in names if block.hash_tokens([f"msvbvm60.dll:{name}"])[0][0] == bucket)
    labels = np.arange(24) % 2
    for index, label in enumerate(labels):
        imports = {"MSVBVM60.DLL": [colliding], "KERNEL32.dll": ["CreateRemoteThread" if label else "Beep"]}
        (tmp_path / f"{index}.exe").write_bytes(build_pe(PeSpec(imports=imports, seed=index, timestamp=index)))
    manifest = pd.DataFrame({"path": [f"{index}.exe" for index in range(24)], "label": labels, "packed": 0})
    manifest.to_csv(tmp_path / "manifest.csv", index=False)
    name = get_columns(3)[block.start + bucket].name
    summary = dehusk.audit(
        tmp_path / "manifest.csv", lambda rows: (rows[name] > 1) * 1.0, features="ember3", runs=1, workers=1
    ).summary
    assert (summary.conclusion, summary.decisions.concepts[Concept.API].value) == ("behaviour", 1)
