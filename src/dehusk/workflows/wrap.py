"""`dehusk.wrap`: wrapped copies of harmless files, with a manifest that pairs them with their originals."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dehusk.core.errors import InputError
from dehusk.core.sample import Sample
from dehusk.data.manifest import DIRECTORY_LABELS, list_samples
from dehusk.runtime.output import check_replaceable, lock_directory, write_atomically
from dehusk.runtime.threads import get_thread_count
from dehusk.wrapping.batch import WrappingBatch
from dehusk.wrapping.manifest import JOURNAL_NAME, MANIFEST_NAME, SKIPPED_NAME, SkippedFile, render_csv
from dehusk.wrapping.originals import select_originals
from dehusk.wrapping.recipes import ORIGINAL_WRAPPER, Recipe, load_recipes

DEFAULT_TIMEOUT_SECONDS = 120.0


@dataclass(frozen=True)
class WrapResult:
    """What `wrap` wrote. As a path, it is the manifest, so it can be passed to `audit`."""

    manifest: Path
    counts: Mapping[str, int]  # files in the manifest, by wrapper; "none" counts the originals
    skipped: Sequence[SkippedFile]
    notes: Sequence[str]

    def __fspath__(self) -> str:
        return str(self.manifest)


def wrap(
    files: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    wrapper: Sequence[str] | str = (),
    recipes: str | os.PathLike[str] | None = None,
    malicious: str | None = None,
    workers: int | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> WrapResult:
    """Write wrapped copies of harmless PE files, and `manifest.csv`, to the directory `out`. No sample is run.

    Args:
        files: A directory or a manifest. Files that it labels malicious are skipped.
        out: The output directory. Copies that an earlier call finished are reused.
        wrapper: The names of the wrappers to use. By default, every one whose tool is installed.
        recipes: A TOML file of further wrappers.
        malicious: The manifest's label value for the malicious class.
        workers: The number of tools that run at once. By default, one per core.
        timeout: The seconds that a tool may take for one file.

    Raises:
        InputError: If the input is invalid; or, after the manifest is written, if the disk is full, the tool of a
            named wrapper is missing, or no copy was made.
    """
    if workers is not None and workers < 1:
        raise InputError(f"--workers is {workers}; it must be at least 1.")
    if not timeout > 0:
        raise InputError(f"--timeout is {timeout}; it must be a positive number of seconds.")
    selected = _select_recipes(load_recipes(None if recipes is None else Path(recipes).expanduser()), wrapper)
    input_path, directory = Path(files).expanduser(), Path(out).expanduser()
    for name in (MANIFEST_NAME, SKIPPED_NAME):
        check_replaceable(directory / name, lambda _: (directory / JOURNAL_NAME).is_file())
    originals, rejected = select_originals(_list_input_samples(input_path, directory, malicious))
    if not originals:
        raise InputError(
            f"No file in {input_path} can be wrapped. The first is {rejected[0][0].name}: {rejected[0][1]}."
        )

    with lock_directory(directory):
        (directory / JOURNAL_NAME).touch()
        batch = WrappingBatch(originals, selected, directory)
        batch.make_copies(workers or get_thread_count(), timeout)
        skipped = [SkippedFile(sample.name, "", reason) for sample, reason in rejected] + batch.list_failures()
        with write_atomically(directory / SKIPPED_NAME) as temporary_path:
            temporary_path.write_bytes(render_csv([SkippedFile._fields, *skipped]))

    counts, manifest = batch.count_copies(), directory / MANIFEST_NAME
    notes = _describe_missing_tools(selected)
    if (wrapper and notes) or not any(counts[name] for name in selected):
        first_failures = {failure.wrapper: failure for failure in reversed(skipped) if failure.wrapper}
        problems = notes + [
            f"{name} made no copy; for {first_failures[name].file}: {first_failures[name].reason}."
            for name in selected
            if not counts[name] and name in first_failures
        ]
        copy_count = sum(counts[name] for name in selected)
        summary = f"{manifest} lists {counts[ORIGINAL_WRAPPER]:,} originals and {copy_count:,} wrapped copies."
        raise InputError("\n".join([*problems, summary]))
    if unlabelled_count := sum(original.sample.malicious is None for original in originals):
        notes.append(f"The manifest labels the {unlabelled_count:,} unlabelled files benign.")
    return WrapResult(manifest, counts, skipped, notes)


def _select_recipes(recipes: dict[str, Recipe], names: Sequence[str] | str) -> dict[str, Recipe]:
    names = [names] if isinstance(names, str) else names
    if unknown_names := [name for name in names if name not in recipes]:
        raise InputError(f"--wrapper is {unknown_names[0]!r}; choose {', '.join(recipes)}, or add one with --recipes.")
    return {name: recipes[name] for name in names} or recipes


def _list_input_samples(input_path: Path, output_directory: Path, malicious: str | None) -> list[Sample]:
    """List `input_path` without the contents of `output_directory`, which may lie inside it."""
    if input_path.is_dir() and DIRECTORY_LABELS.get(input_path.resolve().name.lower()):
        raise InputError(f"The name of {input_path} labels its files malicious, and only harmless files are wrapped.")
    resolved_output = output_directory.resolve()
    if input_path.resolve() in (resolved_output, resolved_output / MANIFEST_NAME):
        raise InputError(f"--out {output_directory} would overwrite or add to the input. Choose another directory.")
    samples = list_samples(input_path, malicious)
    if input_path.is_dir() and resolved_output.is_relative_to(input_path.resolve()):
        samples = [sample for sample in samples if not sample.path.resolve().is_relative_to(resolved_output)]
        if not samples:
            raise InputError(f"{input_path} contains no files outside --out {output_directory}.")
    return samples


def _describe_missing_tools(recipes: Mapping[str, Recipe]) -> list[str]:
    return [
        f"{name} needs {' and '.join(tools)}, which was not found."
        + (f" Install it with: {recipe.install}." if recipe.install else "")
        for name, recipe in recipes.items()
        if (tools := recipe.find_missing_tools())
    ]
