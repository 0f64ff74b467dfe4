"""Plans, schedules and candidates for a plain function of tensors, with nothing built or run."""

import torch

from compiler.fusion.planner import fuse
from compiler.ir.device import TARGETS, describe
from compiler.ir.options import Switches
from compiler.kernels.candidate import Candidate
from compiler.passes.simplify import simplify
from compiler.runtime.schedule import make_schedule
from tests.support import capture


def default_plan(graph, device="cpu", frozen=False):
    switches = Switches()
    return fuse(simplify(graph, device, switches, frozen), device, switches, frozen, frozenset(), {})


def plan_of(function, inputs, weights=()):
    return default_plan(capture(function, inputs, weights).graph, inputs[0].device.type)


def schedule_of(plan, in_parallel=True):
    written = {buffer for step in plan.call_steps for buffer in step.outputs}
    return make_schedule(plan, written - {buffer for buffer, _ in plan.outputs}, in_parallel)


def gpu_for(device):
    """The GPU that kernels are generated for. On the CPU, the interpreter stands in for it."""
    return TARGETS["sm90"] if device == "cpu" else describe(torch.device(device))


def random_candidate(rng, variant, space):
    return Candidate.of(variant, **{name: rng.choice(values) for name, values in space.items()})
