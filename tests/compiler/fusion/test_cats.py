"""A cat's pieces are written straight into its buffer."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtune
from compiler.fusion.plan import Plan
from compiler.kernels.candidate import Candidate, Choices
from tests.compiler.engine.support import Formula, assert_same, backward_of, executable_of
from tests.models.support import executor_for
from tests.plans import plan_of
from tests.support import Compiled, check, expected, problems, random


def labels(plan):
    return [step.spec.label for step in plan.call_steps if step.phase == "run"]


def branches(x, a, b, mix):
    pooled = F.interpolate(x.mean((2, 3), keepdim=True), x.shape[2:])
    return F.conv2d(torch.cat([F.conv2d(x, a).relu(), F.conv2d(x, b, padding=1).relu(), pooled], 1), mix)


def dense_block(x, *weights):
    features = [F.conv2d(x, weights[0][:, :, :1, :1])]
    for _, weight in zip(range(3), weights, strict=False):
        features.append(F.conv2d(torch.cat(features, 1).relu(), weight, padding=1))
    return torch.cat(features, 1).tanh().mean((2, 3))


def growing(x, *weights):
    for weight in weights:
        x = torch.cat([x, F.conv2d(x, weight, padding=1).relu()], 1)
    return x.contiguous(memory_format=torch.channels_last)


def skip_connection(x, down, inner, mix):
    skip = F.conv2d(x, down).relu()
    up = F.interpolate(F.conv2d(skip, inner, stride=2, padding=1), scale_factor=2)
    return F.conv2d(torch.cat([up, skip], 1), mix)


def joint_attention(image, text, *weights):
    def heads(x, weight):
        return F.linear(x, weight / 8).view(2, -1, 2, 16).transpose(1, 2)

    ours, theirs = [heads(image, weight) for weight in weights[:3]], [heads(text, weight) for weight in weights[3:]]
    return F.scaled_dot_product_attention(*(torch.cat(pair, 2) for pair in zip(ours, theirs, strict=True)))


def every_anchor(x, w):
    attended = F.scaled_dot_product_attention(x[None, None], x[None, None], x[None, None])[0, 0]
    return torch.cat([x @ w, F.layer_norm(x, (32,)), attended, x.sort(1).values.softmax(0)], 1)


def returned_with_its_pieces(x, w):
    first, second = x @ w, (x.tanh() @ w).relu()
    return torch.cat([first, second, first]), second, torch.cat([first, second]), first.sum(1)


FILTERS = [(16, 16 * count, 3, 3) for count in (1, 2, 3)]
# The function, its operands' shapes, and the kernels that only move or compute a piece.
CASES = {
    "branches": (branches, [(2, 16, 5, 6), (16, 16, 1, 1), (32, 16, 3, 3), (8, 64, 1, 1)], 1),
    "dense block": (dense_block, [(2, 16, 4, 5), *FILTERS], 0),
    "growing": (growing, [(2, 16, 4, 5), *FILTERS], 1),
    "skip connection": (skip_connection, [(1, 16, 6, 8), (16, 16, 1, 1), (16, 16, 3, 3), (8, 32, 1, 1)], 1),
    "joint attention": (joint_attention, [(2, 24, 32), (2, 7, 32), *[(32, 32)] * 6], 0),
    "returned": (returned_with_its_pieces, [(20, 32), (32, 32)], 0),
}


def drawn(shapes, device, dtype=torch.float16):
    return lambda: [random(shape, dtype, device) / (1 if len(shape) < 4 else 8) for shape in shapes]


@pytest.mark.parametrize("name", CASES)
def test_no_kernel_joins_the_pieces(name, device):
    function, shapes, copies = CASES[name]
    weights = range(2 if name == "joint attention" else 1, len(shapes))
    plan = check(function, drawn(shapes, device), device, weights=weights, freeze=True).executable.plan
    writers = [step for step in plan.steps if step.parts]
    assert "cat_in_place" in plan.options and not any("cat" in label for label in labels(plan))
    assert len({buffer for step in writers for buffer, part in step.writes if part}) == 1
    assert sum(step.spec.kind == "pointwise" for step in writers) == copies
    again = Plan.from_json(json.loads(json.dumps(plan.to_json())))
    assert [(step.inputs, step.writes) for step in again.steps] == [(step.inputs, step.writes) for step in plan.steps]


@pytest.mark.parametrize("executor", ["interpreter", "auto"])
def test_every_anchor_writes_its_slice_and_so_does_aten(executor):
    inputs = drawn([(24, 32), (32, 32)], "cpu", torch.float32)()
    fast = nbtune.compile(every_anchor, tuple(inputs), executor=executor, strict=True)
    kinds = {step.spec.kind for step in executable_of(fast).plan.steps if step.parts}
    assert kinds == {"matmul", "reduction", "attention"}
    inputs = drawn([(24, 32), (32, 32)], "cpu", torch.float32)()
    torch.testing.assert_close(fast(*inputs), every_anchor(*inputs), atol=1e-4, rtol=1e-4)


def joined_rows(x, y, w, b):
    return torch.cat([F.linear(x, w, b), F.linear(y, w, b)], 1)


def joined_columns(x, y, w, b):
    return torch.cat([x[0] @ w, x[1] @ w], 1)


@pytest.mark.parametrize(("function", "calls"), [(joined_rows, 4), (joined_columns, 2)])
def test_the_library_multiplies_straight_into_a_slice(function, calls, device, monkeypatch):
    monkeypatch.setattr("compiler.kernels.anchors.row_blocks._FLOPS_PER_CALL", 0)
    inputs = drawn([(2, 24, 32), (2, 7, 32), (32, 32), (32,)], device)()
    program = Compiled(function, inputs, device).program
    executable = program.assemble(Choices(pick=lambda spec: Candidate.of("library")))
    assert (executable.triton_kernels, executable.library_calls) == (0, calls) and not executable.fallbacks
    assert not problems(executable.run(inputs), *expected(function, inputs))


def test_it_can_be_turned_off():
    function, shapes, _ = CASES["joint attention"]
    settings = {"weights": range(2, 8), "freeze": True, "disable": frozenset({"cat_in_place"})}
    plan = Compiled(function, drawn(shapes, "cpu")(), "cpu", **settings).executable.plan
    assert not any(step.parts for step in plan.steps) and "cat" in labels(plan)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: torch.cat([-(x @ w)[:, 16:], (x @ w)[:, :16]], 1) * x,
        lambda x, w: torch.cat([x @ w, x @ w.T], 1).sum(1),
        lambda x, w: torch.cat([x @ w[:, :19], x @ w.T], 1),
        lambda x, w: torch.cat([x, x * 2, x.flip(0)], 1),
    ],
    ids=["rotate half", "inlined for free", "unaligned", "nothing to save"],
)
def test_other_cats_are_left_alone(function):
    plan = plan_of(function, drawn([(20, 32), (32, 32)], "cpu")())
    assert "cat_in_place" not in plan.options and not any(step.parts for step in plan.steps)


def test_training_keeps_the_shared_buffer_for_the_backward_pass(device):
    def formula(self, x):
        return self.last(torch.cat([self.first(x).tanh(), self.second(x).relu()], 1))

    layers = {"first": nn.Linear(8, 16), "second": nn.Linear(8, 8), "last": nn.Linear(24, 4)}
    model, x = Formula(formula, **layers).to(device), torch.randn(12, 8, device=device)
    twin, fast = copy.deepcopy(model), nbtune.compile(model, x, executor=executor_for(device), strict=True)
    assert_same(backward_of(x * 2), fast, twin)
    assert any(step.parts for step in executable_of(fast).plan.steps)
