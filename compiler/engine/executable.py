"""A plan with a checked kernel for each step."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from compiler.engine.selection import Selection, defaults
from compiler.engine.settings import Fallback
from compiler.fusion.plan import Plan, Step
from compiler.fusion.spec import KernelSpec
from compiler.ir.aten import draws
from compiler.ir.device import Device
from compiler.ir.graph import Origin
from compiler.kernels.candidate import Candidate
from compiler.kernels.listing import listing
from compiler.runtime.constant_folding import Settler
from compiler.runtime.cuda_graph import CudaGraph, Workspace
from compiler.runtime.launch import Machine
from compiler.runtime.runner import Buffers, Runner
from compiler.runtime.schedule import Schedule
from compiler.runtime.streams import StreamLease
from compiler.support.draws import draws_are_private
from compiler.support.errors import summarize

_Recorded = TypeVar("_Recorded")
_MOST_GRAPHS = 8  # A plan that is not frozen may be given several sets of weights in turn.
_WAITS = "an op waits for the GPU"
# A capture that fails within cuSOLVER breaks it for the whole process. Other ops that wait are found by trying.
_SOLVERS = re.compile(r"linalg_(?!vector_norm|cross)|cholesky|lu_|triangular_solve|geqrf|or[gm]qr")


@dataclass(frozen=True)
class KernelUse:
    spec: KernelSpec
    candidate: Candidate
    count: int
    origins: list[Origin]
    source: str


class Executable:
    def __init__(
        self,
        selection: Selection,
        example: list[Tensor],
        settle: Settler,
        disabled: frozenset[str],
        shown_for: Device,
        streams: StreamLease,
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
        self.draws = any(draws(step.spec.graph) for step in self.plan.call_steps)
        self._graphs: OrderedDict[Hashable, CudaGraph] = OrderedDict()
        self._graph: CudaGraph | None = None
        self._workspace = Workspace(streams)
        """Its own until it is put to use, so that a plan which is only tried leaves nothing behind."""
        self._settle = settle
        self._constants: Buffers | None = settle(self.plan, example)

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
        with self._on_device():
            graph = self._graph if self._graph and not self.draws else self.cuda_graph()
            graph.replay() if graph else self.run(self._example)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Launch by launch."""
        return _launch(self._runner, dict(enumerate(inputs)) | self.constants(), self._machine.torch_device)

    def constants(self) -> Buffers:
        if self._constants is None:
            self._constants = self._settle(self.plan, self._example)
        return self._constants

    def cuda_graph(self) -> CudaGraph | None:
        """For the weights that the example holds now, and for the generator that this thread draws from."""
        device, runner, example, constants = self._machine.torch_device, self._runner, self._example, self.constants()
        key = (self.draws and draws_are_private(), *(tensor.data_ptr() for tensor in example))

        # It must not refer to self: a cycle would hold the graph's memory until the next collection.
        def run(block: Tensor, side: torch.cuda.Stream) -> list[Tensor]:
            return _launch(runner, dict(enumerate(example)) | constants, device, side, block)

        if key not in self._graphs:
            options = (runner.block_bytes, run if self.library_calls else None, bool(self.schedule.aside), self.draws)
            if (graph := self._recorded(lambda: CudaGraph(run, device, self._workspace, *options))) is None:
                return None
            self._graphs[key] = graph
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        self._graph = self._graphs[key]
        return self._graph

    def move_into(self, workspace: Workspace) -> None:
        if workspace is not self._workspace:
            self._workspace = workspace
            self.release()

    def release(self) -> None:
        """Free its CUDA graphs. The next use captures one again."""
        self._graphs, self._graph = OrderedDict(), None

    def forget_weights(self) -> None:
        """The example has other weights now."""
        self._graph = None
        if self.plan.frozen:
            self.release()
            self._constants = None
            self._settle.forget_weights()

    def refold(self) -> None:
        """The weights have new values. What a frozen plan made of them is updated in place, under its CUDA graph."""
        if self.plan.frozen and self._constants is not None:
            self._settle.update(self.plan, self._example, self._constants)

    def _on_device(self) -> AbstractContextManager[object]:
        device = self._machine.torch_device
        is_elsewhere = device.type == "cuda" and torch.cuda.current_device() != device.index
        return torch.cuda.device(device) if is_elsewhere else nullcontext()

    def _recorded(self, record: Callable[[], _Recorded]) -> _Recorded | None:
        """None where there is to be no CUDA graph. If one was wanted, a note says why."""
        if not self.uses_graph:
            return None
        device = self._machine.torch_device
        operands = (self.plan.buffers[slot.buffer] for step in self.plan.call_steps for slot in step.inputs)
        results = (tensor for step in self.plan.call_steps for tensor in step.spec.outputs)
        if any(tensor.device != device.type for tensor in (*operands, *results)):
            reason = "part of the work is on the CPU"
        elif any(
            _SOLVERS.match(node.op.partition(".")[2].lstrip("_"))
            for step in self.plan.call_steps
            for node in step.spec.graph.nodes
        ):
            reason = _WAITS
        else:
            try:
                return record()
            except torch.OutOfMemoryError:
                reason = "memory is short"
            except RuntimeError as error:
                reason = _WAITS if "captur" in str(error).lower() else summarize(error)
        self.uses_graph = False
        self.notes.append(f"Kernels are launched one by one, not as a CUDA graph: {reason}.")
        return None


def _launch(
    runner: Runner,
    given: Buffers,
    device: torch.device,
    side: torch.cuda.Stream | None = None,
    block: Tensor | None = None,
) -> list[Tensor]:
    with torch.autocast(device.type, enabled=False):
        return runner(given, side, block)


def _unsupported(plan: Plan) -> list[Fallback]:
    found = [
        Fallback("unsupported", step.spec.anchors[0].op, step.where, step.unsupported)
        for step in plan.call_steps
        if step.unsupported and any(tensor.numel for tensor in step.spec.outputs)
    ]
    return list(dict.fromkeys(found))
