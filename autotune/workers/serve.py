"""The child process's side of a local worker."""

from __future__ import annotations

import json
import os
import pkgutil
import signal
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, Protocol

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
        say(**_call(timer, **json.loads(connection.recv_bytes())))


def _call(timer: Timer, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        if method == "time_us":
            arguments = {"candidate": Candidate.of(arguments["variant"], **arguments["knobs"])}
        return {"result": getattr(timer, method)(**arguments), "healthy": True}
    except Exception as error:
        reason = summarize(error)
    return {"error": reason, "healthy": timer.recover()}  # Out here, where no traceback holds the tensors.


def _follow(parent: int) -> None:
    """End with the parent, even if that is killed while a kernel hangs here."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(os.getpid(), signal.SIGKILL)
