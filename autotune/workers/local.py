"""A worker in a child process, which is replaced whenever it dies or hangs."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from autotune.workers import Outcome
from compiler.candidate import Candidate
from compiler.errors import summarize

if TYPE_CHECKING:
    from compiler.spec import KernelSpec

_START_SECONDS = 120.0
# Not multiprocessing, which would run the user's script again, and not a fork, which CUDA does not survive.
# Our packages are found before the user's path is, since that may hold a `compiler.py` of their own.
_BOOTSTRAP = """
import json, sys
root, path, arguments = json.loads(sys.argv[1])
sys.path.insert(0, root)
import autotune, compiler
sys.path[:] = path
from autotune.workers.serve import serve
serve(*arguments)
"""


class LocalWorker:
    """Starts its process at once, since importing torch takes seconds. It touches no GPU until the first trial."""

    def __init__(
        self,
        timer: str = "autotune.workers.timer:KernelTimer",
        setup_seconds: float = 60.0,
        trial_seconds: float = 10.0,
    ) -> None:
        self.device = "cuda"
        self._timer = timer
        self._setup_seconds = setup_seconds
        self._trial_seconds = trial_seconds
        self._lock = threading.Lock()
        self._closed = False
        self._broken: str | None = None
        self._child: _Child | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="nbtune-worker")
        self._start()

    def submit(self, spec: KernelSpec, candidate: Candidate) -> Future[Outcome]:
        return self._thread.submit(self._run, spec, candidate)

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

    def _run(self, spec: KernelSpec, candidate: Candidate) -> Outcome:
        child = self._child
        if child is None:
            return Outcome(reason=self._broken or "the worker is closed", untestable=True)
        try:
            child.await_start()
        except _LostError as error:
            self._broken = f"the worker process did not start: {error}"
            self._discard()
            return Outcome(reason=self._broken, untestable=True)
        request = {"device": self.device, "spec": spec.to_json(), "variant": candidate.variant}
        outcome, healthy = self._exchange(child, {**request, "knobs": candidate.knobs})
        if not healthy:
            self._discard()
            self._start()
        return outcome

    def _exchange(self, child: _Child, request: dict[str, Any]) -> tuple[Outcome, bool]:
        prepared = False
        try:
            child.send(request)
            reply = child.receive(self._setup_seconds)
            if prepared := "outcome" not in reply:
                reply = child.receive(self._trial_seconds)
        except _LostError as error:
            return Outcome(reason=str(error), untestable=not prepared), False
        return Outcome(**reply["outcome"]), reply["healthy"]


class _LostError(Exception):
    """The child will not answer."""


class _Child:
    def __init__(self, timer: str) -> None:
        if os.name != "posix":
            raise OSError("it needs Linux")
        self._started = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            setup = json.dumps([_package_root(), list(map(str, sys.path)), [theirs.fileno(), os.getpid(), timer]])
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, setup],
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
            self.receive(_START_SECONDS)
            self._started = True

    def send(self, message: dict[str, Any]) -> None:
        try:
            self._connection.send_bytes(json.dumps(message).encode())
        except OSError:
            raise _LostError(self._last_words()) from None

    def receive(self, seconds: float) -> dict[str, Any]:
        try:
            if not self._connection.poll(seconds):
                raise _LostError(f"it hung: no answer in {seconds:g} s")
            return dict(json.loads(self._connection.recv_bytes()))
        except (EOFError, OSError):
            raise _LostError(self._last_words()) from None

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
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return f"it crashed ({cause})" + (f": {lines[-1][:200]}" if lines else "")


def _package_root() -> str:
    return os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
