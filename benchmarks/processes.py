"""Runs measurements in processes of their own, which prepare side by side and take turns on the GPU.

All go through the same steps in order, skipping those that they do not need. A step begins when every process
has left the one before it, and a timed step is taken by one process at a time while the others sleep.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from compiler.support.errors import summarize


class Step(IntEnum):
    COMPILE = 0
    TIME = 1
    CAPTURE_FOR_TUNING = 2
    TUNE = 3
    COMPILE_FROM_CONFIG = 4
    TIME_FROM_CONFIG = 5
    EXIT = 6

    @property
    def is_timed(self) -> bool:
        return self in (Step.TIME, Step.TUNE, Step.TIME_FROM_CONFIG)


@dataclass(frozen=True)
class Task:
    workload: str
    measurement: str
    function: str
    """`MODULE:FUNCTION`, called with the argument and a `Turns`. It is imported once the environment is set."""
    argument: Any
    timeout: float
    """Seconds that it may run, not counting its waits."""
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Failure:
    reason: str


class Turns:
    """A measuring process's line to the coordinator."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._step = Step.COMPILE
        self._waited = 0.0

    def enter(self, step: Step) -> None:
        """Wait until `step` may begin. The caller leaves no work queued on the GPU."""
        if step <= self._step:
            return
        began = time.monotonic()
        self._connection.send(step)
        self._step = self._connection.recv()
        self._waited += time.monotonic() - began

    def record(self, **figures: Any) -> None:
        self._connection.send(figures)

    def clock(self) -> float:
        """Seconds on a clock that stands still during waits."""
        return time.monotonic() - self._waited


def run_tasks(
    tasks: Sequence[Task], on_figures: Callable[[Task, dict[str, Any]], None], on_failure: Callable[[Task, str], None]
) -> None:
    children: list[_Child] = []
    try:
        children.extend(_Child(task) for task in tasks)
        while busy := [child for child in children if child.step is not Step.EXIT]:
            running = [child for child in busy if child.deadline is not None] or _begin_next_step(busy)
            soonest = min(child.deadline or 0.0 for child in running)
            wait([child.connection for child in running], max(soonest - time.monotonic(), 0.0))
            for child in running:
                message = child.receive()
                if isinstance(message, _Failure):
                    child.stop()
                    on_failure(child.task, message.reason)
                elif isinstance(message, dict):
                    on_figures(child.task, message)
        for child in children:
            child.connection.close()  # Only now, since tearing down a CUDA context would disturb a timing.
        for child in children:
            child.process.join(timeout=10)
    finally:
        for child in children:
            child.stop()


def _begin_next_step(waiting: list[_Child]) -> list[_Child]:
    step = min(child.step for child in waiting)
    chosen = [child for child in waiting if child.step is step][: 1 if step.is_timed else None]
    for child in chosen:
        child.resume()
    return chosen


class _Child:
    def __init__(self, task: Task) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(task, far_end))
        self.process.start()
        far_end.close()
        self.task = task
        self.step = Step.COMPILE
        self._allowance = task.timeout
        self.deadline: float | None = time.monotonic() + task.timeout  # None while it waits.

    def resume(self) -> None:
        self.deadline = time.monotonic() + self._allowance
        with suppress(OSError):  # If it died while waiting, `receive` says so.
            self.connection.send(self.step)

    def receive(self) -> dict[str, Any] | _Failure | None:
        assert self.deadline is not None
        if not self.connection.poll():
            expired = time.monotonic() >= self.deadline
            return _Failure(f"timed out after {self.task.timeout:g} s") if expired else None
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            self.process.join(timeout=5)
            return _Failure(f"the process died with exit code {self.process.exitcode}")
        if not isinstance(message, Step):
            return message
        self.step, self._allowance, self.deadline = message, self.deadline - time.monotonic(), None
        return None

    def stop(self) -> None:
        """End the process, with its build pool and tuning worker."""
        self.step = Step.EXIT
        if not self.process.is_alive():
            return
        with suppress(psutil.NoSuchProcess):
            for descendant in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
        self.process.kill()
        self.process.join()


def _serve(task: Task, connection: Connection) -> None:
    os.environ.update(task.environment)
    turns = Turns(connection)
    try:
        pkgutil.resolve_name(task.function)(task.argument, turns)
        if torch := sys.modules.get("torch"):  # Those that come later may need the memory.
            gc.collect()
            torch.cuda.empty_cache()
    except Exception as error:
        traceback.print_exc()
        connection.send(_Failure(summarize(error)))
    with suppress(EOFError, OSError):
        turns.enter(Step.EXIT)
