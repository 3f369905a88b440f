"""`dehusk extract` and `dehusk convert`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import dehusk
from dehusk.cli import options
from dehusk.core.text import escape_unprintable
from dehusk.runtime.progress import show_progress

if TYPE_CHECKING:
    from dehusk.core.dataset import Source

OUT_HELP = "A dataset file, or by its suffix .parquet, .csv or .tsv"


def run_extract(
    files: Annotated[Path, Argument(metavar="DIR|MANIFEST", help="PE files. They are only read.")],
    out: Annotated[Path, Option(metavar="DATASET", help=f"{OUT_HELP}; for EMBER, also .jsonl.")],
    features: options.Features = None,
    vocabulary: Annotated[Path | None, Option(metavar="DATA", help="Extract this table's packware columns.")] = None,
    entry_name: options.EntryName = None,
    malicious: options.Malicious = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Turn PE files into a feature table."""
    keywords = options.collect_keywords(locals())
    from dehusk.workflows.workers import start_file_workers

    options.skip_unused_libraries(None)
    with start_file_workers(0 if scheduler else workers), show_progress():
        dataset = dehusk.extract(**keywords)
    _print_dataset_summary(dataset.source, out)


def run_convert(
    data: Annotated[Path, Argument(metavar="SOURCE", help="Any table that dehusk reads.")],
    out: Annotated[Path, Option(metavar="DATASET", help=f"{OUT_HELP}.")],
    label: options.Label = None,
    malicious: options.Malicious = None,
    packed: options.Packed = None,
    group: options.Group = None,
    drop: options.Drop = None,
    keep: options.Keep = None,
    entry_name: options.EntryName = None,
) -> None:
    """Save a table in another format. A dataset file opens without parsing, and stores the options given here."""
    keywords = options.collect_keywords(locals())
    with show_progress():
        source = dehusk.convert(**keywords)
    _print_dataset_summary(source, out)


def _print_dataset_summary(source: Source, out: Path) -> None:
    lines = [*source.notes, *(f"Skipped {file}: {reason}" for file, reason in source.skipped.items())]
    lines.append(f"Wrote {source.table.n_rows:,} rows and {len(source.table.columns):,} columns to {out}.")
    print("\n".join(map(escape_unprintable, lines)))
