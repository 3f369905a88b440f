"""Make the missing copies in an output directory, in parallel, and write its manifest however the run ends."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from threading import Lock

from dehusk.core.errors import InputError
from dehusk.pe.files import read_file
from dehusk.pe.image import MalformedFileError
from dehusk.runtime.output import write_atomically
from dehusk.runtime.progress import track_progress
from dehusk.wrapping.manifest import MANIFEST_NAME, Copy, SkippedFile, append_to_journal, read_journal, render_manifest
from dehusk.wrapping.originals import Original
from dehusk.wrapping.recipes import ORIGINAL_WRAPPER, ORIGINALS_DIRECTORY, Recipe
from dehusk.wrapping.tools import ToolError, ToolRunner, ToolTimeoutError

MAX_CONSECUTIVE_TIMEOUTS = 3  # after these, a wrapper's remaining files are skipped


class WrappingBatch:
    """The copies of `originals` under each of `recipes`, in the locked `output_directory`."""

    def __init__(self, originals: Sequence[Original], recipes: Mapping[str, Recipe], output_directory: Path) -> None:
        self._recipes, self._output_directory = recipes, output_directory
        self._copies = _plan_copies(originals, recipes)
        self._digests = self._find_finished_copies()  # SHA-256 by `Copy.path`
        self._failures: dict[str, str] = {}  # reason by `Copy.path`
        self._setup_directories: dict[str, Path] = {}
        self._wrapper_failures: dict[str, str] = {}  # reason by wrapper, for one that cannot make any more copies
        self._timeout_counts = Counter[str]()
        self._lock = Lock()

    def make_copies(self, worker_count: int, timeout_seconds: float) -> None:
        """Make every unfinished copy, then write the manifest of all finished ones.

        An interruption or an I/O error stops the tools, and is raised only after the manifest is written.
        """
        manifest_path = self._output_directory / MANIFEST_NAME
        stop_reason = None
        with write_atomically(manifest_path) as temporary_path:
            # Reserve space for the longest possible manifest, which is overwritten in place even if the disk fills.
            all_digests = dict.fromkeys((copy.path for copy in self._copies), "0" * 64)
            temporary_path.write_bytes(render_manifest(self._copies, all_digests))
            try:
                self._run_tools(worker_count, timeout_seconds)
            except BaseException as error:
                stop_reason = error
            with temporary_path.open("r+b") as file:
                file.write(render_manifest(self._copies, self._digests))
                file.truncate()
        if isinstance(stop_reason, OSError):
            raise InputError(
                f"Cannot write to {self._output_directory}: {stop_reason.strerror or stop_reason}. {manifest_path} "
                f"lists the {len(self._digests):,} finished files. Correct that, and repeat the command to resume."
            ) from stop_reason
        if stop_reason:
            raise stop_reason

    def count_copies(self) -> dict[str, int]:
        """Return the number of finished files for ORIGINAL_WRAPPER and for each recipe."""
        counts = Counter(copy.wrapper for copy in self._copies if copy.path in self._digests)
        return {wrapper: counts[wrapper] for wrapper in (ORIGINAL_WRAPPER, *self._recipes)}

    def list_failures(self) -> list[SkippedFile]:
        """Return the copies that were attempted and not made, in the manifest's order."""
        return [
            SkippedFile(copy.original.sample.name, copy.wrapper, self._failures[copy.path])
            for copy in self._copies
            if copy.path in self._failures
        ]

    def _find_finished_copies(self) -> dict[str, str]:
        """Return the SHA-256, by path, of each copy that is in the journal and is unchanged on disk."""
        journal, digests = read_journal(self._output_directory), {}
        for copy in self._copies:
            if expected := journal.get(copy.journal_key):
                with suppress(MalformedFileError):
                    if hashlib.sha256(read_file(self._output_directory / copy.path)).hexdigest() == expected:
                        digests[copy.path] = expected
        return digests

    def _run_tools(self, worker_count: int, timeout_seconds: float) -> None:
        missing_tools = {name for name, recipe in self._recipes.items() if recipe.find_missing_tools()}
        pending: dict[str, list[Copy]] = {}  # by the original's SHA-256
        for copy in self._copies:
            if copy.path not in self._digests and copy.wrapper not in missing_tools:
                pending.setdefault(copy.original.sha256, []).append(copy)
        with (
            tempfile.TemporaryDirectory(dir=self._output_directory, prefix=".dehusk-") as work_directory,
            ThreadPoolExecutor(worker_count) as executor,
        ):
            runner = ToolRunner(Path(work_directory), timeout_seconds)
            try:
                for wrapper in {copy.wrapper for copies in pending.values() for copy in copies} - {ORIGINAL_WRAPPER}:
                    try:
                        self._setup_directories[wrapper] = runner.run_setup(self._recipes[wrapper])
                    except ToolError as error:
                        self._wrapper_failures[wrapper] = f"setup failed: {error}"
                futures = [executor.submit(self._wrap_original, copies, runner) for copies in pending.values()]
                for future in track_progress(as_completed(futures), "Wrapping", len(futures)):
                    future.result()
            finally:
                runner.cancel_tools()
                executor.shutdown(cancel_futures=True)

    def _wrap_original(self, copies: list[Copy], runner: ToolRunner) -> None:
        """Make `copies`, which share an original. Its own copy is first, so no manifest lists a copy without it."""
        original = copies[0].original
        try:
            content = read_file(original.sample.path)
            if hashlib.sha256(content).hexdigest() != original.sha256:
                raise MalformedFileError("it changed while dehusk was running")
        except MalformedFileError as error:
            self._failures |= {copy.path: error.reason for copy in copies}
            return
        for copy in copies:
            try:
                digest = hashlib.sha256(self._write_copy(copy, content, runner)).hexdigest()
            except ToolError as error:
                self._failures[copy.path] = str(error)
                self._count_timeouts(copy.wrapper, error)
                continue
            self._count_timeouts(copy.wrapper, None)
            with self._lock:
                self._digests[copy.path] = digest
                append_to_journal(self._output_directory, copy, digest)

    def _write_copy(self, copy: Copy, content: bytes, runner: ToolRunner) -> bytes:
        destination = self._output_directory / copy.path
        if copy.wrapper == ORIGINAL_WRAPPER:
            runner.store_file(content, destination)
            return content
        recipe = self._recipes[copy.wrapper]
        if recipe.requires_signature and not copy.original.is_signed:
            raise ToolError("it has no signature")
        if reason := self._wrapper_failures.get(copy.wrapper):
            raise ToolError(reason)
        suffix = ".dll" if copy.original.is_dll else ".exe"
        return runner.wrap_file(recipe, self._setup_directories[copy.wrapper], content, suffix, destination)

    def _count_timeouts(self, wrapper: str, error: ToolError | None) -> None:
        with self._lock:
            is_timeout = isinstance(error, ToolTimeoutError)
            self._timeout_counts[wrapper] = self._timeout_counts[wrapper] + 1 if is_timeout else 0
            if self._timeout_counts[wrapper] == MAX_CONSECUTIVE_TIMEOUTS:
                self._wrapper_failures[wrapper] = (
                    f"not attempted: {error} for {MAX_CONSECUTIVE_TIMEOUTS} files in a row"
                )


def _plan_copies(originals: Sequence[Original], recipes: Mapping[str, Recipe]) -> list[Copy]:
    recipe_digests = {wrapper: recipe.compute_digest() for wrapper, recipe in recipes.items()}
    copies = []
    for original in originals:
        path = f"{ORIGINALS_DIRECTORY}/{original.build_file_name()}"
        copies.append(Copy(original, ORIGINAL_WRAPPER, path, original.is_packed, ""))
        for wrapper, recipe in recipes.items():
            path = f"{wrapper}/{original.build_file_name(recipe.suffix)}"
            is_packed = original.is_packed if recipe.packed is None else recipe.packed
            copies.append(Copy(original, wrapper, path, is_packed, recipe_digests[wrapper]))
    return copies
