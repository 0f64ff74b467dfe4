"""Sends each call of one Dynamo graph to the plans for its shapes and weights, and decides when to compile."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from autotune.backend.dynamo_graph import DynamoGraph
from autotune.backend.options import Options, parse_options
from autotune.backend.specializing import specialize, specialize_in_buckets, trace_with_symbols, tune
from autotune.backend.telling import tell_eager
from compiler.engine.background import background
from compiler.engine.padded_runner import SizedGraph
from compiler.frontend.dispatch import CHECKPOINTED, OBSERVED
from compiler.frontend.dynamo.backend_private import retrace_custom_functions
from compiler.frontend.dynamo.runnable import make_runnable
from compiler.frontend.dynamo.varying import NotGeneral
from compiler.frontend.key import call_key
from compiler.frontend.kinds import Facts, difference, facts_of, label_of
from compiler.frontend.layers import Layers
from compiler.frontend.ledger import BAD_INPUTS, CAPTURING, Ledger
from compiler.frontend.recompile_policy import RecompilePolicy
from compiler.frontend.specialization import Specialization
from compiler.runtime.cuda_graph import is_capturing
from compiler.support.errors import BadInputs, summarize
from compiler.support.torch_private import has_saved_tensor_hooks, is_observed

_MAX_COMPILES = 256  # For one shape. More than any model has like layers, so its weights must be new at each call.
_MAX_TRACES = 4  # Beyond these, sizes that none of them serves get a plan each.
_NEW_WEIGHTS = "Its parameters are new at each call, so it runs eagerly. Change their values in place."
_OTHER_WEIGHTS = "The graph was called with another layer's weights, or with new ones."
_GENERAL = " It was traced once for all such calls."
_EXACT = "Each size or value gets a plan of its own, since with these left open {}."


@dataclass(eq=False)
class _Kind:
    """Calls of one shape or, with `sized`, of all the sizes that it allows."""

    facts: Facts
    sized: SizedGraph | None = None
    layers: Layers[Specialization] = field(default_factory=Layers)
    last_used: float = field(default_factory=time.monotonic)


class CompiledGraph:
    def __init__(
        self, graph: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None, mode: str | None
    ) -> None:
        retrace_custom_functions(graph)
        make_runnable(graph)
        self._traced = DynamoGraph(graph, inputs)
        self._given = options, mode
        self._options: Options | None = None
        self._shapes: dict[Hashable, _Kind] = {}
        self._general: list[tuple[Hashable, _Kind]] = []
        """Each with the modes that it was traced under. Dynamo's guards see to the rest."""
        self._why_exact: str | None = None
        """A note, once the graph's symbols have failed."""
        self._policy: RecompilePolicy | None = None
        self._ledger = Ledger()
        self._tell = functools.cache(functools.partial(tell_eager, self._ledger, self._traced.name))  # Each note once.
        self._lock = threading.RLock()

    def call(self, *inputs: Any) -> Any:
        traced = self._traced
        inputs += traced.attached
        if is_observed():
            return self._ledger.run_eagerly(OBSERVED, "", traced.graph.forward, inputs, {})
        if traced.trains and has_saved_tensor_hooks():
            self._tell(CHECKPOINTED)
            return self._call_eagerly(CHECKPOINTED, inputs)
        try:
            return background.around(self._call_general, inputs) if traced.has_symbols else self._call_exact(inputs)
        except BadInputs as error:
            reason = f"A trial run of it raised {summarize(error.__cause__ or error)}"
        outputs = self._call_eagerly(BAD_INPUTS, inputs)  # If the fault is the model's, the user knows this error.
        self._tell(reason)
        return outputs

    def _call_general(self, inputs: Sequence[Any]) -> Any:
        traced = self._traced
        if traced.has_negative_zero(inputs) or (self._shapes and self._key(inputs)[0] in self._shapes):
            return self._call_exact(inputs)
        weights, kind = [inputs[place] for place in traced.weights], self._find_general(inputs)
        found = (kind and kind.layers.find(weights)) or self._meet_general(inputs, weights)
        if found is None:
            return self._call_exact(inputs)
        return self._run(found, inputs, inputs, [inputs[place] for place in traced.arguments])

    def _call_exact(self, inputs: Sequence[Any]) -> Any:
        traced, tensors, found = self._traced, inputs, None
        key, arguments = self._key(inputs)
        if traced.scalars:
            tensors = tuple([value for place, value in enumerate(inputs) if place not in traced.scalars])
        weights = [inputs[place] for place in traced.weights]
        if kind := self._shapes.get(key):
            kind.last_used, found = time.monotonic(), kind.layers.find(weights)
        return self._run(found or self._meet_exact(key, inputs, tensors, weights), inputs, tensors, arguments)

    def _run(self, found: Specialization | str, inputs: Sequence[Any], given: Any, arguments: Sequence[Any]) -> Any:
        """Run the call on `found`, or eagerly if that is a string, which gives the reason."""
        if isinstance(found, str):
            return self._call_eagerly(found, inputs)
        return found.call(lambda *_: self._traced.graph.forward(*inputs), given, {}, arguments)

    def _call_eagerly(self, reason: str, inputs: Sequence[Any]) -> Any:
        label = label_of([inputs[place] for place in self._traced.arguments])
        return self._ledger.run_eagerly(reason, label, self._traced.graph.forward, inputs, {})

    def _key(self, inputs: Sequence[Any]) -> tuple[Hashable, Sequence[Any]]:
        traced = self._traced
        key, arguments = call_key(tuple([inputs[place] for place in traced.arguments]), {}, False)
        if traced.scalars:
            key = key, repr(traced.scalar_values(inputs))  # NaN does not equal itself, and -0.0 equals 0.0.
        return key, arguments

    def _find_general(self, inputs: Sequence[Any]) -> _Kind | None:
        modes = _modes()
        for own, kind in self._general:
            sized: Any = kind.sized
            if own == modes and sized.ladder.allows(sized.symbols.read(sized.boxed(inputs))):
                return kind
        return None

    def _meet_general(self, inputs: Sequence[Any], weights: Sequence[Any]) -> Specialization | str | None:
        """Compile in buckets for a new call, or say why it runs eagerly. None leaves it to a plan for its shape."""
        traced = self._traced
        if is_capturing():
            return CAPTURING
        with self._lock:
            (options, policy), began = self._configuration(), time.perf_counter()
            # A search is for one shape, and the winners are for that shape's own plan.
            if self._why_exact or (options.search and not traced.trains):
                return None
            try:
                if (kind := self._find_general(inputs)) is None:
                    if len(self._general) >= _MAX_TRACES:
                        return None
                    if self._general and (objection := policy.objection(_modes(), [])):
                        return objection
                    policy.forget(_modes())
                    kind = _Kind(self._facts(inputs), trace_with_symbols(traced, inputs))
                    self._general = [*self._general, (_modes(), kind)]
                assert kind.sized is not None
                make = functools.partial(specialize_in_buckets, traced, kind.sized, inputs, options, self._ledger)
                return self._for_weights(kind, weights, make, began)
            except NotGeneral as error:
                self._why_exact = _EXACT.format(error)
                self._general = [each for each in self._general if each[1].layers.made]
                return None

    def _meet_exact(
        self, key: Hashable, inputs: Sequence[Any], tensors: Sequence[Any], weights: Sequence[Any]
    ) -> Specialization | str:
        if is_capturing():
            return CAPTURING
        with self._lock:
            (options, policy), shapes = self._configuration(), self._shapes
            if key not in shapes and (shapes or self._general):
                last_uses = [each.last_used for each in shapes.values()]
                if objection := policy.objection(key, last_uses):
                    return objection
            kind = shapes.get(key) or _Kind(self._facts(inputs))
            found = self._for_weights(kind, weights, lambda: self._specialize(inputs, tensors), time.perf_counter())
            if key not in shapes and len(shapes) >= options.settings.max_plans:
                del shapes[min(shapes, key=lambda each: shapes[each].last_used)]
            shapes[key], kind.last_used = kind, time.monotonic()
            policy.forget(key)
            return found

    def _specialize(self, inputs: Sequence[Any], tensors: Sequence[Any]) -> Specialization:
        traced, options = self._traced, self._configuration()[0]
        values = traced.scalar_values(inputs)
        if options.search and not traced.trains:
            options = self._options = tune(traced, values, tensors, options)
        return specialize(traced, values, tensors, options, self._ledger, self._why_exact)

    def _for_weights(
        self, kind: _Kind, weights: Sequence[Any], make: Callable[[], Specialization], began: float
    ) -> Specialization | str:
        layers = kind.layers
        if found := layers.find(weights):
            return found
        if (found := layers.take_spare()) is None:
            if layers.made >= _MAX_COMPILES:
                self._tell(_NEW_WEIGHTS)
                return _NEW_WEIGHTS
            found = make()
            self._ledger.compiled(self._cause(kind), found.inputs, time.perf_counter() - began)
            layers.made += 1
        layers.add(weights, found)
        return found

    def _cause(self, kind: _Kind) -> str:
        if kind.layers.made:
            return _OTHER_WEIGHTS
        kinds = [*self._shapes.values(), *(each for _, each in self._general)]
        known = [each.facts for each in kinds if each is not kind]
        return (difference(kind.facts, known) if known else "The graph's first call.") + _GENERAL * bool(kind.sized)

    def _facts(self, inputs: Sequence[Any]) -> Facts:
        traced = self._traced
        given = [*(inputs[place] for place in traced.arguments), *traced.scalar_values(inputs)]
        return facts_of(given, {}, (), False, traced.trains)

    def _configuration(self) -> tuple[Options, RecompilePolicy]:
        """Read at a call, and not while Dynamo compiles, which would bury an error in its own advice."""
        options = self._options = self._options or parse_options(*self._given)
        policy = self._policy = self._policy or RecompilePolicy(options.settings, self._tell)
        return options, policy


def _modes() -> Hashable:
    return call_key((), {}, False)[0]
