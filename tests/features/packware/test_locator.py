import pickle
import random

import numpy as np
import pytest

from benchmarks import naive_extraction as naive
from dehusk.features.names import parse_feature
from dehusk.features.packware.locator import PresenceLocator, is_locatable
from dehusk.features.packware.sequences import CHUNK_SIZE
from dehusk.pe.disassembly import disassemble_range
from dehusk.pe.image import Image
from tests.pe.samples import GENERATED, LAUNCHERS, build_sample, load_sample, patch_bytes


def find_hits(data, *names, **options):
    return PresenceLocator([parse_feature(name) for name in names], **options).find_hits(Image(data))


def sample_columns(data, rng):
    pe = naive.parse_pe(data)
    sequences = sorted(
        sequence
        for sequence in naive.extract_opcode_ngrams(pe)
        if ".byte" not in sequence and not any("." in word for word in sequence)
    )
    starts = [rng.randrange(len(data) - 20) for _ in range(200)]
    return [
        *(f"ngram_{data[start : start + rng.choice((1, 5, 6, 20))]!r}" for start in starts),
        *(f"string_{text!r}" for text in rng.choices(sorted(naive.extract_strings(data)), k=100)),
        *("opcode_" + "_".join(sequence) for sequence in rng.choices(sequences, k=100)),
        *sorted(naive.extract_symbols(pe)),
    ]


@pytest.fixture(scope="module")
def columns():
    rng = random.Random(0)
    return sorted({column for name in LAUNCHERS + GENERATED for column in sample_columns(load_sample(name), rng)})


@pytest.mark.parametrize("name", LAUNCHERS + GENERATED)
def test_presence_matches_hits_and_naive_extractor(name, columns):
    features, image = [parse_feature(column) for column in columns], Image(load_sample(name))
    locator = pickle.loads(pickle.dumps(PresenceLocator(features, max_hits=2)))
    hits, expected = locator.find_hits(image), naive.NaiveExtractor(columns)(image.data)
    assert 0 < sum(expected) < len(columns)
    assert locator.compute_presence(image).tolist() == [bool(hits[column]) for column in columns] == expected
    for feature in features:
        for offset, length in hits[feature.name]:
            if feature.payload:
                assert image.data[offset : offset + length] == feature.payload
            elif feature.mnemonics:
                decoded = " ".join(instruction.mnemonic for instruction in disassemble_range(image, offset, length))
                assert decoded == " ".join(feature.mnemonics)
            elif feature.token != "socket":  # imported by number
                assert feature.token.startswith(image.data[offset : offset + length].decode().lower())


def test_locator_matches_whole_strings_only():
    data = build_sample(code=b"")
    assert data.count(b"QQSV") == 2
    assert find_hits(data, "string_b'QQSV'", "string_b'longer'") == {
        "string_b'QQSV'": [(data.index(b"\0QQSV\0") + 1, 4)],
        "string_b'longer'": [],
    }


def test_aliases_give_identical_hits():
    for aliases in (
        ("opcode_push_rep stosd_pop", "opcode_push rep stosd pop", "opcode_push_rep_stosd_pop"),
        ("imp_sleep", "KERNEL32.dll:Sleep"),
        ("winspool.drv.dll", "imports_WINSPOOL.DRV"),
    ):
        first, *others = find_hits(load_sample("plain32"), *aliases).values()
        assert first
        assert others == [first] * (len(aliases) - 1)
    assert find_hits(load_sample("plain32"), "user32.dll:Sleep") == {"user32.dll:Sleep": []}


def test_locator_samples_hits_evenly_up_to_max_hits():
    data = build_sample(overlay=b"\xf1" * 5 * CHUNK_SIZE)
    name = r"ngram_b'\xf1\xf1\xf1\xf1\xf1\xf1'"
    offsets = [offset for offset, _ in find_hits(data, name, max_hits=10)[name]]
    assert len(offsets) == 10
    assert np.diff(offsets) == pytest.approx(CHUNK_SIZE / 2, abs=2)


@pytest.mark.parametrize("displacement", range(-6, 1))
def test_locator_finds_hit_across_chunk_boundary_once(displacement):
    data = load_sample("plain32").ljust(4 * CHUNK_SIZE + displacement, b"\0") + b"needle"
    assert list(find_hits(data, "ngram_b'needle'", "string_b'needle'").values()) == [[(len(data) - 6, 6)]] * 2


@pytest.mark.parametrize(
    "name", ["api_import_nb", "header_ImageBase", "similarity", "string_b'abc'", r"string_b'a\x00bc'"]
)
def test_locator_ignores_unlocatable_columns(name):
    assert not is_locatable(parse_feature(name))
    assert find_hits(load_sample("plain32"), name) == {}


@pytest.mark.parametrize("name", LAUNCHERS + GENERATED)
def test_zeroed_machine_field_preserves_presence_features(name, columns):
    image, locator = (
        Image(load_sample(name)),
        PresenceLocator([parse_feature(column) for column in columns if column.startswith("opcode_")]),
    )
    disarmed = Image(patch_bytes(image.data, image.pe.FILE_HEADER.get_file_offset(), "<H", 0))
    assert disarmed.machine == image.machine
    assert locator.compute_presence(disarmed).tolist() == locator.compute_presence(image).tolist()
    assert locator.compute_presence(disarmed).any()
