"""`dehusk wrap`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import dehusk
from dehusk.cli import options
from dehusk.core.text import escape_unprintable
from dehusk.runtime.progress import show_progress

if TYPE_CHECKING:
    from dehusk.workflows.wrap import WrapResult

MAX_PRINTED_REASONS = 20
WRAPPER_HELP = "upx, upx-lzma, nsis, self-signed, unsigned, or one from --recipes. Repeatable. Default: all installed."


def run_wrap(
    files: Annotated[Path, Argument(metavar="DIR|MANIFEST", help="Harmless PE files. They are only read.")],
    out: Annotated[Path, Option(metavar="DIR", help="Receives the copies and manifest.csv.")],
    wrapper: Annotated[list[str] | None, Option(metavar="NAME", help=WRAPPER_HELP)] = None,
    recipes: Annotated[Path | None, Option(metavar="FILE", help="A TOML file of your own wrappers' commands.")] = None,
    malicious: options.Malicious = None,
    workers: Annotated[int | None, Option(metavar="N", help="Tools that run at once. Default: one per core.")] = None,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="For one tool and file. Default: 120.")] = None,
) -> None:
    """Make packed, installer, signed and unsigned copies of harmless files, and a manifest to audit."""
    keywords = options.collect_keywords(locals())
    with show_progress():
        result = dehusk.wrap(**keywords)
    print("\n".join(map(escape_unprintable, _format_summary(result))))


def _format_summary(result: WrapResult) -> list[str]:
    """Return the output lines. Files skipped for the same reason share a line."""
    reason_counts = Counter((entry.wrapper, entry.reason) for entry in result.skipped)
    first_files = {(entry.wrapper, entry.reason): entry.file for entry in reversed(result.skipped)}
    lines = list(result.notes)
    for (wrapper, reason), count in reason_counts.most_common(MAX_PRINTED_REASONS):
        files = first_files[wrapper, reason] + (f" and {count - 1:,} more" if count > 1 else "")
        lines.append(f"Skipped {files}{f' for {wrapper}' if wrapper else ''}: {reason}")
    if result.skipped:
        lines.append(f"Every skipped file is in {result.manifest.with_name('skipped.csv')}.")
    name_width = max(map(len, result.counts))
    lines += [f"  {wrapper:<{name_width}}  {count:>6,}" for wrapper, count in result.counts.items()]
    return [*lines, f"Wrote {sum(result.counts.values()):,} rows to {result.manifest}."]
