"""Builds kernels in a pool of processes, since Triton holds the GIL while it compiles, and can abort."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from compiler.ir.device import Device
from compiler.kernels.source import KernelSource
from compiler.support import cache
from compiler.support.errors import KernelError, UnsuitableError, UsageError

_IDLE_S = 20.0
_LONGEST_BUILD_S = 120.0
_DIED = {"error": "Triton crashed or took too long"}
_MOST_RECENT = 512
# Our folder comes first for our own package alone. It may be site-packages, which must not hide the standard library.
_START = "import sys; sys.path.insert(0, sys.argv[1]); import compiler.build.server as s; del sys.path[0]; s.main()"

Binary = dict[str, Any]
"""A built kernel as JSON, which `triton_private` packs and unpacks."""
_Job = tuple[dict[str, Any], str, Device, "Future[Binary]"]


def capacity() -> int:
    """How many kernels are built at once."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(32, cores if cores <= 4 else cores - 1)


class _Pool:
    """One thread drives each build process. Both end after a while with nothing to build."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0
        self._recent: dict[str, Binary] = {}  # So that nothing is built twice where the disk cannot be written.
        self.builds = 0

    def submit(self, source: KernelSource, device: Device) -> Future[Binary]:
        from compiler.build.triton_private import toolchain

        future: Future[Binary] = Future()
        request = source.request(device.arch) | {"toolchain": toolchain()}
        key = json.dumps(request)
        if binary := self._recent.get(key) or json.loads(cache.get(key) or "null"):
            _settle(future, binary, device)
            return future
        with self._lock:
            self._jobs.put((request, key, device, future))
            self._unfinished += 1
            if self._threads < min(capacity(), self._unfinished):
                self._threads += 1
                threading.Thread(target=self._serve, name="nbtune build", daemon=True).start()
        return future

    def _next_job(self) -> _Job | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._jobs.get(timeout=_IDLE_S)
            with self._lock:
                if self._jobs.empty():
                    self._threads -= 1
                    return None

    def _serve(self) -> None:
        server = _Server()
        while job := self._next_job():
            request, key, device, future = job
            wanted = future.set_running_or_notify_cancel()
            answer = (self._recent.get(key) or self._build(server, request, key)) if wanted else None
            with self._lock:
                self._unfinished -= 1
            if answer:
                _settle(future, answer, device)
        server.stop()

    def _build(self, server: _Server, request: dict[str, Any], key: str) -> dict[str, Any]:
        began, answer = time.monotonic(), server.ask(request)
        if answer is _DIED and time.monotonic() - began < _LONGEST_BUILD_S:  # The cause may not be this kernel.
            answer = server.ask(request)
        if "error" not in answer:
            with contextlib.suppress(UsageError):
                cache.put(key, json.dumps(answer).encode())
            with self._lock:
                self.builds += 1
                self._recent[key] = answer
                if len(self._recent) > _MOST_RECENT:
                    del self._recent[next(iter(self._recent))]
        return answer


class _Server:
    """Our end of one build process, which is started at the first request and again after any fault."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._toolchain = ""

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["toolchain"] != self._toolchain:  # The process has the environment that it was started in.
            self.stop()
            self._toolchain = request["toolchain"]
        try:
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            deadline = threading.Timer(_LONGEST_BUILD_S, process.kill)
            deadline.daemon = True
            deadline.start()
            try:
                print(json.dumps(request), file=process.stdin, flush=True)
                return dict(json.loads(process.stdout.readline()))
            finally:
                deadline.cancel()
        except (OSError, ValueError):
            self.stop()
            return _DIED

    @staticmethod
    def _start() -> subprocess.Popen[str]:
        # It has a session of its own so that a notebook's interrupt spares it, and ends when its input closes.
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )

    def stop(self) -> None:
        if self._process:
            with contextlib.suppress(OSError), self._process as process:
                process.kill()
        self._process = None


def _settle(future: Future[Binary], answer: dict[str, Any], device: Device) -> None:
    if "error" in answer:
        future.set_exception(KernelError(f"it did not build for {device.arch}: {answer['error']}"))
    elif answer["shared"] > device.shared_bytes:
        need = f"it needs {answer['shared']} bytes of shared memory; {device.arch} has {device.shared_bytes}"
        future.set_exception(UnsuitableError(need))
    else:
        future.set_result(answer)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Pool.__init__(_pool))


def build(source: KernelSource, device: Device) -> Future[Binary]:
    """Starts a build, whose binary goes to the disk cache. On failure the future holds a `KernelError`."""
    return _pool.submit(source, device)


def builds_so_far() -> int:
    """How many kernels this process has had compiled, not counting cache hits."""
    return _pool.builds
