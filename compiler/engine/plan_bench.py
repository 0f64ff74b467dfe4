"""A graph's plans on made-up weights and inputs: what a worker times that never sees the model."""

from __future__ import annotations

import concurrent.futures
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from compiler.engine.bench import bench_machine
from compiler.engine.executable import Executable
from compiler.engine.selection import Selection, start_builds
from compiler.fusion.plan import Plan
from compiler.ir.graph import TensorType
from compiler.kernels.candidate import Choices
from compiler.runtime.arena import last_uses
from compiler.runtime.constant_folding import Settler
from compiler.runtime.runner import run_steps
from compiler.runtime.streams import StreamLease


class PlanBench:
    def __init__(self, inputs: Sequence[tuple[TensorType, str]], device: torch.device) -> None:
        """`inputs` has each of the graph's inputs, with its role."""
        self._device, self._streams = device, StreamLease()
        generator = torch.Generator(device).manual_seed(0)
        self._example = [_make_up(tensor, role, generator) for tensor, role in inputs]
        self._settle = Settler(bench_machine(device))

    def assemble(self, plan: Plan, choices: Choices, patience: float | None = None) -> Executable:
        """A `TimeoutError` if its builds take over `patience` seconds. Only real weights can show if it is right."""
        machine = bench_machine(self._device, choices.disabled)
        selection = Selection(plan, choices, machine, strict=False, proven=set())
        picks = selection.start()
        selection.proven.update((spec.signature, pick) for spec, pick in picks.items())
        if patience is not None and not machine.interprets:
            builds = [build for spec, pick in picks.items() for build in start_builds(spec, pick, machine.device)]
            if concurrent.futures.wait(builds, patience).not_done:
                raise TimeoutError
        settled = self._settle(plan, self._example)
        buffers = dict(enumerate(self._example)) | settled
        run_steps(plan.call_steps, last_uses(plan.call_steps, set()), buffers, selection)
        return Executable(selection, self._example, self._settle, choices.disabled, machine.device, self._streams)


def _make_up(tensor: TensorType, role: str, generator: torch.Generator) -> Tensor:
    """Values of a trained model's size, since a GPU multiplies zeros and infinities faster."""
    device = generator.device if tensor.device == "cuda" else torch.device("cpu")
    if not tensor.dtype.is_floating_point:  # Zero is an index into anything, and a mask of ones hides nothing.
        memory = torch.full([tensor.extent], tensor.dtype == torch.bool, dtype=tensor.dtype, device=device)
        return memory.as_strided(tensor.shape, tensor.strides)
    memory = torch.empty(tensor.extent, dtype=torch.float32, device=generator.device)
    if role in ("argument", "gradient"):
        memory.normal_(generator=generator)
    elif len(tensor.shape) > 1:
        memory.normal_(0, max(math.prod(tensor.shape[1:]), 1) ** -0.5, generator=generator)
    else:
        memory.uniform_(0.5, 1, generator=generator)  # It may be a variance.
    return memory.to(device, tensor.dtype).as_strided(tensor.shape, tensor.strides)
