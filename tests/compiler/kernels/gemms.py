"""Runs one GEMM or convolution with a candidate of the test's choosing."""

from dataclasses import replace

import pytest
import torch

from compiler.kernels import registry
from compiler.kernels.candidate import Candidate
from compiler.runtime.arena import last_uses
from compiler.runtime.launch import Kernel, Machine
from compiler.runtime.runner import run_steps
from compiler.verify.checking import run_poisoned
from tests.plans import gpu_for, plan_of


def gemm_spec(function, *shapes, dtype=torch.float16):
    inputs = [torch.empty(shape, dtype=dtype) for shape in shapes]
    [spec] = [step.spec for step in plan_of(function, inputs, range(1, len(inputs))).steps if step.spec.flops]
    return spec


def best_of(spec, gpu, variant, **knobs):
    """The variant's first proposal, with these knobs changed."""
    proposals = registry.variant_of(spec, Candidate(variant), gpu).proposals()
    ranked = (Candidate.of(variant, **own | knobs) for _, own in sorted(proposals, key=lambda row: row[0]))
    return next(candidate for candidate in ranked if not registry.objection(spec, candidate, gpu))


def run_with(function, inputs, variant, **knobs):
    """The function's one result, and the source of its GEMM. All other kernels run in ATen."""
    place = inputs[0].device
    gpu = replace(gpu_for(place.type), processors=3)  # So that a small problem can have a persistent kernel.
    if gpu.capability < (80 if variant.startswith("pointers") else 90) and variant != "library":
        pytest.skip(f"this GPU has no {variant}")
    if gpu.capability >= 100 and variant.endswith("tf32x3"):
        pytest.skip("float32 is split only up to Hopper")
    machine = Machine(place, gpu, interprets=place.type == "cpu", uses_pdl=gpu.capability >= 90)
    plan, texts = plan_of(function, inputs, range(1, len(inputs))), []

    def run(step, operands):
        candidate = best_of(step.spec, gpu, variant, **knobs) if step.spec.flops else Candidate("aten")
        texts.extend(source.text for source in registry.sources(step.spec, candidate, gpu))
        return run_poisoned(Kernel(step.spec, candidate, machine), operands, place)

    [(buffer, result)], values = plan.outputs, dict(enumerate(inputs))
    run_steps(plan.steps, last_uses(plan.steps, [buffer]), values, run)
    assert texts, "no kernel was generated"
    return values[buffer].as_strided(result.shape, result.strides), "".join(texts)
