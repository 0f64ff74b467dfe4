"""Tunes a model for every kind of GPU in a cluster at once, and gathers what came of it."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from autotune.config import ConfigStore, DeviceKey, StoredChooser
from autotune.fleet.cluster import Cluster
from autotune.fleet.kind_search import KindSearch
from autotune.fleet.programs import SharedGraph
from autotune.fleet.site import RemoteSite
from autotune.measure.speedup import QUICK_GRACE, QUICK_SECONDS
from autotune.report.progress import Publisher
from autotune.report.report import Report
from autotune.search import studies
from autotune.search.archive import Archive
from autotune.search.budget import Limits
from autotune.search.sites import problem_with
from autotune.search.tuning import Subject
from compiler.support.errors import NbtuneError, summarize

if TYPE_CHECKING:
    from compiler.engine.settings import Settings
    from compiler.frontend import Controller

_POLL_SECONDS = 0.1
_STEPS = ["cluster", "kernels", "model", "measure"]
_OTHER_OPS = (
    "On a CPU, torch records training and autocast in other ops than on a GPU, so only some of these entries will "
    "match there. Tune this model from a machine that has a GPU of any kind."
)


class FleetTuning:
    """A `Tuning`. Each kind of GPU has the whole of the limits."""

    def __init__(self, address: str, limits: Limits, archive: Archive | None) -> None:
        self._address, self._limits, self.archive = address, limits, archive
        self._cluster: Cluster | None = None

    def start(self, settings: Settings, progress: Publisher) -> None:
        self._connect(progress)

    def run(self, subject: Subject) -> None:
        cluster, graphs, store = self._connect(subject.progress), _graphs_of(subject), subject.chooser.store
        sites = [RemoteSite(cluster, kind, subject.controller.settings.disable) for kind in cluster.kinds()]
        searches = [KindSearch(site, store, subject.report.model, self.archive) for site in sites]
        try:
            with studies.quiet(), concurrent.futures.ThreadPoolExecutor(len(searches), "nbtune-fleet") as threads:
                running = {each: threads.submit(each.run, graphs, self._limits, subject.label) for each in searches}
                try:
                    _watch(running, subject.progress, subject.report)
                finally:
                    self.close()  # A search that is still running then ends at once, and saves its kernels' results.
            for each in running.values():
                each.result()
        finally:
            for search in searches:
                _gather(search, store, subject.report)
            subject.report.notes += dict.fromkeys(cluster.notes)
            if reason := next(filter(None, (search.report.save_error for search in searches)), None):
                subject.tell_not_saved(reason)
        if subject.report.mode == "gpu":
            _adopt_results(subject.controller, subject.chooser)
            subject.compare(QUICK_SECONDS, QUICK_GRACE)

    def close(self) -> None:
        cluster, self._cluster = self._cluster, None
        if cluster:
            cluster.close()

    def _connect(self, progress: Publisher) -> Cluster:
        progress.update(phase="cluster")
        self._cluster = self._cluster or Cluster(self._address)
        return self._cluster


def _graphs_of(subject: Subject) -> list[SharedGraph]:
    programs = subject.controller.searched_programs
    if subject.controller.torch_device.type == "cuda":
        programs = [program for program in programs if program.device.is_gpu] or programs
    elif torch.is_autocast_enabled("cpu") or any(program.planner.graph.has_backward for program in programs):
        subject.report.notes.append(_OTHER_OPS)
    shared = {program: SharedGraph(program.planner) for program in dict.fromkeys(programs)}
    return [shared[program] for program in programs]


def _adopt_results(controller: Controller, chooser: StoredChooser) -> None:
    """If the model's own GPU is of a kind that was tuned, run the new picks, once they are right on its weights."""
    report = controller.report
    tuned = {row.device for row in report.fleet if row.trials}
    before = {program: program.executable for program in controller.searched_programs if program.device.name in tuned}
    problem: str | None = "its check was interrupted"
    try:
        for program in before:
            program.install(program.assemble(chooser(program.key, program.device)))
        problem = problem_with(controller) if before else None
    except (NbtuneError, torch.OutOfMemoryError) as error:
        problem = summarize(error)
    finally:
        if problem:
            for program, executable in before.items():
                program.install(executable)
            report.notes.append(f"The cluster's plan is not used here: {problem}.")
    if problem:
        problem_with(controller)  # So that the errors in the report are those of the plan in use.


def _watch(running: Mapping[KindSearch, concurrent.futures.Future[None]], progress: Publisher, report: Report) -> None:
    """After one interrupt, each search still times its best plan. A second one does not wait for that."""
    while True:
        try:
            if not (unfinished := concurrent.futures.wait(running.values(), _POLL_SECONDS).not_done):
                return
            _publish([search for search in running if running[search] in unfinished], list(running), progress)
        except KeyboardInterrupt:
            if report.interrupted:
                return
            report.interrupted = True
            progress.update(stopping=True)
            for search in running:
                search.stop.set()


def _publish(active: Sequence[KindSearch], searches: Sequence[KindSearch], progress: Publisher) -> None:
    """The search that is furthest behind speaks for all. Times are shown only if they are of one kind of GPU."""
    states = [search.progress for search in active]
    last = min(states, key=lambda state: (_STEPS.index(state.phase), state.fraction or 0.0))
    times = {"baseline_ms": last.baseline_ms, "best_ms": last.best_ms} if len(searches) == 1 else {}
    trials = sum(search.progress.trials for search in searches)
    progress.update(phase=last.phase, fraction=last.fraction, remaining=last.remaining, trials=trials, **times)


def _gather(search: KindSearch, store: ConfigStore, report: Report) -> None:
    own, device = search.report, DeviceKey.of(search.site.device)
    if section := search.store.config.sections.get(device):
        store.config.sections[device] = section
    report.fleet.append(search.row)
    report.kernel_trials += own.kernel_trials
    report.model_trials += own.model_trials
    report.failed_trials += own.failed_trials
    report.search_seconds = max(report.search_seconds, own.search_seconds)
    report.notes += [f"{device.name}: {note}" for note in own.notes]
    report.studies |= {f"{device.name}/{name}": study for name, study in own.studies.items()}
