"""Joining of CAPE and capa flag columns to a table, such that the presence of a report cannot leak the label."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from dehusk.core.arrays import Array, count_words
from dehusk.core.dataset import UNKNOWN, Dataset, Source
from dehusk.core.errors import InputError
from dehusk.core.table import BITS, Column, Table
from dehusk.data.roles import RoleFinder
from dehusk.features.names import parse_feature
from dehusk.features.report_columns import parse_report_column
from dehusk.formats.behaviour.collection import ReportCollection, RowIndex, read_reports

MAX_COLUMNS = 4096  # per tool
MIN_FILE_SHARE = 0.005  # the share of files in which a name must occur to become a column
SMALL_CORPUS_FILES = 20  # up to this many files, a single occurrence is enough for a column
MAX_COUNTED_NAMES = 1_000_000  # distinct names kept in memory while counting
MAX_CLASS_IMBALANCE = 0.25  # a larger difference between the classes in report coverage or tool version gets a note


def join_dynamic_features(source: Source, *, cape: Sequence[Path] = (), capa: Sequence[Path] = ()) -> Source:
    """Return `source` with flag columns from the report files or directories `cape` and `capa`.

    Only rows that have a report from every tool are kept. Labels, used only to check coverage, are read according to
    `source.roles`.
    """
    paths_by_option = {option: paths for option, paths in (("cape", cape), ("capa", capa)) if paths}
    if not paths_by_option:
        return source
    index, labels, n_rows = RowIndex(source), _read_labels(source), source.table.n_rows
    skipped: dict[str, str] = {}
    selected_tools, notes = [], []
    with ExitStack() as stack:
        for option, paths in paths_by_option.items():
            tools: dict[str, ReportCollection] = {}
            skip_reasons: dict[str, str] = {}
            for report in read_reports(option, paths, skip_reasons):
                if report.tool not in tools:
                    spool = stack.enter_context(tempfile.TemporaryFile("w+", encoding="ascii"))
                    tools[report.tool] = ReportCollection(report.tool, spool, np.full(n_rows, -1))
                tools[report.tool].add_report(report, index.find_rows(report.digests))
            best, *others = _sort_by_coverage(option, list(tools.values()), skip_reasons, source.name)
            selected_tools.append(best)
            for other in others:  # static and dynamic capa detect different rules, so neither can replace the other
                if other.covered[best.covered].all():
                    selected_tools.append(other)
                else:
                    notes.append(f"{other.tool} results cover fewer rows than {best.tool} results, and are not joined.")
            skipped |= skip_reasons
        kept = np.all([tool.covered for tool in selected_tools], axis=0)
        notes += _describe_coverage(kept, labels, selected_tools)
        table = source.table if kept.all() else source.table.take_rows(np.flatnonzero(kept))
        for tool in selected_tools:
            names = _select_frequent_names(tool, kept)
            table = _append_flag_columns(table, names, _build_flag_bits(tool, kept, names))
            notes += _describe_joined_tool(tool, len(names), kept, labels)
    if skipped:
        # File names are omitted: reports are named after their sample's hash, and notes are never redacted.
        reason = next(iter(skipped.values()))
        notes.append(f"{len(skipped):,} report files were skipped in whole or in part; of the first: {reason}.")
    return replace(source, table=table, skipped={**source.skipped, **skipped}, notes=(*source.notes, *notes))


def find_dynamic_columns(dataset: Dataset) -> Array:
    """Return the table column indices of the inputs that came from CAPE or capa."""
    columns = dataset.table.columns
    return dataset.inputs[[parse_report_column(columns[index].name) is not None for index in dataset.inputs.tolist()]]


def _read_labels(source: Source) -> Array:
    """Return (rows,) labels, all UNKNOWN if they cannot be resolved; `assemble_dataset` reports that error."""
    features = [parse_feature(column.name) for column in source.table.columns]
    try:
        return RoleFinder(source.table, features, source.roles).find_label()[1]
    except InputError:
        return np.full(source.table.n_rows, UNKNOWN)


def _sort_by_coverage(
    option: str, tools: list[ReportCollection], skip_reasons: dict[str, str], table: str
) -> list[ReportCollection]:
    """Sort `tools` by descending number of covered rows. Raise InputError if none covers a row."""
    if not any(tool.covered.any() for tool in tools):
        example = next((f" The first skipped is {name}: {reason}." for name, reason in skip_reasons.items()), "")
        raise InputError(
            f"--{option}: no report matches a file in {table}: "
            f"{sum(tool.unmatched_count for tool in tools):,} have other hashes, "
            f"and {len(skip_reasons):,} files were skipped.{example}"
        )
    return sorted(tools, key=lambda tool: (-tool.covered.sum(), tool.tool))


def _describe_coverage(kept: Array, labels: Array, tools: list[ReportCollection]) -> Iterator[str]:
    """Yield notes on the row mask `kept`. Raise InputError if it is empty or excludes a whole class."""
    requirement = "a report from " + " and from ".join(tool.tool for tool in tools)
    if not kept.any():
        raise InputError(f"No row has {requirement}. Join one tool at a time.")
    if kept.all():
        yield f"Every row has {requirement}."
        return
    classes = {name: kept[labels == label] for label, name in enumerate(("benign", "malicious")) if label in labels}
    counts = " and ".join(f"{rows.sum():,} of {len(rows):,} {name}" for name, rows in classes.items())
    if len(classes) == 2 and not all(rows.any() for rows in classes.values()):
        raise InputError(
            f"{counts} rows have {requirement}, so having one reveals the label. Analyse both classes in the same way."
        )
    yield (
        f"Only the {kept.sum():,} of {len(kept):,} rows that have {requirement} are kept"
        f"{f' ({counts})' * bool(counts)}, so that "
        "having a report says nothing about the label."
    )
    if len(classes) == 2 and abs(classes["benign"].mean() - classes["malicious"].mean()) > MAX_CLASS_IMBALANCE:
        yield "Reports cover one class much better than the other, so the kept rows may not be typical of the table."


def _select_frequent_names(tool: ReportCollection, kept: Array) -> list[str]:
    """Return, sorted, the at most MAX_COLUMNS names that are most frequent in the reports of the rows `kept`."""
    counts: Counter[str] = Counter()
    n_files = 0
    for _, names in tool.iter_observations(kept):
        n_files += 1
        counts.update(names)
        if len(counts) > MAX_COUNTED_NAMES:
            counts = Counter(dict(counts.most_common(MAX_COUNTED_NAMES // 2)))
    min_count = max(1 + (n_files > SMALL_CORPUS_FILES), MIN_FILE_SHARE * n_files)
    # A match that is an antivirus or family verdict in any report is excluded from all, or its absence would leak it.
    frequent = [name for name, count in counts.items() if count >= min_count and name not in tool.excluded_columns]
    return sorted(sorted(frequent, key=lambda name: (-counts[name], name))[:MAX_COLUMNS])


def _build_flag_bits(tool: ReportCollection, kept: Array, names: list[str]) -> Array:
    """Return the packed flags of the columns `names` for the rows `kept`, as (len(names), words) uint64."""
    positions, new_rows = {name: position for position, name in enumerate(names)}, np.cumsum(kept) - 1
    bits = np.zeros((len(names), count_words(int(kept.sum()))), np.uint64)
    for rows, observed in tool.iter_observations(kept):
        columns = [positions[name] for name in observed if name in positions]
        for row in new_rows[[row for row in rows if kept[row]]].tolist():
            bits[columns, row >> 6] |= np.uint64(1 << (row & 63))
    return bits


def _append_flag_columns(table: Table, names: list[str], bits: Array) -> Table:
    if existing := [name for name in names if name in table.column_index]:
        raise InputError(f"The table already has the column {existing[0]!r}. Join reports to the table without them.")
    if not names:
        return table
    existing_bits = np.asarray(table.blocks.get(BITS, bits[:0]))
    columns = [Column(name, BITS, position, "uint8") for position, name in enumerate(names, len(existing_bits))]
    return Table(
        [*table.columns, *columns], {**table.blocks, BITS: np.concatenate([existing_bits, bits])}, table.n_rows
    )


def _describe_joined_tool(tool: ReportCollection, n_columns: int, kept: Array, labels: Array) -> Iterator[str]:
    yield (
        f"{tool.tool} gave {n_columns:,} flag columns, chosen by frequency alone. Antivirus and family verdicts are "
        "never joined"
        + (
            f", nor are {len(tool.excluded_columns):,} matches that are or may be such verdicts."
            if tool.excluded_columns
            else "."
        )
    )
    if tool.duplicate_count or tool.unmatched_count:
        yield (
            f"Of the {tool.tool} reports, {tool.unmatched_count:,} are about other files, and "
            f"{tool.duplicate_count:,} repeat an earlier one's file; neither kind is used."
        )
    versions_by_class = [tool.versions[kept & (labels == label)] for label in (0, 1)]
    if all(map(len, versions_by_class)):
        benign, malicious = (
            np.bincount(versions, minlength=len(tool.version_names)) / len(versions) for versions in versions_by_class
        )
        if np.abs(benign - malicious).sum() / 2 > MAX_CLASS_IMBALANCE:
            names = list(tool.version_names)
            yield (
                f"The classes were analysed with different versions of {tool.tool} (more often "
                f"{names[(benign - malicious).argmax()]!r} for benign files, {names[(malicious - benign).argmax()]!r} "
                "for malicious ones), so its columns may tell the set-ups apart, and not the programs."
            )
