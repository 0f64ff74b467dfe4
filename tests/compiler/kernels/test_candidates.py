"""Every variant of every anchor, with knobs drawn from its whole space, gives eager's answer."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from compiler.engine.choosing import start_builds
from compiler.kernels import registry
from compiler.runtime.arena import last_uses
from compiler.runtime.launch import Kernel, Machine
from compiler.runtime.runner import run_steps
from compiler.support.errors import UnsuitableError
from compiler.verify.checking import Expectation, run_poisoned
from tests.plans import gpu_for, plan_of, random_candidate


def by_hand(q, k, v, bias):
    return ((q * 0.2) @ k.transpose(-1, -2) + bias).softmax(-1) @ v


def gated(x, w, b):
    value, gate = F.linear(x, w, b).chunk(2, -1)
    return value * F.gelu(gate)


def residual_block(x, w, mean, variance):
    return (F.batch_norm(F.conv2d(x, w / 16, padding=1), mean, variance.abs() + 1) + x).relu()


def windowed(x, w, skip):
    return F.linear(x, w).view(2, 2, 2, 4, 4, 40).transpose(2, 3).reshape(2, 8, 8, 40).roll((2, 2), (1, 2)) + skip


def depthwise(*geometry, before=lambda x: x):
    return lambda x, w, b: F.silu(F.conv2d(before(x).permute(0, 3, 1, 2), w, b, *geometry))


# The function, its operands' shapes, and the variants that must be on offer.
CASES = {
    "linear": (
        lambda x, w, b: F.gelu(F.linear(x, w, b)),
        [(200, 264), (72, 264), (72,)],
        "pointers descriptors library",
    ),
    "plain gemm": (lambda a, b: a @ b, [(136, 200), (200, 88)], "pointers descriptors library"),
    "unaligned": (lambda x, w, r: F.linear(x, w) + r, [(150, 90), (70, 90), (150, 70)], "pointers descriptors library"),
    "vector": (lambda x, w: F.linear(x, w), [(1, 300), (10, 300)], "pointers gemv library"),
    "few rows": (lambda x, w, b: torch.addmm(b, x, w).relu(), [(3, 100), (100, 21), (21,)], "gemv"),
    "few queries": (by_hand, [(1, 2, 3, 24), (1, 2, 600, 24), (1, 2, 600, 24), (1, 2, 1, 600)], "flash_split"),
    "batched": (lambda a, b: (a @ b.mT).tanh(), [(3, 20, 33), (3, 17, 33)], "pointers library"),
    "gated": (gated, [(130, 136), (96, 136), (96,)], "pointers descriptors library"),
    "windows": (windowed, [(8, 16, 48), (40, 48), (2, 8, 8, 40)], "pointers descriptors library"),
    "residual block": (residual_block, [(3, 40, 7, 10), (40, 40, 3, 3), (40,), (40,)], "pointers patches library"),
    "dilated": (lambda x, w: F.conv2d(x, w, None, 1, (2, 0), (2, 1)), [(1, 68, 9, 13), (20, 68, 3, 2)], "patches"),
    "stem": (lambda x, w, b: F.conv2d(x, w, b, 2, 3), [(2, 3, 17, 17), (24, 3, 7, 7), (24,)], "pointers library"),
    "float32": (lambda x, w, b: F.conv2d(x, w, b).relu(), [(2, 4, 5, 6), (8, 4, 3, 3), (8,)], "pointers library"),
    "grouped": (lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 3), [(2, 24, 9, 9), (18, 8, 3, 3)], "pointers library"),
    "one-dimensional": (lambda x, w: F.conv1d(x, w, None, 2, 1), [(2, 16, 50), (24, 16, 3)], "pointers library"),
    "attention": (F.scaled_dot_product_attention, [(1, 2, 70, 40), (1, 2, 77, 40), (1, 2, 77, 40)], "flash"),
    "causal": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        [(1, 4, 50, 32), (1, 2, 50, 32), (1, 2, 50, 32)],
        "flash",
    ),
    "attention by hand": (by_hand, [(2, 2, 49, 30), (2, 2, 49, 30), (2, 2, 49, 30), (2, 49, 49)], "flash"),
    "norm": (lambda x, r, w: (F.layer_norm(x + r, (100,), w), x + r), [(13, 100), (13, 100), (100,)], "rows"),
    "columns": (lambda x: (x.softmax(0), x.amax(0)), [(70, 37)], "rows"),
    "transpose": (lambda x, b: (x + b).permute(0, 2, 1).contiguous(), [(2, 50, 45), (45,)], "flat tiled"),
    "depthwise": (depthwise(1, 2, 1, 24), [(2, 6, 11, 24), (24, 1, 5, 5), (24,)], "flat strips"),
    "depthwise, strided": (
        depthwise(2, 1, 1, 20, before=lambda x: x + 1),
        [(1, 9, 16, 20), (20, 1, 3, 3), (20,)],
        "strips",
    ),
    "depthwise, widening": (depthwise(1, (1, 9), (1, 3), 8), [(1, 2, 7, 8), (16, 1, 3, 7), (16,)], "strips"),
}
DRAWS = {"cpu": 2, "cuda": 4}


def drawn(spec, device, count):
    """Each variant's best guess and some random settings, split-K and persistent kernels among them."""
    rng, ranked = random.Random(0), registry.suggestions(spec, device)
    for variant, space in registry.spaces(spec, device).items():
        draws = [random_candidate(rng, variant, space) for _ in range(300)]
        feasible = [draw for draw in dict.fromkeys(draws) if not registry.objection(spec, draw, device)]
        feasible.sort(key=lambda draw: sum(source.programs for source in registry.sources(spec, draw, device)) > 40)
        special = [draw for draw in feasible if draw.knobs.get("split", 1) > 1 or draw.knobs.get("resident")]
        best = [candidate for candidate in ranked if candidate.variant == variant]
        yield from list(dict.fromkeys([*best[:1], *special[:1], *feasible]))[:count]


@pytest.mark.parametrize("name", CASES)
def test_candidates_agree_with_eager(name, device):
    function, shapes, variants = CASES[name]
    offered = set(variants.split())
    torch.manual_seed(0)
    dtype = torch.bfloat16 if list(CASES).index(name) % 3 == 0 else torch.float16
    dtype = torch.float32 if name == "float32" else dtype
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    place = inputs[0].device
    # With few processors, small problems have enough tiles for a persistent kernel.
    gpu = replace(gpu_for(device), processors=3)
    machine = Machine(place, gpu, interprets=device == "cpu", uses_pdl=gpu.capability >= 90)
    plan = plan_of(function, inputs, range(1, len(inputs)))
    ran = set()

    def try_all(step, operands):
        expectation = Expectation(step.spec.graph, operands, place, False)
        is_tested = offered & set(registry.spaces(step.spec, gpu))
        candidates = list(drawn(step.spec, gpu, DRAWS[device] if is_tested else 1))
        to_build = candidates if device == "cuda" else []
        builds = {candidate: start_builds(step.spec, candidate, gpu) for candidate in to_build}
        for candidate in candidates:
            if not any(isinstance(future.exception(), UnsuitableError) for future in builds.get(candidate, ())):
                kernel = Kernel(step.spec, candidate, machine)
                runs = 2 if candidate.knobs.get("split", 1) > 1 else 1  # A split must leave its counters clean.
                for _ in range(runs):
                    expectation.check(outputs := run_poisoned(kernel, operands, place))
                ran.add(candidate.variant)
        return outputs

    run_steps(plan.steps, last_uses(plan.steps, ()), dict(enumerate(inputs)), try_all)
    before_hopper = {"library", "flat", "tiled", "rows"} | ({"pointers", "flash"} if gpu.has_tensor_cores else set())
    assert (offered if gpu.capability >= 90 else offered & before_hopper) <= ran
