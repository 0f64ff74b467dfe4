"""A graph's plans on made-up weights and inputs: what a worker times that never sees the model."""

from __future__ import annotations

import concurrent.futures
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from compiler.engine.bench import bench_machine
from compiler.engine.choosing import Builds, choose
from compiler.engine.executable import Executable
from compiler.engine.inputs import Inputs
from compiler.engine.verifying import Verified, verify_kernels
from compiler.fusion.plan import Plan
from compiler.ir.graph import TensorType
from compiler.kernels.candidate import Choices
from compiler.runtime.cuda_graph import Workspace
from compiler.runtime.streams import StreamLease


class PlanBench:
    def __init__(self, inputs: Sequence[tuple[TensorType, str]], device: torch.device) -> None:
        """`inputs` has each of the graph's inputs, with its role."""
        self._device, self._streams = device, StreamLease()
        generator = torch.Generator(device).manual_seed(0)
        tensors = [_make_up(tensor, role, generator) for tensor, role in inputs]
        self._inputs = Inputs(inputs, tensors, bench_machine(device), frozen=False)

    def assemble(self, plan: Plan, choices: Choices, patience: float | None = None) -> Executable:
        """A `TimeoutError` if its builds take over `patience` seconds. Only real weights can show if it is right."""
        machine = bench_machine(self._device, choices.disabled)
        builds, inputs = Builds(choose(plan, choices, machine), machine), self._inputs
        if patience is not None and concurrent.futures.wait(builds.pending, patience).not_done:
            raise TimeoutError
        verified = Verified(plan, machine, inputs.folder.fold(plan, inputs.tensors))
        unchecked = {(spec.signature, pick) for spec, pick in builds.picks.items()}
        verify_kernels(verified, inputs.tensors, builds, unchecked, strict=False)
        return Executable(verified, inputs, choices.disabled, machine.device, Workspace(self._streams))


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
