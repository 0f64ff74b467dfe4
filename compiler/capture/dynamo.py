"""Capture by Dynamo, which guards all that the model reads and goes round what it cannot trace."""

from __future__ import annotations

import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, fx, nn

from compiler.capture.places import definition_of, users_line
from compiler.capture.runner import GraphRunner, Record
from compiler.settings import Fallback
from compiler.tracing_private import (
    FrameCompiler,
    GraphBreak,
    always_trace,
    cached_backends,
    forget_code,
    set_frame_callback,
)

MAX_VERSIONS = 8
"""How often one function is traced again for one input shape, when values that it reads keep changing."""
_MAX_LAYERS = 64

_abandoned: list[CodeType] = []


def _enter(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Dynamo does not start in torch's own files, but follows a call into them.
    return forward(*args, **kwargs)


class DynamoCapture:
    """The model for one input shape. Dynamo's caches outlive it, so they refer to it only weakly."""

    def __init__(self, forward: Callable[..., Any], held: Callable[[], Collection[int]], record: Record) -> None:
        _forget_abandoned()
        self._forward, self._held, self._record = forward, held, record
        # Dynamo keeps its results on the code object and in its globals: these are ours alone.
        self._enter = FunctionType(_enter.__code__.replace(), {"__name__": __name__, "__builtins__": __builtins__})
        always_trace(self._enter.__code__)
        self._graphs: list[_Graph] = []
        self._versions: defaultdict[int, float] = defaultdict(float)
        self._is_warm = False
        self._codes: list[CodeType] = []
        self._callback = FrameCompiler(_Backend(self), self._admit, self._list_break).callback()
        weakref.finalize(self, _abandoned.extend, self._codes)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        prior = set_frame_callback(self._callback)
        try:
            return self._enter(self._forward, args, kwargs)
        finally:
            set_frame_callback(prior)
            self._is_warm = True

    def refresh(self) -> bool:
        for graph in self._graphs:
            graph.refresh()
        return True

    def add_graph(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        held = self._held()
        weights = [i for i, value in enumerate(inputs) if id(value) in held or isinstance(value, nn.Parameter)]
        is_shared = self._codes[-1] is not self._enter.__code__
        self._graphs.append(_Graph(module, weights, self._record, self._held if is_shared else None))
        graph = weakref.proxy(self._graphs[-1])
        return lambda *tensors: graph.run(tensors)

    def _admit(self, code: CodeType) -> bool:
        if self._versions[id(code)] < MAX_VERSIONS:
            # Within the first call, each of a model's like layers may need a version of its own.
            self._versions[id(code)] += 1 if self._is_warm else MAX_VERSIONS / _MAX_LAYERS
            self._codes.append(code)
            return True
        is_root = code is self._enter.__code__
        where = definition_of(self._forward) if is_root else f"{code.co_filename}:{code.co_firstlineno}"
        self._record.add_note(
            f"The code at {where} reads a Python value that keeps changing. It runs eagerly for new values."
        )
        return False

    def _list_break(self, found: GraphBreak) -> None:
        where = users_line(found.stack) or definition_of(self._forward)
        if any(known.kind == "graph_break" and known.where == where for known in self._record.fallbacks):
            return  # Each caller of the function that broke reports it again.
        headline, _, rest = found.message.strip().partition("\n")
        explanation = re.search(r"Explanation: (.*)", rest)
        reason = explanation[1].strip() if explanation else headline
        if headline.startswith("generic_jump"):
            headline, reason = "Data-dependent branching", "Which branch runs depends on a tensor's values."
        elif found.is_crash:
            headline, reason = "Tracing failed", f"This function runs eagerly, as torch's tracer failed on it: {reason}"
        self._record.add_fallback(Fallback("graph_break", headline[:80], where, reason[:200]))


class _Backend:
    def __init__(self, capture: DynamoCapture) -> None:
        self.capture = weakref.ref(capture)

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        capture = self.capture()
        assert capture is not None
        return capture.add_graph(module, inputs)


class _Graph:
    """After a graph break, like layers share a graph. A program is tied to its weights, so each gets its own."""

    def __init__(
        self, module: fx.GraphModule, weights: list[int], record: Record, held: Callable[[], Collection[int]] | None
    ) -> None:
        self._module, self._weights, self._record, self._held = module, weights, record, held
        self._runners: dict[tuple[int, ...], GraphRunner] = {}
        self.run: Callable[[Sequence[Tensor]], Sequence[Any]] = self._run_for_layer
        if held is None or not weights:
            self.run = self._runners[()] = GraphRunner(module, weights, record)

    def refresh(self) -> None:
        for runner in self._runners.values():
            runner.refresh()

    def _run_for_layer(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        layer = tuple([id(tensors[index]) for index in self._weights])
        runner = self._runners.get(layer) or self._add_layer(layer)
        return runner(tensors)

    def _add_layer(self, layer: tuple[int, ...]) -> GraphRunner:
        assert self._held is not None
        held = self._held()
        # Weights that the model has let go of were replaced: their program serves the new ones.
        replaced = next((known for known in self._runners if any(weight not in held for weight in known)), None)
        runner = self._runners.pop(replaced) if replaced else GraphRunner(self._module, self._weights, self._record)
        self._runners[layer] = runner
        runner.refresh()
        return runner


def _forget_abandoned() -> None:
    """Drop what Dynamo keeps for models that are gone. A finalizer could run in the middle of a lookup."""
    while _abandoned:
        code = _abandoned.pop()
        backends = cached_backends(code)
        if backends and all(isinstance(backend, _Backend) and backend.capture() is None for backend in backends):
            forget_code(code)
