"""Sends each call of one Dynamo graph to the plan for its shapes and weights, and decides when to compile."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import fx

from autotune.backend.layers import Layers
from autotune.backend.options import Options, parse_options
from autotune.backend.source import Source
from autotune.backend.telling import tell_eager
from autotune.backend.version import RehearsalError, Version, tune
from compiler.module.admission import Admission
from compiler.module.key import call_key
from compiler.module.training import CHECKPOINTED
from compiler.torch_private import has_saved_tensor_hooks, is_observed

_MAX_COMPILES = 256  # For one shape. More than any model has like layers, so its weights must be new at each call.


class CompiledGraph:
    def __init__(
        self, graph: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None, mode: str | None
    ) -> None:
        self._source = Source(graph, inputs)
        self._given = options, mode
        self._options: Options | None = None
        self._shapes: dict[Hashable, Layers[Version]] = {}
        self._admission: Admission | None = None
        self._tell = functools.cache(functools.partial(tell_eager, self._source.name))  # Each note once.
        self._lock = threading.RLock()

    def call(self, *inputs: Any) -> Any:
        source = self._source
        inputs += source.attached
        if is_observed():
            return source.graph.forward(*inputs)
        if source.trains and has_saved_tensor_hooks():
            self._tell(CHECKPOINTED)
            return source.graph.forward(*inputs)
        key: Hashable = call_key(tuple([inputs[place] for place in source.arguments]), {}, False)[0]
        tensors: Sequence[Any] = inputs
        if source.scalars:
            key = key, repr(source.scalar_values(inputs))  # NaN does not equal itself, and -0.0 equals 0.0.
            tensors = [value for place, value in enumerate(inputs) if place not in source.scalars]
        weights = [inputs[place] for place in source.weights]
        layers = self._shapes.get(key)
        try:
            version = (layers and layers.find(weights)) or self._meet(key, inputs, tensors, weights)
        except RehearsalError as error:
            reason = str(error)
        else:
            return version.run(tensors) if version else source.graph.forward(*inputs)
        outputs = source.graph.forward(*inputs)  # If the fault is the model's, this raises it as the user knows it.
        self._tell(reason)
        return outputs

    def _meet(
        self, key: Hashable, inputs: Sequence[Any], tensors: Sequence[Any], weights: Sequence[Any]
    ) -> Version | None:
        """None means that the call runs eagerly."""
        source = self._source
        with self._lock:
            # Here and not while Dynamo compiles, which would bury an error in its own advice.
            options = self._options = self._options or parse_options(*self._given)
            admission = self._admission = self._admission or Admission(options.settings, self._tell)
            trained_on = weights[0].device if source.trains and weights else None
            if key not in self._shapes and self._shapes and not admission.admits(key, len(self._shapes), trained_on):
                return None
            layers = self._shapes.setdefault(key, Layers())
            if version := layers.find(weights):
                return version
            if version := layers.take_spare():
                version.refresh()
            elif layers.made >= _MAX_COMPILES:
                self._tell("Its parameters are new at each call, so it runs eagerly. Change their values in place.")
                return None
            else:
                values = source.scalar_values(inputs)
                if options.search and not source.trains:
                    options = self._options = tune(source, values, tensors, options)
                version = Version(source, values, tensors, options)
                layers.made += 1
            layers.add(weights, version)
            return version
