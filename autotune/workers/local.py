"""A worker in a child process, which is replaced whenever it dies or hangs."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from autotune.workers import Outcome
from autotune.workers.command import command, last_line
from compiler.kernels.candidate import Candidate
from compiler.support.errors import summarize

if TYPE_CHECKING:
    from compiler.fusion.spec import KernelSpec

_START_SECONDS = 120.0
_SETUP_SECONDS = 60.0


class LocalWorker:
    """A `Worker` whose process starts at once, as importing torch is slow, and uses no GPU until the first trial."""

    def __init__(self, timer: str = "autotune.workers.timer:KernelTimer", trial_seconds: float = 10.0) -> None:
        self.device = "cuda"
        self._timer = timer
        self._trial_seconds = trial_seconds
        self._lock = threading.Lock()
        self._closed = False
        self._broken: str | None = None
        self._child: _Child | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="nbtune-worker")
        self._start()

    def submit(self, spec: KernelSpec, candidate: Candidate) -> Future[Outcome]:
        return self._thread.submit(self._time, spec, candidate)

    def call(self, method: str, arguments: dict[str, Any], seconds: float) -> Future[dict[str, Any]]:
        """Run one of the timer's methods. The answer has its `result`, or an `error`."""
        return self._thread.submit(self._call, method, arguments, seconds)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._child:
                self._child.kill()
        self._thread.shutdown(cancel_futures=True)
        self._discard()

    def _start(self) -> None:
        with self._lock:
            try:
                self._child = None if self._closed else _Child(self._timer)
            except OSError as error:
                self._broken = f"the worker process did not start: {summarize(error)}"

    def _discard(self) -> None:
        with self._lock:
            child, self._child = self._child, None
        if child:
            child.close()

    def _time(self, spec: KernelSpec, candidate: Candidate) -> Outcome:
        answer = self._call("prepare", {"spec": spec.to_json(), "device": self.device}, _SETUP_SECONDS)
        if "error" in answer:
            return Outcome(reason=answer["error"], untestable=True)
        # From here on, a hang or a crash is the candidate's.
        answer = self._call("time_us", {"variant": candidate.variant, "knobs": candidate.knobs}, self._trial_seconds)
        return Outcome(answer.get("result"), answer.get("error"))

    def _call(self, method: str, arguments: dict[str, Any], seconds: float) -> dict[str, Any]:
        if (child := self._child) is None:
            return {"error": self._broken or "the worker is closed"}
        try:
            child.await_start()
        except _LostError as error:
            self._broken = f"the worker process did not start: {error}"
            self._discard()
            return {"error": self._broken}
        try:
            return child.ask({"method": method, "arguments": arguments}, seconds)
        except _LostError as error:
            return {"error": str(error)}
        finally:
            if not child.is_healthy:
                self._discard()
                self._start()


class _LostError(Exception):
    """The child will not answer."""


class _Child:
    def __init__(self, timer: str) -> None:
        if os.name != "posix":
            raise OSError("it needs Linux")
        self._started = self.is_healthy = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                command("autotune.workers.serve:serve", theirs.fileno(), os.getpid(), timer),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # An interrupt goes to the whole process group, and is not for the worker.
            )
            ours.setblocking(True)
            theirs.setblocking(True)
            self._connection = Connection(ours.detach())

    def await_start(self) -> None:
        if not self._started:
            self._receive(_START_SECONDS)
            self._started = True

    def ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        self.is_healthy = False  # Until its answer says otherwise.
        try:
            self._connection.send_bytes(json.dumps(request).encode())
        except OSError:
            raise _LostError(self._last_words()) from None
        return self._receive(seconds)

    def _receive(self, seconds: float) -> dict[str, Any]:
        try:
            if not self._connection.poll(seconds):
                raise _LostError(f"it hung: no answer in {seconds:g} s")
            message = dict(json.loads(self._connection.recv_bytes()))
        except (EOFError, OSError):
            raise _LostError(self._last_words()) from None
        self.is_healthy = message.pop("healthy", False)
        return message

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

    def _last_words(self) -> str:
        self.kill()
        code = self._process.wait()
        last = last_line(self._log)
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return f"it crashed ({cause})" + (f": {last}" if last else "")
