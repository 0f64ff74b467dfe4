"""A model's compiled decoding steps: which one serves a call, and which holds a cache."""

from __future__ import annotations

import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from compiler.engine.buckets import rung
from compiler.engine.graph_runner import SHORT_OF_MEMORY, GraphRunner
from compiler.frontend.compilation import Compilation
from compiler.frontend.decoding.cursor import rows_for
from compiler.frontend.decoding.replayed import Bound, Refused, Replayed
from compiler.frontend.ledger import BUSY
from compiler.frontend.libraries.transformers.step import Sizes, Step
from compiler.frontend.libraries.transformers.step_call import StepCall
from compiler.frontend.libraries.transformers.step_check import check_step
from compiler.support.memory import recover_memory
from compiler.support.torch_private import forward_hook_ids

_LEAST_CAPACITY = 256
_FIRST_ROOM = 1024  # A length limit is often far beyond the answer's end.
_GROWTH = 3
_NEW_SOURCE = "Its encoder's results have a new length, which no mask can pad. That is compiled once it recurs."


@dataclass
class Compiled:
    step: Step
    replayed: Replayed
    checked: weakref.WeakSet[GraphRunner] = field(default_factory=weakref.WeakSet)
    output_type: Any = None


class Steps:
    """For one `generate()` at a time. Only the step that was used last keeps its cache's memory."""

    def __init__(self, compilation: Compilation, model: Any, forward: Callable[[], Callable[..., Any]]) -> None:
        self._compilation, self._model, self._forward = compilation, model, forward
        # Not frozen, a step holds no copy of any weight. Merged projections would be copied for each token.
        disable = compilation.settings.disable | {"merge_projections"}
        self._settings = replace(compilation.settings, freeze=False, disable=disable, owns_cache=True)
        self._compiled: OrderedDict[tuple[Hashable, Sizes], Compiled] = OrderedDict()
        self._holder: Step | None = None
        self._is_clear = self._is_short_of_memory = False
        self._sightings, self._seen_now = Counter[int](), set[int]()
        self.refusals: dict[Hashable, str] = {}
        """By the kind of call, and the model's hooks at that time."""

    def begin(self) -> None:
        """Before a `generate()`."""
        self._is_clear, self._seen_now, self._is_short_of_memory = False, set(), False

    def ready(self, call: StepCall, offset: int, most_tokens: int) -> tuple[Compiled, Bound]:
        """A step that is loaded with this call, which may go on to `most_tokens`. Raises `Refused`."""
        if self._is_short_of_memory:
            raise Refused(SHORT_OF_MEMORY)
        if self.refusals and (reason := self.refusals.get((call.kind, forward_hook_ids(self._model)))):
            raise Refused(reason)
        key = call.kind, self._sizes_for(call, most_tokens)
        if key not in self._compiled:
            self._wait_for_recurrence(call)
        try:
            return self._ready(key, call, offset)
        except (Refused, torch.OutOfMemoryError) as error:
            reason = str(error) if isinstance(error, Refused) else SHORT_OF_MEMORY
        self._hold(None)
        if (compiled := self._compiled.get(key)) and (compiled.replayed.found.has_breaks or not compiled.checked):
            del self._compiled[key], self._compilation.steps[key]
        recover_memory(call.tokens.device)
        self._is_short_of_memory = SHORT_OF_MEMORY.rstrip(".") in reason
        if reason != BUSY and not self._is_short_of_memory:
            self.refusals[(call.kind, forward_hook_ids(self._model))] = reason
        raise Refused(reason)

    def _sizes_for(self, call: StepCall, most_tokens: int) -> Sizes:
        """Those of the step in use while it has room, or of the smallest that is large enough, or new ones."""
        rows, source, wanted = rows_for(call.batch), call.source_capacity, call.length + _FIRST_ROOM
        known = [sizes for kind, sizes in self._compiled if kind == call.kind and sizes[::2] == (rows, source)]
        if self._is_clear and self._holder and self._holder.sizes in known:
            if call.length < self._holder.sizes.capacity:
                return self._holder.sizes
            wanted = _GROWTH * call.length
        wanted = max(min(most_tokens, wanted), call.length + 1)
        new = Sizes(rows, rung(max(wanted, _LEAST_CAPACITY), 1 if wanted <= 4096 else 2), source)
        return min((sizes for sizes in known if sizes.capacity >= wanted), default=new)

    def _wait_for_recurrence(self, call: StepCall) -> None:
        """Otherwise each recording of another length would wait for a trace."""
        length, others = call.source_length, {sizes.source for _, sizes in self._compiled}
        if call.source_mask is None and others - {0} and length not in others:
            self._sightings[length] += length not in self._seen_now
            self._seen_now.add(length)
            if self._sightings[length] <= self._settings.compile_after:
                raise Refused(_NEW_SOURCE)

    def _ready(self, key: tuple[Hashable, Sizes], call: StepCall, offset: int) -> tuple[Compiled, Bound]:
        compiled, sizes = self._compiled.get(key), key[1]
        if compiled is None:
            self._hold(None)
        self._hold(step := compiled.step if compiled else Step(call, sizes, self._forward()))
        step.call = self._forward()
        step.load(call, offset)
        if compiled is None:
            replayed = Replayed(step, [call.cursor(offset)], self._compilation, self._settings, str(sizes))
            compiled = self._compiled[key] = Compiled(step, replayed)
            self._compilation.steps[key] = replayed.found
            while len(self._compiled) > self._settings.max_plans:
                del self._compilation.steps[self._compiled.popitem(last=False)[0]]
        self._compiled.move_to_end(key)
        if (bound := compiled.replayed.bind()).runner not in compiled.checked:
            compiled.output_type = check_step(step, bound, call, self._settings.strict)
            step.clear()
            step.load(call, offset)
            compiled.checked.add(bound.runner)
            self._compilation.on_generating()
        return compiled, bound

    def _hold(self, step: Step | None) -> None:
        if self._holder is not None and self._holder is not step:
            self._holder.release()
        if step is not None and not (self._is_clear and self._holder is step):
            step.clear()
        self._holder, self._is_clear = step, step is not None
