"""The child process's side of a local worker."""

from __future__ import annotations

import json
import os
import pkgutil
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from multiprocessing.connection import Connection
from typing import Any, Protocol

from autotune.workers import Outcome
from compiler.kernels.candidate import Candidate
from compiler.support.errors import summarize


class Timer(Protocol):
    def prepare(self, spec: dict[str, Any], device: str) -> None:
        """Make the test data of a spec, given as JSON."""

    def time_us(self, candidate: Candidate) -> float:
        """Check and time a candidate of the spec prepared last."""

    def recover(self) -> bool:
        """After an error: whether this process can still be trusted with a trial."""


def serve(descriptor: int, parent: int, timer_name: str) -> None:
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    connection = Connection(descriptor)
    timer: Timer = pkgutil.resolve_name(timer_name)()

    def say(**message: Any) -> None:
        connection.send_bytes(json.dumps(message).encode())

    say()
    while True:
        request = json.loads(connection.recv_bytes())
        if "method" in request:
            say(**_call(timer, request))
        else:
            outcome = _trial(timer, request, say)
            say(outcome=asdict(outcome), healthy=outcome.reason is None or timer.recover())


def _trial(timer: Timer, request: dict[str, Any], on_prepared: Callable[[], None]) -> Outcome:
    prepared = False
    try:
        timer.prepare(request["spec"], request["device"])
        prepared = True
        on_prepared()  # From here on, a hang or a crash is the candidate's.
        return Outcome(timer.time_us(Candidate.of(request["variant"], **request["knobs"])))
    except Exception as error:
        return Outcome(reason=summarize(error), untestable=not prepared)


def _call(timer: Timer, request: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": getattr(timer, request["method"])(**request["arguments"]), "healthy": True}
    except Exception as error:
        reason = summarize(error)
    return {"error": reason, "healthy": timer.recover()}  # Out here, where no traceback holds the tensors.


def _follow(parent: int) -> None:
    """End with the parent, even if that is killed while a kernel hangs here."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(os.getpid(), signal.SIGKILL)
