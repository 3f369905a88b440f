"""Training on a GPU compared with the same machine's CPU, on one split of mix 3:2:0:5.

python benchmarks/devices.py TABLE     a table from wild_shaped.py
"""

import argparse
from dataclasses import replace

from measure import measure
from tabnet import MIX, ROWS, iterate_splits

from dehusk.models.trainers import fit

CASES = [("xgboost", {}), ("tabnet", {}), ("tabnet", {"screen": 0})]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.set_defaults(seed=0, split_count=1)
    options = parser.parse_args()
    training_input, (matrix, labels) = next(iterate_splits(options.table, options, MIX, ROWS))
    for model, settings in CASES:
        for device in ("cuda", "cpu"):
            warmup_settings = {"max_epochs": 1, "min_batches": 1} if model == "tabnet" else {"n_estimators": 1}
            fit(model, replace(training_input, settings=settings | warmup_settings, device=device))  # warm-up
            with measure() as cost:
                trained = fit(model, replace(training_input, settings=settings, device=device))
            accuracy = ((trained.fit.score(matrix.select_columns(trained.columns)) > 0.5) == labels).mean()
            print(f"{model}, {len(trained.columns):,} columns, {device}: {cost}, accuracy {accuracy:.1%}", flush=True)


if __name__ == "__main__":
    main()
