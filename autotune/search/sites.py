"""Where a search's trials run, and what it needs of the graphs that it tunes. A fleet has its own of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Protocol

from autotune.config.entries import library_versions
from autotune.measure import timing
from autotune.workers import Worker
from compiler.build import pool
from compiler.engine.choosing import start_builds
from compiler.ir.device import Device, describe
from compiler.support.errors import NbtuneError, summarize

if TYPE_CHECKING:
    from compiler.frontend import Controller
    from compiler.fusion.plan import Plan
    from compiler.fusion.spec import KernelSpec
    from compiler.kernels.candidate import Candidate, Choices

Race = tuple[timing.Timing, timing.Timing]


class SiteLostError(NbtuneError):
    """Nothing more can be timed there, through no fault of the plan's."""


class Tunable(Protocol):
    """A graph on one device, such as a `Program`. What it assembles has an `Executable`'s plan, options and picks."""

    key: str
    device: Device
    executable: Any

    def plan_for(self, disabled: frozenset[str]) -> Plan: ...
    def assemble(self, choices: Choices) -> Any: ...
    def record(self, executable: Any) -> None: ...
    def install(self, executable: Any) -> None: ...


class Site(Protocol):
    device: Device
    versions: str
    """Of the libraries that build and run its kernels."""
    disabled: frozenset[str]
    """The options that the user turned off."""
    gpus: int
    """How many races can run at once."""
    builders: int
    """How many builds this process should have under way."""
    depth: int
    """How many kernel trials its worker should hold at once."""

    def open_worker(self) -> Worker: ...

    def build(self, spec: KernelSpec, candidate: Candidate) -> Sequence[Future[Any]]:
        """What has to be built in this process before the candidate is handed over."""

    def race(self, first: Any, second: Any, rounds: int, seconds: float, patience: float) -> Future[Race]:
        """Time two plans in turns. If building them would take over `patience` seconds, it is a `TimeoutError`."""

    def check(self) -> str | None:
        """What is wrong with the model's answer, with the plans that are installed."""


class LocalSite:
    """The device that the model is on. Plans run in this process, on its real weights."""

    gpus = 1
    depth = 4  # So that the worker does not wait for this process.

    def __init__(self, controller: Controller, open_worker: Callable[[], Worker]) -> None:
        self._controller, self._open_worker = controller, open_worker
        self.device, self.versions = describe(controller.torch_device), library_versions()
        self.disabled, self.builders = controller.settings.disable, pool.capacity()

    def open_worker(self) -> Worker:
        return self._open_worker()

    def build(self, spec: KernelSpec, candidate: Candidate) -> Sequence[Future[Any]]:
        return start_builds(spec, candidate, self.device)

    def race(self, first: Any, second: Any, rounds: int, seconds: float, patience: float) -> Future[Race]:
        done: Future[Race] = Future()
        done.set_result(timing.race(first.replay, second.replay, self._controller.torch_device, rounds, seconds))
        return done

    def check(self) -> str | None:
        return problem_with(self._controller)


def problem_with(controller: Controller) -> str | None:
    try:
        problem = controller.check().problem
    except NbtuneError as error:
        return summarize(error)
    return problem if controller.programs else "the model could not be run with it"
