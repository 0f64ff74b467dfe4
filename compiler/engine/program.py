"""One captured graph as a callable: takes the caller's tensors in, and gives fresh ones back."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from compiler.capture.fx_import import Captured, Result
from compiler.engine.executable import Executable
from compiler.engine.pipeline import Assembler
from compiler.engine.planning import Planner
from compiler.engine.settings import Settings
from compiler.fusion.plan import Plan
from compiler.ir.layout import allocate, conform
from compiler.kernels.candidate import Choices
from compiler.passes.host_inputs import with_arguments_on
from compiler.runtime.copying import copy_all
from compiler.runtime.cuda_graph import CudaGraph, Workspace
from compiler.runtime.watching import current_watcher
from compiler.support.errors import OutdatedError, UsageError
from compiler.support.memory import release_cached_memory
from compiler.support.torch_private import borrowed


class Program:
    """It borrows a parameter's memory, so that moving or dropping a model frees that at once."""

    _assembler_type = Assembler

    def __init__(self, captured: Captured, tensors: Sequence[Tensor], settings: Settings) -> None:
        self._torch_device = _main_device(captured, tensors)
        self._devices = [tensor.device for tensor in tensors]
        captured = replace(captured, graph=with_arguments_on(self._torch_device.type, captured.graph))
        self._captured, self._inputs = captured, captured.graph.inputs
        self._workspace = settings.workspaces.setdefault(self._torch_device, Workspace())
        self._lock, self._is_frozen = self._workspace.lock, settings.freeze
        self._returned = {each.source for each in captured.results if type(each) is Result and not each.of_input}
        self._weights = [place for place, node in enumerate(self._inputs) if node.args["role"] in ("weight", "state")]
        self._arguments = [place for place, node in enumerate(self._inputs) if node.args["role"] == "argument"]
        self._moved: set[int] = set()
        self._in_users_graphs: list[Any] = []
        with self._compiling():
            # Arguments are copied to tensors of our own, whose addresses a CUDA graph can rely on.
            release_cached_memory(self._torch_device)
            self._example = list(tensors)
            for constant in captured.constants:
                self._example.append(conform(constant, self._inputs[len(self._example)].type.strides))
            for place in self._arguments:
                self._example[place] = allocate(self._inputs[place].type, self._torch_device).copy_(tensors[place])
            self._take_weights(tensors)
            self.planner = Planner(captured.graph, self._torch_device.type, settings, captured.keyed_inputs)
            self._assembler = self._assembler_type(self.planner, self._example, self._torch_device, settings)
            self.device, self.key = self._assembler.device, self.planner.key
            self.install(self._assembler.assemble_safely(settings.chooser(self.key, self.device)))

    @property
    def arguments(self) -> list[int]:
        """The inputs that each call copies in."""
        return self._arguments

    @property
    def is_ready(self) -> bool:
        """Whether the next call only replays a CUDA graph."""
        return (graph := self._graph) is not None and graph.is_captured

    def example(self) -> list[Tensor]:
        """Inputs to check or time it on: its weights, and copies of the arguments of a recent call."""
        with self._lock, self._compiling():
            self._require_weights()
            return [
                tensor.to(device, copy=True) if place in self._copied else tensor.detach()
                for place, (tensor, device) in enumerate(zip(self._example, self._devices, strict=False))
            ]

    def plan_for(self, disabled: frozenset[str]) -> Plan:
        return self.planner.plan_for(disabled)

    def assemble(self, choices: Choices) -> Executable:
        """Another way to run the same graph, built and checked but not yet in use."""
        self._require_weights()
        with self._compiling():
            executable = self._assembler.assemble(choices)
        self.record(executable)
        return executable

    def record(self, executable: Executable) -> None:
        """Make sure that it has a CUDA graph for the present weights, if it can have one."""
        with self._compiling():
            executable.cuda_graph()

    def install(self, executable: Executable) -> None:
        with self._lock:
            executable.move_into(self._workspace)
            self.executable = executable
            self._graph: CudaGraph | None = None

    def held_weights(self) -> tuple[dict[int, Tensor], list[object]]:
        """Views of the weights' present memory, and what keeps that alive even after `p.data = other`."""
        return self._views, [storage() for storage in self._lent]

    def is_bound_to(self, tensors: Sequence[Tensor]) -> bool:
        return self.has_weights and self._addresses == [tensors[place].data_ptr() for place in self._weights]

    def refresh(self, tensors: Sequence[Tensor]) -> None:
        """Take in the weights' present values, which matters to a frozen plan."""
        with self._lock, self._compiling():
            if not self._follow_weights(tensors):
                if self._torch_device.type == "cuda":
                    self._workspace.follow_last_stream(self._torch_device)
                for place in set(self._copied).difference(self._arguments):
                    self._example[place].copy_(tensors[place])
                self.executable.refold()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        with self._lock:
            self._follow_weights(tensors)
            return self._run(tensors)

    def run_unchecked(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Reads the weights where they were in the last call. What it writes goes to `tensors`."""
        with self._lock:
            return self._run(tensors) if self.has_weights else self(tensors)

    def _follow_weights(self, tensors: Sequence[Tensor]) -> bool:
        """Whether any has moved. A buffer that does so in two calls running is copied in from then on."""
        if self.is_bound_to(tensors):
            if self._moved:
                self._moved = set()
            return False
        moved = {place for place in self._moved_weights(tensors) if not isinstance(tensors[place], Parameter)}
        restless, self._moved = set() if self._is_frozen else moved & self._moved, moved
        self._take_weights(tensors, restless)
        self.executable.forget_weights()
        return True

    def _moved_weights(self, tensors: Sequence[Tensor]) -> set[int]:
        pairs = zip(self._weights, self._addresses, strict=True)
        return {place for place, address in pairs if tensors[place].data_ptr() != address}

    def _take_weights(self, tensors: Sequence[Tensor], restless: Collection[int] = ()) -> None:
        for place in self._weights:
            wanted, tensor = self._inputs[place].type, tensors[place]
            if (tensor.shape, tensor.dtype, tensor.device) != (wanted.shape, wanted.dtype, self._devices[place]):
                raise OutdatedError
        self._weights = [place for place in self._weights if place not in restless]
        self._arguments = [*self._arguments, *restless]
        self._addresses = [tensors[place].data_ptr() for place in self._weights]
        self._copied, self._graph = list(self._arguments), None
        on_freed = functools.partial(_call_if_alive, weakref.WeakMethod(self._lose_weights))
        self._lent: list[weakref.ref[Any]] = []
        self._views: dict[int, Tensor] = {}
        with self._compiling():
            for place in restless:
                self._example[place] = allocate(self._inputs[place].type, self._torch_device).copy_(tensors[place])
            for place, address in zip(self._weights, self._addresses, strict=True):
                tensor = self._example[place] = conform(tensors[place].detach(), self._inputs[place].type.strides)
                if tensor.data_ptr() != address:  # Unaligned, so kernels cannot read it in place.
                    self._copied.append(place)
                elif isinstance(tensors[place], Parameter) and tensor.numel():
                    self._example[place] = self._views[place] = borrowed(tensor)
                    self._lent.append(weakref.ref(tensor.untyped_storage(), on_freed))
        self.has_weights = True

    def _lose_weights(self) -> None:
        """A parameter's memory has been freed. So is all that was made of it, until a call brings new weights."""
        self.has_weights, self._graph, self._lent = False, None, []
        if executable := getattr(self, "executable", None):
            executable.forget_weights()
            executable.release()

    def _require_weights(self) -> None:
        if not self.has_weights:
            raise UsageError("The model's weights have been moved or replaced. Call it once as it is now.")

    def _run(self, tensors: Sequence[Tensor]) -> list[Any]:
        if self._torch_device.type != "cuda":
            outputs = self._run_directly(tensors)
        elif torch.cuda.current_device() != self._torch_device.index:
            with torch.cuda.device(self._torch_device):
                return self._run(tensors)
        elif torch.cuda.is_current_stream_capturing():
            # The user's graph will read this executable's tensors for as long as it is replayed.
            self._in_users_graphs.append((self.executable, self.executable.constants()))
            outputs = self._run_directly(tensors)
        else:
            self._workspace.follow_last_stream(self._torch_device)
            graph = None if current_watcher() else self._graph or self._cuda_graph()
            if graph is None:
                outputs = self._run_directly(tensors)
            else:
                example, copied, returned = self._example, self._copied, self._returned
                copy_all([example[place] for place in copied], [tensors[place] for place in copied])
                outputs = [each.clone() if number in returned else each for number, each in enumerate(graph.replay())]
        if mutations := self._captured.mutations:
            copy_all([tensors[place] for place, _ in mutations], [outputs[number] for _, number in mutations])
        return [result_of(result, tensors, outputs) for result in self._captured.results]

    def _cuda_graph(self) -> CudaGraph | None:
        if not self.executable.uses_graph:
            return None
        with self._compiling():
            graph = self.executable.cuda_graph()
        self._graph = None if self.executable.draws else graph  # Trials have another, with a private generator.
        return graph

    def _run_directly(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = list(self._example)
        for place in self._copied:
            inputs[place] = conform(tensors[place].detach().to(inputs[place].device), self._inputs[place].type.strides)
        if self._is_frozen:
            with self._compiling():
                self.executable.constants()
        return self.executable.run(inputs)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        """What is made here outlives the caller's modes."""
        device = self._torch_device
        on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False), on_device:
            yield


def _call_if_alive(method: weakref.WeakMethod[Callable[[], None]], storage: object) -> None:
    if found := method():
        found()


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
