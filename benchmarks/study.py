"""Time and peak memory of a whole study, and the concept that leads in each composition.

    python benchmarks/study.py TABLE [--runs 5] [--model NAME]... [--workers N] [--paper] [--out DIR]

For the paper's size, make TABLE with `wild_shaped.py TABLE --pb 12647 --pm 33681`. That table is synthetic: packing and
the toolchain separate its classes at 5:0:0:5, and the certificate does once packed benign rows come in. No peer runs a
study at this width; benchmarks/tabnet.py compares the part that takes longest there.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from measure import measure

import dehusk
from dehusk.experiments.cells import select_cell_runs
from dehusk.experiments.runner import CHECKPOINT_DIRECTORY
from dehusk.runtime.progress import show_progress


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="TABLE", type=Path)
    parser.add_argument("--runs", type=int)
    parser.add_argument("--model", action="append")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--paper", action="store_true")
    parser.add_argument("--out", type=Path, help="keep the report and the runs here")
    options = vars(parser.parse_args())
    output_directory = options.pop("out")
    if output_directory and (output_directory / CHECKPOINT_DIRECTORY).exists():
        parser.error(f"--out {output_directory} contains checkpoints, which would understate the time.")

    with tempfile.TemporaryDirectory() as temporary_directory, show_progress(), measure() as cost:
        result = dehusk.study(out=output_directory or temporary_directory, **options)
    statistics = result.datasets[0]
    print(
        f"{len(result.runs)} runs on {statistics.rows:,} rows x {statistics.inputs:,} inputs: {cost}, report included"
    )
    print(f"{sum(os.times()[:4]) / cost.seconds:.2f} cores busy on average")
    print(*result.study.notes, sep="\n")
    print("model     composition  rows   accuracy  below min   fidelity  conclusion  leading      decision shares")
    for cell in result.study.cells:
        runs, summary = select_cell_runs(cell, result.runs), cell.summary
        shares = (
            {**summary.decisions.verdicts, **dict(list(summary.decisions.concepts.items())[:3])}
            if summary.decisions
            else {}
        )
        concepts = ", ".join(f"{name} {share.value:.0%}" for name, share in shares.items())
        leading_concept = summary.leading_concept or "-"
        print(
            f"{cell.model:10}{cell.composition:13}{sum(cell.achieved.values()):<7}"
            f"{np.mean([run.accuracy for run in runs]):<10.1%}{sum(run.under_gate for run in runs):<12}"
            f"{summary.fidelity or 0:<10.1%}{summary.conclusion:12}{leading_concept:13}{concepts}"
        )
    for answer in result.study.answers:
        print(f"{answer.question}: {answer.answer}. {answer.sentence}")


if __name__ == "__main__":
    main()
