"""Measure the accuracy of located concepts, for 6-grams sampled from structures with a known concept.

The structures are found with pefile and Capstone alone. The baseline is the classification from the name.

    python benchmarks/located_quality.py CORPUS [--files N] [--draws N]

CORPUS is a directory with a manifest.csv that has `path` and `packed` columns; its packed files must be UPX's.
"""

import argparse
import csv
import random
import time
from collections import Counter
from pathlib import Path

import capstone
import pefile
from measure import measure

from dehusk.core.sample import Sample
from dehusk.core.taxonomy import Concept, Verdict
from dehusk.evidence.located.observe import observe
from dehusk.features.names import parse_feature
from dehusk.rules.book import load_rules

NGRAM_LENGTH = 6
EXPECTED_CONCEPTS = {
    "certificate": Concept.CERTIFICATE,
    "version resource": Concept.TEXT,
    "manifest": Concept.TEXT,
    "DOS stub": Concept.TOOLCHAIN,
    "UPX stub": Concept.PACKING,
}
RESOURCE_KINDS = {16: "version resource", 24: "manifest"}


def find_structures(data: bytes, packed: bool) -> dict[str, range]:
    pe = pefile.PE(data=data, fast_load=True)
    file_spans = {"DOS stub": range(0x40, min(0x80, pe.DOS_HEADER.e_lfanew))}
    security = pe.OPTIONAL_HEADER.DATA_DIRECTORY[4]
    if security.Size:
        file_spans["certificate"] = range(security.VirtualAddress + 8, security.VirtualAddress + security.Size)
    pe.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_RESOURCE"]])
    for kind in pe.DIRECTORY_ENTRY_RESOURCE.entries if hasattr(pe, "DIRECTORY_ENTRY_RESOURCE") else ():
        if kind.id in RESOURCE_KINDS:
            leaf = kind.directory.entries[0].directory.entries[0].data.struct
            start = pe.get_offset_from_rva(leaf.OffsetToData)
            file_spans[RESOURCE_KINDS[kind.id]] = range(start, start + leaf.Size)
    if packed and (stub := find_upx_stub(pe, data)):
        file_spans["UPX stub"] = stub
    return {kind: span for kind, span in file_spans.items() if len(span) >= NGRAM_LENGTH}


def find_upx_stub(pe: pefile.PE, data: bytes) -> range | None:
    """Return the file offsets from the entry point to the jump into the unpacked program."""
    entry = pe.OPTIONAL_HEADER.AddressOfEntryPoint
    start = pe.get_offset_from_rva(entry)
    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64 if pe.PE_TYPE == 0x20B else capstone.CS_MODE_32)
    for address, size, mnemonic, operands in decoder.disasm_lite(data[start : start + 0x1000], entry):
        if mnemonic == "jmp" and operands.startswith("0x") and int(operands, 16) < entry:
            return range(start, start + address + size - entry)
    return None


def sample_ngrams(
    samples: list[Sample], spans: list[dict[str, range]], count: int, seed: int
) -> list[tuple[str, bytes]]:
    """Sample `count` 6-grams for each structure: a file, then an offset, both uniformly and without filtering."""
    rng, draws = random.Random(seed), []
    for kind in EXPECTED_CONCEPTS:
        candidates = [
            (sample, file_spans[kind]) for sample, file_spans in zip(samples, spans, strict=True) if kind in file_spans
        ]
        for sample, span in rng.choices(candidates, k=count) if candidates else ():
            offset = rng.randrange(span.start, span.stop - NGRAM_LENGTH + 1)
            draws.append((kind, sample.path.read_bytes()[offset : offset + NGRAM_LENGTH]))
    return draws


def compute_source_shares(
    ngrams: set[tuple[str, bytes]], samples: list[Sample], spans: list[dict[str, range]]
) -> dict[tuple[str, bytes], float]:
    """Return the share of each 6-gram's occurrences that are in its source structure, by brute force."""
    source_shares, files = Counter(), Counter()
    for sample, file_spans in zip(samples, spans, strict=True):
        data = sample.path.read_bytes()
        for kind, ngram in ngrams:
            if total := data.count(ngram):
                span = file_spans.get(kind, range(0))
                source_shares[kind, ngram] += data.count(ngram, span.start, span.stop) / total
                files[kind, ngram] += 1
    return {key: source_shares[key] / files[key] for key in ngrams}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--files", type=int, help="use this many files, at random")
    parser.add_argument("--draws", type=int, default=200, help="for each kind of structure")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="list every misclassified 6-gram")
    args = parser.parse_args()
    with (args.corpus / "manifest.csv").open() as manifest:
        rows = list(csv.DictReader(manifest))
    rows = random.Random(args.seed).sample(rows, min(args.files or len(rows), len(rows)))
    samples = [Sample(args.corpus / row["path"], row["path"], False, row["packed"] == "1") for row in rows]
    spans = [find_structures(sample.path.read_bytes(), bool(sample.packed)) for sample in samples]
    draws = sample_ngrams(samples, spans, args.draws, args.seed)
    features = {ngram: parse_feature(f"ngram_{ngram!r}") for _, ngram in draws}

    rules, started = load_rules(), time.perf_counter()
    name_classifications = {ngram: rules.judge(feature) for ngram, feature in features.items()}
    print(f"{len(samples):,} files, {len(features):,} distinct 6-grams; by name: {time.perf_counter() - started:.2f} s")
    with measure() as cost:
        observed = observe(list(features.values()), samples, rules=rules)
    print(f"located: {cost}; {len(observed.coverage.skipped)} files skipped")
    classifications = {
        ngram: observed.judgements.get(feature.name, name_classifications[ngram]) for ngram, feature in features.items()
    }

    errors = {(kind, ngram) for kind, ngram in draws if classifications[ngram].concept is not EXPECTED_CONCEPTS[kind]}
    source_shares = compute_source_shares(errors, samples, spans)
    print(
        f"{'drawn from':18}{'draws':>6}{'by name':>9}{'located':>9}{'unknown':>9}{'artifact':>10}{'behaviour':>11}",
        end="",
    )
    print("  errors that lie mostly elsewhere")
    for kind in (*EXPECTED_CONCEPTS, "all"):
        if not (selected := [ngram_draw for ngram_draw in draws if kind in (ngram_draw[0], "all")]):
            continue
        by_name = sum(name_classifications[ngram].concept is EXPECTED_CONCEPTS[source] for source, ngram in selected)
        selected_errors = [ngram_draw for ngram_draw in selected if ngram_draw in errors]
        verdict_counts = Counter(classifications[ngram].verdict for _, ngram in selected_errors)
        print(
            f"{kind:18}{len(selected):6}{by_name / len(selected):9.1%}{1 - len(selected_errors) / len(selected):9.1%}"
            f"{verdict_counts[Verdict.UNKNOWN]:9}{verdict_counts[Verdict.ARTIFACT]:10}{verdict_counts[Verdict.BEHAVIOUR]:11}"
            f"  {sum(source_shares[ngram_draw] <= 0.5 for ngram_draw in selected_errors)} of {len(selected_errors)}"
        )
    for kind, ngram in sorted(errors) if args.show else ():
        print(
            f"{kind}: {ngram!r}, {source_shares[kind, ngram]:.0%} in source, "
            f"{classifications[ngram].concept}: {classifications[ngram].reason}"
        )


if __name__ == "__main__":
    main()
