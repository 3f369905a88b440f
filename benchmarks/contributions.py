"""Exact contributions for one pair against LightGBM's `pred_contrib` for one row, in process CPU time.

    python benchmarks/contributions.py MODEL.txt VECTORS.npz    a LightGBM file, and an archive with the key `vectors`
    python benchmarks/contributions.py --train MODEL.txt VECTORS.npz

--train first writes both files: 1,000 trees of 1,500 leaves, on synthetic rows of 2,568 columns.
"""

import argparse
import re
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import lightgbm
import numpy as np

import dehusk
from dehusk.attribution.contributions import compute_contributions
from dehusk.models.supplied.binding import BoundModel
from dehusk.models.supplied.loading import open_model

PEER_ROW_COUNT = 3


def train_large_model(model_path: str, vectors_path: str) -> None:
    """Fit 40 trees to noisy labels on 100 columns, and repeat them on 25 disjoint blocks of the 2,568 columns."""
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((12_000, 100), np.float32)
    labels = vectors @ (1 / np.arange(1, 101)) + rng.logistic(scale=0.5, size=len(vectors)) > 0
    settings = {"objective": "binary", "num_leaves": 1500, "learning_rate": 0.005, "max_bin": 15, "verbose": -1}
    settings |= {"min_data_in_leaf": 1, "feature_fraction": 0.5, "num_threads": 1}
    text = lightgbm.train(settings, lightgbm.Dataset(vectors, labels), 40).model_to_string()
    header, *trees = re.split(r"(?m)^Tree=\d+\n", text[: text.index("end of trees")])
    fields = {"max_feature_idx": "2567", "feature_names": " ".join(f"Column_{index}" for index in range(2568))}
    fields["feature_infos"] = " ".join(["[-9:9]"] * 2568)
    blocks = []
    for offset, tree in product(range(0, 2500, 100), trees):
        columns = re.search(r"split_feature=(.*)", tree)[1]
        shifted = " ".join(str(int(column) + offset) for column in columns.split())
        blocks.append(f"Tree={len(blocks)}\n" + tree.replace(f"split_feature={columns}", f"split_feature={shifted}"))
    fields["tree_sizes"] = " ".join(str(len(block)) for block in blocks)
    for key, value in fields.items():
        header = re.sub(f"(?m)^{key}=.*", f"{key}={value}", header)
    Path(model_path).write_text("".join([header, *blocks, "end of trees\n"]))
    np.savez(vectors_path, vectors=rng.standard_normal((500, 2568), np.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("vectors")
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--pairs", type=int, default=1000)
    parser.add_argument("--sampled", action="store_true", help="also run the sampler for callable models")
    args = parser.parse_args()
    if args.train:
        train_large_model(args.model, args.vectors)
    vectors = np.load(args.vectors)["vectors"]
    dataset = dehusk.load(vectors)
    detector = BoundModel(open_model(args.model), dataset).build_detector()
    scores, rng = detector.score(dataset.table, np.arange(len(dataset))), np.random.default_rng(0)
    is_high = scores > np.median(scores)
    rows, reference_rows = (rng.choice(np.flatnonzero(mask), args.pairs) for mask in (is_high, ~is_high))
    hierarchy = np.zeros((1, len(detector.columns)), int)

    arrays = detector.load_trees().arrays
    print(f"{len(arrays.roots):,} trees, {len(arrays.nodes):,} nodes")
    compute_contributions(detector, dataset.table, rows[:1], reference_rows[:1], hierarchy, 0)  # loads the kernel
    start = time.process_time()
    exact = compute_contributions(detector, dataset.table, rows, reference_rows, hierarchy, 0)
    pair_seconds = (time.process_time() - start) / args.pairs
    assert exact.is_exact

    booster = lightgbm.Booster(model_file=args.model)
    start = time.process_time()
    booster.predict(vectors[:PEER_ROW_COUNT], pred_contrib=True, num_threads=1)
    row_seconds = (time.process_time() - start) / PEER_ROW_COUNT
    print(f"one pair: {1e3 * pair_seconds:.2f} ms; one pred_contrib row: {1e3 * row_seconds:.1f} ms")
    print(f"{row_seconds / pair_seconds:.0f}x")
    if not args.sampled:
        return

    start = time.process_time()
    sampled = compute_contributions(
        replace(detector, load_trees=None), dataset.table, rows, reference_rows, hierarchy, 0
    )
    exact_top, sampled_top = (set(np.argsort(-result.selection_weights)[:10]) for result in (exact, sampled))
    print(f"sampled: {time.process_time() - start:.1f} s, {len(exact_top & sampled_top)} of the exact top 10 columns")


if __name__ == "__main__":
    main()
