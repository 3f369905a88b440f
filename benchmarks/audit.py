"""Time a full audit of tables from wild_shaped.py at mix 3:2:0:5, and check that it finds the planted columns.

python benchmarks/audit.py TABLE.parquet... [--overhead]
"""

import argparse
import json
import tempfile
from pathlib import Path

from measure import measure

import dehusk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--overhead", action="store_true", help="audit the last table again, without permutations")
    args = parser.parse_args()
    for table in args.tables:
        causes = json.loads(table.with_suffix(".causes.json").read_text())
        planted = {name for names in causes.values() for name in names}
        with tempfile.TemporaryDirectory() as out, measure() as cost:
            result = dehusk.audit(table, mix="3:2:0:5", out=out)
        print(f"{table.name} (synthetic): {cost}; {result.summary.sentence}")
        print("  left out:", *result.datasets[0].left_out)
        for run in result.runs:
            share = sum(feature.importance for feature in run.features if feature.name in planted)
            print(
                f"  {run.leading_concept} leads; planted {share:.3f}, accuracy {run.accuracy:.3f}, "
                f"fidelity {run.fidelity:.3f}"
            )
    if args.overhead:
        with tempfile.TemporaryDirectory() as out, measure() as baseline_cost:
            dehusk.audit(table, mix="3:2:0:5", out=out, swaps=False)
        print(f"without permutations: {baseline_cost}; they add {cost.seconds / baseline_cost.seconds - 1:.1%}")


if __name__ == "__main__":
    main()
