"""The one report of a job, made from those of its modules."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from autotune.report.report import Report, merged_kernels
from compiler.support.errors import UsageError

_MODES = ("gpu", "cpu", "interpreter", "eager", "pending")
_SUMS = ("triton_kernels", "library_calls", "prepared_bytes", "compile_seconds", "builds")


class JobReport(Report):
    """What later calls add to a module's report shows here too."""

    def __init__(self, name: str, frozen: bool) -> None:
        self.reports: list[tuple[str, Report]] = []
        self._told: list[str] = []
        super().__init__(name, frozen=frozen)

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "calls":
            return {kind: sum(each.calls[kind] for _, each in self.reports) for kind in value}
        if name == "events":
            return [replace(one, reason=f"{part}: {one.reason}") for part, each in self.reports for one in each.events]
        if name in ("plans", "precision"):
            rows = ((part, one) for part, each in self.reports for one in getattr(each, name))
            return [replace(one, inputs=f"{part}: {one.inputs}") for part, one in rows]
        if name == "fallbacks":
            return list(dict.fromkeys(one for _, each in self.reports for one in each.fallbacks))
        if name == "notes":  # The search adds its own to this list.
            value[:] = [*(note for note in value if note not in self._told), *self._notes_of_parts()]
        return value

    def of(self, name: str) -> Report:
        """The report of one module, by its name in `modules`."""
        if (found := dict(self.reports).get(name)) is None:
            raise UsageError(f"The job has no module {name!r}. It has: {', '.join(dict(self.reports)) or 'none yet'}.")
        return found

    def explore(self) -> Any:
        name = next(iter(dict(self.reports)), "unet")
        raise UsageError(f"A job has an explorer for each module. Open one with report.of({name!r}).explore().")

    def retire(self) -> None:
        for _, report in self.reports:
            report.retire()

    def add_up(self) -> None:
        """Combine the modules' reports into this one, except for the calls' times, which `JobSession` adds."""
        reports = [each for _, each in self.reports if each.mode != "pending"]
        if not reports:
            return
        best = min(reports, key=lambda each: _MODES.index(each.mode))
        self.mode, self.device, self.config = best.mode, best.device, self.config or best.config
        for name in _SUMS:
            setattr(self, name, sum(getattr(each, name) for each in reports))
        self.phase_seconds = dict(sum((Counter(each.phase_seconds) for each in reports), Counter()))
        worst = max(reports, key=lambda each: each.error or 0.0)
        self.error, self.eager_error = worst.error, worst.eager_error
        self.fusions = sorted({name for each in reports for name in each.fusions})
        self.disabled = sorted({name for each in reports for name in each.disabled})
        matches = {each.config_match for each in reports}
        self.config_match = matches.pop() if len(matches) == 1 else "partial"
        self.kernels = merged_kernels(one for each in reports for one in each.kernels)

    def _notes_of_parts(self) -> list[str]:
        names: dict[str, list[str]] = {}
        for name, report in self.reports:
            for note in report.notes:
                names.setdefault(note, []).append(name)
        self._told = [f"{', '.join(parts)}: {note}" for note, parts in names.items()]
        return self._told
