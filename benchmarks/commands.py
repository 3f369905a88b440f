"""Time every command, and its Python function, on a small input, a usual one and ten times that.

    python benchmarks/commands.py CORPUS EMBER2024_all.model [--only NAME]... [--size small|usual|tenfold]... [--cold]

CORPUS holds harmless PE files. Tables are synthetic, with 600 columns. The command is timed as a new process,
and the function in this one, once its modules are imported. Each run has an empty cache of extracted files.
`--cold` also gives each command an empty cache of compiled code, as on first use.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from ground_truth.columns import NAMES, make_random_ngram_names
from measure import measure

import dehusk

SIZES = {"small": (500, 10), "usual": (5000, 40), "tenfold": (50_000, 400)}  # rows, files
FEATURE = "string_b'QQSV'"


def write_table(path: Path, rows: int) -> None:
    rng = np.random.default_rng(rows)
    label, packed = rng.random((2, rows)) < 0.5
    named = [name for names in NAMES.values() for name in names]
    columns = {"label": label, "packed": packed}
    for name in (*named, *make_random_ngram_names(550 - len(named), rng)):
        label_weight = rng.normal(0, 1.2 if name in named else 0.1)
        columns[name] = rng.logistic(size=rows) < -1.5 + label_weight * label + rng.normal(0, 0.4) * packed
    numbers = {f"pesection_{number}_size": rng.lognormal(9 + 0.1 * label, 1).round() for number in range(1, 51)}
    pd.concat([pd.DataFrame(columns).astype(np.uint8), pd.DataFrame(numbers)], axis=1).to_csv(path, index=False)


def copy_files(corpus: Path, directory: Path, count: int) -> Path:
    """Copy `count` random files of `corpus` to `directory`, and return the copy of median size."""
    paths = sorted(path for path in corpus.rglob("*") if path.is_file() and path.suffix != ".csv")
    sampled = [paths[index] for index in np.random.default_rng(count).permutation(len(paths))[:count]]
    (directory / "benign").mkdir(parents=True)
    copies = [shutil.copyfile(path, directory / "benign" / f"{index}.bin") for index, path in enumerate(sampled)]
    print(f"{count} files, {sum(path.stat().st_size for path in copies) / 1e6:.0f} MB")
    return sorted(copies, key=lambda path: path.stat().st_size)[count // 2]


def list_jobs(inputs: Path, one_file: Path, model: Path, out: Path) -> dict[str, tuple[str, list, dict]]:
    table, files, audited = inputs / "table.csv", inputs / "files", out / "audit"
    return {
        "convert": ("convert", [table], {"out": out / "table.dehusk"}),
        "audit": ("audit", [table], {"out": audited}),
        "report": ("report", [audited], {}),
        "compare": ("compare", [audited, audited], {}),
        "study": ("study", [table], {"model": "xgboost", "runs": 1, "out": out / "study"}),
        "mitigate": ("mitigate", [table], {"out": out / "mitigate"}),
        "inspect --data": ("inspect", [NAMES["api"][0]], {"data": table}),
        "inspect --files": ("inspect", [FEATURE], {"files": files}),
        "extract packware": ("extract", [files], {"features": "packware", "out": out / "packware.dehusk"}),
        "extract ember3": ("extract", [files], {"features": "ember3", "out": out / "ember.dehusk"}),
        "audit files": ("audit", [files], {"model": model, "out": out / "files"}),
        "why": ("why", [one_file], {"model": model}),
    }


def time_command(command: str, arguments: list, options: dict, cold: bool = False) -> str:
    flags = [part for name, value in options.items() for part in (f"--{name}", value)]
    with tempfile.TemporaryDirectory() as cache, measure() as cost:
        caches = {"DEHUSK_CACHE": cache} | ({"NUMBA_CACHE_DIR": f"{cache}/compiled"} if cold else {})
        command_line = [sys.executable, "-m", "dehusk", command, *map(str, [*arguments, *flags])]
        completed = subprocess.run(command_line, env=os.environ | caches, capture_output=True, text=True)
    return f"{cost.seconds:.1f} s" if completed.returncode in (0, 3) else f"failed: {completed.stderr[-300:]}"


def time_function(command: str, arguments: list, options: dict) -> str:
    function = getattr(dehusk, "rejudge" if command == "report" else command)
    with tempfile.TemporaryDirectory() as os.environ["DEHUSK_CACHE"], measure() as cost:
        function(*arguments, **options)
    return str(cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", action="append")
    parser.add_argument("--size", action="append", choices=SIZES)
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--no-command", action="store_true", help="time the functions alone")
    args = parser.parse_args()
    for size in args.size or SIZES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory, (rows, files) = Path(temporary_directory), SIZES[size]
            print(f"{size}: {rows:,} rows; ", end="")
            write_table(directory / "table.csv", rows)
            one_file = copy_files(args.corpus, directory / "files", files)
            cold, warm, python = (
                list_jobs(directory, one_file, args.model, directory / mode) for mode in ("cold", "warm", "python")
            )
            for name in args.only or warm:
                timings = [f"cold {time_command(*cold[name], cold=True)}"] if args.cold else []
                timings += [] if args.no_command else [f"command {time_command(*warm[name])}"]
                print(f"  {name:17}", *timings, f"function {time_function(*python[name])}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
