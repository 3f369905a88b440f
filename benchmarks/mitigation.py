"""The selected mitigation's effect on the worst category's error, compared with XGBoost on the same rows.

    python benchmarks/mitigation.py ClaMP_Integrated-5184.csv
    python benchmarks/mitigation.py wild.dehusk --jobs 2

Each seed is one call of `dehusk.mitigate`, printed with its time and peak memory. Errors are percentages of the
common test rows. With --stock, XGBoost at its library's defaults is trained on the same rows too.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measure import measure

import dehusk
from dehusk.core.taxonomy import MIX_CATEGORIES

CHOSEN, STOCK = "(chosen)", "(stock XGBoost)"


def measure_stock_errors(data: str, output_directory: Path) -> list[float]:
    import xgboost

    dataset = dehusk.load(data)
    train, test = (pd.read_csv(output_directory / name).row.to_numpy() for name in ("row-weights.csv", "test-rows.csv"))
    layout = dataset.table.build_layout(dataset.inputs)
    model = xgboost.XGBClassifier().fit(dataset.table.build_matrix(layout, train).to_sparse(), dataset.labels[train])
    is_error = model.predict(dataset.table.build_matrix(layout, test).to_sparse()) != dataset.labels[test]
    return [is_error[dataset.categories[test] == code].mean() for code in range(len(MIX_CATEGORIES))]


def run_seed(arguments: argparse.Namespace, seed: int) -> dict[str, list[float]]:
    """Return the errors by category of each mitigation for `seed`."""
    with tempfile.TemporaryDirectory() as output_directory:
        with measure() as cost:
            result = dehusk.mitigate(
                arguments.data, mix=arguments.mix, seed=seed, remedies=arguments.remedy, out=output_directory
            )
        errors = {
            mitigation.name: [mitigation.errors[name] for name in MIX_CATEGORIES] for mitigation in result.remedies
        }
        errors[CHOSEN] = errors[result.mitigation.chosen]
        # A balanced cohort's row-weights.csv lists fewer rows than the baseline had.
        if arguments.stock and result.mitigation.chosen != "balance-packing":
            errors[STOCK] = measure_stock_errors(arguments.data, Path(output_directory))
    choice = result.mitigation.chosen + " (provisional)" * result.mitigation.provisional
    print(f"seed {seed}: {max(errors['none']):.1%} -> {max(errors[CHOSEN]):.1%} by {choice}; {cost}", flush=True)
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--mix", default="9:1:1:9")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--remedy", action="append", help="try only this one; repeatable")
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="seeds at a time, each then on one thread")
    arguments = parser.parse_args()
    if arguments.jobs > 1:
        os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        seeds = list(pool.map(partial(run_seed, arguments), arguments.seeds))

    table = {}
    for name in dict.fromkeys(name for errors in seeds for name in errors):
        percentages, baseline = (
            100 * np.array([errors[key] for errors in seeds if name in errors]) for key in (name, "none")
        )
        worst = percentages.max(axis=1).mean()
        table[name] = dict(zip(MIX_CATEGORIES, percentages.mean(axis=0), strict=True)) | {
            "worst": worst,
            "reduction": 100 * (1 - worst / baseline.max(axis=1).mean()),
            "mean accuracy": 100 - percentages.mean(),
            "seeds": len(percentages),
        }
    print(pd.DataFrame.from_dict(table, orient="index").round(1).to_string())


if __name__ == "__main__":
    main()
