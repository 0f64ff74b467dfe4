"""Scatters write into their bases, and touch nothing else."""

import pytest
import torch

from compiler.build.pool import build
from compiler.ir.device import TARGETS
from compiler.kernels import registry
from compiler.kernels.candidate import ATEN
from compiler.runtime.launch import Kernel, Machine
from compiler.verify.domains import make_operands
from tests.plans import plan_of
from tests.support import Compiled, check, random

ROWS, COLUMNS, WRITES = 40, 24, 20


def operands(device, dtype=torch.float32):
    """A base, updates, distinct rows, and a distinct column for each update in a row."""
    columns = torch.rand(WRITES, COLUMNS).argsort(1)[:, :18]
    tensors = [random(shape, dtype, device) for shape in ((ROWS, COLUMNS), (WRITES, COLUMNS))]
    return [*tensors, torch.randperm(ROWS)[:WRITES].to(device), columns.to(device)]


def scatter_steps(plan):
    return [step for step in plan.steps if step.spec.kind == "scatter"]


def apart(x, y, i, j):
    return torch.ops.aten.index_put(x.view(ROWS, 4, 6), [i, None, j[:, 0] % 6], y[:, :4])


CASES = {
    "index_copy": lambda x, y, i, j: x.index_copy(0, i, y * 2),
    "index_put": lambda x, y, i, j: x.index_put((i - ROWS,), y[0]),
    "index_put, two indices": lambda x, y, i, j: x.index_put((i[:, None], j), y[:, :18]),
    "index_put, indices apart": apart,
    "index_put, adding": lambda x, y, i, j: x.index_put((i // 4,), y, accumulate=True),
    "scatter": lambda x, y, i, j: x.scatter(-1, j, y),
    "scatter a number": lambda x, y, i, j: x.scatter(1, j, -torch.inf),
    "scatter_add": lambda x, y, i, j: x.scatter_add(0, j, y),
    "index_add": lambda x, y, i, j: x.index_add(0, i // 3, y, alpha=0.5),
    "index_add, one index": lambda x, y, i, j: x.index_add(1, j[0, 0], x[:, :1]),
    "equal additions": lambda x, y, i, j: x.view(-1).index_add(0, i[0].expand(70), torch.ones(70, device=x.device)),
    "one row": lambda x, y, i, j: x.index_copy(0, i[:1], y[:1]),
    "slice_scatter": lambda x, y, i, j: x.slice_scatter(y[:7], 0, 3, 24, 3),
    "select_scatter": lambda x, y, i, j: x.select_scatter(y[0], 0, -2),
    "updates from the base": lambda x, y, i, j: x.index_copy(0, i, x[i.flip(0)] + 1),
    "a shift within the base": lambda x, y, i, j: x.index_copy(0, i, x[5:25]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_dead_base_is_overwritten(name, device):
    plan = check(lambda x, *rest: CASES[name](x.softmax(1), *rest), lambda: operands(device), device).executable.plan
    [step] = scatter_steps(plan)
    [first, *others] = plan.steps
    assert step.overwrites and first.outputs == step.outputs
    assert all(other.spec.outputs[0].numel <= WRITES * COLUMNS for other in others if other is not step)


@pytest.mark.parametrize(
    "name", ["index_copy", "index_put", "scatter", "scatter a number", "scatter_add", "index_add", "slice_scatter"]
)
def test_aten_overwrites_it_too(name):
    inputs = operands("cpu")
    [step] = scatter_steps(plan_of(lambda x, *rest: CASES[name](x.softmax(1), *rest), inputs))
    kernel = Kernel(step.spec, ATEN, Machine(torch.device("cpu"), TARGETS["sm90"]))
    tensors = make_operands(step.spec, torch.Generator().manual_seed(0))
    [fresh], base = kernel(tensors), tensors[step.spec.base]
    assert not torch.equal(fresh, base)
    assert kernel.copied_into(tensors, {0: base})[0] is base and torch.equal(fresh, base)


def read_later(x, y, i, j):
    base = x.softmax(1)
    return (base.index_add(0, i, y) @ base.T).relu()


def returned(x, y, i, j):
    base = x.softmax(1)
    return base, base.index_copy(0, i, y)


def its_own_updates(x, y, i, j):
    base = x.softmax(1)[:WRITES].softmax(0)
    return base.index_copy(0, torch.arange(WRITES, device=x.device).flip(0), base)


@pytest.mark.parametrize("function", [read_later, returned, its_own_updates])
def test_a_base_that_is_still_needed_is_kept(function, device):
    [step] = scatter_steps(check(function, lambda: operands(device), device).executable.plan)
    assert not step.overwrites


def test_arguments_weights_and_constants_are_never_written(device, freeze):
    def function(x, y, i, j):
        zeros = torch.zeros_like(x)
        return x.index_add(0, i, x[:WRITES] * y), y.index_add(1, j[0], y[:, :18] * i[0]), zeros.index_add(0, i, y)

    inputs = operands(device)
    before = [tensor.clone() for tensor in inputs]
    compiled = Compiled(function, inputs, device, weights=(1,), freeze=freeze)
    for _ in range(2):
        torch.testing.assert_close(compiled(*inputs), list(function(*before)))
    assert all(map(torch.equal, inputs, before))
    assert [step.overwrites for step in scatter_steps(compiled.executable.plan)] == [True] * 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int64], ids=str)
def test_a_chain_of_additions_shares_one_buffer(dtype, device):
    def experts(x, y, i, j):
        total = torch.zeros_like(x)
        for number in range(3):
            total.index_add_(0, (i + number) % ROWS, y.roll(number, 0))
        return total

    plan = check(experts, lambda: operands(device, dtype), device).executable.plan
    assert len(plan.steps) == 4 and len({step.outputs for step in plan.steps}) == 1


def test_it_can_be_turned_off():
    def function(x, y, i, j):
        return x.softmax(1).index_add(0, i, y), x.softmax(0).select_scatter(y[0], 0, 3)

    plan = check(function, lambda: operands("cpu"), "cpu", disable=frozenset({"scatter_in_place"})).executable.plan
    assert [step.overwrites for step in scatter_steps(plan)] == [False]


def test_a_small_scatter_that_its_reader_inlines_gets_no_kernel():
    plan = plan_of(lambda x, y, i, j: x.softmax(1).index_copy(0, i[:2], y[:2]).sum(0), operands("cpu"))
    assert not scatter_steps(plan)


@pytest.mark.parametrize("name", ["index_copy", "index_add", "scatter_add", "index_put, adding"])
def test_deterministic_algorithms_leave_racing_writes_to_torch(name):
    torch.use_deterministic_algorithms(True)
    try:
        [step] = plan_of(CASES[name], operands("cpu")).steps[-1:]
        integers = plan_of(lambda x, y, i, j: x.index_add(0, i, y), operands("cpu", torch.int64))
    finally:
        torch.use_deterministic_algorithms(False)
    assert "deterministic" in step.unsupported and scatter_steps(integers)


@pytest.mark.parametrize(
    ("function", "bad_indices"),
    [
        (lambda x, y, i, j: x.index_add(0, i, y), (-1, ROWS, 2**32)),
        (lambda x, y, i, j: x.index_put((i,), y), (-ROWS - 1, ROWS)),
        (lambda x, y, i, j: x[:1].scatter_add(0, i[:, None] // ROWS, y), (-1, ROWS)),
    ],
    ids=["index_add", "index_put", "one row"],
)
def test_an_index_out_of_range_raises(function, bad_indices):
    x, y, i, j = operands("cpu")
    compiled = check(function, lambda: [x, y, i, j], "cpu")
    for bad in bad_indices:
        for run in (function, compiled):
            with pytest.raises((IndexError, RuntimeError)):
                run(x, y, torch.cat([i[1:], torch.tensor([bad])]), j)


@pytest.mark.parametrize("target", ["sm75", "sm80", "sm90"])
def test_atomic_additions_build(target):
    shapes = [((4096, 1024), torch.bfloat16), ((700, 1024), torch.bfloat16), ((700,), torch.int64)]
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in shapes]
    [step] = scatter_steps(plan_of(lambda x, y, i: x.index_add(0, i, y), inputs))
    [source] = registry.sources(step.spec, registry.suggestions(step.spec, TARGETS[target])[0], TARGETS[target])
    assert "tl.atomic_add" in source.text and build(source, TARGETS[target]).result()
