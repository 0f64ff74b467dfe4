"""Other threads and other ranks go on with their work while a model is compiled and called."""

import datetime
import functools
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import nbtune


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


def _sharded(net, compile=lambda block: block):
    for place in range(2):
        net[place] = fully_shard(compile(net[place]))
    return fully_shard(net)


ARRANGEMENTS = {
    "within DDP": (DistributedDataParallel, lambda net, compile: DistributedDataParallel(compile(net))),
    "round DDP": (DistributedDataParallel, lambda net, compile: compile(DistributedDataParallel(net))),
    "round FSDP": (_sharded, lambda net, compile: compile(_sharded(net))),
    "each block within FSDP": (_sharded, _sharded),
}


def _train(wrap, rank, device):
    """After the first step, the second rank's batches are larger than the first's."""
    torch.manual_seed(0)
    blocks = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32)), nn.Sequential(nn.Linear(32, 32), nn.Tanh())
    model = wrap(net := nn.Sequential(*blocks, nn.Linear(32, 3)).to(device))
    draws, held = torch.Generator().manual_seed(rank), []
    for step in range(4):
        loss = model(torch.randn(12 if rank and step else 8, 16, generator=draws).to(device)).square().mean()
        held.append(torch.full((32, 32), torch.nan, device=device))  # It may take the place of a weight that was freed.
        loss.backward()
    return [getattr(each.grad, "to_local", each.grad.detach)() for each in net.parameters()]


def _share_a_config(rank, ranks, device, config):
    """All search at once, each for a batch size of its own. Afterwards each finds every rank's result."""
    model, batches = nn.Linear(16, 8).to(device), [torch.randn(8 + each, 16, device=device) for each in range(ranks)]
    torch.distributed.barrier()
    nbtune.autotune(model, batches[rank], None, 2, config=config, strict=True)
    torch.distributed.barrier()
    assert all(nbtune.compile(model, x, config=config).report.config_match == "exact" for x in batches)


def _train_on_rank(rank, store, ranks, device):
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{store}", datetime.timedelta(seconds=120), ranks, rank)
    compiled = []

    def compile(model):
        executor = "interpreter" if device == "cpu" else "auto"
        compiled.append(nbtune.compile(model, strict=True, executor=executor, compile_after=0))
        return compiled[-1]

    for name, (eager, ours) in ARRANGEMENTS.items():
        gradients = _train(functools.partial(ours, compile=compile), rank, device)
        assert_close(gradients, _train(eager, rank, device), rtol=1e-3, atol=1e-4, msg=f"{name}: {{}}".format)
    for fast in compiled:
        assert fast.report.calls == {"compiled": 4, "eager": 0} and fast.report.triton_kernels
    _share_a_config(rank, ranks, device, store.with_name("shared.json"))
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads sometimes abort a process whose interpreter shuts down.


def test_ddp_and_fsdp_give_eagers_gradients_though_the_ranks_shapes_differ(device, tmp_path, monkeypatch):
    """They meet through a file, and talk over the loopback interface. A GPU can hold only one of NCCL's ranks."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    ranks = 2 if device == "cpu" else 1
    torch.multiprocessing.spawn(_train_on_rank, (tmp_path / "store", ranks, device), nprocs=ranks)
