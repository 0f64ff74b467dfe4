"""Compiles a training step for one bucket, and compares smaller calls with eager: results, gradients and state."""

import copy

import torch
from torch import nn

from compiler.ir.layout import densified, same_layout
from compiler.support.draw_patterns import patterned_draws
from compiler.support.draws import Drawing, private_draws
from tests.compiler.padding.support import Traced, spoil
from tests.support import as_list


class Trained(Traced):
    def __init__(self, model, make_inputs, largest, example, executor="auto"):
        """`example` must differ from `largest` in all the sizes that vary."""
        torch.manual_seed(0)
        super().__init__(model, make_inputs(*example), trains=True)
        self.compile(make_inputs(*largest), make_inputs(*example), executor)
        assert self.runner.trains

    def __call__(self, *inputs):
        self.runner.program._make_room()  # Before the inputs of a call that awaits its backward pass are spoiled.
        return super().__call__(*inputs)


def spoil_gradients(program):
    """The padding of those that come in."""
    for place in range(len(program.joint.differentiable)):
        if program._present >> place & 1:  # The others stay zero between calls.
            spoil(program.inputs.tensors[program.count + place])


def leaves_of(model, inputs):
    weights = list(model.parameters()) if isinstance(model, nn.Module) else []
    return [each for each in (*inputs, *weights) if each.requires_grad]


def gradients_of(results, leaves, **options):
    ends = [each for each in results if isinstance(each, torch.Tensor) and each.requires_grad]
    seeds = [torch.arange(each.numel()).add(1).sin().view(each.shape).to(each) for each in ends]
    return list(torch.autograd.grad(ends, leaves, seeds, allow_unused=True, **options))


def assert_same_step(trained, inputs, **tolerances):
    """Both draw in a pattern, so that their dropout agrees."""
    model, twin = trained.function, copy.deepcopy(trained.function)
    with patterned_draws(), torch.autograd.set_multithreading_enabled(False):
        with private_draws():
            ours = trained(*inputs)
            spoil_gradients(trained.runner.program)
            gradients = gradients_of(ours, leaves_of(model, inputs))
        with private_draws(), Drawing():
            eager = as_list(twin(*inputs))
            wanted = gradients_of(eager, leaves_of(twin, inputs))
    states = [each.state_dict() if isinstance(each, nn.Module) else {} for each in (model, twin)]
    scale = max((float(each.abs().max()) for each in wanted if each is not None), default=1)
    tolerances = {"rtol": 1e-4, "atol": 1e-5} | tolerances
    torch.testing.assert_close((ours, states[0]), (eager, states[1]), **tolerances)
    torch.testing.assert_close(gradients, wanted, rtol=tolerances["rtol"], atol=tolerances["atol"] * max(scale, 1))
    for got, theirs in zip(ours, eager, strict=True):
        if isinstance(got, torch.Tensor):
            layouts = theirs.stride(), densified(theirs.shape, theirs.stride())
            assert any(same_layout(got.shape, got.stride(), each) for each in layouts) or 0 in theirs.stride()
    for got, leaf in zip(gradients, leaves_of(model, inputs), strict=True):
        assert got is None or same_layout(got.shape, got.stride(), torch.empty_like(leaf).stride())


def check_training(model, make_inputs, largest, *smaller, executor="auto", **tolerances):
    trained = Trained(model, make_inputs, largest, smaller[0], executor)
    for sizes in (largest, *smaller):
        assert_same_step(trained, make_inputs(*sizes), **tolerances)
    return trained
