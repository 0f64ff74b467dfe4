"""Memory-bound kernels at real sizes, built for a GPU: wide and coalesced accesses, no spills, and enough programs."""

import pytest
import torch
import torch.nn.functional as F

from compiler.ir.device import TARGETS
from compiler.kernels import registry
from compiler.kernels.candidate import Candidate, Choices
from tests.compiler.kernels.machine_code import access_widths, build_for, spills, warp_spans
from tests.plans import default_plan
from tests.support import capture, check, random

HOPPER = TARGETS["sm90"]
SECTOR = 32


def first(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype)


def last(batch, channels, *pixels):
    return first(batch, *pixels, channels).movedim(-1, 1)


def channels_last(function):
    """Eager may give a channels-first result, which is no part of what is tested."""
    return lambda *inputs: function(*inputs).movedim(1, -1).contiguous()


def bilinear(x):
    return F.interpolate(x, scale_factor=2, mode="bilinear")


def warp(x, grid):
    return F.grid_sample(x, grid, align_corners=False)


# The function, its operands, and the bytes that a thread must load at once.
CASES = {
    "instance norm": (channels_last(F.instance_norm), lambda: [last(2, 32, 48, 48, 48)], 16),
    "group norm, odd length": (channels_last(lambda x: F.group_norm(x, 64)), lambda: [last(4, 128, 7999)], 16),
    "batch norm": (lambda x: F.batch_norm(x, None, None, training=True), lambda: [last(32, 64, 28, 28)], 16),
    "global pooling": (lambda x: x.mean((2, 3)), lambda: [last(4, 256, 65, 65)], 16),
    "softmax": (lambda x: x.softmax(-1), lambda: [first(1, 151_936)], 16),
    "argmax, odd length": (lambda x: x.argmax(-1), lambda: [first(4, 50_257)], 2),
    "nearest": (lambda x: F.interpolate(x, scale_factor=3), lambda: [last(4, 64, 64, 64)], 16),
    "bilinear, channels-last": (bilinear, lambda: [last(4, 64, 64, 64)], 16),
    "bilinear, channels-first": (bilinear, lambda: [first(4, 64, 64, 64)], 2),
    "pooling, channels-last": (lambda x: F.max_pool3d(x, 2), lambda: [last(2, 32, 48, 48, 48)], 16),
    "pooling, channels-first": (lambda x: F.max_pool3d(x, 2), lambda: [first(2, 32, 48, 48, 48)], 2),
    "grid_sample": (warp, lambda: [last(4, 64, 64, 64), first(4, 64, 64, 2)], 16),
    "grid_sample, channels-first": (warp, lambda: [first(4, 64, 64, 64), first(4, 64, 64, 2)], 2),
    "bags": (
        F.embedding_bag,
        lambda: [first(9999, dtype=torch.int64), first(5000, 128), first(512, dtype=torch.int64)],
        16,
    ),
}


def large_kernels(function, inputs):
    """The default source of each kernel that moves a good share of the bytes."""
    specs = [step.spec for step in default_plan(capture(function, inputs).graph.moved("cuda"), "cuda").steps]
    for spec in specs:
        if spec.nbytes > max(each.nbytes for each in specs) / 4:
            [source] = registry.sources(spec, registry.suggestions(spec, HOPPER)[0], HOPPER)
            yield source


@pytest.mark.parametrize("name", CASES)
def test_default_kernels_can_reach_the_bandwidth(name):
    function, make_inputs, width = CASES[name]
    sources = list(large_kernels(function, make_inputs()))
    assert sources
    for source in sources:
        binary = build_for(source, "sm90")
        assert source.programs >= 0.75 * HOPPER.processors
        assert not spills(binary)
        assert max(access_widths(binary, "ld")) >= width
        assert max(warp_spans(binary)) >= 2 * SECTOR


@pytest.mark.parametrize("columns", [2, 4])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
def test_tiles_of_planes_match_eager(device, layout, columns):
    def function(x, grid):
        return [each.contiguous() for each in (bilinear(x).relu(), F.interpolate(x, (7, 9)), warp(x, grid))]

    def inputs():
        x, grid = (random(shape, torch.float16, device) for shape in ((2, 3, 5, 4), (2, 5, 7, 2)))
        return [x.contiguous(memory_format=layout), grid / 2]

    planes = Candidate.of("planes", rows=32, columns=columns, warps=1)
    compiled = check(function, inputs, device, chooser=lambda key, gpu: Choices(pick=lambda spec: planes))
    assert planes in compiled.executable.picks.values()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("shape", "scale", "dtype"),
    [
        ((2, 3, 6, 5), (2, 2), torch.float32),
        ((1, 2, 3, 5), (4, 1.5), torch.float16),
        pytest.param((1, 2, 2, 2, 3), 8, torch.float32, marks=pytest.mark.slow),
    ],
)
def test_stacked_pixels_share_their_loads_and_match_eager(device, shape, scale, dtype):
    def function(x):
        return F.interpolate(x, scale_factor=scale, mode="bilinear" if x.dim() == 4 else "trilinear") + 1

    def inputs():
        x = random(shape, dtype, device)
        x[0, 0, 1, 1] = torch.nan  # Torch reads it for the first row too, with a weight of zero.
        return [x]

    stacks = Candidate.of("stacks", rows=32, columns=2, warps=1)
    compiled = check(function, inputs, device, chooser=lambda key, gpu: Choices(pick=lambda spec: stacks))
    assert list(compiled.executable.picks.values()) == [stacks]
    [source] = large_kernels(bilinear, [first(4, 64, 64, 64)])
    assert source.text.count("tl.load") == 2.5 * source.text.count("tl.store")


def test_the_place_of_a_long_rows_extreme_takes_one_pass(device):
    def inputs():
        x = random((8, 150), torch.float16, device).round()  # With many ties.
        x[0], x[1], x[2] = -torch.inf, torch.inf, torch.nan
        x[3, [40, 72, 100]], x[4, [149, 7]] = torch.nan, torch.inf
        return [x]

    looped = Candidate.of("rows", rows=4, columns=32, warps=1)
    chooser = lambda key, gpu: Choices(pick=lambda spec: looped)  # noqa: E731
    compiled = check(lambda x: (x.argmax(-1), x.argmin(-1)), inputs, device, chooser=chooser)
    assert set(compiled.executable.picks.values()) == {looped}
    [source] = large_kernels(lambda x: x.argmax(-1), [first(512, 151_936)])
    assert source.text.count("tl.load") == 1
    assert not spills(build_for(source, "sm90"))
