"""Progress bars with the remaining time. Nothing is drawn outside `show_progress`."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING

from dehusk.core.text import escape_unprintable

if TYPE_CHECKING:
    from rich.progress import Progress, Task


LOG_INTERVAL_SECONDS = 60  # when stderr is not a terminal, print one line per interval instead of a bar

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def show_progress() -> Iterator[None]:
    """Display on stderr the progress of every `track_progress` call within the block."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # A run can take minutes, so the speed estimate needs a window longer than the default 30 s.
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, speed_estimate_period=3600
    ) as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


def track_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, advancing a progress bar labelled `description`. `total` is the item count, if known."""
    display = _display.get()
    if display is None:
        yield from items
        return
    task_id = display.add_task(escape_unprintable(description), total=total)
    last_log_time = display.get_time()
    try:
        for item in items:
            yield item
            display.advance(task_id)
            if display.disable and (now := display.get_time()) - last_log_time >= LOG_INTERVAL_SECONDS:
                last_log_time = now
                task = next(task for task in display.tasks if task.id == task_id)
                print(_format_log_line(task), file=sys.stderr, flush=True)
    finally:
        display.remove_task(task_id)


def _format_log_line(task: Task) -> str:
    line = f"{task.description}: {task.completed:,.0f}"
    if task.total is None:
        return line
    remaining_seconds = (task.elapsed or 0) * (task.total / task.completed - 1)
    return f"{line} of {task.total:,.0f}, about {timedelta(seconds=round(remaining_seconds))} left"
