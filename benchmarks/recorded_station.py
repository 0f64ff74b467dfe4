"""A fleet's station that answers from recorded H100 timings, so that a cluster can be tried without a GPU."""

from __future__ import annotations

import json
import math
import threading
import time
from pathlib import Path
from typing import Any

from autotune.fleet.dispatch import PROTOCOL

RECORDED = Path(__file__).parents[1] / "tests" / "autotune" / "search" / "recorded"
H100 = {"name": "NVIDIA H100 80GB HBM3", "arch": "sm90", "processors": 132, "shared_bytes": 232_448}

_OFF_RECORD = 0.1  # The loss for each doubling of a knob, from the nearest candidate that was recorded.
_OPTION_OFF = 1.05


class RecordedStation:
    """Any kernel of a kind takes the recorded kernel's time. A plan takes the sum of its kernels' times."""

    cores = 1
    build_seconds = timing_seconds = race_seconds = 0.0

    def __init__(self) -> None:
        self._cores, self._gpu = threading.Semaphore(self.cores), threading.Lock()
        self._recordings = {path.stem: json.loads(path.read_text()) for path in RECORDED.glob("*.json")}

    def describe(self) -> dict[str, Any]:
        versions = self._recordings["matmul"]["versions"]
        return {"protocol": PROTOCOL, "template": 1, "versions": versions, "device": H100, "depth": self.cores + 2}

    def time_kernel(self, spec: dict[str, Any], variant: str, knobs: dict[str, int]) -> dict[str, Any]:
        with self._cores:
            time.sleep(self.build_seconds)
        with self._gpu:
            time.sleep(self.timing_seconds)
        return {"time_us": self.time_us(spec["kind"], variant, knobs), "build_seconds": self.build_seconds}

    def race(self, entrants: list[dict[str, Any]], rounds: int, **_: Any) -> dict[str, Any]:
        with self._gpu:
            time.sleep(self.race_seconds)
        return {"result": {"entrants": [self._run(entrant, rounds) for entrant in entrants]}}

    def time_us(self, kind: str, variant: str, knobs: dict[str, int]) -> float:
        recorded = self._recordings.get(kind, self._recordings["reduction"])["times_us"]
        times = [(text.split(), time) for text, time in recorded.items() if time]
        alike = [(_distance(knobs, settings), time) for (name, *settings), time in times if name == variant]
        distance, nearest = min(alike, default=(0.0, max(time for _, time in times)))
        return float(nearest * (1 + _OFF_RECORD * distance))

    def _run(self, entrant: dict[str, Any], rounds: int) -> dict[str, Any]:
        us = sum(self.time_us(signature.partition("-")[0], *pick) for signature, pick in entrant["picks"].items())
        samples = [us / 1e3 * _OPTION_OFF ** len(entrant["disabled"]) * (1 + 1e-4 * each) for each in range(rounds)]
        return {"samples": samples, "picks": entrant["picks"], "options": ["dependent_launch"], "failures": []}


def _distance(knobs: dict[str, int], settings: list[str]) -> float:
    pairs = [(knobs.get(name, 0), int(value)) for name, value in (setting.split("=") for setting in settings)]
    return sum(abs(math.log2(max(ours, 0.5) / max(theirs, 0.5))) for ours, theirs in pairs)


class PacedStation(RecordedStation):
    """As slow as an H100 with one core to build on."""

    build_seconds, timing_seconds, race_seconds = 0.85, 0.02, 0.5


class ManyCoreStation(PacedStation):
    cores = 8
