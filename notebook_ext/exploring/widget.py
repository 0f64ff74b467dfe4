"""The explorer as a whole: two tabs, and what came of the last click."""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets as widgets
from IPython.display import display

from autotune.exploring.explorer import Explorer
from autotune.interrupts import interruptible
from compiler.support.errors import NbtuneError, summarize
from notebook_ext.exploring.fusions import FusionPane
from notebook_ext.exploring.kernels import KernelPane
from notebook_ext.exploring.pane import Say, part

_ATTEMPTS = 8


class ExplorerWidget(widgets.VBox):
    def __init__(self, explorer: Explorer) -> None:
        self.explorer = explorer
        self.head, self.status, self.attempts = (widgets.HTML() for _ in range(3))
        results = widgets.VBox([self.status, self.attempts])
        self.kernels, self.fusions = KernelPane(explorer, self._act, results), FusionPane(explorer, self._act, results)
        panes = {"Kernels": self.kernels.widget, "Fusions": self.fusions.widget}
        order = list(panes) if explorer.times_kernels else list(reversed(panes))
        titles = [title for title in order if explorer.kernels or title != "Kernels"]
        tabs = widgets.Tab([panes[title] for title in titles])
        for place, title in enumerate(titles):
            tabs.set_title(place, title)
        super().__init__([self.head, tabs])
        for name in ("nbt-card", "nbt-explorer", "tex2jax_ignore", "mathjax_ignore"):
            self.add_class(name)
        explorer.views.add(self)
        self._refresh()

    def __repr__(self) -> str:
        return f"The explorer of {self.explorer.report.model}, which needs a running notebook with ipywidgets."

    def _ipython_display_(self, **options: object) -> None:
        """Display the widget, and a hint that a reopened notebook shows in place of Jupyter's "model not found"."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        display({"text/plain": repr(self), "application/vnd.jupyter.widget-view+json": view}, raw=True)
        display({"text/plain": "", "text/html": part("closed")}, raw=True)

    def close(self) -> None:
        self.explorer.close()
        super().close()

    def _act(self, message: str, action: Callable[[Say], str]) -> None:
        """Run an action and show its result or its error, which from a widget's callback would go only to the log."""
        for button in (*self.kernels.buttons.children, *self.fusions.buttons.children):
            button.disabled = True
        self._say(message)
        try:
            with interruptible():
                result = action(self._say), "done"
        except KeyboardInterrupt:
            result = "Stopped.", "error"
        except Exception as error:
            result = str(error) if isinstance(error, NbtuneError) else f"It failed: {summarize(error)}", "error"
        for view in list(self.explorer.views):
            view._refresh()
        self._say(*result)

    def _say(self, text: str, kind: str = "busy") -> None:
        self.status.value = part("status", text, kind)

    def _refresh(self) -> None:
        self.head.value = part("head", self.explorer.report)
        self.attempts.value = part("attempts", self.explorer.attempts[-_ATTEMPTS:])
        self.kernels.refresh()
        self.fusions.refresh()
