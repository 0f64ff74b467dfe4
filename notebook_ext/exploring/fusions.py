"""The explorer's tab for turning fusions on and off."""

from __future__ import annotations

import ipywidgets as widgets

from autotune.exploring.change import Change
from autotune.exploring.explorer import Explorer
from autotune.search.importance import importances
from compiler.ir.options import OPTIONS
from notebook_ext.exploring.pane import Act, Pane, part, styled

_ROWS = 5
_MOST_GRAPHS = 4


class FusionPane(Pane):
    def __init__(self, explorer: Explorer, act: Act, results: widgets.Widget) -> None:
        super().__init__(explorer, act)
        self.switches: dict[str, widgets.Checkbox] = {}
        self._rows, self._in_use = widgets.VBox(), dict(explorer.fusions)
        graphs = [(len(trials), _fastest(trials), importances(trials)) for trials in explorer.searched[:_MOST_GRAPHS]]
        hint = widgets.HTML(part("hint", _hint(explorer)))
        self.widget = styled(
            widgets.VBox([hint, self._rows, self.buttons, results, widgets.HTML(part("searches", graphs))]), "pane"
        )

    @property
    def change(self) -> Change:
        fusions = self._explorer.fusions
        return Change({name: box.value for name, box in self.switches.items() if box.value != fusions[name]})

    def refresh(self) -> None:
        before, self._in_use = self._in_use, dict(self._explorer.fusions)
        for name, is_on in self._in_use.items():
            if name not in self.switches:
                box = self.switches[name] = widgets.Checkbox(is_on, description=name, indent=False)
                box.observe(lambda _: self.refresh(), "value")
                self._rows.children += (widgets.HBox([box, widgets.HTML(part("hint", OPTIONS[name]))]),)
            elif before.get(name) != is_on:  # It was kept, perhaps in another view.
                self.switches[name].value = is_on
        self.time.disabled = not self.change.fusions
        self.keep.disabled = self.time.disabled or not self._explorer.times_plans


def _hint(explorer: Explorer) -> str:
    if not explorer.fusions:
        return "No fusion applies to this model."
    if explorer.times_plans:
        return f"Turn a fusion off or on, and time the model with it on {explorer.report.device}."
    return "The interpreter checks a change and counts its launches, but says nothing of speed."


def _fastest(trials: list[tuple[dict[str, bool], float]]) -> list[tuple[tuple[str, ...], float]]:
    """The best time of each set of fusions that were off."""
    best: dict[tuple[str, ...], float] = {}
    for options, ms in sorted(trials, key=lambda trial: trial[1]):
        best.setdefault(tuple(sorted(name for name, is_on in options.items() if not is_on)), ms)
    return list(best.items())[:_ROWS]
