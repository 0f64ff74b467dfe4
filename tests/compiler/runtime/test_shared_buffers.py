"""Where several steps write one buffer, two streams still never touch the same bytes at once."""

import itertools
import random

import pytest
import torch

from compiler.kernels.candidate import ATEN
from compiler.runtime.launch import Kernel, Machine
from compiler.runtime.runner import Runner
from tests.compiler.runtime.test_schedule import finished_before
from tests.plans import gpu_for, plan_of, schedule_of
from tests.support import check

SIZE = 16


def tangle(seed):
    def function(x, wide, rows):
        rng, values = random.Random(seed), [x]
        moves = [
            lambda a, b: (a @ b).tanh(),
            lambda a, b: (a + b).softmax(1),
            lambda a, b: (torch.cat([a, b], 1) @ wide).tanh(),
            lambda a, b: (wide.T @ torch.cat([a, b])).tanh(),
            lambda a, b: a.index_add(0, rows, b[: len(rows)]),
            lambda a, b: a.slice_scatter(b[:2], 0, 3, 5),
        ]
        for _ in range(16):
            values.append(rng.choice(moves)(rng.choice(values[-4:]), rng.choice(values)))
        return values[6::5]

    return function


def draw(device="cpu"):
    tensors = torch.randn(SIZE, SIZE) / 4, torch.randn(2 * SIZE, SIZE) / 4, torch.randperm(SIZE)[:5]
    return [tensor.to(device) for tensor in tensors]


def touched(schedule, buffer, tensor, offset):
    """Each element's address in the arena. A buffer that lies elsewhere has addresses of its own."""
    elements = torch.arange(offset + tensor.extent).as_strided(tensor.shape, tensor.strides, offset)
    start = schedule.offsets.get(buffer, (buffer + 1) << 32)
    return set((start + elements * tensor.dtype.itemsize).flatten().tolist())


@pytest.mark.parametrize("seed", range(8))
def test_steps_that_may_overlap_share_no_bytes_that_either_writes(seed):
    schedule = schedule_of(plan_of(tangle(seed), draw()))
    assert any(step.parts or step.overwrites for step in schedule.steps)
    reads, writes = [], []
    for step in schedule.steps:
        inputs = zip(step.inputs, step.spec.graph.inputs, strict=True)
        outputs = zip(step.writes, step.spec.outputs, strict=True)
        reads.append([touched(schedule, slot.buffer, node.type, slot.offset) for slot, node in inputs])
        writes.append([touched(schedule, buffer, out, part.offset if part else 0) for (buffer, part), out in outputs])
    before = finished_before(schedule)
    for early, late in itertools.combinations(range(len(schedule.steps)), 2):
        pairs = [
            *itertools.product(writes[early], reads[late] + writes[late]),
            *itertools.product(reads[early], writes[late]),
        ]
        assert early in before[late] or all(first.isdisjoint(second) for first, second in pairs)


@pytest.mark.parametrize("seed", range(2))
def test_generated_kernels_fill_them(seed, device):
    check(tangle(seed), lambda: draw(device), device)


@pytest.mark.parametrize("seed", range(4))
def test_aten_fills_them_in_the_order_of_two_streams(seed):
    plan, inputs, cpu = plan_of(tangle(seed), draw()), draw(), torch.device("cpu")
    kernels = {step.spec: Kernel(step.spec, ATEN, Machine(cpu, gpu_for("cpu"))) for step in plan.steps}
    outputs = Runner(plan, kernels, cpu, parallel=True)(dict(enumerate(inputs)))
    torch.testing.assert_close(outputs, tangle(seed)(*inputs))
