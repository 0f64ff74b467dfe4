"""Whatever a call does besides returning, compiling does not do it, and each call does it once."""

import collections
import itertools
import logging
import logging.handlers
import os
import queue
import random
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbtune

COUNT = 0
KINDS = [
    *"queue array file deque lock counter count iterator generator module class slots global bytes".split(),  # noqa: SIM905
    *("environment", "logging", "tensor", "data", "tensor's array", "tensor's attribute", "shape", "only in eager"),
]


def effects(tmp_path):
    """For each kind: what a forward does, and how to count it."""
    out, lock, array, log = queue.Queue(), threading.Lock(), np.zeros(1), tmp_path / "log"
    recent, table, ticks, items = collections.deque(), collections.Counter(), itertools.count(), iter(range(10**6))
    module, tensor, raw, generated = types.ModuleType("settings"), torch.zeros(1), bytearray(), []
    module.count = tensor.count = os.environ["NBTUNE_TEST_COUNT"] = ""
    generator = (generated.append(1) for _ in itertools.count())
    logger = logging.Logger("effects")
    logger.addHandler(logging.handlers.QueueHandler(records := queue.Queue()))
    log.touch()

    class Slotted:
        __slots__ = ("count",)
        total = 0

    slotted, unless_compiling = Slotted(), []
    slotted.count = 0

    def bump_global():
        global COUNT
        COUNT += 1

    def write_file():
        with open(log, "a") as file:
            file.write("x")

    def locked():
        with lock:
            recent.append(1)

    return {
        "queue": (lambda: out.put(1), out.qsize),
        "array": (lambda: np.add(array, 1, out=array), lambda: array[0]),
        "file": (write_file, lambda: len(log.read_text())),
        "deque": (lambda: recent.append(1), lambda: len(recent)),
        "lock": (locked, lambda: len(recent)),
        "counter": (lambda: table.update("a"), lambda: table["a"]),
        "count": (lambda: next(ticks), lambda: int(repr(ticks)[6:-1])),
        "iterator": (lambda: next(items), lambda: 10**6 - items.__length_hint__()),
        "generator": (lambda: next(generator), lambda: len(generated)),
        "module": (lambda: setattr(module, "count", module.count + "x"), lambda: len(module.count)),
        "class": (lambda: setattr(Slotted, "total", Slotted.total + 1), lambda: Slotted.total),
        "slots": (lambda: setattr(slotted, "count", slotted.count + 1), lambda: slotted.count),
        "global": (bump_global, lambda: COUNT),
        "bytes": (lambda: raw.append(1), lambda: len(raw)),
        "environment": (
            lambda: os.environ.update(NBTUNE_TEST_COUNT=os.environ["NBTUNE_TEST_COUNT"] + "x"),
            lambda: len(os.environ["NBTUNE_TEST_COUNT"]),
        ),
        "logging": (lambda: logger.warning("called"), records.qsize),
        "tensor": (lambda: tensor.add_(1), tensor.item),
        "data": (lambda: tensor.data.add_(1), tensor.item),
        "tensor's array": (lambda: tensor.numpy().__iadd__(1), tensor.item),
        "tensor's attribute": (lambda: setattr(tensor, "count", tensor.count + "x"), lambda: len(tensor.count)),
        "shape": (lambda: tensor.unsqueeze_(0), tensor.dim),
        "only in eager": (
            lambda: torch.compiler.is_compiling() or unless_compiling.append(1),
            lambda: len(unless_compiling),
        ),
    }


@pytest.fixture(params=KINDS)
def effect(request, tmp_path, monkeypatch):
    monkeypatch.setenv("NBTUNE_TEST_COUNT", "")
    act, count = effects(tmp_path)[request.param]
    start = count()
    return act, lambda: count() - start


def acting(act, branches):
    layer = nn.Linear(4, 4).eval()

    def model(x):
        y = layer(x).relu()
        if branches and y.sum() < 0:
            y = -y
        act()
        return y.tanh()

    return model


@pytest.mark.parametrize("branches", [False, True], ids=["straight", "after a branch"])
@torch.no_grad()
def test_compiling_does_nothing_and_each_call_acts_once(effect, branches, freeze):
    act, count = effect
    fast = nbtune.compile(acting(act, branches), torch.randn(2, 4), freeze=freeze, strict=True)
    assert count() == 0
    for calls in range(1, 4):
        fast(torch.randn(2, 4))
        assert count() == calls
    assert fast.report.mode == "cpu"


def test_profiling_acts_at_most_once(effect):
    act, count = effect
    notes = nbtune.profile(acting(act, True), torch.randn(2, 4)).notes
    assert count() == any("made once" in note for note in notes)


def test_a_comparison_is_refused_or_acts_on_a_copy(effect):
    act, count = effect
    try:
        assert nbtune.compare(acting(act, False), torch.randn(2, 4), backends=[])["eager"].status == "ok"
    except nbtune.NbtuneError as error:
        assert "repeat=True" in str(error)
    assert count() == 0


def test_a_models_own_hook_fires_once_for_each_call(freeze):
    model, x, seen = nn.Linear(4, 4).eval(), torch.randn(2, 4), queue.Queue()
    model.register_forward_hook(lambda *_: seen.put("after"))
    fast = nbtune.compile(model, x, freeze=freeze, strict=True)
    model.register_forward_pre_hook(lambda *_: seen.put("before"))
    nbtune.compile(model, x, freeze=freeze, strict=True)(x), fast(x)
    assert list(seen.queue) == ["before", "after"] * 2 and fast.report.eager_ms


@pytest.mark.parametrize("trains", [False, True])
def test_other_threads_keep_their_numbers_warnings_and_logs(device, trains, caplog):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).to(device), torch.randn(4, 8, device=device)
    draws, stop = [], threading.Event()

    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def work():
        while not stop.wait(0.002):
            draws.append(draw())
            logging.getLogger("service").warning("request")

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    thread = threading.Thread(target=work)
    thread.start()
    try:
        with torch.set_grad_enabled(trains):
            report = nbtune.compile(model, x, strict=True).report
    finally:
        stop.set()
        thread.join()
    seed()
    assert draws == [draw() for _ in draws] and caplog.messages.count("request") == len(draws) and report.eager_ms


def test_a_first_call_draws_eagers_numbers(device, freeze):
    def model(x):
        return nn.functional.dropout(x.sin()) + torch.randn_like(x), torch.rand(2, device=device)

    x, results = torch.randn(64, device=device), []
    for run in (nbtune.compile(model, freeze=freeze, strict=True), model):
        torch.manual_seed(1)
        results.append([run(x) for _ in range(3)])
    assert_close(*results)


def test_a_warning_does_not_break_the_graph(freeze):
    def model(x):
        warnings.warn("old", UserWarning, stacklevel=1)
        logging.getLogger("quiet").debug("called")
        return x.sin() + 1

    fast = nbtune.compile(model, torch.randn(4), freeze=freeze, strict=True, executor="interpreter")
    with pytest.warns(UserWarning, match="old"):
        fast(torch.randn(4))
    assert (fast.report.triton_kernels, fast.report.fallbacks) == (1, [])
