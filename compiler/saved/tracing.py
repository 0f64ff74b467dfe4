"""Traces a model anew, as one graph, so that its file holds it as it is now."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from compiler.capture.aten_tracing import lower
from compiler.capture.fx_graphs import example_value, without_grad_switches
from compiler.capture.fx_import import Captured, Result, import_fx
from compiler.frontend.dynamo.capture import DynamoCapture, Forward, Peek
from compiler.frontend.dynamo.effects import find_effects
from compiler.frontend.dynamo.trace import GraphBreak, Trace
from compiler.frontend.dynamo.varying import Varying
from compiler.frontend.graph_breaks import as_fallback
from compiler.frontend.graph_compiler import input_order
from compiler.frontend.private_copy import Call
from compiler.frontend.reachable import Reachable
from compiler.frontend.shortcut import Wiring
from compiler.frontend.validation import error_of
from compiler.ir.graph import InputOrder, TensorType
from compiler.ir.layout import conform, densified
from compiler.saved.errors import InvalidError, SavedModelError, require
from compiler.saved.guards_private import WatchingRules
from compiler.saved.refusals import refuse_breaks
from compiler.saved.values import leaves_of
from compiler.support.errors import summarize
from compiler.support.structure import NotRebuildableError, builder, flatten
from compiler.support.tensors import is_plain_tensor

_CHANGES_OBJECTS = "it changes an attribute, a list or another Python object, which a file cannot do"


class _Kept:
    """Stands in for a compiler: it keeps one trace, and refuses any other."""

    def __init__(self) -> None:
        self.breaks: list[GraphBreak] = []
        self.trace: Trace | None = None
        self.order: InputOrder | None = None

    def compile_whole(self, trace: Trace, forward: Forward, arguments: Any) -> Any:
        if self.trace is not None:
            raise LookupError
        sizes = _sizes_in(trace)
        order = input_order(
            replace(trace, arguments=trace.arguments - sizes), Reachable(forward), flatten(arguments)[1]
        )
        self.trace, self.order = trace, order and [each for each in order if each not in sizes]
        return self

    def compile_fragment(self, trace: Trace) -> NoReturn:
        raise AssertionError("A peek runs no Python.")

    def objection(self, forward: Any) -> None:
        return None

    def on_break(self, found: GraphBreak) -> None:
        self.breaks.append(found)

    def on_overgrown_size(self) -> None:
        pass

    def on_too_many_versions(self, code: CodeType | None) -> None:
        pass


@dataclass(frozen=True)
class TracedModel:
    graph: fx.GraphModule
    peek: Peek[Any]
    call: Call
    captured: Captured
    """Its inputs are the weights, the arguments and then the constants. Its results are the call's tensors."""
    weights: list[Tensor]
    given: list[Tensor]
    written: list[int]
    """Positions among `peek.tensors`."""
    wiring: Wiring
    unread: list[str | bytes]
    """The strings and bytes among the arguments that the model never reads."""


@dataclass(frozen=True)
class WholeCall:
    """A call as the one graph that Dynamo makes of it."""

    call: Call
    given: list[Tensor]
    capture: DynamoCapture[Any]
    peek: Peek[Any]
    trace: Trace
    order: list[Any]
    wiring: Wiring
    fakes: dict[int, Tensor]
    """By position, those of `given` that the model looks at."""

    def unread(self) -> list[str | bytes]:
        forward, args, kwargs = self.call
        texts = {leaf for leaf in leaves_of([args, kwargs]) if isinstance(leaf, str | bytes)}
        structure = flatten((args, kwargs))[0]
        return [text for text in texts if _is_unread(text, self.capture, forward, structure, self.given)]


class NotWholeError(Exception):
    def __init__(self, breaks: Sequence[GraphBreak], is_models_error: bool) -> None:
        self.breaks, self.is_models_error = breaks, is_models_error


def trace_model(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], where: str) -> TracedModel:
    try:
        whole = trace_whole(forward, args, kwargs)
    except NotWholeError as error:
        refuse(forward, args, kwargs, error.breaks, where)
    peek, trace = whole.peek, whole.trace
    assert trace.graph is not None
    graph = without_grad_switches(trace.graph)
    with torch.inference_mode(False), torch.no_grad():
        lowered = lower(graph, list(map(dense, peek.tensors)))
    captured = import_fx(lowered.graph, [place for place in range(len(peek.tensors)) if place not in trace.arguments])
    captured, weights = in_file_order(captured, list(whole.order), peek, whole.wiring, len(whole.given))
    return TracedModel(
        graph, peek, whole.call, captured, weights, whole.given, lowered.mutated, whole.wiring, whole.unread()
    )


def trace_whole(
    forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], varying: Varying | None = None
) -> WholeCall:
    """May raise a `NotWholeError`."""
    kept, attempts = _Kept(), list[WatchingRules]()

    def new_rules() -> WatchingRules:
        if kept.trace is None:
            attempts.append(WatchingRules(given))
            return attempts[-1]
        return WatchingRules(())

    capture: DynamoCapture[Any] = DynamoCapture(kept, new_rules, varying=varying)
    try:
        structure, tensors = flatten((args, kwargs))
        given = list(map(dense, tensors))
        args, kwargs = builder(structure)(given)
        peek, trace = capture.peek(forward, args, kwargs), kept.trace
        if peek is None or trace is None or trace.graph is None:
            raise NotWholeError(kept.breaks, bool(attempts) and attempts[-1].met_models_error)
        require(not trace.conversions, "its first call converts one of its attributes, and has yet to be made")
        require(not trace.wraps_results, "it returns a tensor subclass")
        require(not trace.changed, _CHANGES_OBJECTS)
        wiring = Wiring.of(peek, trace.arguments - _sizes_in(trace), given, Reachable(forward, args, kwargs).objects)
    except NotRebuildableError as error:
        raise InvalidError(f"it takes or returns {error}") from error
    require(kept.order is not None, "it reads a NumPy array, or an argument that is not a plain tensor")
    order = list(kept.order or ())
    return WholeCall((forward, args, kwargs), given, capture, peek, trace, order, wiring, attempts[-1].fakes)


def _sizes_in(trace: Trace) -> set[int]:
    """The inputs that are symbolic sizes."""
    placeholders = trace.graph.graph.find_nodes(op="placeholder") if trace.graph else []
    return {place for place, node in enumerate(placeholders) if not isinstance(example_value(node), Tensor)}


def dense(tensor: Tensor) -> Tensor:
    """The tensor in the dense layout that a load will give it."""
    return conform(tensor.detach(), densified(tensor.shape, tensor.stride())) if is_plain_tensor(tensor) else tensor


def refuse(forward: Forward, args: Any, kwargs: Any, breaks: Sequence[GraphBreak], where: str) -> NoReturn:
    effects = find_effects(forward, args, kwargs)
    if error := error_of(forward, args, kwargs, effects):
        raise SavedModelError(
            f"Cannot save the model, since it no longer takes its example: {summarize(error)}\n"
            "Compile it again as it is now, and save that."
        ) from error
    require(not effects.prints, "it prints, which a file cannot do")
    require(not effects.changed, _CHANGES_OBJECTS)
    refuse_breaks([as_fallback(found, where) for found in breaks])
    raise InvalidError("it runs no op on tensors")


def in_file_order(
    captured: Captured, order: list[Any], peek: Peek[Any], wiring: Wiring, arguments: int
) -> tuple[Captured, list[Tensor]]:
    """Reorders the inputs as a file stores them. A weight that the model only returns becomes an input too."""
    require(len(captured.results) == len(peek.outputs or ()), "it changes the shape of an input or a buffer in place")
    count, graph = len(order) - arguments, captured.graph
    weights = [peek.tensors[place] for place in order[:count]]
    places = {id(each): place for place, each in enumerate(weights)}
    for tensor in wiring.kept:
        if places.setdefault(id(tensor), len(weights)) == len(weights):
            order.insert(len(weights), TensorType.of(dense(tensor)))
            weights.append(tensor)
    moved = {old: new for new, old in enumerate(order) if isinstance(old, int)}
    graph = graph.with_inputs(order)
    for node in graph.inputs[count : len(weights)]:
        node.args["role"] = "weight"
    pool = [
        *(replace(each, source=moved[each.source]) if each.of_input else each for each in captured.results),
        *(Result(len(weights) + place, True, None) for place in range(arguments)),
        *(Result(places[id(each)], True, None) for each in wiring.kept),
    ]
    results = tuple(pool[source] for source in wiring.sources)
    mutations = tuple((moved[place], output) for place, output in captured.mutations)
    return Captured(graph, captured.constants, results, mutations), weights


def _is_unread(text: str | bytes, capture: DynamoCapture[Any], forward: Forward, structure: Any, given: Any) -> bool:
    """Whether the model ignores a string: if other strings pass the same guards, nothing read it."""

    def with_other(part: Any, other: str | bytes) -> Any:
        if type(part) is not tuple:
            return part
        return (
            (*part[:2], other)
            if part == ("constant", type(text), text)
            else tuple(with_other(each, other) for each in part)
        )

    others = (text[:0], text[::-1] + ("?" if isinstance(text, str) else b"?"))  # type: ignore[operator]
    with contextlib.suppress(LookupError):
        return all(capture.peek(forward, *builder(with_other(structure, other))(given)) for other in others)
    return False
