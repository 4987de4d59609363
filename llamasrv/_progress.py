"""Shows the progress of a slow step on standard error."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REDRAW_SECONDS = 0.1


@contextmanager
def progress(title: str, total: float | None, *, in_logs: bool = False) -> Iterator[Callable[[float], None]]:
    """Show a progress bar on a terminal. Yields a function to call with the amount done so far.

    It draws only when called: a thread that refreshed it would disturb what is being timed. With `in_logs`, a log
    gets a line for each tenth.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task, tenths_logged, drawn = bar.add_task(title, total=total), 0, -math.inf

    def report(done: float) -> None:
        nonlocal tenths_logged, drawn
        if console.is_terminal and time.monotonic() - drawn >= _REDRAW_SECONDS:
            bar.update(task, completed=done, refresh=True)
            drawn = time.monotonic()
        elif in_logs and total and not console.is_terminal and (tenths := int(10 * done / total)) > tenths_logged:
            console.out(f"{title}: {10 * tenths}%", highlight=False)
            tenths_logged = tenths

    with bar:
        yield report
