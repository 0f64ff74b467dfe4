"""Sends each call of one Dynamo graph to the plan for its shapes and weights, and decides when to compile."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import fx

from autotune.backend.dynamo_graph import DynamoGraph
from autotune.backend.options import Options, parse_options
from autotune.backend.specializing import specialize, tune
from autotune.backend.telling import tell_eager
from compiler.engine.graph_runner import BadInputs
from compiler.frontend.dispatch import CHECKPOINTED
from compiler.frontend.key import call_key
from compiler.frontend.layers import Layers
from compiler.frontend.recompile_policy import RecompilePolicy
from compiler.frontend.specialization import Specialization
from compiler.runtime.cuda_graph import is_capturing
from compiler.support.errors import summarize
from compiler.support.torch_private import has_saved_tensor_hooks, is_observed

_MAX_COMPILES = 256  # For one shape. More than any model has like layers, so its weights must be new at each call.


class CompiledGraph:
    def __init__(
        self, graph: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None, mode: str | None
    ) -> None:
        self._traced = DynamoGraph(graph, inputs)
        self._given = options, mode
        self._options: Options | None = None
        self._shapes: dict[Hashable, Layers[Specialization]] = {}
        self._policy: RecompilePolicy | None = None
        self._tell = functools.cache(functools.partial(tell_eager, self._traced.name))  # Each note once.
        self._lock = threading.RLock()

    def call(self, *inputs: Any) -> Any:
        traced = self._traced
        inputs += traced.attached
        if is_observed():
            return traced.graph.forward(*inputs)
        if traced.trains and has_saved_tensor_hooks():
            self._tell(CHECKPOINTED)
            return traced.graph.forward(*inputs)
        key, arguments = call_key(tuple([inputs[place] for place in traced.arguments]), {}, False)
        tensors = inputs
        if traced.scalars:
            key = key, repr(traced.scalar_values(inputs))  # NaN does not equal itself, and -0.0 equals 0.0.
            tensors = tuple([value for place, value in enumerate(inputs) if place not in traced.scalars])
        weights = [inputs[place] for place in traced.weights]
        layers = self._shapes.get(key)
        try:
            found = (layers and layers.find(weights)) or self._meet(key, inputs, tensors, weights)
        except BadInputs as error:
            reason = f"A trial run of it raised {summarize(error.__cause__ or error)}"
        else:
            eager = functools.partial(traced.graph.forward, *inputs)
            return found.call(lambda *_: eager(), tensors, {}, arguments) if found else eager()
        outputs = traced.graph.forward(*inputs)  # If the fault is the model's, this raises it as the user knows it.
        self._tell(reason)
        return outputs

    def _meet(
        self, key: Hashable, inputs: Sequence[Any], tensors: Sequence[Any], weights: Sequence[Any]
    ) -> Specialization | None:
        """None means that the call runs eagerly."""
        traced = self._traced
        if is_capturing():
            return None
        with self._lock:
            # Here and not while Dynamo compiles, which would bury an error in its own advice.
            options = self._options = self._options or parse_options(*self._given)
            policy = self._policy = self._policy or RecompilePolicy(options.settings, self._tell)
            trained_on = weights[0].device if traced.trains and weights else None
            if key not in self._shapes and self._shapes and not policy.admits(key, len(self._shapes), trained_on):
                return None
            layers = self._shapes.setdefault(key, Layers())
            if found := layers.find(weights):
                return found
            if (found := layers.take_spare()) is None:
                if layers.made >= _MAX_COMPILES:
                    self._tell("Its parameters are new at each call, so it runs eagerly. Change their values in place.")
                    return None
                values = traced.scalar_values(inputs)
                if options.search and not traced.trains:
                    options = self._options = tune(traced, values, tensors, options)
                found = specialize(traced, values, tensors, options)
                layers.made += 1
            layers.add(weights, found)
            return found
