"""Whether an audit's top findings are the features that a LightGBM detector uses, beside TreeSHAP and TRUSTEE.

python benchmarks/finding_quality.py CORPUS/manifest.csv EMBER2024_all.model

A ranking is scored by the share of flags that clear when its top five columns take the values of unflagged files.
"""

import argparse

import lightgbm
import numpy as np

import dehusk

TOP_COUNT = 5
DONOR_COUNT = 10  # unflagged files tried for each flagged one
MAX_SHAP_ROWS = 150  # of each prediction


def measure_cleared_share(booster, flagged, unflagged, columns):
    rows = np.repeat(flagged, DONOR_COUNT, axis=0)
    rows[:, columns] = unflagged[np.random.default_rng(0).integers(len(unflagged), size=len(rows))][:, columns]
    return (booster.predict(rows) < 0.5).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest")
    parser.add_argument("model")
    arguments = parser.parse_args()
    result = dehusk.audit(arguments.manifest, arguments.model)
    dataset, booster = dehusk.extract(arguments.manifest, "ember3"), lightgbm.Booster(model_file=arguments.model)
    names, vectors = dataset.feature_names, dataset.to_numpy()
    is_flagged = booster.predict(vectors) >= 0.5
    flagged, unflagged = vectors[is_flagged], vectors[~is_flagged]
    flagged_shap, unflagged_shap = (
        booster.predict(np.random.default_rng(0).permutation(rows)[:MAX_SHAP_ROWS], pred_contrib=True)[:, :-1]
        for rows in (flagged, unflagged)
    )
    by_importance = sorted(result.findings, key=lambda finding: -(finding.importance or 0))
    rankings = {
        "dehusk": [names.index(finding.feature) for finding in result.findings],
        "TreeSHAP, flagged minus unflagged": np.argsort(unflagged_shap.mean(axis=0) - flagged_shap.mean(axis=0)),
        "TreeSHAP, mean absolute": np.argsort(-np.abs(np.vstack([flagged_shap, unflagged_shap])).mean(axis=0)),
        "TRUSTEE": [names.index(finding.feature) for finding in by_importance if finding.importance],
    }
    print(f"{len(flagged):,} of {len(vectors):,} files flagged. {result.summary.sentence} {result.summary.certainty}")
    for method, ranking in rankings.items():
        columns = list(ranking[:TOP_COUNT])
        cleared_share = measure_cleared_share(booster, flagged, unflagged, columns)
        print(f"{method}: clears {cleared_share:.1%}; {', '.join(names[column] for column in columns)}")


if __name__ == "__main__":
    main()
