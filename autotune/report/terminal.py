"""The progress bar of a terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from autotune.report.progress import Listener, Progress
from compiler.support.units import figure


def terminal_view() -> AbstractContextManager[Listener] | None:
    return _bar() if sys.stderr is not None and sys.stderr.isatty() else None


@contextmanager
def _bar() -> Iterator[Listener]:
    from rich import progress as rich
    from rich.console import Console

    columns = (rich.TextColumn("{task.description}"), rich.BarColumn(), rich.TextColumn("{task.fields[detail]}"))
    # No refresh thread: it would take the interpreter's lock in the middle of a timing.
    with rich.Progress(
        *columns,
        console=Console(file=sys.stderr),
        transient=True,
        auto_refresh=False,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("", total=1.0, detail="")

        def show(event: Progress) -> None:
            bar.update(task, description=event.title, completed=event.fraction, detail=_detail(event), refresh=True)

        yield show


def _detail(event: Progress) -> str:
    parts = [f"{event.trials} trials"] if event.trials else []
    if event.best_ms is not None:
        parts.append(f"best {figure(event.best_ms)} ms")
    if event.remaining is not None:
        parts.append(f"{event.remaining:.0f} s left")
    return ", ".join(parts)
