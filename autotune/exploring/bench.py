"""Times candidates alone in a worker process, which waits a while for the next ones."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence

from autotune.exploring.kernel import ExploredKernel
from autotune.workers import Outcome, Worker
from autotune.workers.local import LocalWorker
from compiler.engine.choosing import start_builds
from compiler.kernels.candidate import Candidate
from compiler.support.errors import KernelError, summarize

_IDLE_SECONDS = 60.0  # A worker takes seconds to start, and holds GPU memory while it lives.


class Bench:
    def __init__(self, device: str) -> None:
        self._device = device
        self._worker: Worker | None = None
        self._idle: threading.Timer | None = None
        self._lock = threading.RLock()

    def time(self, kernel: ExploredKernel, candidates: Sequence[Candidate]) -> Iterator[tuple[Candidate, Outcome]]:
        if not candidates:
            return
        builds = {candidate: start_builds(kernel.spec, candidate, kernel.device) for candidate in candidates}
        try:
            for candidate, futures in builds.items():
                with self._lock:
                    worker = self._open()  # It starts while the kernels are built.
                    error = next(filter(None, (future.exception() for future in futures)), None)
                    outcome = (
                        Outcome(reason=summarize(error)) if error else worker.submit(kernel.spec, candidate).result()
                    )
                if outcome.untestable:
                    raise KernelError(f"This kernel cannot be timed now: {outcome.reason}.")
                yield candidate, outcome
        except BaseException:
            self.close()
            raise
        finally:
            for futures in builds.values():
                for future in futures:
                    future.cancel()
            self._idle = threading.Timer(_IDLE_SECONDS, self.close)
            self._idle.daemon = True
            self._idle.start()

    def close(self) -> None:
        with self._lock:
            worker, self._worker = self._worker, None
            if worker:
                worker.close()

    def _open(self) -> Worker:
        if self._idle:
            self._idle.cancel()
        if self._worker is None:
            self._worker = worker = LocalWorker()
            worker.device = self._device
        return self._worker
