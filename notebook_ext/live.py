"""Progress that is redrawn in place while a cell runs, and then gives way to the report."""

from __future__ import annotations

from typing import Any

from IPython import get_ipython
from IPython.display import DisplayHandle, Markdown, display

from autotune.report.progress import Progress
from notebook_ext.curve import Curve
from notebook_ext.rendering import render

_REDRAW_SECONDS = 0.25
_NOTHING = {"text/html": "", "text/plain": ""}


def in_notebook() -> bool:
    """Whether IPython runs in a kernel. In a terminal it cannot redraw an output."""
    return getattr(get_ipython(), "kernel", None) is not None


class LiveDisplay:
    """Shows progress as plain HTML. A widget is dead while a cell runs, and reopens as "model not found".

    The Stop button is an output of its own: one that was redrawn between press and release would miss the click.
    """

    def __init__(self, phase: str = "eager") -> None:
        self._progress, self._button = DisplayHandle(), DisplayHandle()
        self._shown = Progress(phase)
        self._bests: list[tuple[float, float]] = []
        self._finished = False

    def __enter__(self) -> LiveDisplay:
        self._progress.display(self._bundle(), raw=True)
        self._button.display({"text/html": render("stop"), "text/plain": "Interrupt to stop."}, raw=True)
        return self

    def __call__(self, event: Progress) -> None:
        if event.best_ms is not None and (not self._bests or event.best_ms != self._bests[-1][1]):
            self._bests.append((event.elapsed, event.best_ms))
        if event.title != self._shown.title or event.elapsed - self._shown.elapsed >= _REDRAW_SECONDS:
            self._shown = event
            self._progress.update(self._bundle(), raw=True)

    def finish(self, card: dict[str, str], footer: dict[str, str]) -> None:
        self._progress.update(card, raw=True)
        self._button.update(footer, raw=True)
        self._finished = True

    def keep_for_a_reloaded_page(self, card: dict[str, str]) -> None:
        """Output reaches only the page that ran the cell. If another runs the next cell, the card is shown there."""
        shell = get_ipython()
        page = _page(shell)

        def show(*_: object) -> None:
            shell.events.unregister("pre_run_cell", show)
            if _page(shell) != page:
                display(Markdown("This page was reloaded. Here is the report of the last `%%compile`."))
                display(card, raw=True)

        shell.events.register("pre_run_cell", show)

    def __exit__(self, *exception: Any) -> None:
        if not self._finished:
            self.finish(_NOTHING, _NOTHING)

    def _bundle(self) -> dict[str, str]:
        event = self._shown
        curve = Curve.of(self._bests, event.elapsed) if self._bests else None
        return {"text/html": render("progress", event=event, curve=curve), "text/plain": f"{event.title}..."}


def _page(shell: Any) -> str | None:
    return getattr(shell, "parent_header", {}).get("header", {}).get("session")
