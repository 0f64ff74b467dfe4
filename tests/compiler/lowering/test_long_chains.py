"""Long chains of index maps take linear work to compile, and give kernels of bounded size."""

import cProfile
import pstats

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nbtune
from compiler.ir.device import TARGETS
from compiler.kernels import registry
from compiler.kernels.emitter import Emitter
from compiler.lowering.index import along
from compiler.lowering.value import Axis
from tests.compiler.lowering.chains import SHAPE, STEPS, chain
from tests.models.support import executor_for
from tests.plans import default_plan
from tests.support import capture, check

MOST_LINES = 1000
AROUND = {
    "gemms": lambda move, x: move(x @ x[0, :6, 0]) @ x[1, :6, 0],
    "pool": lambda move, x: F.max_pool2d(move(x), 3),
    "convolution_and_pool": lambda move, x: F.max_pool2d(move(F.conv2d(x, x.view(24, 48, 1, 1)[:, :24])), 3),
    "reductions": lambda move, x: move(x.softmax(1)).amax(-1),
    "attention": lambda move, x: move(F.scaled_dot_product_attention(move(x), move(-x), x)),
}


def generate(function):
    """The Python calls that planning and writing the kernels take, and the lines of the longest kernel."""
    graph, gpu = capture(function, [torch.randn(SHAPE)]).graph, TARGETS["sm90"]
    with cProfile.Profile() as profile:
        specs = [step.spec for step in default_plan(graph).steps]
        sources = [each for spec in specs for each in registry.sources(spec, registry.suggestions(spec, gpu)[0], gpu)]
    assert all(spec.kind != "aten" for spec in specs)
    return pstats.Stats(profile).total_calls, max(source.text.count("\n") for source in sources)


@pytest.mark.parametrize("between", [None, pytest.param(torch.neg, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", STEPS)
def test_work_is_linear_and_kernels_stay_small(name, between):
    (calls, _), (more_calls, lines) = (generate(chain(name, length, between)) for length in (16, 64))
    assert more_calls <= 8 * calls  # Linear is 4 and quadratic 16. Warm caches favour the shorter chain.
    assert lines <= MOST_LINES


@pytest.mark.parametrize("between", [None, torch.neg], ids=["bare", "with_pointwise"])
@pytest.mark.parametrize("anchor", AROUND)
def test_kernels_stay_small_beside_an_anchor(anchor, between):
    _, lines = generate(lambda x: AROUND[anchor](chain("scramble", 90, between), x))
    assert lines <= 2 * MOST_LINES  # A prologue and an epilogue.


@pytest.mark.parametrize("name", ["pixel_shuffle", "repeat_and_stride", "pad", "mixed"])
def test_a_chain_that_is_cut_into_kernels_moves_each_element_as_eager_does(name, device):
    function, x = chain(name, 50), torch.randn(SHAPE, device=device)
    fast = nbtune.compile(function, x, strict=True, executor=executor_for(device))
    assert_close(fast(x := torch.randn_like(x)), function(x), rtol=0, atol=0)
    assert fast.report.triton_kernels > 0 and not fast.report.fallbacks


@pytest.mark.parametrize("anchor", AROUND)
def test_a_chain_beside_an_anchor_is_right(anchor, device):
    move = chain("channel_shuffle", 55)
    check(lambda x: AROUND[anchor](move, x), lambda: [torch.randn(SHAPE, device=device)], device)


def test_a_long_chain_gives_eagers_gradient(device):
    class Shuffled(torch.nn.Linear):
        def forward(self, x):
            return chain("pixel_shuffle", 25)(super().forward(x)) * x

    model, x = Shuffled(6, 6, device=device), torch.randn(SHAPE, device=device)
    fast = nbtune.compile(model, x, strict=True, executor=executor_for(device))
    assert_close(*(torch.autograd.grad(net(x).mean(), model.weight) for net in (fast, model)))
    assert fast.report.triton_kernels > 0 and not fast.report.fallbacks


def test_fifty_shuffles_build_for_a_gpu():
    function, x = chain("channel_shuffle", 50, torch.relu), torch.randn(SHAPE)
    fast = nbtune.compile(function, x, strict=True, executor="interpreter", target="sm90")
    assert_close(fast(x), function(x), rtol=0, atol=0)
    assert 0 < fast.report.triton_kernels <= 2 and not fast.report.fallbacks


def test_an_index_may_nest_deeper_than_the_stack():
    def shuffled(count):
        index = along(Axis("channel", 24))
        for _ in range(count):
            index = index % 3 * 8 + index // 3
        return index

    assert shuffled(2000) == shuffled(2000) != shuffled(1999)
    emitter = Emitter()
    emitter.emit(shuffled(2000).value())
    assert len(emitter.lines) == 4 * 2000
