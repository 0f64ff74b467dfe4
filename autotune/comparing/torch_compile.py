"""Backends that `torch.compile` reaches: Inductor, Torch-TensorRT and any other."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import fx

from autotune.comparing.contender import Contender, NoResultError
from autotune.comparing.isolation_private import Compiler, compiler_of, leaving_no_trace, skipped_cuda_graphs
from autotune.comparing.subject import Subject
from compiler.support.errors import summarize
from compiler.support.quiet import silently


class _Watched:
    """Wraps a backend to count its graphs. It equals no other, so Dynamo reuses nothing compiled earlier."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self.compiled: list[Callable[..., Any]] = []
        self.unchanged = 0

    def __call__(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        result = self._compiler(graph, inputs)
        self.unchanged += result is graph or getattr(result, "__self__", None) is graph
        compiled, index = self.compiled, len(self.compiled)
        compiled.append(result)
        return lambda *arguments: compiled[index](*arguments)  # Dynamo may keep this, and must not keep the memory.


def _enter(model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


@contextmanager
def through_dynamo(
    subject: Subject, backend: str | Compiler, mode: str | None = None, options: dict[str, Any] | None = None
) -> Iterator[Contender]:
    watched, skipped = _Watched(compiler_of(backend, mode, options)), skipped_cuda_graphs()
    # Dynamo keeps its results on the code object and in its globals: these are this row's alone.
    enter = FunctionType(_enter.__code__.replace(), {"__name__": __name__, "__builtins__": __builtins__})
    try:
        with leaving_no_trace(lambda other: other is watched):
            compiled, model = torch.compile(enter, backend=watched, dynamic=False), subject.model
            with subject.protected():
                compiled(model, subject.args, subject.kwargs)
            notes = _notes(watched)
            if subject.device.type == "cuda" and skipped_cuda_graphs() > skipped:
                notes.append("It left out CUDA graphs for some or all of the model.")
            yield Contender(lambda *args, **kwargs: compiled(model, args, kwargs), notes)
    finally:
        watched.compiled.clear()


def _notes(watched: _Watched) -> list[str]:
    count = len(watched.compiled)
    if not count:
        raise NoResultError("fell_back", "torch.compile captured no graph, so the model ran eagerly.")
    notes = [f"Graph breaks split the model into {count} graphs."] if count > 1 else []
    if watched.unchanged:
        which = "the graph" if count == 1 else f"{watched.unchanged} of them"
        notes.append(f"The backend returned {which} uncompiled, to run on eager's kernels.")
    return notes


@contextmanager
def tensorrt(subject: Subject) -> Iterator[Contender]:
    try:
        with silently():
            import torch_tensorrt  # noqa: F401 (It registers the backend.)
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "torch_tensorrt"
        cause = "is not installed" if is_absent else f"does not load ({summarize(error)})"
        raise NoResultError("missing", f"Torch-TensorRT {cause}. Run: pip install torch-tensorrt") from None
    if subject.device.type != "cuda":
        raise NoResultError("missing", "Torch-TensorRT needs an NVIDIA GPU. Move the model and inputs with .cuda().")
    # By default it answers a failed build with the uncompiled graph.
    with through_dynamo(subject, "tensorrt", options={"pass_through_build_failures": True}) as contender:
        contender.has_own_allocator = True
        yield contender
