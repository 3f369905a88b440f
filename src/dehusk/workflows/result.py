"""The result that Python callers receive, and its output directory."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from dehusk.core.errors import InputError
from dehusk.runtime.output import LOCK_NAME, has_file_prefix, lock_directory, write_atomically
from dehusk.schema.migrations import migrate_result
from dehusk.schema.result import SCHEMA_VERSION, ResultDocument

if TYPE_CHECKING:
    import pandas as pd

RESULT_FILE = "result.json"
STUDY_FILE = "study.toml"
OUTPUT_INDEX_FILE = ".dehusk-files"  # lists the files of an output directory that dehusk may replace
STANDARD_FILES = (RESULT_FILE, "report.html", "summary.md")
# (bytes, maximum offset). Users have files of these names too, so the content must show that dehusk wrote them.
FILE_SIGNATURES = {
    RESULT_FILE: (b'"tool": "dehusk"', 64),
    "report.html": (b" dehusk</title>", 1 << 14),
    "summary.md": (b"## dehusk ", 0),
    "files.csv": (b"file,sha256,category,", 0),
}


class Result(ResultDocument):
    """The content of result.json, with methods to read, save and display it."""

    @classmethod
    def read(cls, source: str | os.PathLike[str]) -> Result:
        """Read `source`, an output directory or its result.json."""
        path = Path(source) / RESULT_FILE if Path(source).is_dir() else Path(source)
        try:
            stored = json.loads(path.read_bytes())
            if stored["schema_version"] > SCHEMA_VERSION:
                raise InputError(
                    f"{path} has format {stored['schema_version']}; this dehusk reads {SCHEMA_VERSION}. Upgrade."
                )
            return cls.model_validate(migrate_result(stored))
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except ValidationError as error:
            raise InputError(f"{path} is malformed at {'.'.join(map(str, error.errors()[0]['loc']))}.") from None
        except KeyError, TypeError, ValueError, RecursionError:
            raise InputError(f"{path} is not a dehusk result.") from None

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write result.json, report.html and the other outputs to the directory `folder`."""
        with open_result_writer(folder) as writer:
            writer.write(self)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return a DataFrame for each CSV file of the report, keyed by the file's stem."""
        from dehusk.report.table_export import build_dataframes

        return build_dataframes(self)

    def _repr_html_(self) -> str:
        from dehusk.report.page import render_notebook_frame

        return render_notebook_frame(self)

    def __repr__(self) -> str:
        return f"<Result of {self.kind}: {self.summary.conclusion}. {self.summary.sentence}>"

    __str__ = __repr__


class ResultWriter:
    """Writes to a locked output `directory`. If that is None, it writes nothing."""

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory

    def write(self, result: Result, extra: dict[str, bytes] | None = None) -> None:
        """Write result.json, the rendered outputs and the `extra` files (content by relative path).

        All files are complete before the first is moved into place, so an interruption leaves the old result intact.
        """
        if self.directory is None:
            return
        files = _render_files(result) | (extra or {})
        previous_names = self.check_file_names(files)
        # Leftover files would be mistaken for part of this result, or disclose what it redacts. Saved models and row
        # lists cannot be rendered, so they are kept when the same run is only rendered again.
        kept_names = {name for name in previous_names if not _is_rendered_name(name)} - files.keys()
        if kept_names and (extra is not None or not _is_same_run(_read_stored_result(self.directory), result)):
            kept_names = set()
        _write_index(self.directory, previous_names | files.keys())
        with ExitStack() as stack:
            for name, content in files.items():
                stack.enter_context(write_atomically(self.directory / name)).write_bytes(content)
        for name in previous_names - files.keys() - kept_names:
            (self.directory / name).unlink(missing_ok=True)
        _write_index(self.directory, kept_names | files.keys())

    def check_file_names(self, names: Collection[str]) -> set[str]:
        """Return the names that earlier runs wrote here. Raise InputError if any other file has one of `names`."""
        assert self.directory is not None
        owned_names = _list_owned_names(self.directory)
        for name in names:
            if (path := self.directory / name).exists() and name not in owned_names:
                raise InputError(f"{path} was not written by dehusk. Move it, or choose another --out.")
        return owned_names


@contextmanager
def open_result_writer(directory: str | os.PathLike[str] | None) -> Iterator[ResultWriter]:
    """Lock the output `directory` and yield its writer, having checked that the standard files may be replaced."""
    if directory is None:
        yield ResultWriter(None)
        return
    directory = Path(directory).expanduser()
    with lock_directory(directory):
        writer = ResultWriter(directory)
        writer.check_file_names(STANDARD_FILES)
        yield writer


def _render_files(result: Result) -> dict[str, bytes]:
    from dehusk.report.outputs import render_outputs

    files = {RESULT_FILE: result.model_dump_json(indent=1).encode(), **render_outputs(result)}
    if result.study:
        from dehusk.workflows.study_config import format_study_config

        files[STUDY_FILE] = format_study_config(result.provenance.settings, result.provenance.versions)
    return files


def _is_rendered_name(name: str) -> bool:
    return name in FILE_SIGNATURES or name == STUDY_FILE or name.startswith(("tables/", "figures/"))


def _is_same_run(stored: Result | None, result: Result) -> bool:
    def identify(result: Result) -> tuple[object, ...]:
        digests = [dataset.digest for dataset in result.datasets]
        return result.kind, result.redacted, digests, result.provenance.model_dump_json()

    return stored is not None and identify(stored) == identify(result)


def _read_stored_result(directory: Path) -> Result | None:
    with suppress(InputError):
        return Result.read(directory)
    return None


def _write_index(directory: Path, names: Collection[str]) -> None:
    with write_atomically(directory / OUTPUT_INDEX_FILE) as temporary_path:
        temporary_path.write_text("\n".join(sorted(names)), "utf-8")


def _list_owned_names(directory: Path) -> set[str]:
    """Return the relative paths of the files in `directory` that dehusk wrote."""
    index_path = directory / OUTPUT_INDEX_FILE
    names = index_path.read_text("utf-8", "replace").splitlines() if index_path.is_file() else []
    return {
        name
        for name in names or _list_unindexed_names(directory)
        if (path := directory / name).is_file()
        and path.resolve().is_relative_to(directory.resolve())
        and (name not in FILE_SIGNATURES or has_file_prefix(path, *FILE_SIGNATURES[name]))
    }


def _list_unindexed_names(directory: Path) -> list[str]:
    """Return the outputs of the result.json in `directory`, a copy that lacks the hidden index file."""
    names = list(FILE_SIGNATURES)
    has_other_files = any(path.name not in (*names, LOCK_NAME) for path in directory.iterdir())
    if not has_other_files or (stored := _read_stored_result(directory)) is None:
        return names
    for name, content in _render_files(stored).items():
        # The start of a file (its CSV header, comment or magic number) is the same in every release.
        if (directory / name).is_file() and has_file_prefix(directory / name, content.splitlines()[0][:16]):
            names.append(name)
    return [*names, *(stored.mitigation.saved if stored.mitigation else ())]
