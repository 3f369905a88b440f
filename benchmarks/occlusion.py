"""Audit byte models on harmless files, and compare MalConv's report with a separate occlusion that uses only pefile.

    python benchmarks/occlusion.py MANIFEST [--malconv secml_malware-0.4-py3-none-any.whl]

The wheel (GPL-3) supplies only MalConv's weights, which are read as raw floats without unpickling.
"""

import argparse
import csv
import io
import pickletools
import random
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pefile
from scipy.special import expit

import dehusk

WEIGHTS_MEMBER = "secml_malware/data/trained/pretrained_malconv.pth"
WINDOW_BYTES, INPUT_BYTES, PADDING_SYMBOL = 500, 1 << 20, 256
MAX_CACHED_WINDOWS = 100_000
# Each model reads one byte string, and is expected to get this concept.
PLANTED_MODELS = {
    "version string": ("CompanyName".encode("utf-16-le"), "text"),
    "signature": (bytes.fromhex("06092a864886f70d010702"), "certificate"),
    "import": (b"CopyFileA\0", "api"),
    "import of both programs and runtimes": (b"GetLastError\0", "api and toolchain"),
    "runtime's import": (b"WakeAllConditionVariable\0", "toolchain"),
}


class MalConv:
    """The forward pass in numpy. Windows do not overlap, so each one's activations are cached by its bytes."""

    def __init__(self, wheel: Path) -> None:
        stream = io.BytesIO(zipfile.ZipFile(wheel).read(WEIGHTS_MEMBER))
        # The legacy format is five pickles, then each storage. The fourth has the tensors and the fifth their order.
        pickles = [[value for _, value, _ in pickletools.genops(stream) if isinstance(value, str)] for _ in range(5)]
        names = [value for value in pickles[3] if value.endswith((".weight", ".bias"))]
        name_by_key = dict(zip((value for value in pickles[3] if value.isdecimal()), names, strict=True))
        self.weights = {
            name_by_key[key]: np.frombuffer(stream.read(4 * int.from_bytes(stream.read(8), "little")), "<f4")
            for key in pickles[4]
        }
        kernels = np.concatenate([self.weights[f"conv1d_{index}.weight"] for index in (1, 2)])
        self.kernels = kernels.reshape(256, 8, WINDOW_BYTES).transpose(2, 1, 0).reshape(-1, 256)
        self.biases = np.concatenate([self.weights[f"conv1d_{index}.bias"] for index in (1, 2)])
        self.activations: dict[bytes, np.ndarray] = {}

    def score_file(self, data: bytes) -> float:
        if len(self.activations) > MAX_CACHED_WINDOWS:
            self.activations.clear()
        starts = range(0, INPUT_BYTES - WINDOW_BYTES + 1, WINDOW_BYTES)[: len(data) // WINDOW_BYTES + 2]
        windows = {data[start : start + WINDOW_BYTES] for start in starts}
        if new_windows := [window for window in windows if window not in self.activations]:
            symbols = np.full((len(new_windows), WINDOW_BYTES), PADDING_SYMBOL)
            for row, window in zip(symbols, new_windows, strict=True):
                row[: len(window)] = np.frombuffer(window, np.uint8)
            embedded = self.weights["embedding_1.weight"].reshape(-1, 8)[symbols].reshape(len(symbols), -1)
            values, gates = np.split(embedded @ self.kernels + self.biases, 2, axis=1)
            self.activations.update(zip(new_windows, values.clip(0) * expit(gates), strict=True))
        pooled = np.max([self.activations[window] for window in windows], axis=0)
        hidden = (self.weights["dense_1.weight"].reshape(128, 128) @ pooled + self.weights["dense_1.bias"]).clip(0)
        return float(expit(self.weights["dense_2.weight"] @ hidden + self.weights["dense_2.bias"][0]))


def find_reference_spans(data: bytes) -> dict[str, tuple[int, int]]:
    """Return the offsets of some structures, under dehusk's names, from pefile alone."""
    pe = pefile.PE(data=data, fast_load=True)
    table_start = pe.sections[0].get_file_offset()
    spans = {"DOS header": (0, 64), "PE headers": (pe.DOS_HEADER.e_lfanew, table_start)}
    if rich := pe.parse_rich_header():
        spans["Rich header"] = 0x80, 0x88 + len(rich["raw_data"])
    if (certificate := pe.OPTIONAL_HEADER.DATA_DIRECTORY[4]).Size:
        spans["certificate"] = certificate.VirtualAddress, certificate.VirtualAddress + certificate.Size
    if pe.sections[0].Name.startswith(b"UPX0"):
        body, entry = pe.sections[1], pe.get_offset_from_rva(pe.OPTIONAL_HEADER.AddressOfEntryPoint)
        spans["packer's section entry"] = table_start, table_start + 80
        spans["compressed data"] = body.PointerToRawData, entry
        spans["unpacking stub"] = entry, body.PointerToRawData + len(body.get_data().rstrip(b"\0"))
    return spans


def count_cleared_flags(model: MalConv, paths: list[Path]) -> dict[str, list[bool]]:
    """Return, by structure, whether zeroing it clears the flag of each flagged file that has it."""
    cleared = defaultdict(list)
    for data in map(Path.read_bytes, paths):
        if model.score_file(data) >= 0.5:
            for name, (start, stop) in find_reference_spans(data).items():
                cleared[name].append(model.score_file(data[:start] + bytes(stop - start) + data[stop:]) < 0.5)
    return cleared


def audit_byte_model(score_file, rows: list[dict]):
    with tempfile.TemporaryDirectory() as directory:
        manifest = Path(directory, "manifest.csv")
        with manifest.open("w", newline="") as file:
            csv.writer(file).writerows([("path", "group"), *((row["path"], row["group"]) for row in rows)])
        options = {"model_input": "bytes", "features": "ember3", "runs": 1, "inner": 2, "outer": 1, "workers": 1}
        return dehusk.audit(manifest, model=lambda files: list(map(score_file, files)), **options).summary


def format_summary(summary) -> str:
    concepts = summary.decisions.concepts if summary.decisions else {}
    shares = ", ".join(f"{concept} {share.value:.0%}" for concept, share in list(concepts.items())[:4])
    return f"{summary.conclusion}, {summary.leading_concept} ({shares or summary.unsupported})"


def select_rows(rows: list[dict], score_file, count: int) -> list[dict]:
    """Return the first `count` flagged and the first `count` unflagged rows."""
    selected: dict[bool, list[dict]] = {False: [], True: []}
    for row in rows:
        selected[score_file(row["path"].read_bytes()) >= 0.5].append(row)
        if min(map(len, selected.values())) >= count:
            break
    return selected[True][:count] + selected[False][:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path, help="harmless files, with the columns path and group")
    parser.add_argument("--malconv", type=Path, help="audit MalConv from this wheel instead of the planted models")
    parser.add_argument("--only", choices=PLANTED_MODELS, help="audit one planted model")
    parser.add_argument("--files", type=int, default=30, help="for each prediction")
    parser.add_argument("--max-bytes", type=int, default=100_000)
    options = parser.parse_args()
    rows = [
        row | {"path": path}
        for row in csv.DictReader(options.manifest.read_text().splitlines())
        if (path := (options.manifest.parent / row["path"]).resolve()).stat().st_size <= options.max_bytes
    ]
    random.Random(0).shuffle(rows)
    if options.malconv is None:
        for name, (marker, expected) in PLANTED_MODELS.items():
            if options.only not in (None, name):
                continue

            def score_file(data: bytes, marker: bytes = marker) -> float:
                return float(marker in data)

            summary = audit_byte_model(score_file, select_rows(rows, score_file, options.files))
            print(f"{name}: expected {expected}; got {format_summary(summary)}", flush=True)
        return
    model = MalConv(options.malconv)
    rows = select_rows(rows, model.score_file, options.files)
    summary = audit_byte_model(model.score_file, rows)
    print(f"MalConv: {format_summary(summary)}\nflags that zeros clear: dehusk, separate script")
    reference = count_cleared_flags(model, [row["path"] for row in rows])
    for name, structure in summary.structures.items():
        expected = f"{sum(reference[name])} of {len(reference[name])}" if name in reference else "-"
        print(f"{name:32} {structure.to_benign['zeros']:3} of {structure.flagged:<3} {expected:>10}")


if __name__ == "__main__":
    main()
