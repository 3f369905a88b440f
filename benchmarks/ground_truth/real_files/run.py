"""How often each auditor names the known cause of a model of real, harmless PE files.

    python benchmarks/ground_truth/real_files/run.py MANIFEST WORK [--part NAME] [--auditor NAME]... [--match TEXT]

MANIFEST lists harmless files from Windows wheels, with the columns path, sha256, packed and source. WORK receives the
modified copies, which are never run, and the answers. An interrupted run resumes; dehusk's answers are recomputed when
its source changes. Only the tuning parts may be inspected during development. UPX must be installed.
"""

import argparse
import json
import os
import re
import warnings
from pathlib import Path

import pandas as pd
from corpus import HELD_OUT, PARTS, build_corpus
from real_auditors import AUDITORS, Answer
from real_cases import CaseBuilder, CaseKey, list_case_keys

from dehusk.core.errors import DehuskError
from dehusk.runtime.source import compute_source_digest


def grade_answer(key: CaseKey, answer: Answer) -> dict[str, bool]:
    """An answer is wrong if it asserts the opposite, and fully right if all three of its parts are as expected."""
    scenario = key.scenario
    is_right = answer.conclusion == scenario.conclusion and answer.gate == scenario.gate
    return {
        "fully_right": is_right and answer.concept in scenario.concepts,
        "wrong_conclusion": answer.conclusion not in (scenario.conclusion, "undecided"),
        "wrong_gate": answer.gate not in (scenario.gate, "uncertain"),
        "wrong_concept": answer.concept not in (*scenario.concepts, None),
    }


def run_auditors(builder: CaseBuilder, keys: list[CaseKey], auditors: list[str], path: Path) -> pd.DataFrame:
    """Append the missing answers to the JSON Lines file `path`, and return the current one of each case and auditor."""
    digests = {name: compute_source_digest() if name == "dehusk" else "" for name in auditors}
    stored = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    rows = {(row["case"], row["auditor"]): row for row in stored if row["digest"] == digests.get(row["auditor"])}
    for key in keys:
        pending = [name for name in auditors if (str(key), name) not in rows]
        case = builder.build_case(key) if pending else None
        for name in pending:
            start = sum(os.times()[:4])
            try:
                answer = case and AUDITORS[name](case)
            except DehuskError as error:
                answer = Answer("undecided", None, "uncertain", f"Error: {error}")
            row = {"case": str(key), "auditor": name, "digest": digests[name], "answered": answer is not None}
            if answer:
                row |= answer._asdict() | grade_answer(key, answer) | {"cpu_seconds": sum(os.times()[:4]) - start}
            rows[str(key), name] = row
            with path.open("a") as file:
                print(json.dumps(row), file=file)
    return pd.DataFrame(rows[str(key), name] | {"kind": key.model_kind} for key in keys for name in auditors)


def print_results(rows: pd.DataFrame, *, show_failures: bool) -> None:
    answered = rows[rows.answered].assign(cases=1)
    skipped = rows.case[~rows.case.isin(answered.case) & (rows.kind != "bytes")].unique()
    print(f"{len(skipped)} cases are skipped, as their models did not learn the labels:", *skipped, sep="\n  ")
    metrics = ["cases", "fully_right", "wrong_conclusion", "wrong_gate", "wrong_concept", "cpu_seconds"]
    totals = answered.astype(dict.fromkeys(metrics, float)).assign(
        input=answered.kind.eq("bytes").map({True: "bytes", False: "table"})
    )
    print(totals.groupby(["input", "auditor"], sort=False)[metrics].sum().round().astype(int).to_string())
    for row in answered.itertuples():
        if show_failures and row.auditor == "dehusk" and not row.fully_right:
            print(f"\n{row.case}: {row.conclusion}, {row.concept}, {row.gate}\n  {row.details}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--part", choices=PARTS, default=HELD_OUT.name)
    parser.add_argument("--auditor", action="append", choices=AUDITORS)
    parser.add_argument("--match", default="", help="a regular expression for 'scenario | feature set | model'")
    parser.add_argument("--failures", action="store_true", help="list dehusk's failures; a tuning part implies it")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    part = PARTS[args.part]
    directory = args.work.resolve() / part.name
    builder = CaseBuilder(part, directory, build_corpus(args.manifest, directory, part))
    keys = [key for key in list_case_keys(part) if re.search(args.match, str(key))]
    rows = run_auditors(builder, keys, args.auditor or list(AUDITORS), directory / "answers.jsonl")
    print_results(rows, show_failures=part is not HELD_OUT or args.failures)


if __name__ == "__main__":
    main()
