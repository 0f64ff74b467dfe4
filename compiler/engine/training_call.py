"""One training call, from its forward pass to its last backward pass."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from compiler.engine.batched_gradients import for_each_in_batch
from compiler.engine.rerun import Rerun, generator_states
from compiler.engine.training_program import Activations, Gradients, TrainingProgram
from compiler.runtime.cuda_graph import is_capturing
from compiler.support.autocast import autocasting, current_autocast
from compiler.support.errors import UsageError
from compiler.support.torch_private import at_end_of_backward, backward_id, backward_retains_graph, is_batched

_FREED = (
    "Trying to backward through the graph a second time. All results of one compiled call share a backward pass.\n"
    "Add the losses up, or pass retain_graph=True to all but the last backward()."
)
_NOT_REPEATABLE = (
    "This backward pass needs the call's forward pass again, for create_graph=True or for a hook on a returned "
    "activation, and its random numbers cannot be repeated.\n"
    "Call the original model for this loss: it shares the weights."
)
_RERUN = (
    "A backward pass ran on torch's kernels, after a second forward pass. That is needed for create_graph=True, and "
    "wherever the gradient of a returned activation may be asked for: by a hook, retain_grad() or autograd.grad()."
)


@dataclass
class BackwardState:
    """Of one `backward()`."""

    task: int
    tangents: dict[int, Tensor] = field(default_factory=dict)
    """The tangents that have arrived so far, of the outputs that are made from other outputs."""
    totals: set[int] = field(default_factory=set)
    """The results whose gradient in autograd already includes what reaches them from other results."""
    rerun: Rerun | None = None
    segments: Iterator[Gradients] | None = None


class TrainingCall:
    def __init__(
        self, program: TrainingProgram, graph: fx.GraphModule, tensors: Sequence[Tensor], notes: dict[str, None]
    ) -> None:
        self.program, self._graph, self._tensors, self._notes = program, graph, tensors, notes
        self._autocast, draws = current_autocast(), program.executable.draws
        self.is_repeatable = not (draws and (is_capturing() or not program.draws_as_eager))
        devices = [program.inputs.device] if draws else []
        self._draws = generator_states(devices) if program.draws and self.is_repeatable else {}
        self._activations: Activations | None = None
        self._state: BackwardState | None = None

    def forward(self) -> tuple[list[Tensor], Activations]:
        outputs, self._activations = self.program.forward(self._tensors)
        return outputs, self._activations

    @property
    def state(self) -> BackwardState:
        if self._state is None or self._state.task != backward_id():
            self._state = BackwardState(backward_id())
            at_end_of_backward(functools.partial(setattr, self, "_state", None))
        return self._state

    def inner_gradient(self, place: int) -> Tensor | None:
        """What reaches a result from those that are made from it, all of which have had their tangents."""
        state, rerun = self.state, self._rerun()
        [gradient] = rerun.gradients([rerun.results[place]], state.tangents, state.totals)
        state.totals.add(place)
        return gradient

    def begin_backward(self, tangents: Sequence[Tensor | None]) -> None:
        """Given one for each output."""
        state, activations, program = self.state, self.require_activations(), self.program
        wanted = [tangents[place] for place in program.joint.differentiable]
        if state.totals or torch.is_grad_enabled():
            given = {place: each for place, each in enumerate(tangents) if each is not None}
            state.segments = itertools.repeat(self._gradients_by_rerun(given))
        elif any(each is not None and is_batched(each) for each in wanted):
            state.segments = itertools.repeat(for_each_in_batch(functools.partial(self._whole, activations), wanted))
        else:
            state.segments = program.backward(activations, wanted, not backward_retains_graph())
        if not backward_retains_graph():
            self._activations, self._tensors, state.rerun = None, (), None

    def next_gradients(self, places: Sequence[int], is_last: bool) -> list[Tensor | None]:
        state = self.state
        assert state.segments is not None
        gradients = next(state.segments)
        if is_last:
            state.segments = None
        return [gradients.get(place) for place in places]

    def _whole(self, activations: Activations, tangents: Sequence[Tensor | None]) -> Gradients:
        segments = self.program.backward(activations, tangents, False)
        return {place: each for gradients in segments for place, each in gradients.items()}

    def _gradients_by_rerun(self, tangents: Mapping[int, Tensor]) -> Gradients:
        rerun, places = self._rerun(), list(self.program.joint.gradients)
        found = rerun.gradients([rerun.inputs[place] for place in places], tangents, self.state.totals)
        return {place: each for place, each in zip(places, found, strict=True) if each is not None}

    def _rerun(self) -> Rerun:
        if (state := self.state).rerun is None:
            if not self.is_repeatable:
                raise UsageError(_NOT_REPEATABLE)
            program, tensors = self.program, self._tensors
            known = program.values_of(self.require_activations())
            values = [known.get(place, each)[tuple(map(slice, each.shape))] for place, each in enumerate(tensors)]
            values = [value.to(each.device) for value, each in zip(values, tensors, strict=True)]
            with autocasting(self._autocast):
                state.rerun = Rerun(
                    self._graph, program.joint, program.results_for(tensors), tensors, values, self._draws
                )
            self._notes[_RERUN] = None
        return state.rerun

    def require_activations(self) -> Activations:
        if self._activations is None:
            raise RuntimeError(_FREED)  # The type that eager raises.
        return self._activations
