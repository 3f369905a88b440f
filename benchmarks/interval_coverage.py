"""How often an audit's 95% intervals contain the true value, on synthetic tables with and without groups.

python benchmarks/interval_coverage.py [--audits 300]
"""

import argparse

import numpy as np
import pandas as pd

import dehusk

ARTIFACT, BEHAVIOUR = "pesection_1_entropy", "imp_createremotethread"
DESIGNS = {"300 independent rows": (300, 1), "30 groups of 10": (30, 10)}
POPULATION_GROUP_COUNT = 1_000_000
THRESHOLD = 0.5


def draw_table(rng, group_count, group_size):
    """Rows of a group share 80% of the variance of both latent variables."""
    latent = np.sqrt(0.8) * rng.normal(size=(2, group_count, 1)) + np.sqrt(0.2) * rng.normal(
        size=(2, group_count, group_size)
    )
    entropy, imported = latent.reshape(2, -1)
    table = pd.DataFrame({ARTIFACT: 6 + entropy, BEHAVIOUR: (imported > 0) * 1})
    return table.assign(
        label=(score_rows(table) >= THRESHOLD) * 1,
        packed=0,
        group=np.repeat(np.arange(group_count), group_size),
    )


def score_rows(rows):
    return 1 / (1 + np.exp(0.8 - (rows[ARTIFACT] - 6) - 1.6 * rows[BEHAVIOUR]))


def compute_true_values():
    """With two concepts, a decision share is the mean of the credits in both orders."""
    rng = np.random.default_rng(0)
    table = draw_table(rng, POPULATION_GROUP_COUNT, 1)
    scores = score_rows(table).to_numpy()
    flagged, unflagged = (
        table[mask].sample(len(table), replace=True, random_state=rng).reset_index(drop=True)
        for mask in (scores >= THRESHOLD, scores < THRESHOLD)
    )
    moved_first = score_rows(unflagged.assign(**{ARTIFACT: flagged[ARTIFACT]})) >= THRESHOLD
    moved_last = score_rows(flagged.assign(**{ARTIFACT: unflagged[ARTIFACT]})) < THRESHOLD
    partners = rng.permutation(len(table))
    permuted_scores = score_rows(table.assign(**{ARTIFACT: table[ARTIFACT].to_numpy()[partners]}))
    return {
        "decision share": (moved_first.mean() + moved_last.mean()) / 2,
        "score reliance": np.abs(permuted_scores - scores).sum() / np.abs(scores[partners] - scores).sum(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audits", type=int, default=300)
    audit_count, true_values = parser.parse_args().audits, compute_true_values()
    print("true values (synthetic):", {name: round(float(value), 4) for name, value in true_values.items()})
    for design, shape in DESIGNS.items():
        covered = {name: [] for name in true_values}
        for seed in range(audit_count):
            table = draw_table(np.random.default_rng([seed, *shape]), *shape)
            summary = dehusk.audit(table, score_rows, runs=1, seed=seed, inner=1, outer=1).summary
            estimates = summary.decisions.verdicts["artifact"], summary.swaps.verdicts["artifact"].reliance
            for (name, true_value), estimate in zip(true_values.items(), estimates, strict=True):
                covered[name].append(estimate.low <= true_value <= estimate.high)
        print(f"{design}: " + ", ".join(f"{name} {np.mean(hits):.1%}" for name, hits in covered.items()), flush=True)


if __name__ == "__main__":
    main()
