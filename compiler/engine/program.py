"""One captured graph as a callable: takes the caller's tensors in, and gives fresh ones back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from compiler.build import has_triton
from compiler.capture.fx_import import Captured, Result
from compiler.engine.executable import Executable
from compiler.engine.inputs import Inputs, default_modes
from compiler.engine.pipeline import compile_accurately
from compiler.engine.planning import Planner
from compiler.engine.settings import Settings
from compiler.engine.verifying import Verifier
from compiler.fusion.plan import Plan
from compiler.fusion.scatters import State
from compiler.ir.aten import call
from compiler.ir.device import describe, main_device, target_device
from compiler.kernels.candidate import Choices
from compiler.passes.host_inputs import with_arguments_on
from compiler.passes.unread_draws import without_unread_draws
from compiler.runtime.copying import copy_all
from compiler.runtime.cuda_graph import CudaGraph, Workspace
from compiler.runtime.launch import Machine
from compiler.runtime.watching import current_watcher
from compiler.support.draws import draws_are_private
from compiler.support.errors import UsageError
from compiler.support.pacing import in_background

if TYPE_CHECKING:
    from compiler.engine.narrow_inputs import NarrowInputs
    from compiler.engine.narrowing import Narrowing


class Program:
    """It can be called once `pipeline.compile_program` has installed an executable."""

    executable: Executable
    narrowing: Narrowing | None = None
    narrow_inputs: NarrowInputs | None = None

    def __init__(self, captured: Captured, tensors: Sequence[Tensor], settings: Settings) -> None:
        self._torch_device = device = _main_device(captured, tensors)
        graph, self.unread_draws = without_unread_draws(with_arguments_on(device.type, captured.graph))
        self._captured = captured = replace(captured, graph=graph)
        self._returned = {each.source for each in captured.results if type(each) is Result and not each.of_input}
        self._workspace = settings.workspaces.setdefault(device, Workspace())
        self._lock, self.count = self._workspace.lock, len(tensors)
        self._in_users_graphs: list[Any] = []
        self.settings, self.machine = settings, machine_for(device, settings)
        self.device = describe(device) if self.machine.interprets else self.machine.device
        roles = [(node.type, node.args["role"]) for node in captured.graph.inputs]
        self.inputs = Inputs(roles, [*tensors, *captured.constants], self.machine, settings.freeze)
        self.planner = Planner(captured.graph, device.type, settings, captured.keyed_inputs, self._state())
        self.verifier, self.key = Verifier(self.planner, self.inputs, settings), self.planner.key

    def _state(self) -> State:
        """What the graph writes to and can be read in place, unless the caller is to get a copy of its new value."""
        inputs = self._captured.graph.inputs
        mutations = ((place, number) for place, number in self._captured.mutations if number not in self._returned)
        return {place: number for place, number in mutations if inputs[place].args["role"] == "state"}

    @property
    def written(self) -> set[int]:
        return {place for place, _ in self._captured.mutations}

    @property
    def draws(self) -> bool:
        """Whether a call advances a generator. `executable.draws` tells whether its results may depend on that."""
        return self.executable.draws or bool(self.unread_draws)

    @property
    def max_error(self) -> float:
        """What its narrow layers may cost."""
        return self.narrowing.precision.max_error if self.narrowing and self.narrow_inputs else 0.0

    def narrow(self, inputs: NarrowInputs) -> None:
        """Before it has a plan."""
        self.narrow_inputs = inputs
        self.inputs.set_constants(len(self.inputs.tensors), inputs.tensors)
        self.planner = self.planner.rewritten(inputs.rewrite(self.planner.graph))
        self.verifier = Verifier(self.planner, self.inputs, self.settings)

    def narrow_again(self, tensors: Sequence[Tensor]) -> None:
        """From the weights' present values."""
        if (narrow := self.narrow_inputs) is None:
            return
        inputs = self.inputs
        with self._lock, default_modes(self._torch_device):
            if self._torch_device.type == "cuda":
                self._workspace.follow_last_stream(self._torch_device)
            narrow.follow(tensors)
            key = inputs.key
            inputs.set_constants(len(inputs.tensors) - len(narrow.tensors), narrow.tensors)
            if key == inputs.key:
                self.executable.refold(with_constants=True)
            else:
                self.executable.forget_constants()

    @cached_property
    def stored_choices(self) -> Choices:
        return replace(self.settings.chooser(self.key, self.device), may_race=not in_background())

    @property
    def is_ready(self) -> bool:
        """Whether the next call only replays a CUDA graph."""
        return (graph := self.executable.graph) is not None and graph.is_captured

    def example(self) -> list[Tensor]:
        """Inputs to check or time it on."""
        with self._lock:
            return self.inputs.copies(self.count)

    def plan_for(self, disabled: frozenset[str]) -> Plan:
        return self.planner.plan_for(disabled)

    def assemble(self, choices: Choices) -> Executable:
        """Another way to run the same graph, built and checked but not yet in use."""
        self.inputs.require_weights()
        return compile_accurately(self, choices)

    def workspace_for_new_plan(self) -> Workspace:
        """A rival of the plan in use gets its own, so that it leaves nothing behind if it loses."""
        return Workspace(self._workspace.streams) if "executable" in vars(self) else self._workspace

    def record(self, executable: Executable) -> None:
        """Make sure that it has its CUDA graphs for the bound weights, if it can have any."""
        executable.passes()

    def install(self, executable: Executable) -> None:
        with self._lock:
            executable.move_into(self._workspace)
            self.executable = executable

    def adopt(self, settings: Settings) -> None:
        """After it was compiled in the background, with a workspace of its own."""
        self.settings, self._workspace = settings, settings.workspaces.setdefault(self._torch_device, Workspace())
        self._lock = self._workspace.lock
        self.install(self.executable)

    def refresh(self, tensors: Sequence[Tensor]) -> None:
        """Take in the weights' present values, which matters to a frozen plan."""
        inputs = self.inputs
        with self._lock, default_modes(self._torch_device):
            if not inputs.follow(tensors):
                if self._torch_device.type == "cuda":
                    self._workspace.follow_last_stream(self._torch_device)
                for place in set(inputs.copied).difference(inputs.arguments):
                    inputs.tensors[place].copy_(tensors[place])
                self.executable.refold()
            self.narrow_again(tensors)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        with self._lock:
            self.inputs.follow(tensors)
            return self._run(tensors)

    def run_unchecked(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Reads the weights where they were in the last call. What it writes goes to `tensors`."""
        with self._lock:
            return self._run(tensors) if self.inputs.has_weights else self(tensors)

    def _run(self, tensors: Sequence[Tensor]) -> list[Any]:
        device, executable, graph = self._torch_device, self.executable, None
        if device.type == "cuda":
            if torch.cuda.current_device() != device.index:
                with torch.cuda.device(device):
                    return self._run(tensors)
            if torch.cuda.is_current_stream_capturing():
                # The user's graph will read this executable's tensors for as long as it is replayed.
                self._in_users_graphs.append((executable, executable.constants()))
            else:
                self._workspace.follow_last_stream(device)
                if executable.uses_graph and not current_watcher():
                    copies = executable.overwritten and self.inputs.copies_among(tensors, executable.overwritten)
                    graph = self._recorded_graph(copies) if copies or not executable.graph else executable.graph
        results = self._launch(tensors, graph)
        self._draw_unread()
        return results

    def _draw_unread(self) -> None:
        if self.unread_draws and not draws_are_private():
            for node in self.unread_draws:
                call(node.op, node.args)

    def _recorded_graph(self, copies: Any) -> CudaGraph | None:
        if in_background():
            return None
        return next(iter((self.executable.trial_passes(copies) if copies else self.executable.passes()).graphs), None)

    def _launch(self, tensors: Sequence[Tensor], graph: CudaGraph | None) -> list[Any]:
        inputs, overwritten = self.inputs, self.executable.overwritten
        if graph is None:
            outputs = self.executable.run(inputs.without_copying(tensors, overwritten))
        else:
            static, copied, returned = inputs.tensors, inputs.copied, self._returned
            copy_all([static[place] for place in copied], [tensors[place] for place in copied])
            outputs = [each.clone() if number in returned else each for number, each in enumerate(graph.replay())]
        mutations: Sequence[tuple[int, int]] = self._captured.mutations
        if overwritten:
            increment_version([tensors[place] for place in overwritten])
            mutations = [each for each in mutations if tensors[each[0]].data_ptr() != outputs[each[1]].data_ptr()]
        if mutations:
            copy_all([tensors[place] for place, _ in mutations], [outputs[number] for _, number in mutations])
        return [result_of(result, tensors, outputs) for result in self._captured.results]


def _main_device(captured: Captured, tensors: Sequence[Tensor]) -> torch.device:
    device = main_device([*tensors, *captured.constants])
    if device.type == "cpu" and any(node.is_tensor and node.type.device == "cuda" for node in captured.graph.nodes):
        return torch.device("cuda", torch.cuda.current_device())
    return device


def machine_for(device: torch.device, settings: Settings) -> Machine:
    if settings.executor != "interpreter":
        found = describe(device)  # Without Triton a GPU, like a CPU, has only the ATen candidates.
        return Machine(device, replace(found, arch="cpu") if found.is_gpu and not has_triton() else found)
    if device.type != "cpu":
        raise UsageError("The interpreter runs on CPU tensors. Move the model to the CPU, or leave executor out.")
    return Machine(device, target_device(settings.target or "sm90"), interprets=True)


def result_of(result: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
    if type(result) is not Result:
        return result
    base = (inputs if result.of_input else outputs)[result.source]
    if result.view is None:
        return base
    shape, strides, offset = result.view
    return base.as_strided(shape, strides, int(base.storage_offset()) + offset)
