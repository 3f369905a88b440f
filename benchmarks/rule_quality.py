"""Measure how often the rules are correct, unknown and incorrect, on n-grams and strings sampled from real files.

The ground truth is the location that pefile and asn1crypto give. There is no baseline: no other tool classifies names.

    python benchmarks/rule_quality.py DIRECTORY_OF_PE_FILES [--table TABLE.parquet] [--paper paper_features.csv]
"""

import argparse
import csv
import random
import re
import ssl
import time
from collections import Counter, defaultdict
from pathlib import Path

import pefile
import pyarrow.parquet as pq
from asn1crypto import parser, pem
from measure import measure

from dehusk.features.names import parse_feature
from dehusk.rules.book import load_rules

CODE_CONCEPTS = {"toolchain", "layout", "code"}
DATA_CONCEPTS = {"toolchain", "layout", "text", "api", "indicator", "metadata"}
ACCEPTABLE_CONCEPTS = {
    "signature structure": {"certificate"},
    "CA bundle structure": {"certificate"},
    "both, not plain text": {"certificate"},
    "signature strings": {"certificate"},
    "UTF-16 text": {"text"},
    "manifest": {"text"},
    "DOS stub": {"toolchain"},
    "relocations": {"layout"},
    "code n-grams": CODE_CONCEPTS,
    "code strings": CODE_CONCEPTS,
    "data n-grams": DATA_CONCEPTS,
    "data strings": DATA_CONCEPTS,
    "Windows imports": {"api", "toolchain", "packing"},
    "random n-grams": set(),
}
WINDOWS_DLL_PATTERN = re.compile(
    rb"(?i)\w+32\.dll|(shlwapi|winmm|version|wininet|winhttp|psapi|msvcrt|vcruntime140)\.dll"
)
STRING_PATTERN = re.compile(rb"[\t -~]{4,}")


def compute_structure_mask(der: bytes) -> list[bool]:
    """For each byte, whether it is structure or text rather than part of a key, hash or serial number."""
    mask = []
    while der:
        tag_class, constructed, tag, header, contents, trailer = parser.parse(der)
        der = der[len(header) + len(contents) + len(trailer) :]
        inner = None
        if constructed or (tag_class == 0 and tag in (3, 4)):
            skipped = int(not constructed and tag == 3)
            try:
                inner = [True] * skipped + compute_structure_mask(contents[skipped:])
            except ValueError:
                inner = None
        if inner is None:
            readable = (
                (tag_class == 0 and tag not in (2, 3, 4)) or len(contents) < 5 or STRING_PATTERN.fullmatch(contents)
            )
            inner = [bool(readable)] * len(contents)
        mask += [True] * len(header) + inner + [True] * len(trailer)
    return mask


def sample_windows(data: bytes, rng: random.Random, mask: list[bool] | None = None, count: int = 150) -> list[str]:
    starts = (
        range(len(data) - 5)
        if mask is None
        else [offset for offset in range(len(mask) - 5) if all(mask[offset : offset + 6])]
    )
    return [f"ngram_{data[offset : offset + 6]!r}" for offset in rng.sample(starts, min(count, len(starts)))]


def sample_strings(data: bytes, rng: random.Random) -> list[str]:
    found = STRING_PATTERN.findall(data)
    return [f"string_{text!r}" for text in rng.sample(found, min(100, len(found)))]


def sample_file_names(path: Path, rng: random.Random, names_by_source: dict[str, list[str]]) -> None:
    data = path.read_bytes()
    pe = pefile.PE(data=data, fast_load=True)
    if any(section.Name.startswith(b"UPX") for section in pe.sections):
        return
    pe.parse_data_directories([1, 2])
    names_by_source["DOS stub"] += sample_windows(data[0x40:0x79], rng, count=10)
    table = pe.OPTIONAL_HEADER.DATA_DIRECTORY[4]
    if table.Size:
        *_, header, contents, _ = parser.parse(data[table.VirtualAddress + 8 :])
        names_by_source["signature structure"] += sample_windows(
            header + contents, rng, compute_structure_mask(header + contents)
        )
        names_by_source["signature strings"] += [name for name in sample_strings(contents, rng) if len(name) > 20]
    for section in pe.sections:
        name, body = section.Name.rstrip(b"\0"), section.get_data()[: section.Misc_VirtualSize]
        if kind := {b".text": "code", b".rdata": "data", b".data": "data"}.get(name):
            names_by_source[f"{kind} n-grams"] += sample_windows(body, rng)
            names_by_source[f"{kind} strings"] += sample_strings(body[:200_000], rng)
        elif name == b".reloc":
            names_by_source["relocations"] += sample_windows(body, rng, count=20)
        elif name == b".rsrc":
            for text in re.findall(rb"(?:[ -~]\0){8,}", body)[:30]:
                names_by_source["UTF-16 text"] += sample_windows(text, rng, count=5)
            for manifest in re.findall(rb"(?s)<assembly.*?</assembly>", body):
                names_by_source["manifest"] += sample_windows(manifest, rng, count=30)
    for library in getattr(pe, "DIRECTORY_ENTRY_IMPORT", ()):
        if WINDOWS_DLL_PATTERN.fullmatch(library.dll) and not library.dll.lower().startswith((b"py", b"lib")):
            names_by_source["Windows imports"] += [
                f"imp_{entry.name.decode().lower()}" for entry in library.imports if entry.name
            ]


def sample_names(directory: Path, files: int, seed: int) -> dict[str, list[str]]:
    rng, names_by_source = random.Random(seed), defaultdict(list)
    paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in (".exe", ".dll", ".pyd"))
    small = [path for path in paths if path.stat().st_size < 5e6]
    for path in rng.sample(small, min(files, len(small))):
        sample_file_names(path, rng, names_by_source)
    names_by_source["Windows imports"] = sorted(set(names_by_source["Windows imports"]))
    if bundle := ssl.get_default_verify_paths().cafile:
        for *_, der in pem.unarmor(Path(bundle).read_bytes(), multiple=True):
            names_by_source["CA bundle structure"] += sample_windows(der, rng, compute_structure_mask(der), 40)
    certificates = names_by_source["signature structure"] + names_by_source["CA bundle structure"]
    names_by_source["both, not plain text"] = [
        name for name in certificates if not STRING_PATTERN.fullmatch(parse_feature(name).payload)
    ]
    names_by_source["random n-grams"] = [f"ngram_{rng.randbytes(6)!r}" for _ in range(100_000)]
    return names_by_source


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("directory", type=Path)
    arguments.add_argument("--table", type=Path, help="a Parquet table whose column names are timed")
    arguments.add_argument("--paper", type=Path, help="a CSV of features and their acceptable concepts")
    arguments.add_argument("--files", type=int, default=300)
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--show", type=int, default=0, help="print this many errors of each kind")
    options = arguments.parse_args()

    names = pq.read_schema(options.table).names if options.table else []
    with measure() as cost:
        start = time.process_time()
        book = load_rules()
        loaded = time.process_time()
        features = [parse_feature(name) for name in names]
        parsed = time.process_time()
        concepts = Counter(book.judge(feature).concept.value for feature in features)
        classified = time.process_time()
    print(f"CPU time: load {loaded - start:.2f} s; {len(names):,} names: parse {parsed - loaded:.2f} s, ", end="")
    print(f"classify {classified - parsed:.2f} s; peak {cost.peak_gb:.2f} GB\n{dict(concepts)}")
    if options.paper:
        rows = list(csv.DictReader(options.paper.read_text("utf-8").splitlines()))
        missed = [
            row["feature"]
            for row in rows
            if book.judge(parse_feature(row["feature"])).concept not in re.findall(r"\w+", row["concepts"])
        ]
        print(f"paper: {len(rows) - len(missed)} of {len(rows)} acceptable; missed {missed}")

    names_by_source = sample_names(options.directory, options.files, options.seed)
    print(f"{'drawn from':22}{'count':>8}{'correct':>9}{'unknown':>9}{'errors':>9}{'behaviour':>10}{'us/name':>9}")
    for source, acceptable in ACCEPTABLE_CONCEPTS.items():
        if not (names := names_by_source[source]):
            continue
        start = time.process_time()
        classifications = [book.judge(parse_feature(name)) for name in names]
        microseconds = (time.process_time() - start) / len(names) * 1e6
        outcomes = [
            "correct"
            if classification.concept in acceptable
            else "unknown"
            if classification.concept == "unknown"
            else "incorrect"
            for classification in classifications
        ]
        shares = "".join(
            f"{outcomes.count(outcome) / len(names):9.2%}" for outcome in ("correct", "unknown", "incorrect")
        )
        behaviour = sum(classification.verdict == "behaviour" for classification in classifications) / len(names)
        print(f"{source:22}{len(names):8,}{shares}{behaviour:10.2%}{microseconds:9.0f}")
        for kind in ("unknown", "incorrect") if options.show else ():
            missed = Counter(
                f"{name[:50]}:{classification.concept}" if kind == "incorrect" else name[:50]
                for name, classification, outcome in zip(names, classifications, outcomes, strict=True)
                if outcome == kind
            )
            if missed:
                print(f"    {kind}:", *(name for name, _ in missed.most_common(options.show)))


if __name__ == "__main__":
    main()
