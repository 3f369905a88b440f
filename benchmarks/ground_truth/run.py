"""How often each auditor names the known cause of a model trained on synthetic data.

    python benchmarks/ground_truth/run.py ANSWERS.jsonl [--tuning] [--auditor NAME]... [--seed N]

Each result is appended to the file, so an interrupted run resumes. `--tuning` selects the cases that may be inspected
during development; the held-out cases have other seeds, and three more kinds of model.
"""

import argparse
import itertools
import json
import time
import warnings
from pathlib import Path

import pandas as pd
from auditors import AUDITORS
from cases import SCENARIOS, make_case

TUNING_KINDS = ("xgboost", "logistic", "forest")
HELD_OUT_KINDS = (*TUNING_KINDS, "lightgbm", "extra trees", "network")


def run_auditors(path: Path, kinds: tuple[str, ...], first_seed: int, auditors: list[str]) -> pd.DataFrame:
    rows = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    completed = {(row["seed"], row["auditor"]) for row in rows}
    plan = dict(enumerate(itertools.product(kinds, SCENARIOS), first_seed))
    for seed, (kind, scenario) in plan.items():
        pending = [name for name in auditors if (seed, name) not in completed]
        if not pending or (case := make_case(scenario, kind, seed)) is None:
            continue
        for name in pending:
            start = time.process_time()
            leading, concludes_artifact = AUDITORS[name](case)
            row = {"seed": seed, "auditor": name, "scenario": case.scenario, "kind": kind, "leading": leading}
            row |= {"causes": sorted(case.truth.causes), "incorrect": leading not in case.truth.causes}
            row |= {
                "no_concept": leading is None,
                "false_artifact": bool(concludes_artifact and case.truth.behaviour_only),
                "behaviour_only": case.truth.behaviour_only,
            }
            rows.append(row | {"seconds": time.process_time() - start})
            with path.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    return pd.DataFrame(row for row in rows if row["seed"] in plan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--auditor", action="append", choices=AUDITORS)
    parser.add_argument("--seed", type=int, default=1000, help="the first seed of the held-out cases")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    kinds, seed = (TUNING_KINDS, 0) if args.tuning else (HELD_OUT_KINDS, args.seed)
    rows = run_auditors(args.answers, kinds, seed, args.auditor or list(AUDITORS))
    print("Synthetic cases in which the leading concept is wrong, or none is named:")
    table = rows.pivot_table("incorrect", "scenario", "auditor", "sum", margins=True, sort=False).drop(columns="All")
    print(table.assign(cases=rows.groupby("scenario").seed.nunique()).to_string())
    print(
        rows.groupby("auditor", sort=False)[["incorrect", "no_concept", "false_artifact", "behaviour_only", "seconds"]]
        .sum()
        .round()
    )
    print(
        rows.query("auditor == 'dehusk' and incorrect")[["seed", "scenario", "kind", "causes", "leading"]].to_string()
    )


if __name__ == "__main__":
    main()
