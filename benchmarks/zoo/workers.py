"""Processes that take models in turn. One that crashes or hangs costs only its model, and is replaced."""

from __future__ import annotations

import gc
import itertools
import multiprocessing
import os
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import psutil
import torch

from benchmarks.zoo.outcome import Outcome
from compiler.support.errors import summarize

Trial = Callable[[str], Outcome]


def run_all(trial: Trial, names: Sequence[str], jobs: int, timeout: float) -> Iterator[Outcome]:
    """Outcomes in the order that they come. `trial` must pickle. A worker's first `timeout` includes its imports."""
    pending = deque(names)
    workers = [_Worker(trial, cores) for cores in _core_shares(min(jobs, len(names)))]
    try:
        while True:
            for worker in workers:
                if worker.name is None and pending:
                    worker.begin(pending.popleft())
            if not (busy := [worker for worker in workers if worker.name is not None]):
                break
            soonest = min(worker.began for worker in busy) + timeout
            wait([worker.connection for worker in busy], max(soonest - time.monotonic(), 0.0))
            yield from filter(None, (worker.outcome(timeout) for worker in busy))
        leaving = [process for worker in workers if (process := worker.dismiss())]
        for process in leaving:
            process.join(timeout=5)
    finally:
        for worker in workers:
            worker.stop()


def _core_shares(count: int) -> list[set[int]]:
    """Each worker starts a build process for each core that it may use. The shares overlap, to even out the load."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    size = len(cores) // max(count, 1) + 1 if cores else 0
    return [
        {cores[(place * len(cores) // count + step) % len(cores)] for step in range(size)} for place in range(count)
    ]


class _Worker:
    connection: Connection

    def __init__(self, trial: Trial, cores: set[int]) -> None:
        self._trial, self._cores = trial, cores
        self._process: BaseProcess | None = None
        self.name: str | None = None
        self.began = 0.0

    def begin(self, name: str) -> None:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, far_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(self._trial, far_end, self._cores))
            self._process.start()
            far_end.close()
        self.name, self.began = name, time.monotonic()
        with suppress(OSError):  # If it has died, `outcome` says so.
            self.connection.send(name)

    def outcome(self, timeout: float) -> Outcome | None:
        """None while it is still at work."""
        assert self.name is not None and self._process is not None
        seconds = time.monotonic() - self.began
        if self.connection.poll():
            try:
                outcome: Outcome = self.connection.recv()
            except (EOFError, OSError):
                self._process.join(timeout=5)
                outcome = Outcome(self.name, "crashed", f"the process died with exit code {self._process.exitcode}")
        elif seconds >= timeout:
            outcome = Outcome(self.name, "crashed", f"timed out after {timeout:g} s")
        else:
            return None
        if outcome.status == "crashed":  # Its CUDA context may be broken.
            self.stop()
        self.name, outcome.seconds = None, round(seconds, 1)
        return outcome

    def dismiss(self) -> BaseProcess | None:
        """Lets the process end by itself, and so clean up."""
        self.connection.close()
        return self._process

    def stop(self) -> None:
        """End the process, with its build pool."""
        process, self._process = self._process, None
        if process is None:
            return
        with suppress(psutil.NoSuchProcess):
            for descendant in psutil.Process(process.pid).children(recursive=True) if process.is_alive() else ():
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
        process.kill()
        process.join()
        self.connection.close()


def _serve(trial: Trial, connection: Connection, cores: set[int]) -> None:
    if cores:
        os.sched_setaffinity(0, cores)
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error", DIFFUSERS_VERBOSITY="error")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.disable()  # Tracing makes so many objects that Python would walk all the libraries' several times a model.
    with suppress(EOFError):
        for count in itertools.count(1):
            name = connection.recv()
            try:
                connection.send(trial(name))
            except Exception as error:
                traceback.print_exc()
                connection.send(Outcome(name, "crashed", summarize(error)))
            gc.collect(1 if count % 8 else 2)
