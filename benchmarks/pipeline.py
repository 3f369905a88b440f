"""From files to ranked features: `dehusk audit` beside a script of pefile, Capstone, XGBoost, SHAP and `trustee`.

    python benchmarks/pipeline.py CORPUS/manifest.csv [--files 500]

The files are harmless, so the label is synthetic: packed or signed, with 5% of the labels flipped. Both sides train one
model and fit 20 x 10 students. The script gets dehusk's vocabulary for nothing and extracts on every core. It ranks
columns only, while dehusk also measures decision shares, locates the features in the files and writes its report.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from measure import measure
from naive_extraction import NaiveExtractor, is_section_name, parse_pe

FLIPPED_FRACTION = 0.05


def write_labelled_manifest(corpus_manifest: Path, path: Path, file_count: int) -> pd.DataFrame:
    rows = pd.read_csv(corpus_manifest, dtype=str).sort_values(["group", "packed"]).head(file_count)
    rows["path"] = [str(corpus_manifest.resolve().parent / name) for name in rows.path]
    is_signed = [parse_pe(Path(name).read_bytes()).OPTIONAL_HEADER.DATA_DIRECTORY[4].Size > 0 for name in rows.path]
    is_flipped = np.random.default_rng(0).random(len(rows)) < FLIPPED_FRACTION
    rows["label"] = (((rows.packed == "1") | np.array(is_signed)) ^ is_flipped).astype(int)
    rows[["path", "label", "packed", "group"]].to_csv(path, index=False)
    return rows


def extract_rows(extractor: NaiveExtractor, paths: list[str]) -> np.ndarray:
    return np.array([extractor(Path(path).read_bytes()) for path in paths], np.float32)


def run_script(rows: pd.DataFrame, vocabulary: list[str]) -> str:
    """Return a line with the script's accuracy, its top features and the time of each step."""
    start = time.perf_counter()
    import shap
    import xgboost
    from sklearn.model_selection import GroupShuffleSplit
    from trustee import ClassificationTrustee

    with ProcessPoolExecutor(os.process_cpu_count()) as pool:
        batches = [batch.tolist() for batch in np.array_split(rows.path.to_numpy(), 16)]
        X = np.concatenate(list(pool.map(extract_rows, [NaiveExtractor(vocabulary)] * len(batches), batches)))
    extracted, y = time.perf_counter(), rows.label.to_numpy()
    train, test = next(GroupShuffleSplit(1, test_size=0.36, random_state=0).split(X, y, rows.group))
    model = xgboost.XGBClassifier(n_estimators=500, max_depth=8, learning_rate=0.05).fit(X[train], y[train])
    trained = time.perf_counter()
    shap_values = np.abs(shap.TreeExplainer(model).shap_values(X[test])).mean(axis=0)
    explained = time.perf_counter()
    surrogate = ClassificationTrustee(expert=model)
    surrogate.fit(X, y, num_iter=20, num_stability_iter=10, samples_size=0.1)
    importances = surrogate.explain()[1].feature_importances_
    steps = np.diff([start, extracted, trained, explained, time.perf_counter()]).round().tolist()
    return (
        f"accuracy {model.score(X[test], y[test]):.1%}, first by SHAP {vocabulary[shap_values.argmax()]}, "
        f"by trustee {vocabulary[importances.argmax()]}; extraction, training, SHAP and trustee took {steps} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--files", type=int, default=500)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["DEHUSK_CACHE"] = f"{directory}/cache"
        manifest = Path(directory, "manifest.csv")
        rows = write_labelled_manifest(args.manifest, manifest, args.files)
        command = ["audit", manifest, "--runs", "1", "--ablations", "0", "--out", f"{directory}/out"]
        with measure() as cost:
            subprocess.run([sys.executable, "-m", "dehusk", *command], capture_output=True, check=False)
        result = json.loads(Path(directory, "out/result.json").read_text())
        print(f"dehusk: {cost}, accuracy {result['runs'][0]['accuracy']:.1%}, first {result['findings'][0]['feature']}")

        from dehusk.data.manifest import list_samples
        from dehusk.features.packware.vocabulary import select_vocabulary

        vocabulary = [name for name in select_vocabulary(list_samples(manifest)) if not is_section_name(name)]
        with measure() as peer_cost:
            outcome = run_script(rows, vocabulary)
        print(f"script, {len(vocabulary):,} columns: {peer_cost}, {outcome}\n{peer_cost.seconds / cost.seconds:.1f}x")


if __name__ == "__main__":
    main()
