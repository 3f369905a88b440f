"""Find and read report files under resource limits, match them to table rows, and spool their observations."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Source
from dehusk.core.errors import InputError
from dehusk.core.text import truncate_text
from dehusk.features.bookkeeping import get_bookkeeping_kind
from dehusk.formats.behaviour.capa import read_capa, read_capa_lines
from dehusk.formats.behaviour.cape import read_cape
from dehusk.formats.behaviour.report import DIGEST_PATTERN, Report
from dehusk.runtime.directories import list_files
from dehusk.runtime.isolation import Failure, map_isolated
from dehusk.runtime.progress import track_progress

TIMEOUT_SECONDS = 120.0  # per report
MEMORY_LIMIT_BYTES = 3 << 30  # includes the memory-mapped text
JSON_SUFFIXES, JSONL_SUFFIXES = (".json", ".json.gz"), (".jsonl", ".jsonl.gz")
DIGEST_LENGTHS = (32, 40, 64)  # in hexadecimal digits: MD5, SHA-1, SHA-256


class RowIndex:
    """An index from file hashes to the rows of `source`. Raises `InputError` if no column holds a hash."""

    def __init__(self, source: Source) -> None:
        table = source.table
        self._rows_by_digest: dict[str, list[int]] = defaultdict(list)
        self._has_digest = np.zeros((table.n_rows, len(DIGEST_LENGTHS)), bool)
        column_kinds = {
            index: get_bookkeeping_kind(column.name)
            for index, column in enumerate(table.columns)
            if column.categories is not None
        }
        # Fall back to identifiers and paths, because some tables have the hash only as the file name.
        for accepted_kinds in (("hash",), ("identifier", "path")):
            for index in (index for index, kind in column_kinds.items() if kind in accepted_kinds):
                values, codes = table.factorize_column(index)
                stems = [value.replace("\\", "/").rpartition("/")[2].split(".")[0].strip().lower() for value in values]
                digests = [stem if DIGEST_PATTERN.fullmatch(stem) else None for stem in stems] + [None]
                for row, code in enumerate(codes.tolist()):
                    if digest := digests[code]:
                        self._rows_by_digest[digest].append(row)
                        self._has_digest[row, _get_algorithm_index(digest)] = True
            if self._rows_by_digest:
                return
        raise InputError(f"Reports are joined by hash, and {source.name} has no sha256, sha1 or md5 column.")

    def find_rows(self, digests: Sequence[str]) -> list[int]:
        """Return the sorted indices of the rows of the file with `digests`, which are ordered strongest first.

        Only the strongest algorithm that a row shares with `digests` is compared, because MD5 collisions are feasible.
        """
        rows: set[int] = set()
        for index, digest in enumerate(digests):
            stronger_algorithms = [_get_algorithm_index(stronger) for stronger in digests[:index]]
            candidates = self._rows_by_digest.get(digest, ())
            rows.update(row for row in candidates if not self._has_digest[row, stronger_algorithms].any())
        return sorted(rows)


@dataclass
class ReportCollection:
    """The reports of one tool, matched to rows, with their observations in the temporary file `spool`.

    A row keeps only its first report, because a union would grow with the number of times that the sample was run.
    """

    tool: str
    spool: IO[str]
    versions: Array  # (rows,) value in `version_names`; -1 where the row has no report
    version_names: dict[str, int] = field(default_factory=dict)
    excluded_columns: set[str] = field(default_factory=set)
    duplicate_count: int = 0  # reports whose rows already had one
    unmatched_count: int = 0  # reports that match no row

    @property
    def covered(self) -> Array:
        """(rows,) bool: whether the row has a report."""
        return self.versions >= 0

    def add_report(self, report: Report, rows: list[int]) -> None:
        """Assign `report` to those of the row indices `rows` that have none yet."""
        if not (new_rows := [row for row in rows if self.versions[row] < 0]):
            self.duplicate_count += bool(rows)
            self.unmatched_count += not rows
            return
        self.versions[new_rows] = self.version_names.setdefault(truncate_text(report.version), len(self.version_names))
        self.excluded_columns.update(report.excluded_columns)
        self.spool.write(json.dumps([new_rows, list(dict.fromkeys(report.observed_columns))]) + "\n")

    def iter_observations(self, row_mask: Array) -> Iterator[tuple[list[int], list[str]]]:
        """Yield the row indices and observed column names of each report whose first row is in the (rows,) mask."""
        self.spool.seek(0)
        for rows, names in map(json.loads, self.spool):
            if row_mask[rows[0]]:
                yield rows, names


def read_reports(option: str, paths: Sequence[Path], skipped: dict[str, str]) -> Iterator[Report]:
    """Yield the reports at `paths`. Each JSON file is read in an isolated process.

    Args:
        option: "cape" or "capa", the command-line option that supplied `paths`. Only capa accepts JSONL.
        paths: Files, or directories to search recursively.
        skipped: Receives the reason for each file, or group of lines, that yields no report.
    """
    display_names = _find_report_files(option, paths)
    jsonl_paths = {path for path in display_names if option == "capa" and path.name.lower().endswith(JSONL_SUFFIXES)}
    json_paths = [path for path in display_names if path not in jsonl_paths]
    read_report: Callable[[Path], Report] = read_cape if option == "cape" else read_capa
    outcomes = map_isolated(
        read_report, json_paths, timeout_seconds=TIMEOUT_SECONDS, memory_limit_bytes=MEMORY_LIMIT_BYTES
    )
    for path, outcome in track_progress(outcomes, f"Reading {option} reports", len(json_paths)):
        if isinstance(outcome, Failure):
            skipped[display_names[path]] = outcome.reason
        else:
            yield outcome
    for path in sorted(jsonl_paths):
        error_counts: Counter[str] = Counter()
        try:
            for entry in read_capa_lines(path):
                if isinstance(entry, Report):
                    yield entry
                else:
                    error_counts[entry.partition(":")[0]] += 1
        except InputError as error:
            skipped[display_names[path]] = str(error)
        for rank, (reason, count) in enumerate(error_counts.most_common(), 1):
            key_suffix = f", {rank}" if rank > 1 else ""  # keeps the keys unique when counts are equal
            skipped[f"{display_names[path]} ({count:,} of its lines{key_suffix})"] = reason


def _find_report_files(option: str, paths: Sequence[Path] | Path) -> dict[Path, str]:
    """Return each report file with a display name that contains no absolute path."""
    display_names: dict[Path, str] = {}
    suffixes = JSON_SUFFIXES + (JSONL_SUFFIXES if option == "capa" else ())
    paths = [Path(paths)] if isinstance(paths, str | Path) else paths
    for root in (Path(path).expanduser().resolve() for path in paths):
        candidates = [root]
        if root.is_dir():
            # A directory in this list cannot be listed, and is reported as a skipped file.
            candidates = [path for path in list_files(root) if path.name.lower().endswith(suffixes) or path.is_dir()]
        if not (files := [path for path in candidates if path.is_file() or (path.is_dir() and path != root)]):
            problem = f"holds no {' or '.join(suffixes)} file" if root.is_dir() else "is not a file or directory"
            raise InputError(f"--{option}: {root} {problem}.")
        display_names |= {file: truncate_text(file.relative_to(root.parent).as_posix(), 300) for file in files}
    return display_names


def _get_algorithm_index(digest: str) -> int:
    return DIGEST_LENGTHS.index(len(digest))
