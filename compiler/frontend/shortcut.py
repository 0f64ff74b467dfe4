"""A frozen model's call that goes straight to its program, past Dynamo's guards."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compiler.engine.bucket_cache import MOST_ROUTES
from compiler.frontend.dynamo.capture import Peek
from compiler.frontend.graph_call import GraphCall, flags_of
from compiler.frontend.size_guards import Admitted, SizeGuards
from compiler.frontend.sized_call import SizedCall
from compiler.support.errors import OutdatedError
from compiler.support.structure import NotRebuildableError, builder, containers_in, flatten

STALE = object()


@dataclass(frozen=True)
class Wiring:
    """How a call's tensors become a graph's inputs, and its outputs the call's result."""

    inputs: list[Any]
    """The weights, with None in the arguments' places."""
    arguments: list[tuple[int, int]]
    """Pairs of a position among the inputs and one among the call's tensors."""
    sources: list[int]
    """For each of the result's tensors, its position among the outputs, the call's tensors and then `kept`."""
    kept: list[Tensor]
    build: Callable[[Sequence[Tensor]], Any]

    @staticmethod
    def of(peek: Peek[Any], from_arguments: set[int], given: Sequence[Tensor], known: Container[int]) -> Wiring:
        """Raises a `NotRebuildableError`. `known` has the ids of the result's objects that outlast a call."""
        assert peek.outputs is not None
        positions = {id(each): place for place, each in enumerate(given)}
        if strays := [peek.tensors[place] for place in from_arguments if id(peek.tensors[place]) not in positions]:
            raise NotRebuildableError(type(strays[0]))
        if old := [each for each in containers_in(peek.result) if id(each) in known]:
            raise NotRebuildableError(type(old[0]))
        structure, leaves = flatten(peek.result)
        made = {id(each) for each in (*peek.outputs, *given)}
        kept = [each for each in leaves if id(each) not in made]
        pool = {id(each): place for place, each in enumerate([*peek.outputs, *given, *kept])}
        return Wiring(
            [None if place in from_arguments else each for place, each in enumerate(peek.tensors)],
            [(place, positions[id(peek.tensors[place])]) for place in sorted(from_arguments)],
            [pool[id(each)] for each in leaves],
            kept,
            builder(structure),
        )

    def inputs_for(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = self.inputs.copy()
        for place, position in self.arguments:
            inputs[place] = tensors[position]
        return inputs

    def result_of(self, outputs: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
        pool = [*outputs, *tensors, *self.kept]
        return self.build([pool[source] for source in self.sources])


class Shortcut:
    """Good for as long as its `Watch` holds. With `is_modal`, also only while the same weights need gradients."""

    def __init__(self, call: GraphCall, wiring: Wiring, tensors: Sequence[Tensor], is_modal: bool) -> None:
        assert call.runner is not None
        self._call, self._runner, self._wiring = call, call.runner, wiring
        self._watch, self._assumptions = call.synchronize(tensors), call.trace.assumptions
        self._weights = [each for each in wiring.inputs if each is not None] if is_modal else []
        self._flags = flags_of(self._weights)
        is_seen_by_autograd = is_modal and torch.is_grad_enabled()
        self._is_harmless = not (is_seen_by_autograd or call.runner.written or call.runner.program.draws)
        self._is_harmless &= not (call.trace.logs or call.trace.warnings)

    def __call__(self, tensors: Sequence[Tensor], key: Hashable, inputs: list[Tensor] | None = None) -> Any:
        """The result, or `STALE`, in which case nothing has changed."""
        runner, inputs = self._runner, inputs or self._wiring.inputs_for(tensors)
        # A run that can be thrown away starts at once, and the model is checked while the GPU works.
        is_early = self._is_harmless and self._watch.may_hold and runner.program.is_ready and not runner.is_due
        if not (is_early or self._holds()):
            return STALE
        outputs = self._call.run(inputs, runner.run_unchecked)
        if is_early and not self._holds():
            return STALE
        return self._wiring.result_of(outputs, tensors)

    def _holds(self) -> bool:
        if self._weights and self._flags != flags_of(self._weights):
            return False
        is_current = self._runner.watch is self._watch and self._call.runner is not None
        return is_current and self._watch.holds() and self._assumptions.hold()


class SizedShortcut:
    """For a graph with symbols. It serves the kinds of call that have passed the guards since its `Watch` began."""

    def __init__(self, sized: SizedCall, wiring: Wiring, tensors: Sequence[Tensor], is_modal: bool) -> None:
        self.sized, self._wiring, self._is_modal = sized, wiring, is_modal
        self._watch = sized.template.new_watch(tensors, sized.sized.weights, sized.sized.symbolic.mutated)
        self._admitted: dict[Hashable, Admitted] = {}
        self._shortcuts: dict[GraphCall, Shortcut] = {}
        self._guards = SizeGuards(sized.sized, wiring.arguments)

    def admit(self, key: Hashable, given: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """A call that has passed Dynamo's guards: its own tensors, and the graph's inputs."""
        symbols = self.sized.sized.symbols
        values = symbols.read(inputs)
        self._remember(key, (values, [(place, inputs[place]) for place in symbols.boxes]))
        self._guards.passed(key, given, values)

    def admit_by_sizes(self, key: Hashable, tensors: Sequence[Tensor]) -> bool:
        """Spares a call Dynamo's guards, which look at the whole model, if only its sizes are new."""
        if found := self._guards.check(key, tensors):
            self._remember(key, found)
        return found is not None

    def _remember(self, key: Hashable, admitted: Admitted) -> None:
        if len(self._admitted) >= MOST_ROUTES:
            self._admitted = {}
        self._admitted[key] = admitted

    def has(self, key: Hashable) -> bool:
        return key in self._admitted

    def __call__(self, tensors: Sequence[Tensor], key: Hashable) -> Any:
        if (admitted := self._admitted.get(key)) is None:
            return STALE
        inputs = self._wiring.inputs_for(tensors)
        for place, box in admitted[1]:
            inputs[place] = box
        call = self.sized.choose(admitted[0], inputs)
        if (shortcut := self._shortcuts.get(call)) is None:
            if not (self._watch.holds() and self.sized.trace.assumptions.hold()):
                return STALE
            if not isinstance(call, GraphCall):
                return call(inputs)
            kept = {each: found for each, found in self._shortcuts.items() if each.runner}
            try:
                shortcut = Shortcut(call, self._wiring, inputs, self._is_modal)
            except OutdatedError:
                return STALE
            self._shortcuts = kept | {call: shortcut}
        return shortcut(tensors, key, inputs)
