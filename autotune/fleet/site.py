"""One kind of a cluster's GPUs, as the tuner's `Site` and its `Worker`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from autotune.fleet.cluster import Cluster, Kind
from autotune.fleet.programs import RemotePlan
from autotune.measure.timing import Timing
from autotune.search.sites import Race, SiteLostError
from autotune.workers import Outcome, Worker
from compiler.fusion.spec import KernelSpec
from compiler.kernels.candidate import Candidate
from compiler.support.errors import KernelError

_Result = TypeVar("_Result")


class RemoteSite:
    builders = 1

    def __init__(self, cluster: Cluster, kind: Kind, disabled: frozenset[str]) -> None:
        self._cluster = cluster
        self.device, self.versions, self.disabled = kind.device, kind.versions, disabled
        self.gpus, self.depth = kind.gpus, kind.depth

    def open_worker(self) -> Worker:
        return self

    def submit(self, spec: KernelSpec, candidate: Candidate) -> Future[Outcome]:
        def read(answer: dict[str, Any]) -> Outcome:
            return Outcome(reason=answer["lost"], untestable=True) if "lost" in answer else Outcome(**answer["result"])

        request = {"spec": spec.to_json(), "variant": candidate.variant, "knobs": candidate.knobs}
        return _then(self._cluster.call(self.device, "time_kernel", **request), read)

    def close(self) -> None:
        """Does nothing: the stations still have whole plans to time, and end with the cluster's connection."""

    def build(self, spec: KernelSpec, candidate: Candidate) -> Sequence[Future[Any]]:
        """Does nothing: each station builds for itself."""
        return ()

    def race(self, first: RemotePlan, second: RemotePlan, rounds: int, seconds: float, patience: float) -> Future[Race]:
        def read(answer: dict[str, Any]) -> Race:
            if "lost" in answer:
                raise SiteLostError(answer["lost"])
            if "error" in answer["result"]:
                raise KernelError(answer["result"]["error"])
            if answer["result"]["result"].get("late"):
                raise TimeoutError
            old, new = answer["result"]["result"]["entrants"]
            if failures := [failure for failure in new["failures"] if failure not in old["failures"]]:
                raise KernelError(failures[0])
            second.learn(new)
            return Timing(tuple(old["samples"])), Timing(tuple(new["samples"]))

        entrants = [first.to_message(), second.to_message()]
        limits = {"rounds": rounds, "seconds": seconds, "patience": patience if patience < math.inf else None}
        return _then(
            self._cluster.call(self.device, "race", graph=first.graph.message, entrants=entrants, **limits), read
        )

    def check(self) -> None:
        """Does nothing: stored picks are checked on the real weights by whoever first compiles with them."""


def _then(answer: Future[dict[str, Any]], read: Callable[[dict[str, Any]], _Result]) -> Future[_Result]:
    result: Future[_Result] = Future()

    def resolve(done: Future[dict[str, Any]]) -> None:
        try:
            result.set_result(read(done.result()))
        except Exception as error:
            result.set_exception(error)

    answer.add_done_callback(resolve)
    return result
