"""Time whole commands beside another checkout of dehusk, on the same inputs and in one run.

    python benchmarks/releases.py OTHER/src CORPUS/manifest.csv EMBER2024_all.model CLAMP.csv [--only NAME]...

Each command runs as a new process with an empty feature cache. Compiled code must be cached in both checkouts, so run
the benchmark once beforehand. `--first-use` gives each command an empty cache of compiled code instead.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from measure import measure

FILE_COUNT = 500


def write_manifest(corpus_manifest: Path, path: Path) -> Path:
    """Write a manifest of FILE_COUNT files in whole groups, and return its file of median size."""
    rows = pd.read_csv(corpus_manifest, dtype=str).sort_values(["group", "packed"]).head(FILE_COUNT)
    rows["path"] = [str(corpus_manifest.resolve().parent / name) for name in rows.path]
    rows.to_csv(path, index=False)
    return sorted(map(Path, rows.path), key=lambda file: file.stat().st_size)[len(rows) // 2]


def time_command(source_directory: Path, arguments: list, *, is_first_use: bool) -> tuple[float, str]:
    """Return the wall time, and a line with the cost and the result."""
    with tempfile.TemporaryDirectory() as directory, measure() as cost:
        environment = os.environ | {"PYTHONPATH": str(source_directory), "DEHUSK_CACHE": f"{directory}/cache"}
        if is_first_use:
            environment["NUMBA_CACHE_DIR"] = f"{directory}/compiled"
        output = [] if arguments[0] == "why" else ["--out", f"{directory}/out"]
        command = [sys.executable, "-m", "dehusk", *map(str, arguments), *output]
        completed = subprocess.run(command, env=environment, capture_output=True, text=True)
        if completed.returncode not in (0, 3):
            raise SystemExit(completed.stderr)
        outcome = ""
        if output:
            summary = json.loads(Path(directory, "out/result.json").read_text())["summary"]
            accuracy = summary["balanced_accuracy"]
            outcome = f", {summary['conclusion']}" + (f", accuracy {accuracy['value']:.1%}" if accuracy else "")
    return cost.seconds, f"{cost}{outcome}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("other", "manifest", "model", "table"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--wide-table", type=Path, help="the full-width synthetic table")
    parser.add_argument("--large-model", type=Path, help="a LightGBM model of 1,000 trees of 1,500 leaves")
    parser.add_argument("--only", action="append")
    parser.add_argument("--first-use", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        manifest = Path(directory, "manifest.csv")
        commands = {
            "why": ["why", write_manifest(args.manifest, manifest), "--model", args.model],
            "files": ["audit", manifest, "--model", args.model],
            "table": ["audit", args.table],
            "mitigate": ["mitigate", args.table, "--rows", 800],
            "demo": ["demo"],
        }
        if args.wide_table:
            commands["wide-table"] = ["audit", args.wide_table, "--mix", "3:2:0:5"]
        if args.large_model:
            commands["large-model"] = ["audit", manifest, "--model", args.large_model]
        for name in args.only or commands:
            (other_seconds, other), (seconds, current) = (
                time_command(source_directory, commands[name], is_first_use=args.first_use)
                for source_directory in (args.other, Path(__file__).parents[1] / "src")
            )
            print(f"{name}: {other_seconds / seconds:.2f}x | other {other} | this {current}", flush=True)


if __name__ == "__main__":
    main()
