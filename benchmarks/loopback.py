"""A real Ray cluster on this machine, with pretend GPUs, that neither listens nor reaches beyond loopback."""

from __future__ import annotations

import ctypes
import fcntl
import http.server
import json
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

_ROOT = Path(__file__).parents[1]
_NEW_NETWORK = 0x40000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1


class Loopback:
    """Node 0 is the head."""

    def __init__(self, process: subprocess.Popen[str], client_port: int) -> None:
        self._process = process
        self.pid = process.pid
        self.address: str = self._ask(None)
        self._client_port = client_port

    @property
    def client_address(self) -> str:
        """Waits for Ray Client's server, which starts after the nodes."""
        for _ in range(600):
            with suppress(OSError), socket.create_connection(("127.0.0.1", self._client_port)):
                break
            time.sleep(0.1)
        return f"ray://127.0.0.1:{self._client_port}"

    def add_node(self, gpus: int) -> None:
        self._ask({"add": gpus})

    def kill_last_node(self) -> None:
        self._ask({"kill": True})

    def _ask(self, request: dict[str, Any] | None) -> Any:
        assert self._process.stdin and self._process.stdout
        if request:
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@contextmanager
def loopback_cluster(gpus: Sequence[int]) -> Iterator[Loopback]:
    """One node for each number. Meanwhile this thread, and what it starts, has the cluster's settings and network."""
    with ExitStack() as stack:
        stack.enter_context(_own_network())
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks each cloud's metadata service.
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": stack.enter_context(_mock_server()),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes 127.0.0.1 the node's address.
            "RAY_health_check_period_ms": "500",
            "GRPC_ENABLE_FORK_SUPPORT": "0",  # With it, Ray Client's server sometimes hangs when it starts a process.
            "PYTHONPATH": os.pathsep.join([str(_ROOT), *filter(None, sys.path)]),
        }
        stack.enter_context(mock.patch.dict(os.environ, settings))
        os.environ.pop("RAY_ADDRESS", None)
        port = free_port()
        command = [sys.executable, "-m", "benchmarks.loopback", json.dumps([list(gpus), port])]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        stack.callback(_kill_session, process.pid)
        yield Loopback(stack.enter_context(process), port)


def _kill_session(leader: int) -> None:
    """Ray's agents outlive their nodes for a while."""
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextmanager
def _own_network() -> Iterator[None]:
    """A network that has only loopback, where that is allowed."""
    libc = ctypes.CDLL(None)
    if sys.platform != "linux":
        yield
        return
    with open(f"/proc/self/task/{threading.get_native_id()}/ns/net", "rb") as outer:
        is_own = libc.unshare(_NEW_NETWORK) == 0
        try:
            if is_own:
                with socket.socket() as control:
                    fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
            yield
        finally:
            if is_own:
                libc.setns(outer.fileno(), _NEW_NETWORK)


@contextmanager
def _mock_server() -> Iterator[str]:
    class Refusing(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_: Any) -> None:
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _host(gpus: list[int], client_port: int) -> None:
    """The nodes end when this process's input does."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(), []

    def add(count: int, **options: Any) -> None:
        nodes.append(cluster.add_node(num_cpus=0, num_gpus=count, node_ip_address="127.0.0.1", **options))

    try:
        add(gpus[0], include_dashboard=False, ray_client_server_port=client_port)
        for count in gpus[1:]:
            add(count)
        print(json.dumps(cluster.address), file=answers, flush=True)
        for request in map(json.loads, sys.stdin):
            if "add" in request:
                add(request["add"])
            else:
                cluster.remove_node(nodes.pop(), allow_graceful=False)
            print("null", file=answers, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _host(*json.loads(sys.argv[1]))
