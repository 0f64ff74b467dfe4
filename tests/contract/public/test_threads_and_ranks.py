"""Other threads and other ranks go on with their work while a model is compiled and called."""

import datetime
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import nbtune
from tests.contract.public.support import assert_compiled


def test_other_threads_keep_their_work(compiled_on_cpu):
    """Their appends to a list that the model can reach all stay, and their random numbers do not repeat."""

    class Service:
        def __init__(self):
            self.model, self.inbox = nn.Linear(4, 2).eval(), []

        def predict(self, x):
            return self.model(x)

    def receive():
        while not draws or not stop.wait(0.002):
            service.inbox.append("request")
            draws.append((random.getrandbits(64), torch.randint(2**62, ()).item()))

    service, draws, stop = Service(), [], threading.Event()
    fast = compiled_on_cpu(service.predict, torch.ones(1, 4))
    with ThreadPoolExecutor(1) as pool:
        receiving = pool.submit(receive)
        try:
            for _ in range(4):
                fast(torch.ones(2, 4))
        finally:
            stop.set()
    receiving.result()
    distinct = [len(set(column)) for column in zip(*draws, strict=True)]
    assert [len(service.inbox), *distinct] == [len(draws)] * 3


@pytest.fixture
def frequent_switches():
    """Makes a race between threads likely."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("frequent_switches")
def test_threads_leave_the_parameters_in_place(compiled_on_cpu, executor):
    width, calls = (16, 2) if executor == "interpreter" else (512, 40)
    model = nn.Sequential(*[nn.Linear(width, width) for _ in range(4)]).eval()
    before, fast = list(model.parameters()), compiled_on_cpu(model, torch.randn(64, width))

    def saliency(thread):
        for _ in range(calls):
            x = torch.randn(64, width, requires_grad=True)
            torch.autograd.grad(fast(x).sum(), x)

    for _ in range(5):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(saliency, range(3)))
        assert list(map(id, model.parameters())) == list(map(id, before))


def _train_on_rank(rank, store, is_compiled_inside):
    """After the first step, the second rank's batches are larger than the first's."""

    def train(wrap):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 3))
        model = DistributedDataParallel(wrap(net)) if is_compiled_inside else wrap(DistributedDataParallel(net))
        draws = torch.Generator().manual_seed(rank)
        for step in range(6):
            model(torch.randn(12 if rank and step else 8, 16, generator=draws)).square().mean().backward()
        return model, net[0].weight.grad

    torch.distributed.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=90), 2, rank)
    _, expected = train(lambda model: model)
    fast, gradient = train(lambda model: nbtune.compile(model, strict=True, executor="interpreter", compile_after=0))
    assert_close(gradient, expected, rtol=1e-3, atol=1e-4)
    report = (fast.module if is_compiled_inside else fast).report
    assert report.mode != "eager", report.fallbacks
    assert_compiled(report)
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads sometimes abort a process whose interpreter shuts down.


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The file through which the ranks meet. They then talk over the loopback interface."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return tmp_path / "store"


def test_ranks_with_different_shapes_finish(store):
    torch.multiprocessing.spawn(_train_on_rank, (store, False), nprocs=2)


def test_compiled_model_within_ddp(store):
    torch.multiprocessing.spawn(_train_on_rank, (store, True), nprocs=2)
