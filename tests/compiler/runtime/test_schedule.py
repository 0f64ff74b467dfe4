"""Two streams never touch the same memory at once, and branches do run side by side."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.plans import plan_of, schedule_of
from tests.support import check


def tangle(seed):
    def function(x, *weights):
        rng = random.Random(seed)
        values = [x, *(weight.exp().softmax(0) for weight in weights)]
        for _ in range(24):
            left, right = rng.choice(values[-8:]), rng.choice(values)
            values.append(rng.choice([lambda a, b: (a @ b).tanh(), lambda a, b: (a + b).softmax(1)])(left, right))
        return values[7::5]

    return function


def finished_before(schedule):
    """For each step, those that the streams' waits make sure have ended."""
    before, last = [], {True: set(), False: set()}
    for place in range(len(schedule.steps)):
        is_aside = place in schedule.aside
        known = set(last[is_aside])
        if is_aside and place - 1 not in schedule.aside:
            known |= last[False]
        if place in schedule.waits:
            known |= before[schedule.waits[place]] | {schedule.waits[place]}
        before.append(known)
        last[is_aside] = known | {place}
    return before


@pytest.mark.parametrize("seed", range(12))
def test_steps_that_may_overlap_share_no_memory_that_either_writes(seed):
    plan = plan_of(tangle(seed), list(torch.randn(4, 16, 16).unbind()), weights=(1, 2, 3))
    schedule = schedule_of(plan)
    assert_safe(plan, schedule)


def assert_safe(plan, schedule):
    assert schedule.aside and len(schedule.steps) == len(plan.call_steps)

    def clash(first, second):
        if first == second or not {first, second} <= schedule.offsets.keys():
            return first == second
        low, high = sorted((first, second), key=schedule.offsets.get)
        return schedule.offsets[low] + plan.buffers[low].nbytes > schedule.offsets[high]

    before = finished_before(schedule)
    for (early, first), (late, second) in itertools.combinations(enumerate(schedule.steps), 2):
        pairs = [*itertools.product(first.outputs, second.buffers), *itertools.product(first.buffers, second.outputs)]
        assert early in before[late] or not any(clash(*pair) for pair in pairs)
        assert not set(second.outputs) & set(first.buffers)
    for place, dead in enumerate(schedule.dying):
        assert not any(set(dead) & set(step.buffers) for step in schedule.steps[place + 1 :])


def as_backward(plan):
    return replace(plan, steps=tuple(replace(step, phase="backward") for step in plan.steps))


def weight_gradients(gradient, x, *weights):
    found = []
    for number, weight in enumerate(weights):
        found.append((x + number).softmax(1).T @ gradient)
        gradient = (gradient @ weight).softmax(1).softmax(0)
    return *found, gradient


@pytest.mark.parametrize("rows", [16, 1 << 16])
def test_weight_gradients_trail_the_backward_pass_and_hold_little_memory(rows):
    inputs = [*torch.empty(2, rows, 64).unbind(), *(torch.empty(64, 64) for _ in range(12))]
    plan = as_backward(plan_of(weight_gradients, inputs))
    schedule = schedule_of(plan)
    assert_safe(plan, schedule)
    assert schedule.steps == plan.call_steps and bool(schedule.waits) == (rows > 16)
    assert sum(schedule.steps[place].spec.kind == "matmul" for place in schedule.aside) == 12
    assert schedule.arena_bytes <= schedule_of(plan, in_parallel=False).arena_bytes + (64 << 20)


def test_a_chain_stays_on_one_stream():
    plan = plan_of(lambda x, w: ((x @ w).relu() @ w).softmax(1), list(torch.randn(2, 16, 16).unbind()))
    assert not schedule_of(plan).aside


def test_a_shortcut_and_the_repacking_of_later_weights_run_aside():
    def block(x, first, second, shortcut):
        return F.conv2d(F.conv2d(x, first, padding=1).relu(), second, padding=1) + F.conv2d(x, shortcut).relu()

    shapes = [(1, 8, 6, 6), (8, 8, 3, 3), (8, 8, 3, 3), (8, 8, 1, 1)]
    schedule = schedule_of(plan_of(block, [torch.randn(shape) for shape in shapes], weights=(1, 2, 3)))
    assert "prepare" in {schedule.steps[place].phase for place in schedule.aside}


def test_branches_that_would_need_much_more_memory_run_in_turn():
    def branches(x, w):
        return sum((x @ (w + shift)).softmax(1).softmax(0).amax(0) for shift in range(2))

    inputs = [torch.empty(8192, 16), torch.empty(16, 4096)]
    plan = plan_of(branches, inputs)
    assert schedule_of(plan).arena_bytes <= schedule_of(plan, in_parallel=False).arena_bytes + (64 << 20)
    assert schedule_of(plan_of(branches, [torch.empty(8, 16), torch.empty(16, 4)])).aside


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_two_streams_give_the_answer_of_one(seed):
    def draw():
        return [(torch.randn(256, 256, device="cuda") / 16).half() for _ in range(4)]

    both = check(tangle(seed), draw, "cuda", weights=(1, 2, 3))
    one = check(tangle(seed), draw, "cuda", weights=(1, 2, 3), disable=frozenset({"parallel_branches"}))
    assert "parallel_branches" in both.executable.options - one.executable.options
    for inputs in (draw() for _ in range(20)):
        assert all(map(torch.equal, both(*inputs), one(*inputs)))


def test_one_wait_covers_the_repacking_for_many_layers():
    def layers(x, *weights):
        for weight in weights:
            x = (x @ weight.softmax(0)).relu()
        return x

    inputs = [torch.empty(1 << 16, 64), *(torch.empty(64, 64) for _ in range(24))]
    schedule = schedule_of(plan_of(layers, inputs, weights=range(1, 25)))
    assert len(schedule.aside) == 23 and len(schedule.waits) <= 2
