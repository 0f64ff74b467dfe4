"""A cluster that is not there costs seconds, and no compilation."""

import socket
import sys
import threading
import time

import pytest
import torch

import nbtune
from autotune.fleet import address
from benchmarks.loopback import free_port

pytest.importorskip("ray")


def never_called(x):
    raise AssertionError


def refusal(workers, inputs=(1,)):
    began = time.monotonic()
    with pytest.raises(nbtune.NbtuneError) as caught:
        nbtune.autotune(never_called, inputs and torch.ones(inputs), workers=workers)
    assert time.monotonic() - began < 15 and len(str(caught.value).splitlines()) <= 2
    return str(caught.value)


@pytest.mark.parametrize("inputs", [(1,), None])
@pytest.mark.parametrize("scheme", ["", "ray://"])
def test_a_closed_port(scheme, inputs):
    where = f"{scheme}127.0.0.1:{free_port()}"
    assert f"at {where} cannot be reached: connection refused" in refusal(where, inputs)


def test_a_server_that_never_answers(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{server.getsockname()[1]}")
        assert "no answer in 8 s" in refusal("ray")


def test_the_dashboards_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        kept = []

        def answer():
            kept.append(server.accept()[0])
            kept[0].sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer).start()
        assert "is not Ray" in refusal(f"127.0.0.1:{server.getsockname()[1]}")
        kept[0].close()


def test_a_relay_that_never_connects(monkeypatch):
    """As when a cluster that once ran on this machine left its address behind."""
    monkeypatch.setattr("autotune.fleet.cluster.command", lambda *_: [sys.executable, "-c", "input()"])
    monkeypatch.setattr("autotune.fleet.cluster._AUTO_SECONDS", 1.0)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert "No Ray cluster answers on this machine: no answer in time" in refusal("ray")


@pytest.mark.parametrize("workers", [4, None, "", "rya", "head", "head:99999", "http://head:8265", "a b:1"])
def test_what_is_no_address(workers):
    assert "Give 'local', 'ray', or a cluster's address" in refusal(workers)


def test_a_dashboard_in_ray_address(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    assert "RAY_ADDRESS is 'http://127.0.0.1:8265'. Make it ray://HOST:10001" in refusal("ray")


def test_without_ray(monkeypatch):
    monkeypatch.setattr(address.importlib.util, "find_spec", lambda name: None)
    assert "pip install 'ray[client]'" in refusal("ray")
