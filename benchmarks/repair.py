"""The effect of `dehusk mitigate --model FILE` on a LightGBM model that was trained on ClaMP's UB and PM rows only.

    python benchmarks/repair.py ClaMP_Integrated-5184.csv

For each seed, the rows are split into three disjoint parts: the original model's training rows, the 1,200 rows of the
repair, and unseen rows. Both files are scored on the unseen rows by plain LightGBM. Errors are percentages.
"""

import argparse
import tempfile
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd

import dehusk

ORIGINAL_ROWS, REPAIR_ROWS = 2000, 1200
CATEGORIES = np.array(["UB", "PB", "UM", "PM"])


def measure_repair(table: pd.DataFrame, seed: int, directory: Path) -> dict[str, float]:
    """Return the worst and the mean error by category of the original and of the repaired model."""
    table = table.sample(frac=1, random_state=seed, ignore_index=True)
    columns = table.columns.drop(["class", "packer", "packer_type"])
    original = table[:ORIGINAL_ROWS].query("`class` == packer")
    repair, unseen = table[ORIGINAL_ROWS:][:REPAIR_ROWS], table[ORIGINAL_ROWS + REPAIR_ROWS :]
    classifier = lightgbm.LGBMClassifier(random_state=seed, verbose=-1, n_jobs=1)
    classifier.fit(original[columns], original["class"]).booster_.save_model(directory / "original.txt")
    result = dehusk.mitigate(repair, directory / "original.txt", seed=seed, out=directory / "out")
    paths = {"original": directory / "original.txt", "repaired": directory / "out" / "model.txt"}
    if result.mitigation.chosen == "none":
        paths["repaired"] = paths["original"]
    test_rows = pd.read_csv(directory / "out" / "test-rows.csv")
    scores = lightgbm.Booster(model_file=paths["repaired"]).predict(repair[columns].iloc[test_rows.row])
    metrics = {"largest score difference": np.abs(scores - test_rows.score).max()}
    for name, path in paths.items():
        is_error = (lightgbm.Booster(model_file=path).predict(unseen[columns]) >= 0.5) != unseen["class"]
        errors = 100 * is_error.groupby(CATEGORIES[2 * unseen["class"] + unseen.packer]).mean()
        metrics |= {f"{name} worst": errors.max(), f"{name} mean": errors.mean()}
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments = parser.parse_args()
    table, rows = pd.read_csv(arguments.data).drop_duplicates(), {}
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as directory:
            rows[seed] = measure_repair(table, seed, Path(directory))
    results = pd.DataFrame.from_dict(rows, orient="index")
    results["reduction"] = 100 * (1 - results["repaired worst"] / results["original worst"])
    results.loc["mean"] = results.mean()
    print(results.to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
