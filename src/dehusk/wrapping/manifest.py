"""The files that describe an output directory: its manifest, its list of skipped files and its journal."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dehusk.core.text import escape_formula
from dehusk.features.bookkeeping import get_bookkeeping_kind, normalise_name
from dehusk.wrapping.originals import Original

MANIFEST_NAME, SKIPPED_NAME, JOURNAL_NAME = "manifest.csv", "skipped.csv", ".dehusk-wrap.jsonl"
MANIFEST_COLUMNS = ("path", "label", "group", "wrapper", "packed", "sha256")
# Input columns that MANIFEST_COLUMNS replace.
_REPLACED_KINDS = ("label", "malicious", "benign", "packed", "hash")
# Input columns that are true only of the original, or that would compete with MANIFEST_COLUMNS for a role.
_RENAMED_KINDS = ("group", "path", "packer_name")
_RENAMED_COLUMNS = ("wrapper", "size", "signed")


class Copy(NamedTuple):
    """One planned row of the manifest."""

    original: Original
    wrapper: str
    path: str  # relative to the output directory
    is_packed: bool | None
    recipe_digest: str  # empty for the copy of the original

    @property
    def journal_key(self) -> str:
        return f"{self.original.sha256} {self.recipe_digest} {self.path}"


class SkippedFile(NamedTuple):
    file: str
    wrapper: str  # empty if the file was skipped for every wrapper
    reason: str


def render_manifest(copies: Sequence[Copy], digests: Mapping[str, str]) -> bytes:
    """Return the manifest of those `copies` whose path has a SHA-256 in `digests`."""
    input_columns = _name_input_columns(copies[0].original.sample.cells)
    rows = [
        (
            *(copy.path, "benign", copy.original.sha256, copy.wrapper),
            *({True: "1", False: "0", None: ""}[copy.is_packed], digests[copy.path]),
            *(copy.original.sample.cells[name] or "" for name in input_columns),
        )
        for copy in copies
        if copy.path in digests
    ]
    return render_csv([(*MANIFEST_COLUMNS, *input_columns.values()), *rows])


def render_csv(rows: Iterable[Sequence[str]]) -> bytes:
    """Return `rows` as UTF-8 CSV, with formulas escaped."""
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_formula, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def read_journal(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each copy that an earlier run finished, by `Copy.journal_key`."""
    digests = {}
    for line in (directory / JOURNAL_NAME).read_bytes().splitlines():
        with suppress(ValueError, TypeError):  # a full disk can truncate a line
            key, digest = json.loads(line)
            digests[key] = digest
    return digests


def append_to_journal(directory: Path, copy: Copy, digest: str) -> None:
    """Record that `copy` is finished and has the SHA-256 `digest`."""
    with (directory / JOURNAL_NAME).open("a", encoding="ascii") as journal:
        journal.write("\n" + json.dumps([copy.journal_key, digest]))  # the leading newline ends a truncated line


def _name_input_columns(names: Iterable[str]) -> dict[str, str]:
    """Return the output name of each column of the input manifest that is kept."""
    kinds = {name: get_bookkeeping_kind(name) for name in names}
    return {
        name: f"input_{name}" if kind in _RENAMED_KINDS or normalise_name(name) in _RENAMED_COLUMNS else name
        for name, kind in kinds.items()
        if kind not in _REPLACED_KINDS
    }
