"""Reports that stay up to date as the compiled model is called."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from autotune.report.precision import PrecisionReport
from autotune.report.report import Report
from autotune.report.views import find_view

if TYPE_CHECKING:
    from autotune.config import StoredChooser
    from autotune.exploring.explorer import Explorer
    from compiler.frontend import Controller
    from compiler.frontend.ledger import Ledger


class CountingReport(Report):
    """Its `calls` and `events` are a ledger's, as they are at each reading."""

    def __init__(self, ledger: Ledger, model: str, **given: Any) -> None:
        self._ledger = ledger
        super().__init__(model, **given)

    def __getattribute__(self, name: str) -> Any:
        return getattr(self._ledger, name) if name in ("calls", "events") else super().__getattribute__(name)


class LiveReport(CountingReport):
    """Also tells what later calls meet: other shapes, their fallbacks, a change to train mode."""

    def __init__(self, controller: Controller, chooser: StoredChooser) -> None:
        self._controller, self._chooser = weakref.ref(controller), chooser
        self._explorer: Explorer | None = None
        name = getattr(controller.model, "__name__", type(controller.model).__name__)
        super().__init__(controller.ledger, name, frozen=controller.settings.freeze)

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name in ("notes", "fallbacks") and (controller := self._controller()):
            if name == "notes" and controller.compilation.has_trained:  # A call without gradients may have come first.
                from compiler.frontend.compilation import TRAIN_MODE

                value[:] = [note for note in value if note != TRAIN_MODE]
            later = [item for program in controller.later_programs for item in getattr(program.executable, name)]
            value += [item for item in dict.fromkeys([*getattr(controller, name), *later]) if item not in value]
        elif name == "plans" and (controller := self._controller()):
            value[:] = controller.plans
        elif name == "precision" and (controller := self._controller()) and controller.settings.precision:
            value[:] = filter(None, (PrecisionReport.of(*each) for each in controller.narrowings))
        return value

    def explore(self) -> Any:
        from autotune.exploring.explorer import Explorer  # Optuna takes most of a second to import.

        if (controller := self._controller()) is None:
            return super().explore()
        self._explorer = self._explorer or Explorer(controller, self._chooser, self)  # One, so its views agree.
        return find_view("explorer")(self._explorer)

    def retire(self) -> None:
        if explorer := self._explorer:
            self._explorer = None
            explorer.retire()
