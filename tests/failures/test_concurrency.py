"""Calls share buffers and a CUDA graph, yet each gets its own answer."""

import copy
import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import nbtune
from compiler.frontend import controller_of
from compiler.support.lock import compile_lock
from tests.models.support import assert_right


def compiled_with_answers(device, freeze):
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64)).eval().to(device)
    inputs = list(torch.randn(16, 32, 64, device=device))
    fast = nbtune.compile(model, inputs[0], strict=True, freeze=freeze)
    assert_right(fast, model, inputs[1])
    with torch.no_grad():
        return fast, inputs, torch.stack([fast(x) for x in inputs])


def test_calls_from_two_threads(device, freeze):
    fast, inputs, answers = compiled_with_answers(device, freeze)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(torch.no_grad()(fast.forward), inputs * 8))
    assert torch.equal(torch.stack(results), answers.repeat(8, 1, 1))


def test_copies_that_are_first_called_side_by_side_all_compile_and_leave_the_process_as_it_was(freeze):
    def process():
        return logging.root.manager.disable, list(warnings.filters), sys.stdout, sys.stderr, nn.Module.__call__

    fast, inputs, answers = compiled_with_answers("cpu", freeze)
    before, copies = process(), [copy.deepcopy(fast) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda twin, x: twin(x), copies, inputs))
    results += [twin(x) for twin, x in zip(copies, inputs[3:], strict=False)]
    torch.testing.assert_close(torch.stack(results), answers[:6])
    for controller in map(controller_of, copies):
        assert (len(controller.programs), controller.fallbacks) == (1, [])
        assert all("another thread was compiling" in note for note in controller.notes)
    assert process() == before


def test_a_changed_model_does_not_wait_for_another_threads_compilation():
    gains, x = [2], torch.ones(2)
    fast = nbtune.compile(lambda x: x * gains[0], x, strict=True)
    gains[0] = 3
    with ThreadPoolExecutor(1) as pool, compile_lock:
        assert pool.submit(torch.no_grad()(fast), x).result(timeout=60).tolist() == [3, 3]
    assert fast(x).tolist() == [3, 3]


def test_a_first_call_does_not_wait_for_another_threads_compilation_and_the_next_one_compiles():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()).eval(), torch.randn(2, 4)
    fast = nbtune.compile(model, strict=True)
    with ThreadPoolExecutor(1) as pool, compile_lock:
        assert torch.equal(pool.submit(fast, x).result(timeout=60), model(x))
    assert "another thread was compiling" in str(fast.report)
    assert_right(fast, model, x)


@pytest.mark.parametrize("with_example", [False, True])
def test_a_forward_may_wait_for_compiled_models_in_other_threads(with_example):
    x, pool = torch.randn(2, 4), ThreadPoolExecutor(2)
    members = [nn.Sequential(nn.Linear(4, 4), nn.GELU()).eval() for _ in range(2)]
    compiled = [nbtune.compile(each, x if with_example else None, strict=True) for each in members]

    def ensemble(x):
        return sum(pool.map(lambda member: member(x), compiled, timeout=30))

    with pool:
        torch.testing.assert_close(nbtune.compile(ensemble, x)(x), sum(member(x) for member in members))
    for fast, member in zip(compiled, members, strict=True):
        assert_right(fast, member, x)


@pytest.mark.gpu
@torch.no_grad()
def test_calls_from_other_streams(freeze):
    fast, inputs, answers = compiled_with_answers("cuda", freeze)
    streams, ballast, results = [torch.cuda.Stream(), torch.cuda.Stream()], torch.ones(2048, 2048, device="cuda"), []
    torch.cuda.synchronize()
    for place, x in enumerate(inputs):
        with torch.cuda.stream(streams[place % 2]):
            ballast @ ballast  # So that the input below is not yet written when the call is made.
            results.append(fast(x.clone()))
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(results), answers)


def test_the_original_may_run_in_another_thread_while_it_compiles(freeze):
    model, x, stop = nn.Sequential(nn.Linear(4, 4), nn.GELU()).eval(), torch.randn(3, 4), threading.Event()
    wanted = model(x)

    def serve():
        answers = []
        while not stop.wait(0.001):
            answers.append(model(x))
        return answers

    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(serve)
        try:
            fast = nbtune.compile(model, x, strict=True, freeze=freeze, executor="interpreter")
        finally:
            stop.set()
    assert served.result() and all(torch.equal(answer, wanted) for answer in served.result())
    assert fast.report.triton_kernels and not fast.report.fallbacks
