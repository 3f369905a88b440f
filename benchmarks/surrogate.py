"""`dehusk.explain` compared with `trustee` 1.2.0: 20 x 10 students on 8,792 rows of one array.

    python benchmarks/surrogate.py TABLE.parquet     a table from wild_shaped.py
    python benchmarks/surrogate.py 2500              as many synthetic continuous columns

The peer's classifier is a lookup table, so inference adds nothing to its time. Fidelity is measured on test rows
that neither implementation has seen.
"""

import argparse
import statistics

import numpy as np
from measure import measure
from trustee import ClassificationTrustee

import dehusk
from dehusk.data.cohorts import Cohort
from dehusk.evaluation.runs import build_training_input
from dehusk.models.trainers import fit

ROWS, TEST_ROWS = 8792, 4000
REPEATS = 5


class LookupClassifier:
    def __init__(self, predictions: np.ndarray) -> None:
        self.predictions = predictions

    def predict(self, rows) -> np.ndarray:
        return self.predictions[rows.index]


def make_continuous_dataset(width: int, rng: np.random.Generator) -> dehusk.Dataset:
    X = rng.standard_normal((ROWS + TEST_ROWS, width), np.float32)
    margin = X[:, :6] @ [2, 1.5, 1, 0.7, 0.5, 0.3] + X[:, 6] * (X[:, 0] > 0)
    return dehusk.load(X, label=margin + rng.logistic(scale=0.5, size=len(X)) > 0)


def predict_with_xgboost(dataset: dehusk.Dataset, rows: np.ndarray) -> np.ndarray:
    train, validation = np.sort(rows[: ROWS * 64 // 100]), np.sort(rows[ROWS * 64 // 100 : ROWS])
    training_input = build_training_input(
        dataset, Cohort(train, validation, validation, 0), dataset.inputs, {"n_estimators": 100}, "cpu"
    )
    return (fit("xgboost", training_input).build_detector(dataset.table).score(dataset.table, rows) >= 0.5).astype(int)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    dataset = make_continuous_dataset(int(args.source), rng) if args.source.isdigit() else dehusk.load(args.source)
    rows = rng.permutation(len(dataset))[: ROWS + TEST_ROWS]
    X, X_test = np.split(np.ascontiguousarray(dataset.to_numpy()[rows], np.float32), [ROWS])
    predictions, test_predictions = np.split(predict_with_xgboost(dataset, rows), [ROWS])
    print(f"{X.shape[0]:,} rows x {X.shape[1]:,} synthetic columns")

    seconds = {}
    for method in ("steady", "published"):
        dehusk.explain(X[:1000], predictions[:1000], method=method)  # loads the compiled code
        costs, fidelities = [], []
        for seed in range(REPEATS):
            with measure() as cost:
                tree = dehusk.explain(X, predictions, inner=20, outer=10, sample_fraction=0.1, seed=seed, method=method)
            costs.append(cost.seconds)
            fidelities.append(np.mean(tree.predict(X_test) == test_predictions))
        seconds[method] = statistics.median(costs)
        spread = f"{np.mean(fidelities):.3f} ({min(fidelities):.3f} to {max(fidelities):.3f} over {REPEATS} seeds)"
        print(f"dehusk, {method}: {seconds[method]:.2f} s, {cost.peak_gb:.2f} GB, fidelity {spread}", flush=True)
    if args.no_peer:
        return

    np.random.seed(0)  # noqa: NPY002 (the peer draws from the global state)
    with measure() as cost:
        peer = ClassificationTrustee(expert=LookupClassifier(predictions))
        peer.fit(X, predictions, num_iter=20, num_stability_iter=10, samples_size=0.1)
        full, pruned, _, reported_fidelity = peer.explain()
    full_fidelity, pruned_fidelity = (np.mean(tree.predict(X_test) == test_predictions) for tree in (full, pruned))
    print(
        f"trustee: {cost}, fidelity {full_fidelity:.3f} full, {pruned_fidelity:.3f} pruned; "
        f"it reports {reported_fidelity:.3f}"
    )
    print(*(f"{method}: {cost.seconds / method_seconds:.0f}x" for method, method_seconds in seconds.items()), sep=", ")


if __name__ == "__main__":
    main()
