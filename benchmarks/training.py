"""dehusk's XGBoost against XGBoost on the dense array, with the paper's settings, on 8,792 rows at mix 3:2:0:5.

    python benchmarks/training.py TABLE.parquet

Both start from the same array, and are scored on the rows that neither trained on.
"""

import argparse

import numpy as np
import xgboost
from measure import measure

import dehusk
from dehusk.data.cohorts import Cohort, Mix, Population
from dehusk.evaluation.runs import build_training_input
from dehusk.models.backends.xgboost import DEFAULT_SETTINGS
from dehusk.models.trainers import fit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    source = dehusk.load(parser.parse_args().table)
    population = Population(source, np.arange(len(source)), 0, reserve_common_test=False)
    rows = population.build_cohorts(Mix.from_ratios("3:2:0:5"), 8792, 1)[0]
    order = np.concatenate([rows.train, rows.validation, rows.test])
    X, labels = np.ascontiguousarray(source.table.read_numbers(source.inputs, order).T), source.labels[order]
    train, held_out = np.split(np.arange(len(X)), [len(rows.train)])
    print(f"{len(train):,} training rows x {X.shape[1]:,} synthetic columns; {len(held_out):,} held out")

    with measure() as dehusk_cost:
        dataset = dehusk.load(X, label=labels)
        training_input = build_training_input(
            dataset, Cohort(train, held_out[:0], held_out, 0), dataset.inputs, {}, "cpu"
        )
        trained = fit("xgboost", training_input)
    flagged = trained.build_detector(dataset.table).score(dataset.table, held_out) >= 0.5
    print(
        f"dehusk: {dehusk_cost}, "
        f"accuracy {np.mean(flagged == labels[held_out]):.4f}, {len(trained.columns):,} columns kept"
    )

    with measure() as peer_cost:
        peer = xgboost.XGBClassifier(**DEFAULT_SETTINGS).fit(X[: len(train)], labels[train])
    accuracy = np.mean(peer.predict(X[len(train) :]) == labels[held_out])
    print(f"dense XGBoost: {peer_cost}, accuracy {accuracy:.4f}")
    print(f"{peer_cost.seconds / dehusk_cost.seconds:.1f}x")


if __name__ == "__main__":
    main()
