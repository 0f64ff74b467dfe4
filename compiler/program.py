"""One captured graph as a callable: takes the caller's tensors in, and gives fresh ones back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compiler.assembly import Assembler
from compiler.candidate import Choices
from compiler.capture.fx_import import Captured, Result
from compiler.capture.host_inputs import with_arguments_on
from compiler.layout import allocate, conform
from compiler.plan import Plan
from compiler.runtime.copying import copy_all
from compiler.runtime.executable import Binding, Executable
from compiler.runtime.memory import release_cached_memory
from compiler.runtime.watching import current_watcher
from compiler.runtime.workspace import Workspace
from compiler.settings import Settings


class Program:
    _assembler_type = Assembler

    def __init__(self, captured: Captured, tensors: Sequence[Tensor], settings: Settings) -> None:
        self._torch_device = _main_device(captured, tensors)
        captured = replace(captured, graph=with_arguments_on(self._torch_device.type, captured.graph))
        self._captured, self._inputs = captured, captured.graph.inputs
        self._workspace = settings.workspaces.setdefault(self._torch_device, Workspace())
        self._lock = self._workspace.lock
        self._returned = {each.source for each in captured.results if type(each) is Result and not each.of_input}
        self._addresses: list[int] = []
        self._weights = [place for place, node in enumerate(self._inputs) if node.args["role"] in ("weight", "state")]
        self._arguments = [place for place, node in enumerate(self._inputs) if node.args["role"] == "argument"]
        with self._compiling():
            # Arguments are copied to tensors of our own, whose addresses a CUDA graph can rely on.
            release_cached_memory(self._torch_device)
            self._example = list(tensors)
            for constant in captured.constants:
                self._example.append(conform(constant, self._inputs[len(self._example)].type.strides))
            for place in self._arguments:
                self._example[place] = allocate(self._inputs[place].type, self._torch_device).copy_(tensors[place])
            self._take_weights(tensors)
            self._assembler = self._assembler_type(captured.graph, self._example, self._torch_device, settings)
            self.device, self.planner = self._assembler.device, self._assembler.planner
            self.key = self.planner.key
            self.install(self._assembler.assemble_safely(settings.chooser(self.key, self.device)))

    @property
    def arguments(self) -> list[int]:
        """The inputs that each call copies in."""
        return self._arguments

    def plan_for(self, disabled: frozenset[str]) -> Plan:
        return self.planner.plan_for(disabled)

    def assemble(self, choices: Choices) -> Executable:
        """Another way to run the same graph, built and checked but not yet in use."""
        with self._compiling():
            executable = self._assembler.assemble(choices)
        self.record(executable)
        return executable

    def record(self, executable: Executable) -> None:
        """Make sure that it has a CUDA graph for the present weights, if it can have one."""
        with self._compiling():
            executable.binding()

    def install(self, executable: Executable) -> None:
        with self._lock:
            executable.move_into(self._workspace)
            self.executable = executable
            self._binding: Binding | None = None

    def refresh(self) -> None:
        """Prepare the weights again at the next call."""
        with self._lock:
            self.executable.forget_weights()
            self._binding, self._addresses = None, []

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        with self._lock:
            if self._addresses != [tensors[place].data_ptr() for place in self._weights]:
                with self._compiling():
                    self._take_weights(tensors)
            return self._run(tensors)

    def bind(self, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], list[Any]]:
        """Fix the weights, as they were prepared or last refreshed. The result takes only the other tensors."""
        with self._lock, self._compiling():
            if self._addresses != [tensors[place].data_ptr() for place in self._weights]:
                self.refresh()
                self._take_weights(tensors)
        weights: list[Any] = [None if place in self._arguments else tensor for place, tensor in enumerate(tensors)]

        def call(arguments: Sequence[Tensor]) -> list[Any]:
            tensors = weights.copy()
            for place, argument in zip(self._arguments, arguments, strict=True):
                tensors[place] = argument
            with self._lock:
                return self._run(tensors)

        return call

    def _take_weights(self, tensors: Sequence[Tensor]) -> None:
        self._addresses = [tensors[place].data_ptr() for place in self._weights]
        self._copied = list(self._arguments)
        for place, address in zip(self._weights, self._addresses, strict=True):
            self._example[place] = conform(tensors[place].detach(), self._inputs[place].type.strides)
            if self._example[place].data_ptr() != address:  # Unaligned, so kernels cannot read it in place.
                self._copied.append(place)
        self._binding = None

    def _run(self, tensors: Sequence[Tensor]) -> list[Any]:
        if self._torch_device.type != "cuda":
            outputs = self._run_directly(tensors)
        elif torch.cuda.current_device() != self._torch_device.index:
            with torch.cuda.device(self._torch_device):
                return self._run(tensors)
        else:
            self._workspace.follow_last_stream(self._torch_device)
            recording = self._bound().recording
            if recording is None or current_watcher() or torch.cuda.is_current_stream_capturing():
                outputs = self._run_directly(tensors)
            else:
                example, copied, returned = self._example, self._copied, self._returned
                copy_all([example[place] for place in copied], [tensors[place] for place in copied])
                outputs = [
                    each.clone() if number in returned else each for number, each in enumerate(recording.replay())
                ]
        if mutations := self._captured.mutations:
            copy_all([tensors[place] for place, _ in mutations], [outputs[number] for _, number in mutations])
        return [result_of(result, tensors, outputs) for result in self._captured.results]

    def _bound(self) -> Binding:
        if self._binding is None:
            with self._compiling():
                self._binding = self.executable.binding()
        return self._binding

    def _run_directly(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = list(self._example)
        for place in self._copied:
            inputs[place] = conform(tensors[place].detach().to(inputs[place].device), self._inputs[place].type.strides)
        return self._bound().run(inputs)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        """What is made here outlives the caller's modes."""
        device = self._torch_device
        on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False), on_device:
            yield


def _main_device(captured: Captured, tensors: Sequence[Tensor]) -> torch.device:
    devices = [tensor.device for tensor in (*tensors, *captured.constants) if tensor.device.type != "cpu"]
    if not devices and any(node.is_tensor and node.type.device == "cuda" for node in captured.graph.nodes):
        return torch.device("cuda", torch.cuda.current_device())
    return devices[0] if devices else torch.device("cpu")


def result_of(result: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
    if type(result) is not Result:
        return result
    base = (inputs if result.of_input else outputs)[result.source]
    if result.view is None:
        return base
    shape, strides, offset = result.view
    return base.as_strided(shape, strides, int(base.storage_offset()) + offset)
