"""The Ray actor that owns one GPU. It builds on its node's cores, and times in a local worker, which may be lost."""

from __future__ import annotations

import os
import time
from dataclasses import asdict, replace
from typing import Any

from autotune.fleet.dispatch import PROTOCOL

_DESCRIBE_SECONDS = 120.0
_RACE_SECONDS = 900.0


class Station:
    """Times kernels and plans. Its methods run concurrently on JSON values, and import torch only on the node."""

    timer = "autotune.fleet.timer:FleetTimer"

    def describe(self) -> dict[str, Any]:
        from autotune.workers.local import LocalWorker

        self._worker = LocalWorker(self.timer)
        answer = self._worker.call("describe", {}, _DESCRIBE_SECONDS)

        from autotune.config.entries import library_versions
        from compiler.fusion.spec import TEMPLATE_VERSION
        from compiler.ir.device import Device
        from compiler.support.errors import KernelError

        if "error" in answer.result():
            raise KernelError(answer.result()["error"])
        self._device = Device.from_json(answer.result()["result"])
        return {
            "protocol": PROTOCOL,
            "template": TEMPLATE_VERSION,
            "versions": library_versions(),
            "device": self._device.to_json(),
            "depth": _share_of_cores() + 2,  # So that the GPU has work while every core builds.
        }

    def time_kernel(self, spec: dict[str, Any], variant: str, knobs: dict[str, int]) -> dict[str, Any]:
        from autotune.workers import Outcome
        from compiler.engine.choosing import start_builds
        from compiler.fusion.spec import KernelSpec
        from compiler.kernels.candidate import Candidate
        from compiler.support.errors import summarize

        began = time.monotonic()
        try:
            kernel, candidate = KernelSpec.from_json(spec), Candidate.of(variant, **knobs)
            builds = start_builds(kernel, candidate, self._device)
        except Exception as error:
            return asdict(Outcome(reason=f"the worker cannot read it ({summarize(error)})", untestable=True))
        failure = next(filter(None, (build.exception() for build in builds)), None)
        seconds = time.monotonic() - began
        outcome = Outcome(reason=summarize(failure)) if failure else self._worker.submit(kernel, candidate).result()
        return asdict(replace(outcome, build_seconds=seconds))

    def race(self, **arguments: Any) -> dict[str, Any]:
        return self._worker.call("race", arguments, _RACE_SECONDS).result()


def _share_of_cores() -> int:
    """The cores that this station may build on: its node's, divided by the node's GPUs."""
    import ray

    from compiler.build import pool

    if not ray.is_initialized():
        return pool.capacity()
    here = ray.get_runtime_context().get_node_id()
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    cores = resources.get("CPU") or os.cpu_count() or 1
    return max(1, min(pool.capacity(), int(cores // max(resources.get("GPU", 1), 1))))
