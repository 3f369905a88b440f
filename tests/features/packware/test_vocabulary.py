import random
from collections import Counter

import numpy as np

from benchmarks import naive_extraction as naive
from dehusk.core.feature import Family
from dehusk.features.packware import vocabulary
from dehusk.features.packware.sequence_counts import SequenceCounts
from dehusk.features.packware.vocabulary import WIDTHS, BucketCounts, FileCandidates, NameCounts, find_occupied_buckets
from dehusk.pe.image import Image
from tests.pe.samples import build_sample


def select_vocabulary(files, widths=WIDTHS):
    images, buckets, names = [Image(data) for data in files], BucketCounts(), NameCounts()
    for image in images:
        buckets.add_file(find_occupied_buckets(image))
    prefilters = buckets.create_prefilters(widths)
    for image in images:
        names.add_file(vocabulary.find_candidates(prefilters, image))
    for index, sequences in names.list_frequent_sequences().items():
        names.add_names(vocabulary.format_sequence_names(sequences, images[index]))
    return names.select_vocabulary(widths)


def filter_by_prefix(names, prefix):
    return {name for name in names if name.startswith(prefix)}


def test_selection_matches_exact_counting_below_width_limit():
    rng = random.Random(0)
    blocks = [rng.randbytes(100) for _ in range(10)]
    files = [
        build_sample(
            code=b"".join(rng.sample(blocks, 3)), strings=[f"word {rng.randrange(9)}"], overlay=rng.randbytes(999)
        )
        for _ in range(20)
    ]
    selected = select_vocabulary(files)
    for prefix, extract_items in ("ngram_", naive.extract_ngrams), ("string_", naive.extract_strings):
        counts = Counter(item for data in files for item in extract_items(data))
        assert filter_by_prefix(selected, prefix) == {
            f"{prefix}{item!r}" for item, count in counts.items() if 2 <= count <= 18
        }
    opcodes = sorted(filter_by_prefix(selected, "opcode_"))
    assert len(opcodes) > 100
    assert all(2 <= sum(column) <= 18 for column in zip(*map(naive.NaiveExtractor(opcodes), files), strict=True))
    assert {"kernel32.dll", "winspool.drv.dll", "imp_sleep", "imp_socket"} <= set(selected)


def test_selection_covers_every_frequency_octave():
    rng = random.Random(0)
    runtime, signature = rng.randbytes(20_000), rng.randbytes(60)
    files = [
        build_sample(overlay=runtime * (index < 16) + signature * (index >= 28) + bytes([index])) for index in range(32)
    ]
    ngrams = filter_by_prefix(select_vocabulary(files, WIDTHS | {Family.NGRAM: 200}), "ngram_")
    assert len(ngrams) == 200
    assert len(ngrams & {f"ngram_{gram!r}" for gram in naive.extract_ngrams(signature)}) > 40


def test_selection_skips_compressed_opcodes_except_at_entry_point():
    code = random.Random(0).randbytes(20_000) + b"\x0f\x31\x0f\xa2" * 2
    opcodes = filter_by_prefix(select_vocabulary([build_sample(code=code, seed=seed) for seed in range(2)]), "opcode_")
    assert "opcode_ret" in opcodes
    assert "opcode_rdtsc_cpuid" not in opcodes
    assert "opcode_rdtsc_cpuid" in select_vocabulary([build_sample(code=code[-8:])])


def test_name_counts_evict_rare_names(monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_COUNTED_NAMES", 40)
    names = NameCounts()
    for number in range(100):
        imports = ["imp_common", *(f"imp_rare_{number % 50}_{index}" for index in range(30))]
        names.add_file(FileCandidates({}, {Family.IMPORT: set(imports), Family.DLL: {"imp_posing.dll", "real.dll"}}, 1))
    selected = names.select_vocabulary()
    assert {"imp_common", "real.dll"} <= set(selected)
    assert len(filter_by_prefix(selected, "imp_")) <= 40
    assert "imp_posing.dll" not in selected


def test_sequence_counts_evict_rare_keys_and_keep_first_bounds():
    counts = SequenceCounts(40)
    for file in range(100):
        keys = np.array([7, *range(100 + 30 * file, 130 + 30 * file)], np.uint64)
        counts.add_sequences(keys, np.tile(np.array([file, 2 * file, 2 * file + 6, 1], np.int32), (31, 1)))
    keys, fields = counts.merge_sequences()
    assert len(keys) <= 40
    assert (keys[0], fields[0].tolist()) == (7, [0, 0, 6, 100])
