"""Progress that is redrawn in place while a cell runs, and then gives way to the report."""

from __future__ import annotations

import math
from typing import Any

from IPython import get_ipython
from IPython.display import DisplayHandle

from autotune.progress import Progress
from notebook_ext.rendering import render

_REDRAW_SECONDS = 0.25
_CURVE_WIDTH, _CURVE_HEIGHT = 160, 28


def in_notebook() -> bool:
    """A terminal's IPython has no kernel, and cannot redraw an output."""
    return getattr(get_ipython(), "kernel", None) is not None


class LiveDisplay:
    """Plain HTML, since a saved widget reopens as "model not found"."""

    def __init__(self) -> None:
        self._handle = DisplayHandle()
        self._shown = Progress()
        self._bests: list[tuple[float, float]] = []
        self._finished = False

    def __enter__(self) -> LiveDisplay:
        self._handle.display(self._bundle(), raw=True)
        return self

    def __call__(self, event: Progress) -> None:
        if event.best_ms is not None and (not self._bests or event.best_ms != self._bests[-1][1]):
            self._bests.append((event.elapsed, event.best_ms))
        if event.phase != self._shown.phase or event.elapsed - self._shown.elapsed >= _REDRAW_SECONDS:
            self._shown = event
            self._handle.update(self._bundle(), raw=True)

    def finish(self, bundle: dict[str, str]) -> None:
        self._handle.update(bundle, raw=True)
        self._finished = True

    def __exit__(self, *exception: Any) -> None:
        if not self._finished:
            self._handle.update({"text/html": "", "text/plain": ""}, raw=True)

    def _bundle(self) -> dict[str, str]:
        size = {"width": _CURVE_WIDTH, "height": _CURVE_HEIGHT}
        html = render("progress", event=self._shown, curve=self._curve(), **size)
        return {"text/html": html, "text/plain": f"{self._shown.title}..."}

    def _curve(self) -> str:
        """The best time so far, as an SVG path of steps."""
        if len(self._bests) < 2:
            return ""
        began = self._bests[0][0]
        times = [ms for _, ms in self._bests]
        slowest, spread = max(times), max(times) - min(times)
        duration = max(self._shown.elapsed - began, math.ulp(1.0))
        steps = (
            f"H{(at - began) / duration * _CURVE_WIDTH:.0f}V{2 + (slowest - ms) / spread * (_CURVE_HEIGHT - 4):.0f}"
            for at, ms in self._bests
        )
        return f"M0 2{''.join(steps)}H{_CURVE_WIDTH}"
