"""Run seeded mutations and truncations of harmless files through every PE parser.

Each mutant must be parsed or rejected with a reason. Mutants exist only in a worker's memory.
"""

import argparse
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from dehusk.core.sample import Sample
from dehusk.evidence.located import excerpts, search
from dehusk.features.names import parse_feature
from dehusk.features.packware.extractor import PackwareExtractor
from dehusk.features.packware.fields import list_field_names
from dehusk.features.packware.locator import PresenceLocator
from dehusk.features.packware.vocabulary import find_occupied_buckets
from dehusk.pe.disassembly import disassemble_range
from dehusk.pe.image import Image, MalformedFileError
from dehusk.pe.packing import assess_packing
from dehusk.pe.regions import map_regions
from dehusk.runtime.isolation import Failure, map_isolated

FEATURES = [
    *(r"ngram_b'\x00\x00\x00\x00\x00\x00'", r"ngram_b'\x01\x05\x05\x07\x03\x08'", "string_b'.text'", "opcode_ret"),
    *("opcode_push_mov", "opcode_add_add_add_add", "imp_getprocaddress", "kernel32.dll", "exp_dllmain"),
]
BOUNDARY_VALUES = (0, 1, 2, 8, 0x7F, 0x200, 0x1000, 0xFFFF, 0x10000, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFF0, 0xFFFF_FFFF)


def find_mutation_targets(image):
    """Return the (offset, size) ranges to mutate, weighted towards the headers and tables, which the parsers read."""
    headers = image.pe.DOS_HEADER.e_lfanew
    spans = [(0, len(image.data)), (0, headers), *[(headers, 264 + 40 * len(image.sections))] * 3]
    spans += [
        (table.offset, min(table.size, 8192) or 1) for index in range(16) if (table := image.get_directory(index))
    ]
    return [*spans, (image.rva_to_offset(image.entry_rva) or 0, 256)]


def mutate_image(image, rng):
    data, mutant, spans = image.data, bytearray(image.data), find_mutation_targets(image)
    for _ in range(rng.choice((1, 1, 2, 4, 16, 64))):
        start, size = rng.choice(spans)
        offset = start + rng.randrange(size) & ~1
        address = rng.choice(image.sections).rva + rng.randrange(256)
        words = (
            rng.choice(BOUNDARY_VALUES),
            address,
            0x8000_0000 | 8 * rng.randrange(16),
            len(data) - rng.randrange(16),
        )
        patches = [word.to_bytes(4, "little") for word in words]
        replacement = rng.choice(
            [*patches, rng.randbytes(1), rng.randbytes(32), rng.choice(patches) * rng.randrange(1, 512)]
        )
        mutant[offset : offset + len(replacement)] = replacement
    if rng.random() < 0.2:
        return bytes(mutant[: rng.choice((rng.randrange(1024), rng.randrange(len(data)), len(data) - 8))])
    return bytes(mutant)


@dataclass
class MutationRunner:
    paths: list

    def __post_init__(self):
        self.extractor = PackwareExtractor([*list_field_names(12), *FEATURES])
        self.locator = PresenceLocator([parse_feature(name) for name in FEATURES])

    def __call__(self, seed):
        """Return the outcome of the mutant for `seed`, and its CPU time in seconds."""
        rng = random.Random(seed)
        original = Image(rng.choice(self.paths).read_bytes())
        data = mutate_image(original, rng)
        # These n-grams produce a hit in each mutated table, which exercises the hit decoders too.
        grams = [data[start + rng.randrange(size) :][:6] for start, size in find_mutation_targets(original)]
        start = time.process_time()
        try:
            self.run_parsers(Image(data))
            self.locate_features(data, [*FEATURES, *(f"ngram_{gram!r}" for gram in grams if gram)])
        except MalformedFileError as error:
            return error.reason.partition(":")[0], time.process_time() - start
        return "parsed", time.process_time() - start

    def run_parsers(self, image):
        self.extractor.extract_row(image)
        find_occupied_buckets(image)
        assess_packing(image)
        map_regions(image)
        hits = self.locator.find_hits(image)
        assert [bool(hits[name]) for name in FEATURES] == self.locator.compute_presence(image).tolist()
        for offset, length in (location for locations in hits.values() for location in locations[:2]):
            assert 0 <= offset < offset + length <= len(image.data)
            disassemble_range(image, offset, length)

    def locate_features(self, data, names):
        sample = Sample(Path("mutant"), "mutant")
        with patch.object(search, "read_file", lambda _: data), patch.object(excerpts, "read_file", lambda _: data):
            result = search.FileSearcher([parse_feature(name) for name in names], ())(sample)
            hits = [hit for feature_hits in result.hits.values() for hit in feature_hits.first_hits.values()]
            excerpts.create_hit_excerpts(None, (sample, hits))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="harmless PE files")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="seed of the first mutant; incremented for each one")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    paths = [path for path in sorted(options.directory.rglob("*")) if path.is_file() and path.suffix != ".csv"]

    from mutations import MutationRunner  # workers cannot import __main__

    outcomes, times = Counter(), []
    seeds = range(options.seed, options.seed + options.count)
    for seed, outcome in map_isolated(MutationRunner(paths), seeds, workers=options.workers):
        if isinstance(outcome, Failure):
            print(f"seed {seed}: {outcome.reason}", flush=True)
            outcomes["CRASHED, HUNG OR RAISED"] += 1
        else:
            outcomes[outcome[0]] += 1
            times.append((round(outcome[1], 2), seed))
    for outcome, count in outcomes.most_common():
        print(f"{count:>7,} {outcome}")
    print("slowest (CPU seconds, seed; a worker's first includes loading the kernels):", sorted(times)[-4:])
    return len(times) < options.count


if __name__ == "__main__":
    sys.exit(main())
