"""How the time and memory of an audit grow with the number of files.

    python benchmarks/file_scale.py CORPUS/manifest.csv EMBER2024_all.model [--counts 2000 20000]

The files are copies of the corpus's files of at most --max-bytes, each with its own timestamp, so none is cached.
"""

import argparse
import struct
import tempfile
from pathlib import Path

import pandas as pd
from releases import time_command


def write_copies(corpus_manifest: Path, output_directory: Path, file_count: int, max_bytes: int) -> Path:
    """Write `file_count` distinct files, in whole groups of an original and its packed copy, and their manifest."""
    rows = pd.read_csv(corpus_manifest, dtype=str).sort_values(["group", "packed"])
    rows["data"] = [(corpus_manifest.parent / name).read_bytes() for name in rows.path]
    rows = rows[rows.data.map(len).groupby(rows.group).transform("max") <= max_bytes]
    records = []
    for index in range(file_count):
        copy_number, row = index // len(rows), rows.iloc[index % len(rows)]
        data = bytearray(row.data)
        timestamp_offset = struct.unpack_from("<I", data, 0x3C)[0] + 8
        struct.pack_into("<I", data, timestamp_offset, 1_600_000_000 + copy_number)
        (output_directory / f"{index}.exe").write_bytes(data)
        records.append((f"{index}.exe", row.label, row.packed, f"{row.group}-{copy_number}"))
    manifest = output_directory / "manifest.csv"
    pd.DataFrame(records, columns=["path", "label", "packed", "group"]).to_csv(manifest, index=False)
    return manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[2000, 20_000])
    parser.add_argument("--max-bytes", type=int, default=100_000)
    args = parser.parse_args()
    for file_count in args.counts:
        with tempfile.TemporaryDirectory() as directory:
            manifest = write_copies(args.manifest, Path(directory), file_count, args.max_bytes)
            command = ["audit", manifest, "--model", args.model]
            _, outcome = time_command(Path(__file__).parents[1] / "src", command, is_first_use=False)
            print(f"{file_count:,} files: {outcome}", flush=True)


if __name__ == "__main__":
    main()
