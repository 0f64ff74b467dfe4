"""Capture by `torch.export`, for a frozen model: nothing is guarded, so a call goes straight to the program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from compiler.capture.flat import Flat
from compiler.capture.origins import users_frame
from compiler.capture.quiet import quietly
from compiler.capture.runner import GraphRunner, Record
from compiler.capture.structure import NotRebuildableError, Structure, builder, flatten
from compiler.errors import summarize
from compiler.graph import TensorType
from compiler.torch_private import leaving_no_buffer_hook
from compiler.tracing_private import choose_traced_frames


class NotExportableError(Exception):
    """The model needs Dynamo. The message is a clause that says why."""


class ExportCapture:
    """`held` lists the model's tensors, always in the same order. `roots` are the modules that own them."""

    def __init__(
        self,
        forward: Callable[..., Any],
        roots: Sequence[nn.Module],
        held: Callable[[], Sequence[Tensor]],
        example: tuple[tuple[Any, ...], dict[str, Any]],
        record: Record,
    ) -> None:
        structure, tensors = flatten(example)
        self._held, self._known = held, list(held())
        graph, self._weights, self.build_result = export(forward, roots, structure, tensors)
        self._types = [TensorType.of(weight) for weight in self._weights]
        self._runner = GraphRunner(graph, range(len(self._weights)), record)
        self._example = tensors
        self.run: Callable[[Sequence[Tensor]], Sequence[Any]] = lambda given: self._runner([*self._weights, *given])

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.build_result(self.run(flatten((args, kwargs))[1]))

    def bind(self) -> None:
        """Take the short way in `run` from now on."""
        self.run = self._runner.bind([*self._weights, *self._example])

    def refresh(self) -> bool:
        """Take in the model's present tensors. False if they no longer fit the graph."""
        present = list(self._held())
        if len(present) != len(self._known):
            return False
        successors = {id(old): new for old, new in zip(self._known, present, strict=True)}
        weights = [successors.get(id(weight), weight) for weight in self._weights]
        if [TensorType.of(weight) for weight in weights] != self._types:
            return False
        self._known, self._weights = present, weights
        self._runner.refresh()
        self.bind()
        return True


def export(
    forward: Callable[..., Any], roots: Sequence[nn.Module], structure: Structure, tensors: list[Tensor]
) -> tuple[fx.GraphModule, list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """The graph, the weights that it takes before `tensors`, and what makes the model's result of its outputs."""
    try:
        graph, weights, result = _export(forward, roots, structure, tensors)
        return graph, weights, builder(result)
    except NotExportableError:
        raise
    except NotRebuildableError as error:
        raise NotExportableError(f"it takes or returns {error}") from error
    except Exception as error:
        raise NotExportableError(f"torch.export refused it ({summarize(error, 100)})") from error


def _export(
    forward: Callable[..., Any], roots: Sequence[nn.Module], structure: Structure, tensors: list[Tensor]
) -> tuple[fx.GraphModule, list[Tensor], Structure]:
    results = []

    def run(*args: Any, **kwargs: Any) -> list[Tensor]:
        choose_traced_frames(lambda stack: users_frame(stack, below=__file__))
        result, outputs = flatten(forward(*args, **kwargs))
        results.append(result)
        return outputs

    flat = Flat(run, roots, structure)
    # Fresh tensors, so that the graph does not come to rely on which of the example's overlap.
    inputs = tuple(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in tensors)
    with quietly(), leaving_no_buffer_hook():
        exported = torch.export.export(flat, inputs, strict=False)
    if exported.range_constraints or any(_depends_on_values(node) for node in exported.graph.nodes):
        raise NotExportableError("a size or a number depends on a tensor's values")
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in exported.graph_signature.output_specs):
        raise NotExportableError("it has effects besides its result")
    weights = _separate_weights(exported, flat)
    return exported.graph_module, weights, results[-1]


def _depends_on_values(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def _separate_weights(exported: ExportedProgram, flat: nn.Module) -> list[Tensor]:
    """Leave one placeholder for each distinct weight in use, followed by the arguments."""
    module, graph = exported.graph_module, exported.graph
    stored: dict[Any, Any] = {
        **exported.constants,
        **dict(flat.named_parameters(remove_duplicate=False)),
        **dict(flat.named_buffers(remove_duplicate=False)),
    }
    placeholders = graph.find_nodes(op="placeholder")
    kept: dict[int, tuple[fx.Node, Tensor]] = {}
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            continue
        tensor = stored[spec.target]
        if node.users and all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users):
            # A literal such as `torch.tensor(2.0)` is no weight: it can be folded.
            module.register_buffer(f"literal_{node.name}", tensor)
            with graph.inserting_before(min(node.users)):
                node.replace_all_uses_with(graph.get_attr(f"literal_{node.name}"))
        elif node.users and (first := kept.setdefault(id(tensor), (node, tensor))[0]) is not node:
            node.replace_all_uses_with(first)
        if not node.users:
            graph.erase_node(node)
    module.recompile()
    return [tensor for _, tensor in kept.values()]
