"""EMBER extraction time against a bare full pefile parse of the same files, and agreement with the references.

dehusk's time is the whole run on one core: starting a worker, reading, hashing, packing evidence, vectors, tokens and
the table, with an empty cache. pefile is given the bytes, and only its parse is timed.
"""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
from extraction import pin_cores, use_empty_cache
from measure import measure

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' file corruption helpers

from dehusk.data.extraction.pipeline import extract_table
from dehusk.data.manifest import list_samples
from dehusk.features.ember.columns import list_column_names
from dehusk.features.ember.extraction.extractor import extract_record
from dehusk.features.ember.pefile_warnings import WARNINGS, list_warning_keys
from dehusk.features.ember.vectors import vectorise_records
from tests.pe.mutations import ReferencePE, find_mutation_targets, mutate_sample

WARNING_COUNT = len(WARNINGS)
MAX_CORRUPTED_FILE_BYTES = 60_000
VARIANTS_PER_FILE = 100


def get_vectors(source, version):
    return source.table.read_numbers([source.table.column_index[name] for name in list_column_names(version)]).T.astype(
        np.float32
    )


def compute_warning_columns(pe):
    keys = list_warning_keys(pe.get_warnings())
    return [*(kind.key in keys for kind in WARNINGS), len(keys)]


def describe_differences(actual, expected, version):
    mismatches = ~np.isclose(actual, expected, rtol=2e-7, atol=0)
    groups = [name.rstrip("0123456789_") for name in list_column_names(version)]
    by_group = Counter(group for row in mismatches for group in {groups[index] for index in np.flatnonzero(row)})
    return f"{mismatches.any(axis=1).sum():,} of {len(actual):,} vectors differ {dict(by_group) or ''}"


def compare_speed(title, samples):
    with use_empty_cache(), pin_cores(1), measure() as cost:
        before = sum(os.times()[:4])
        source = extract_table(samples, name=title, features="ember3", workers=1)
        dehusk_seconds = sum(os.times()[:4]) - before
    pefile_seconds, expected = 0.0, []
    with measure() as pefile_cost:
        for sample in samples:
            if sample.name not in source.skipped:
                data, start = sample.path.read_bytes(), time.thread_time()
                pe = ReferencePE(data=data)
                pefile_seconds += time.thread_time() - start
                expected.append(compute_warning_columns(pe))
    mismatches = (get_vectors(source, 3)[:, -WARNING_COUNT - 1 :] != expected).any(axis=1).sum()
    size = sum(sample.path.stat().st_size for sample in samples) / 1e6
    print(f"{title}: {len(samples):,} files, {size:,.0f} MB, {len(source.skipped)} skipped")
    print(
        f"  dehusk: {dehusk_seconds:.1f} CPU s, {cost}; "
        f"pefile: {pefile_seconds:.1f} CPU s, {pefile_cost}; {pefile_seconds / dehusk_seconds:.1f}x"
    )
    print(f"  files whose warning columns differ from pefile's: {mismatches}")
    return dehusk_seconds, pefile_seconds


def compare_with_reference(samples, directory):
    import lightgbm

    reference = dict(np.load(directory / "reference.npz"))
    by_hash = {hashlib.sha256(sample.path.read_bytes()).hexdigest(): sample for sample in samples}
    is_available = np.isin(reference["sha256"], list(by_hash))
    with use_empty_cache():
        source = extract_table(
            [by_hash[sha256] for sha256 in reference["sha256"][is_available]], name="reference", features="ember3"
        )
    actual = get_vectors(source, 3)
    scores = lightgbm.Booster(model_file=directory / "EMBER2024_all.model").predict(actual)
    print(f"thrember: {describe_differences(actual, reference['vectors'][is_available], 3)}")
    print(
        f"  largest difference of the detector's scores: {np.abs(scores - reference['scores'][is_available]).max():.1e}"
    )


def compare_with_lief(samples, python):
    paths = "".join(f"{sample.path}\n" for sample in samples)
    command = [python, Path(__file__).with_name("ember_lief_peer.py")]
    lines = subprocess.run(command, input=paths, capture_output=True, text=True, check=True).stdout.splitlines()
    records, lief_records = [], []
    for sample, groups in zip(samples, map(json.loads, lines), strict=True):
        if groups:
            records.append(record := extract_record(sample.path.read_bytes(), 2))
            lief_records.append(record | groups | {"general": groups["general"] | {"size": record["general"]["size"]}})
    differences = describe_differences(vectorise_records(records, 2), vectorise_records(lief_records, 2), 2)
    print(f"version 2, LIEF 0.9.0: {differences}")


def compare_on_corrupted_files(samples, count):
    rng, mismatches, seen = random.Random(0), 0, np.zeros(WARNING_COUNT, bool)
    small = [sample for sample in samples if sample.path.stat().st_size <= MAX_CORRUPTED_FILE_BYTES]
    for _ in range(count // VARIANTS_PER_FILE):
        data = rng.choice(small).path.read_bytes()
        kinds = find_mutation_targets(data)
        variants = [mutate_sample(data, kinds, rng) for _ in range(VARIANTS_PER_FILE)]
        vectors = vectorise_records([extract_record(variant, 3) for variant in variants], 3)
        for variant, actual in zip(variants, vectors[:, -WARNING_COUNT - 1 :], strict=True):
            try:
                expected = compute_warning_columns(ReferencePE(data=variant))
            except Exception:  # pefile raises many exception types on malformed files
                expected = [0] * (WARNING_COUNT + 1)
            mismatches += actual.tolist() != expected
            seen |= actual[:-1] > 0
    print(
        f"damaged: {mismatches} of {count:,} files differ from pefile in a warning column; {seen.sum()} kinds occurred"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="of harmless PE files, with a `packed` column")
    parser.add_argument("--step", type=int, default=1, help="time every n-th packed and unpacked file")
    parser.add_argument("--reference", type=Path, help="the directory with reference.npz and the EMBER2024 detector")
    parser.add_argument("--lief", help="a Python that has LIEF 0.9.0")
    parser.add_argument("--damaged", type=int, default=0, help="this many damaged files, made in memory")
    options = parser.parse_args()
    samples = list_samples(options.manifest, None)
    with use_empty_cache():
        extract_table(samples[:40], name="compile", features="ember3", workers=1)
    kinds = {"plain": False, "packed": True}
    times = [
        compare_speed(kind, [sample for sample in samples if sample.packed is packed][:: options.step])
        for kind, packed in kinds.items()
    ]
    dehusk_seconds, pefile_seconds = np.sum(times, axis=0)
    print(f"all: {pefile_seconds / dehusk_seconds:.1f}x")
    if options.reference:
        compare_with_reference(samples, options.reference)
    if options.lief:
        compare_with_lief(samples[:: options.step], options.lief)
    if options.damaged:
        compare_on_corrupted_files(samples, options.damaged)


if __name__ == "__main__":
    main()
