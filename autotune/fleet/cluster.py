"""The connection to a Ray cluster, through the relay process.

Ray's connection lives in a child process. `ray.init` cannot be given a deadline, takes over signals and logging, and
ends its whole process when the cluster's head dies: none of that may happen to a notebook.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import subprocess
import tempfile
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from autotune.fleet.address import AUTO, ClusterError, unreachable
from autotune.fleet.dispatch import CONNECTED, READY
from autotune.workers.command import command, last_line
from compiler.fusion.spec import TEMPLATE_VERSION
from compiler.ir.device import Device

STATION = "autotune.fleet.station:Station"

_AUTO_SECONDS = 12.0  # There was no address to probe, so this is all the time that a dead cluster gets.
_CONNECT_SECONDS = 90.0
_START_SECONDS = 330.0
_GOODBYE_SECONDS = 5.0


@dataclass(frozen=True)
class Kind:
    """The cluster's GPUs of one model."""

    device: Device
    versions: str
    gpus: int
    depth: int
    """How many kernel trials they can work on at once."""


class Cluster:
    """A connected cluster. The constructor returns once connected, while the workers are still starting."""

    def __init__(self, address: str) -> None:
        began = time.monotonic()
        self.notes: list[str] = []
        self._lock, self._writing, self._numbers = threading.Lock(), threading.Lock(), itertools.count()
        connected, self._ready = Future[dict[str, Any]](), Future[dict[str, Any]]()
        self._waiting: dict[int, Future[dict[str, Any]]] | None = {CONNECTED: connected, READY: self._ready}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._relay = subprocess.Popen(
            command("autotune.fleet.relay:serve", address, STATION, TEMPLATE_VERSION),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "RAY_USAGE_STATS_ENABLED": "0"},
            start_new_session=True,  # An interrupt is not for the relay.
        )
        self._reader = threading.Thread(target=self._read, name="nbtune-cluster", daemon=True)
        self._reader.start()
        seconds = _AUTO_SECONDS if address == AUTO else _CONNECT_SECONDS
        try:
            if cause := _failure(connected, began + seconds - time.monotonic()):
                raise unreachable(address, cause)
        except BaseException:
            self._relay.kill()
            self.close()
            raise

    def kinds(self) -> list[Kind]:
        if cause := _failure(self._ready, _START_SECONDS):
            raise ClusterError(f"Nothing can be tuned on this Ray cluster: {cause}.")
        kinds = self._ready.result()["result"]
        return [Kind(**{**kind, "device": Device.from_json(kind["device"])}) for kind in kinds]

    def call(self, device: Device, method: str, **arguments: Any) -> Future[dict[str, Any]]:
        """Ask one station of that kind. The answer has its `result`, or else why it was `lost`."""
        answer, number = Future[dict[str, Any]](), next(self._numbers)
        request = {"number": number, "device": device.to_json(), "method": method, "arguments": arguments}
        with self._lock:
            if self._waiting is None:
                answer.set_result({"lost": "the connection to the cluster is closed"})
                return answer
            self._waiting[number] = answer
        assert self._relay.stdin
        with self._writing, contextlib.suppress(OSError, ValueError):  # If the relay is gone, the reader answers.
            self._relay.stdin.write(json.dumps(request).encode() + b"\n")
            self._relay.stdin.flush()
        return answer

    def close(self) -> None:
        """End the relay, which stops its actors. If it has to be killed, Ray stops them."""
        assert self._relay.stdin
        if self._writing.acquire(timeout=1):
            with contextlib.suppress(OSError):
                self._relay.stdin.close()
            self._writing.release()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._relay.wait(_GOODBYE_SECONDS)
        finally:
            self._relay.kill()
            self._relay.wait()
        self._reader.join(_GOODBYE_SECONDS)

    def _read(self) -> None:
        assert self._relay.stdout
        with self._relay.stdout as lines, self._log, contextlib.suppress(ValueError):  # A last line may be cut short.
            try:
                for line in lines:
                    self._take(json.loads(line))
            finally:
                self._fail_all()

    def _take(self, message: dict[str, Any]) -> None:
        if "note" in message:
            self.notes.append(message["note"])
        elif answer := (self._waiting or {}).pop(message["number"], None):
            answer.set_result(message)

    def _fail_all(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting or {}, None
        last = last_line(self._log)
        cause = "the connection to the cluster ended" + (f" ({last})" if last else "")
        for answer in waiting.values():
            answer.set_result({"lost": cause})


def _failure(answer: Future[dict[str, Any]], seconds: float) -> str | None:
    try:
        return answer.result(max(seconds, 0)).get("lost")
    except TimeoutError:
        return "no answer in time"
