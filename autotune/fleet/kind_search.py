"""The search for one kind of a cluster's GPUs. It runs on a thread of its own, with its own view of the config."""

from __future__ import annotations

import copy
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from autotune.config import ConfigSaveError, ConfigStore, StoredChooser
from autotune.fleet.programs import RemoteProgram, SharedGraph
from autotune.fleet.site import RemoteSite
from autotune.report.progress import Progress, Publisher
from autotune.report.report import FleetReport, Report
from autotune.search.archive import Archive
from autotune.search.budget import Budget, Limits
from autotune.search.costs import Costs
from autotune.search.model_search import TRIAL_ROUNDS, TRIAL_SECONDS
from autotune.search.stored import finished_note, graph_in_use, is_finished
from autotune.search.tuner import Tuner
from compiler.support.errors import NbtuneError, summarize


class KindSearch:
    def __init__(self, site: RemoteSite, store: ConfigStore, model: str, archive: Archive | None) -> None:
        self.site, self.report, self.progress = site, Report(model), Progress("cluster")
        self.store = ConfigStore(store.path, copy.deepcopy(store.config))
        self.stop = threading.Event()
        """Set it to have the search end as an interrupt would end it."""
        self._chooser, self._archive = StoredChooser(self.store), archive

    @property
    def row(self) -> FleetReport:
        before, gain = self.report.untuned_ms, self.report.tuning_gain
        after = before / gain if before and gain else None
        return FleetReport(self.site.device.name, self.site.gpus, self.report.trials, before, after)

    def run(self, graphs: Sequence[SharedGraph], limits: Limits, label: str) -> None:
        """Tune the graphs of one call and save the results. A graph is listed once for each time that it runs."""
        site, chooser, report = self.site, self._chooser, self.report
        remote = {graph: RemoteProgram(graph, site.device, chooser, site.disabled) for graph in dict.fromkeys(graphs)}
        stored = {graph: graph_in_use(program, chooser) for graph, program in remote.items()}
        if not (programs := [remote[graph] for graph in graphs if not is_finished(stored[graph], limits)]):
            report.notes.append(finished_note(stored.values()))
            return
        costs = self._warm_up(programs)
        if self.stop.is_set():
            report.interrupted = True
            return
        budget = Budget(limits)
        tuner = Tuner(
            site, chooser, report, Publisher(self._on_progress), budget, costs or Costs(0, 0, 0), self._archive
        )
        try:
            if costs is None:
                tuner.run_kernels(programs)
            for entry in tuner.run(programs).values() if costs else ():
                self.store.record(site.device, replace(entry, label=label))
        finally:
            report.search_seconds = budget.elapsed
            try:
                self.store.save()
            except ConfigSaveError as error:
                report.save_error = str(error)

    def _warm_up(self, programs: Sequence[RemoteProgram]) -> Costs | None:
        """Have every station build and time the plans to beat. None if they cannot be timed."""
        call_ms = assemble_seconds = 0.0
        try:
            for program in dict.fromkeys(programs):
                self._time_everywhere(program)
            for program in dict.fromkeys(programs):
                began = time.monotonic()
                call_ms += programs.count(program) * self._time_again(program)
                assemble_seconds += time.monotonic() - began
        except NbtuneError as error:
            self.report.notes.append(
                f"Only single kernels were tuned, since a whole plan did not run: {summarize(error)}."
            )
            return None
        self.report.untuned_ms = call_ms
        return Costs(call_ms / 1e3, assemble_seconds, check=0.0)

    def _time_everywhere(self, program: RemoteProgram) -> None:
        plan = program.executable
        for race in [self.site.race(plan, plan, 1, 0.0, math.inf) for _ in range(self.site.gpus)]:
            race.result()

    def _time_again(self, program: RemoteProgram) -> float:
        """The plan's milliseconds, timed as in a trial: against a copy, PDL toggled, that has to be assembled."""
        twin = copy.copy(program.executable)
        twin.disabled = twin.disabled ^ {"dependent_launch"}
        return self.site.race(program.executable, twin, TRIAL_ROUNDS, TRIAL_SECONDS, math.inf).result()[0].ms

    def _on_progress(self, progress: Progress) -> None:
        self.progress = progress
        if self.stop.is_set():
            self.stop.clear()
            raise KeyboardInterrupt
