"""A plan with a verified kernel for each step, and its CUDA graphs."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compiler.engine.choosing import defaults
from compiler.engine.inputs import Inputs, default_modes
from compiler.engine.passes import Passes, PassPlans
from compiler.engine.settings import Fallback
from compiler.engine.verifying import Verified
from compiler.fusion.plan import Plan, Step
from compiler.fusion.spec import KernelSpec
from compiler.ir.aten import draws, is_random
from compiler.ir.device import Device
from compiler.ir.graph import Origin
from compiler.kernels.candidate import Candidate
from compiler.kernels.listing import listing
from compiler.runtime.cuda_graph import CudaGraph, Workspace, is_capturing
from compiler.runtime.lanes import idle_lane
from compiler.runtime.launch import Machine
from compiler.runtime.runner import Buffers, Runner
from compiler.support.draw_patterns import draws_are_patterned
from compiler.support.draws import draws_are_private
from compiler.support.errors import summarize
from compiler.support.tensors import copy_of

_MOST_WEIGHT_SETS = 8  # A plan that is not frozen may be given several in turn.
_MOST_LANES = 4  # Further training calls that await their backward at one time are launched kernel by kernel.
_GRAPH_DEVICES = ("cuda",)
_RESIZED = "its weights' memory is freed between the passes, as FSDP does"
_WAITS = "an op waits for the GPU"
# A capture that fails within cuSOLVER breaks it for the whole process. Other ops that wait are found by trying.
_SOLVERS = re.compile(r"linalg_(?!vector_norm|cross)|cholesky|lu_|triangular_solve|geqrf|or[gm]qr")
# Training leaves these to the libraries by design, so they are not reported as fallbacks.
_LIBRARY_WORK = ("attention", "convolution_backward", "embedding_dense_backward", "pool2d_backward", "with_indices")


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
        verified: Verified,
        inputs: Inputs,
        disabled: frozenset[str],
        shown_for: Device,
        workspace: Workspace,
        is_step: bool = False,
    ) -> None:
        """Without a GPU, the sources that it lists are those for the device `shown_for`."""
        self.plan, self.disabled, self.inputs, self._workspace = verified.plan, disabled, inputs, workspace
        self._kernels, self._machine, self._shown_for = verified.kernels, verified.machine, shown_for
        self.uses_graph = inputs.device.type in _GRAPH_DEVICES and "cuda_graph" not in disabled
        parallel = self.uses_graph and "parallel_branches" not in disabled  # Outside a graph, handovers cost too much.
        self._pass_plans = PassPlans(self.plan, inputs.trains, is_step)
        self.runners = [Runner(plan, self._kernels, inputs.device, parallel) for plan in self._pass_plans.plans]
        if inputs.trains and self.uses_graph:
            Runner.share_block(self.runners, {buffer for buffer, _ in self.plan.outputs if is_step})
        self.fallbacks = [*_unsupported(self.plan, inputs.trains), *verified.fallbacks]
        self.notes = list(dict.fromkeys(verified.notes))
        self.prepared_bytes = sum(
            self.plan.buffers[buffer].nbytes
            for step in self.plan.steps
            if step.phase in ("constant", "prepare")
            for buffer in step.outputs
        )
        self.draws = any(draws(step.spec.graph) for step in self.plan.call_steps)
        self.overwritten = self.plan.overwritten
        self._trial: tuple[Hashable, Passes] | None = None
        self.graph: CudaGraph | None = None
        """What an inference call replays, if that is known without asking `passes`."""
        self._passes: OrderedDict[Any, Passes] = OrderedDict()
        self._constants: Buffers | None = verified.constants
        inputs.readers.add(self)

    @property
    def options(self) -> frozenset[str]:
        applies = {
            "dependent_launch": self._machine.uses_pdl and self.triton_kernels > 1,
            "parallel_branches": any(runner.schedule.aside for runner in self.runners),
        }
        return self.plan.options | {name for name in applies if applies[name]}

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
        """One run on the bound inputs, with nothing copied in or out, and none of them changed."""
        device = self.inputs.device
        if device.type == "cuda" and torch.cuda.current_device() != device.index:
            with torch.cuda.device(device):
                return self.replay()
        if self.overwritten:
            return self.trial_passes().replay()
        self.graph.replay() if self.graph else self.passes().replay()

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """An inference plan, launch by launch."""
        return self.runners[0](dict(enumerate(tensors)) | self.constants())

    def constants(self) -> Buffers:
        if self._constants is None:
            with default_modes(self.inputs.device):
                self._constants = self.inputs.folder.fold(self.plan, self.inputs.tensors)
        return self._constants

    def passes(self) -> Passes:
        """For the bound weights, and the generator that this thread draws from. Recorded, if they can be."""
        if self.inputs.trains:
            return self._training_passes()
        key, self._trial = self._key(), None
        if key not in self._passes:
            while len(self._passes) >= _MOST_WEIGHT_SETS:
                self._passes.popitem(last=False)
            self._passes[key] = self._new_passes({}, self._workspace)
        self._passes.move_to_end(key)
        found = self._passes[key]
        self.graph = found.graphs[0] if found.graphs and not self.draws else None
        return found

    def _training_passes(self) -> Passes:
        lane = idle_lane(self._workspace) if self.uses_graph else None
        found = self._passes.get(key := (self._key(), lane))
        if found is None or not all(graph.is_captured for graph in found.graphs):
            is_full = found is None and sum(other[0] == key[0] for other in self._passes) >= _MOST_LANES
            if is_full or is_capturing():
                return self._new_passes({}, None)
            found = self._passes[key] = self._new_passes({}, lane)
        if not draws_are_private():
            found.is_used = True
            self._passes = OrderedDict((key, each) for key, each in self._passes.items() if each.is_used)
        return found

    def trial_passes(self, copies: Buffers | None = None) -> Passes:
        """As `passes`, on copies of what the plan overwrites: these, or its own. They go at the next real call."""
        key: Hashable = (self._key(), *(each.data_ptr() for each in (copies or {}).values()))
        if self._trial is None or self._trial[0] != key:
            self._trial = self.graph = None
            with default_modes(self.inputs.device):
                copies = copies or {place: copy_of(self.inputs.tensors[place]) for place in self.overwritten}
            self._trial = key, self._new_passes(copies, self._workspace)
        return self._trial[1]

    def _key(self) -> Hashable:
        return self.draws and (draws_are_private(), draws_are_patterned()), self.inputs.key

    def _new_passes(self, copies: Buffers, workspace: Workspace | None) -> Passes:
        given = dict(enumerate(self.inputs.tensors)) | self.constants() | copies
        passes = Passes(self._pass_plans, self.runners, given)
        if self.uses_graph and workspace and (reason := self._record(passes, workspace)):
            self.uses_graph = False
            self.notes.append(f"Kernels are launched one by one, not as a CUDA graph: {reason}.")
        return passes

    def move_into(self, workspace: Workspace) -> None:
        if workspace is not self._workspace:
            self._workspace = workspace
            self.release()

    def release(self) -> None:
        """Free its CUDA graphs. The next use records them again."""
        self._passes, self.graph, self._trial = OrderedDict(), None, None

    def forget_weights(self, are_freed: bool) -> None:
        self.graph = self._trial = None
        if self.plan.frozen:
            self._constants = None
        if are_freed or self.plan.frozen or self.inputs.trains or not self.uses_graph:
            self.release()

    def forget_constants(self) -> None:
        self.inputs.folder.forget()
        self._constants = None
        self.release()

    def refold(self, with_constants: bool = False) -> None:
        """The weights have new values. What was folded from them is updated in place, under the CUDA graph."""
        if (self.plan.frozen or with_constants) and self._constants is not None:
            phase = "constant" if with_constants else "prepare"
            self.inputs.folder.update(self.plan, self.inputs.tensors, self._constants, phase)

    def _record(self, passes: Passes, workspace: Workspace) -> str | None:
        """Why it could not be done, if so."""
        device, steps = self.inputs.device, self.plan.call_steps
        operands = (self.plan.buffers[slot.buffer] for step in steps for slot in step.inputs)
        results = (tensor for step in steps for tensor in step.spec.outputs)
        if self.inputs.are_resized:
            return _RESIZED
        if any(tensor.device != device.type for tensor in (*operands, *results)):
            return "part of the work is on the CPU"
        if any(_SOLVERS.match(node.op.partition(".")[2].lstrip("_")) for s in steps for node in s.spec.graph.nodes):
            return _WAITS
        try:
            with default_modes(device):
                passes.record(device, workspace, self.library_calls > 0, self.draws)
        except torch.OutOfMemoryError:
            return "memory is short"
        except RuntimeError as error:
            return _WAITS if "captur" in str(error).lower() else summarize(error)
        return None


def _unsupported(plan: Plan, trains: bool) -> list[Fallback]:
    steps = [step for step in plan.call_steps if step.unsupported and any(each.numel for each in step.spec.outputs)]
    nodes = [node for step in steps for node in step.spec.graph.nodes] if trains else []
    meant = {node.op for node in nodes if is_random(node) or any(name in node.op for name in _LIBRARY_WORK)}
    found = [Fallback("unsupported", step.spec.anchors[0].op, step.where, step.unsupported or "") for step in steps]
    return [each for each in dict.fromkeys(found) if each.op not in meant]
