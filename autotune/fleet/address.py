"""Which cluster `workers=` means, and whether anything answers there."""

from __future__ import annotations

import importlib.util
import os
import re
import socket
import sys
from concurrent.futures import Future
from threading import Thread

from compiler.support.errors import NbtuneError, UsageError

AUTO = "auto"
"""Ray's own name for the cluster that this machine is a node of."""

_ADDRESS = re.compile(r"(?:ray://)?(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\]):(?P<port>\d{1,5})")
_FORMS = "ray://HOST:10001 from another machine, or HOST:6379 on one of its nodes"
_PROBE_SECONDS = 8.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_SETTINGS_FRAME = b"\4"


class ClusterError(NbtuneError):
    """A cluster cannot be reached, or has no GPU to tune on."""


def cluster_address(workers: object) -> str | None:
    """The Ray address that `workers=` means, or None for the local worker."""
    if workers == "local":
        return None
    if not isinstance(workers, str) or not (workers in ("ray", AUTO) or _is_address(workers)):
        raise UsageError(f"workers is {repr(workers)[:80]}. Give 'local', 'ray', or a cluster's address: {_FORMS}.")
    if importlib.util.find_spec("ray") is None:
        raise UsageError("Tuning on a cluster needs Ray, which is not installed. Run: pip install 'ray[client]'")
    address = _usual_address() if workers == "ray" else workers
    if address != AUTO and not _is_address(address):
        raise UsageError(f"RAY_ADDRESS is {address[:80]!r}. Make it {_FORMS}.")
    return address


def unreachable(address: str, cause: str) -> ClusterError:
    if address == AUTO:
        return ClusterError(
            f"No Ray cluster answers on this machine: {cause}.\nStart one, or give its address: {_FORMS}."
        )
    return ClusterError(f"The Ray cluster at {address} cannot be reached: {cause}.\nCheck that it runs. Use {_FORMS}.")


def probe(address: str) -> None:
    """Raise unless an HTTP/2 server, as Ray's are, answers at `address`. Ray itself would retry for minutes."""
    if address == AUTO:
        return
    answer: Future[str | None] = Future()
    # On a thread, since looking a name up has no timeout.
    Thread(target=lambda: answer.set_result(_trouble(address)), daemon=True).start()
    try:
        cause = answer.result(_PROBE_SECONDS)
    except TimeoutError:
        cause = f"no answer in {_PROBE_SECONDS:g} s"
    if cause:
        raise unreachable(address, cause)


def _trouble(address: str) -> str | None:
    parts = _ADDRESS.fullmatch(address)
    assert parts
    try:
        with socket.create_connection((parts["host"].strip("[]"), int(parts["port"])), _PROBE_SECONDS + 1) as server:
            if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
                return None
            server.sendall(_HTTP2_GREETING)
            with server.makefile("rb") as reply:
                return None if reply.read(4)[3:] == _SETTINGS_FRAME else "what listens there is not Ray"
    except (OSError, UnicodeError) as error:
        return str(getattr(error, "strerror", None) or error).lower()


def _is_address(text: str) -> bool:
    return bool((parts := _ADDRESS.fullmatch(text)) and int(parts["port"]) < 1 << 16)


def _usual_address() -> str:
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return os.environ.get("RAY_ADDRESS") or AUTO
    if not ray.util.client.ray.is_connected():
        return str(ray.get_runtime_context().gcs_address)
    if address := os.environ.get("RAY_ADDRESS"):
        return address
    raise UsageError("Ray Client does not tell which cluster it is connected to. Give workers='ray://HOST:PORT'.")
