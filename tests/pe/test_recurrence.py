import random

import numpy as np
import pytest

from dehusk.core.sample import Sample
from dehusk.evidence.located.observe import observe
from dehusk.features.names import parse_feature
from dehusk.pe.image import Image
from dehusk.pe.recurrence import find_recurring_ranges, fingerprint_code, select_library_fingerprints
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.demo_corpus import ARITHMETIC_INSTRUCTIONS
from dehusk.pe.synthetic.spec import PeSpec
from dehusk.rules.book import load_rules
from dehusk.rules.locations import HitRole

MARKER = bytes.fromhex("0fc8 f7d8 0fc9")  # bswap eax; neg eax; bswap ecx


def generate_functions(seed, count, address_seed=0, marker=b""):
    """Return functions that depend only on `seed`, except for their addresses and padding."""
    rng, addresses = random.Random(seed), random.Random(address_seed)
    return b"".join(
        b"".join(rng.choices(ARITHMETIC_INSTRUCTIONS, k=20))
        + b"".join(opcode + addresses.randbytes(4) for opcode in (b"\xe8", b"\xa1", b"\x8b\x0d"))
        + marker
        + b"\xc3"
        + b"\xcc" * addresses.randrange(8)
        for _ in range(count)
    )


def build_program(seed, library_size=10, program_size=30):
    library = generate_functions("library", library_size, seed, MARKER)
    return build_pe(PeSpec(code=generate_functions(seed, program_size) + library))


def find_library_ranges(references, groups=None):
    fingerprints = [np.unique(fingerprint_code(Image(data)).fingerprints) for data in references]
    library = select_library_fingerprints(fingerprints, groups or [None] * len(references))
    return find_recurring_ranges(fingerprint_code(Image(references[0])), library)


def test_fingerprints_ignore_addresses_and_padding():
    first, relinked, other = (
        fingerprint_code(Image(build_pe(PeSpec(code=generate_functions(seed, 20, address_seed))))).fingerprints.tolist()
        for seed, address_seed in ((1, 1), (1, 2), (2, 1))
    )
    assert first == relinked
    assert len({*first, *other}) == 40


def test_code_in_three_unrelated_files_is_library():
    references = [build_program(seed) for seed in range(3)]
    [span] = find_library_ranges(references)
    assert references[0][span.start : span.stop] == generate_functions("library", 10, 0, MARKER).rstrip(b"\xcc")


@pytest.mark.parametrize(
    ("sizes", "groups"),
    [
        ({}, [None, None]),
        ({}, ["a", "a", "b"]),
        ({"library_size": 40, "program_size": 2}, [None] * 5),
        ({"library_size": 3}, [None] * 5),
    ],
    ids=["two files", "one group", "builds of one program", "copied routine"],
)
def test_other_recurrence_is_not_library(sizes, groups):
    assert find_library_ranges([build_program(seed, **sizes) for seed in range(len(groups))], groups) == []


@pytest.mark.parametrize(("malicious", "role"), [(False, HitRole.LIBRARY_CODE), (True, HitRole.PROGRAM_CODE)])
def test_observe_learns_libraries_only_from_benign_files(tmp_path, malicious, role):
    samples = [Sample(tmp_path / str(seed), str(seed), malicious=malicious) for seed in range(4)]
    for seed, sample in enumerate(samples):
        sample.path.write_bytes(build_program(seed))
    observed = observe([parse_feature("opcode_bswap_neg_bswap")], samples, rules=load_rules(), workers=1)
    assert observed.observations["opcode_bswap_neg_bswap"].roles == {role: 1.0}
