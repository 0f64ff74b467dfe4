"""A GPU is shared with the rest of the user's program."""

import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbtune
from tests.contract.public.support import assert_compiled

pytestmark = pytest.mark.gpu


def layer():
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU()).eval().cuda().requires_grad_(False)


def rows(count):
    return torch.randn(count, 256, device="cuda")


def compile_strictly(model, example, **options):
    fast = nbtune.compile(model, example, strict=True, **options)
    assert_compiled(fast.report)
    return fast


def in_new_process(check, *args):
    """A broken capture or an illegal access would spoil CUDA for every later test."""
    torch.multiprocessing.spawn(_run, (check, args))


def _run(rank, check, args):
    torch.manual_seed(0)
    check(*args)


def _compile_while_a_thread_waits():
    errors, stop, one = set(), threading.Event(), torch.ones(1, device="cuda")

    def serve():
        while not stop.is_set():
            try:
                one.item()
            except RuntimeError as error:
                errors.add(str(error))

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    compile_strictly(layer(), rows(8))
    stop.set()
    thread.join()
    assert not errors, errors


def test_other_threads_may_wait_for_it():
    in_new_process(_compile_while_a_thread_waits)


def _replay_a_users_graph_after_compiling():
    a, b = (torch.randn(shape, device="cuda", dtype=torch.half) for shape in ((64, 65536), (65536, 64)))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        a @ b
    with torch.cuda.graph(graph, stream=stream):
        a @ b
    compile_strictly(layer(), rows(8))
    others = [torch.zeros(32 << 20, dtype=torch.uint8, device="cuda") for _ in range(8)]
    graph.replay()
    torch.cuda.synchronize()
    assert not any(other.any() for other in others), "the user's graph wrote into other tensors"


def test_users_graph_keeps_its_workspace():
    in_new_process(_replay_a_users_graph_after_compiling)


def _call_within_a_capture(compile_after):
    model = layer()
    fast, given, graph = compile_strictly(model, rows(8), compile_after=compile_after), rows(16), torch.cuda.CUDAGraph()
    fast(given), fast(given)
    with torch.cuda.graph(graph):
        result = fast(given)
    graph.replay()
    assert_close(result, model(given))
    assert_compiled(fast.report)


@pytest.mark.parametrize("compile_after", [0, 2], ids=["compiled_already", "due_to_be_compiled"])
def test_call_within_a_users_capture(compile_after):
    in_new_process(_call_within_a_capture, compile_after)


def test_constant_grid_is_made_on_the_cpu():
    def shifted(points):
        steps = torch.linspace(-3, 3, 7)
        grid = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1).to(points.device)
        whole = torch.stack(torch.meshgrid(torch.arange(7), torch.arange(7), indexing="ij")[::-1]).float()
        return points + grid.view(1, 7, 7, 2), whole[None].repeat(2, 1, 1, 1).to(points.device) * points.sum()

    points = torch.randn(5, 1, 1, 2, device="cuda")
    assert_close(compile_strictly(shifted, points)(points), shifted(points))
