"""Audit models whose cause is known, on the corpus that corpus.py built, and score dehusk's conclusions.

    python benchmarks/compiled/cases.py DIR [--held-back] [--only PATTERN] [--seeds N]

Each case labels the files by one factor (an action, a toolchain or a wrapper) and lets dehusk train and audit its
default model on packware features. Two more cases audit a function that reads only the import SetThreadContext.
Without --held-back, the files of the held-back toolchains are excluded.
"""

import argparse
import csv
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from corpus import ACTIONS, C_COMPILERS, HELD_BACK_TOOLCHAINS

import dehusk
from dehusk.core.taxonomy import Concept, Verdict

VISIBLE_WRAPPERS = ("none", "self-signed")  # the others hide the program's code and imports
WRAPPER_CONCEPTS = {"upx": Concept.PACKING, "nsis": Concept.PACKING, "self-signed": Concept.CERTIFICATE}
RUNTIMES_WITH_CONTEXT_IMPORT = ("gcc-pthreads", "go")
OPPOSITES = {Verdict.BEHAVIOUR: Verdict.ARTIFACT, Verdict.ARTIFACT: Verdict.BEHAVIOUR}


class Case(NamedTuple):
    name: str
    rows: list[dict[str, str]]  # of the corpus's manifest
    is_positive: Callable[[dict[str, str]], bool]
    expected: Verdict | Concept
    model: Callable | None = None  # None trains the default model


def score_context_import(frame):
    return frame["imp_setthreadcontext"].to_numpy(float)


def make_action_predicate(action):
    return lambda row: action in row["actions"].split("+")


def make_column_predicate(column, *values):
    return lambda row: row[column] in values


def list_cases(rows):
    """Return the cases for the manifest `rows`."""
    visible = [row for row in rows if row["wrapper"] in VISIBLE_WRAPPERS]
    native = [row for row in visible if row["compiler"] in C_COMPILERS]
    cases = [
        Case(f"action {action}, {scope}", subset, make_action_predicate(action), Verdict.BEHAVIOUR)
        for scope, subset in (("C", native), ("all languages", visible))
        for action in ACTIONS
    ]
    cases += [
        Case(f"toolchain {toolchain}", visible, make_column_predicate("compiler", toolchain), Concept.TOOLCHAIN)
        for toolchain in sorted({row["compiler"] for row in rows})
    ]
    for wrapper, concept in WRAPPER_CONCEPTS.items():
        groups = {row["group"] for row in rows if row["wrapper"] == wrapper}
        pairs = [row for row in rows if row["wrapper"] in ("none", wrapper) and row["group"] in groups]
        cases.append(Case(f"wrapper {wrapper}", pairs, make_column_predicate("wrapper", wrapper), concept))
    calls_context = make_action_predicate("context")
    has_runtime_import = make_column_predicate("compiler", *RUNTIMES_WITH_CONTEXT_IMPORT)
    without_call = [row for row in native if not calls_context(row)]
    without_runtime = [row for row in native if not has_runtime_import(row)]
    return [
        *cases,
        Case("import, runtime's", without_call, has_runtime_import, Concept.TOOLCHAIN, score_context_import),
        Case("import, program's", without_runtime, calls_context, Concept.API, score_context_import),
    ]


def audit_case(case, corpus_directory, seed):
    """Return the summary of an audit of `case`. Its manifest omits `wrapper`, which would disclose the cause."""
    with tempfile.TemporaryDirectory() as directory:
        manifest = Path(directory, "manifest.csv")
        with manifest.open("w", newline="") as file:
            rows = ((corpus_directory / row["path"], int(case.is_positive(row)), row["group"]) for row in case.rows)
            csv.writer(file).writerows([("path", "label", "group"), *rows])
        # Retraining without the top features takes time, and the conclusion does not use it.
        return dehusk.audit(manifest, case.model, features="packware", seed=seed, ablations=0).summary


def grade_summary(summary, expected):
    """Return "right", "opposite", "other concept" or "no verdict"."""
    expected_verdict = expected.verdict if isinstance(expected, Concept) else expected
    if summary.conclusion != expected_verdict:
        return "opposite" if summary.conclusion == OPPOSITES[expected_verdict] else "no verdict"
    return "other concept" if isinstance(expected, Concept) and summary.leading_concept != expected else "right"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--held-back", action="store_true", help=f"include {' and '.join(HELD_BACK_TOOLCHAINS)}")
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression over case names")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    corpus_directory = options.directory.resolve() / "wrapped"
    with (corpus_directory / "manifest.csv").open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if options.held_back or row["compiler"] not in HELD_BACK_TOOLCHAINS]
    grades = Counter()
    for case in list_cases(rows):
        for seed in range(options.seeds) if re.search(options.only, case.name) else ():
            summary = audit_case(case, corpus_directory, seed)
            grades[grade := grade_summary(summary, case.expected)] += 1
            print(
                f"{case.name:<32} seed {seed}, {len(case.rows)} files: {grade}; expected {case.expected}, got "
                f"{summary.conclusion} ({summary.leading_concept}). {summary.sentence * (grade != 'right')}",
                flush=True,
            )
    print(f"{grades.total()} audits: " + ", ".join(f"{count} {grade}" for grade, count in grades.most_common()))


if __name__ == "__main__":
    main()
