"""A plan with a checked kernel for each step."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from compiler.candidate import Candidate
from compiler.device import Device
from compiler.errors import summarize
from compiler.graph import Origin
from compiler.listing import listing
from compiler.plan import Plan, Step
from compiler.runtime.launch import Machine
from compiler.runtime.recording import side_stream
from compiler.runtime.runner import Runner
from compiler.runtime.schedule import Schedule
from compiler.runtime.selection import Selection, defaults
from compiler.runtime.settling import Settler
from compiler.runtime.workspace import Tenant, Workspace
from compiler.settings import Fallback
from compiler.spec import KernelSpec

_Recorded = TypeVar("_Recorded")
_MOST_RECORDINGS = 64  # One graph of Dynamo's can serve each of many like layers, with that layer's weights.


@dataclass(frozen=True)
class KernelUse:
    spec: KernelSpec
    candidate: Candidate
    count: int
    origins: list[Origin]
    source: str


class Executable:
    def __init__(
        self, selection: Selection, example: list[Tensor], settle: Settler, disabled: frozenset[str], shown_for: Device
    ) -> None:
        """`example` is the program's own list of inputs, which it keeps up to date.

        Without a GPU, the sources that it lists are those for the device `shown_for`.
        """
        self.plan, self.disabled = selection.plan, disabled
        self._kernels, self._machine, self._shown_for = selection.kernels, selection.machine, shown_for
        self._example = example
        self.uses_graph = self._machine.torch_device.type == "cuda" and "cuda_graph" not in disabled
        parallel = self.uses_graph and "parallel_branches" not in disabled  # Outside a graph, handovers cost too much.
        self._runner = Runner(self.plan, self._kernels, self._machine.torch_device, parallel)
        self.fallbacks = [*_unsupported(self.plan), *selection.fallbacks]
        self.notes = list(dict.fromkeys(selection.notes))
        self.prepared_bytes = sum(
            self.plan.buffers[buffer].nbytes
            for step in self.plan.steps
            if step.phase in ("constant", "prepare")
            for buffer in step.outputs
        )
        self._bindings: OrderedDict[Hashable, Binding] = OrderedDict()
        self._workspace = Workspace()
        """Its own until it is put to use, so that a plan which is only tried leaves nothing behind."""
        self._settle = settle
        self._last_settled = settle(self.plan, example)  # Held, so that the first binding finds it.

    @property
    def options(self) -> frozenset[str]:
        applies = {
            "dependent_launch": self._machine.starts_early and self.triton_kernels > 1,
            "parallel_branches": self.schedule.aside,
        }
        return self.plan.options | {name for name in applies if applies[name]}

    @property
    def schedule(self) -> Schedule:
        return self._runner.schedule

    @property
    def picks(self) -> dict[str, Candidate]:
        return {spec.signature: self._kernels[spec].candidate for spec, _ in self.plan.tunable()}

    @property
    def triton_kernels(self) -> int:
        return sum(self._kernels[step.spec].generated_launches for step in self.plan.call_steps)

    @property
    def library_calls(self) -> int:
        return sum(self._kernels[step.spec].library_calls for step in self.plan.call_steps)

    def kernels(self) -> list[KernelUse]:
        steps: dict[KernelSpec, list[Step]] = {}
        for step in self.plan.call_steps:
            steps.setdefault(step.spec, []).append(step)
        return [self._use(spec, uses) for spec, uses in steps.items()]

    def _use(self, spec: KernelSpec, steps: list[Step]) -> KernelUse:
        candidate = shown = self._kernels[spec].candidate
        if not self._machine.device.is_gpu:
            shown = defaults(spec, Machine(self._machine.torch_device, self._shown_for))[0]
        origins = list(dict.fromkeys(origin for step in steps for origin in step.origins))
        return KernelUse(spec, candidate, len(steps), origins, listing(spec, shown, self._shown_for, steps[0].origins))

    def replay(self) -> None:
        """One run on the example, with nothing copied in or out."""
        binding = next(reversed(self._bindings.values())) if self._bindings else self.binding()
        if binding.recording:
            binding.recording.replay()
        else:
            binding.run(self._example)

    def binding(self) -> Binding:
        """For the weights that the example holds now."""
        example = self._example
        key = self._settle.identify(example) if self.plan.frozen else tuple(tensor.data_ptr() for tensor in example)
        if key not in self._bindings:
            self._bindings[key] = self._bind()
            if len(self._bindings) > _MOST_RECORDINGS:
                self._bindings.popitem(last=False)
        self._bindings.move_to_end(key)
        return self._bindings[key]

    def move_into(self, workspace: Workspace) -> None:
        if workspace is not self._workspace:
            self._workspace = workspace
            self.release()

    def release(self) -> None:
        """Free its CUDA graphs. The next use records one again."""
        self._bindings.clear()

    def forget_weights(self) -> None:
        self.release()
        if self.plan.frozen:
            self._last_settled = {}
            self._settle.forget_weights()

    def _bind(self) -> Binding:
        settled = self._last_settled = self._settle(self.plan, self._example)
        # `run` must not refer to self: a cycle would hold the graph's memory until the next collection.
        device, runner, example = self._machine.torch_device, self._runner, self._example

        def run(
            inputs: Sequence[Tensor], side: torch.cuda.Stream | None = None, block: Tensor | None = None
        ) -> list[Tensor]:
            with torch.autocast(device.type, enabled=False):
                return runner(dict(enumerate(inputs)) | settled, side, block)

        def run_in(block: Tensor) -> list[Tensor]:
            return run(example, side_stream(device), block)

        uses_libraries = self.library_calls > 0
        recording = self._recorded(lambda: Tenant(run_in, runner.block_bytes, device, self._workspace, uses_libraries))
        return Binding(run, recording)

    def _recorded(self, record: Callable[[], _Recorded]) -> _Recorded | None:
        """None where there is to be no CUDA graph. If one was wanted, a note says why."""
        if not self.uses_graph:
            return None
        device = self._machine.torch_device
        operands = (self.plan.buffers[slot.buffer] for step in self.plan.call_steps for slot in step.inputs)
        results = (tensor for step in self.plan.call_steps for tensor in step.spec.outputs)
        if any(tensor.device != device.type for tensor in (*operands, *results)):
            reason = "part of the work is on the CPU"
        else:
            try:
                return record()
            except torch.OutOfMemoryError:
                reason = "memory is short"
            except RuntimeError as error:
                reason = "an op waits for the GPU" if "synchroniz" in str(error) else summarize(error)
        self.uses_graph = False
        self.notes.append(f"Kernels are launched one by one, not as a CUDA graph: {reason}.")
        return None


@dataclass(frozen=True)
class Binding:
    """An executable tied to one set of weights."""

    run: Callable[[Sequence[Tensor]], list[Tensor]]
    recording: Tenant | None


def _unsupported(plan: Plan) -> list[Fallback]:
    found = [
        Fallback("unsupported", step.spec.anchors[0].op, step.where, step.unsupported)
        for step in plan.call_steps
        if step.unsupported and any(tensor.numel for tensor in step.spec.outputs)
    ]
    return list(dict.fromkeys(found))
