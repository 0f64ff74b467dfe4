"""The explorer's tab for one kernel's trials and knobs."""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets as widgets

from autotune.exploring.change import Change
from autotune.exploring.explorer import Explorer
from autotune.exploring.kernel import ExploredKernel
from compiler.kernels.candidate import Candidate
from compiler.support.units import figure
from notebook_ext.curve import Curve
from notebook_ext.exploring.pane import Act, Pane, Say, part, styled
from notebook_ext.highlighting import kernel_source

_ROWS = 5
_NO_GPU = "Kernels are timed only on a GPU. Here you can see what each knob does to the source."


class KernelPane(Pane):
    def __init__(self, explorer: Explorer, act: Act, results: widgets.Widget) -> None:
        super().__init__(explorer, act)
        self.choice = widgets.Dropdown(layout={"width": "auto"})
        self.variant = _dropdown("variant")
        self.knobs: dict[str, widgets.Dropdown] = {}
        self.survey = widgets.Button(description="Time neighbours", tooltip="Each knob a step up and a step down")
        self.buttons.children = (self.time, self.survey, self.keep) if explorer.times_kernels else ()
        self.about, self.objection, self.trials, self.source = (widgets.HTML() for _ in range(4))
        self._form = widgets.VBox()
        self._is_drawing = False
        self._follow(self.choice, lambda: self.kernel.current)
        self._follow(self.variant, self._best_of_variant)
        self._on_click(self.survey, "Starting the worker...", self._survey)
        columns = styled(widgets.HBox([self._form, self.trials]), "columns")
        rows = [self.choice, self.about, columns, self.objection, self.buttons, results, self.source]
        self.widget = styled(widgets.VBox(rows), "pane")

    @property
    def kernel(self) -> ExploredKernel:
        return self._explorer.kernels[self.choice.value]

    @property
    def candidate(self) -> Candidate:
        knobs = {name: self.knobs[name].value for name in self.kernel.space.variants[self.variant.value]}
        return Candidate.of(self.variant.value, **knobs)

    @property
    def change(self) -> Change:
        return Change(picks={self.choice.value: self.candidate})

    def refresh(self) -> None:
        kernels, chosen = self._explorer.kernels, self.choice.value
        candidate = self.candidate if chosen in kernels else None
        self._is_drawing = True
        self.choice.options = [(_label(kernel), signature) for signature, kernel in kernels.items()]
        self.choice.value = chosen if chosen in kernels else next(iter(kernels), None)
        self._is_drawing = False
        if kernels:
            self._show(candidate or self.kernel.current)

    def _follow(self, dropdown: widgets.Dropdown, chosen: Callable[[], Candidate]) -> None:
        def on_change(change: object) -> None:
            if not self._is_drawing:
                self._show(chosen())

        dropdown.observe(on_change, "value")

    def _best_of_variant(self) -> Candidate:
        kernel, variant = self.kernel, self.variant.value
        known = [kernel.current, *sorted(kernel.times, key=kernel.times.__getitem__), *kernel.space.suggestions]
        return next((each for each in known if each.variant == variant), kernel.space.fit(kernel.current, variant))

    def _show(self, candidate: Candidate) -> None:
        kernel = self.kernel
        self._is_drawing = True
        self.variant.options, self.variant.value = list(kernel.space.variants), candidate.variant
        for name, values in kernel.space.variants[candidate.variant].items():
            if name not in self.knobs:
                self.knobs[name] = _dropdown(name)
                self._follow(self.knobs[name], lambda: self.candidate)
            self.knobs[name].options, self.knobs[name].value = values, candidate.knobs[name]
        self._form.children = (self.variant, *(self.knobs[name] for name in candidate.knobs))
        self._is_drawing = False
        objection = kernel.space.objection(candidate)
        for button in (self.time, self.survey, self.keep):
            button.disabled = objection is not None
        self.about.value = part("about", kernel)
        self.objection.value = part("status", objection and f"These knobs cannot run: {objection}.", "error")
        self.trials.value = _trials(kernel, candidate) if self._explorer.times_kernels else part("hint", _NO_GPU)
        self.source.value = "" if objection else part("source", kernel, kernel_source(kernel.source(candidate)).strip())

    def _time(self, say: Say) -> str:
        kernel, candidate = self.kernel, self.candidate
        verdict = self._explorer.attempt(self.change).verdict
        times = kernel.times
        against = f", against {figure(times[kernel.current])} µs for the one in use" if kernel.current in times else ""
        alone = f"Alone it takes {figure(times[candidate])} µs"
        return f"{alone}." if candidate == kernel.current else f"{alone}{against}. The whole model: {verdict}."

    def _survey(self, say: Say) -> str:
        untried = self.kernel.untried_neighbours(self.candidate)
        self._explorer.time_alone(self.kernel, untried, lambda done: say(f"Timed {done} of {len(untried)}..."))
        return f"Timed {len(untried)} more." if untried else "All its neighbours have been timed."


def _dropdown(name: str) -> widgets.Dropdown:
    return widgets.Dropdown(description=name, style={"description_width": "96px"}, layout={"width": "220px"})


def _label(kernel: ExploredKernel) -> str:
    sizes = " ".join(f"{name}={size}" for name, size in kernel.spec.sizes.items())
    return f"{kernel.count} \N{MULTIPLICATION SIGN} {kernel.spec.label} ({sizes})"


def _trials(kernel: ExploredKernel, candidate: Candidate) -> str:
    times = kernel.times
    ranked = sorted(times.items(), key=lambda trial: trial[1])
    rows = [row for place, row in enumerate(ranked) if place < _ROWS or row[0] in (kernel.current, candidate)]
    curve = Curve.of(list(enumerate(times.values())), len(times) - 1) if len(times) > 1 else None
    return part("trials", kernel, curve, rows, kernel.importances(candidate.variant))
