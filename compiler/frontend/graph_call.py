"""What stands in for one of Dynamo's graphs in a call: its compiled form, where that gives eager's answer."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from compiler.capture.places import first_line
from compiler.engine.graph_runner import Declined, GraphRunner
from compiler.engine.recompute import Recomputation
from compiler.engine.settings import Fallback, Settings
from compiler.engine.step_calls import StepCalls
from compiler.frontend.dynamo.trace import Trace
from compiler.frontend.ledger import BAD_INPUTS, Ledger, RunEagerly, this_thread
from compiler.frontend.reachable import Reachable
from compiler.frontend.uses import Uses
from compiler.frontend.watch import Objects, Watch
from compiler.runtime.lanes import make_room_for_eager
from compiler.support.errors import BadInputs, NbtuneError, OutdatedError
from compiler.support.torch_private import final_grad_mode, has_saved_tensor_hooks

_OVERLAPS = "A call ran eagerly because it writes to a tensor that overlaps another input."
_OUTDATED = "A tensor's size, dtype, device or `requires_grad` changed since the model was compiled."
_CAUGHT = "An op raised an error that the model may catch."
_WITH_GRADIENTS = "With gradients enabled the model runs eagerly, because it {}. Use torch.no_grad()."

_is_grad_enabled, _requires_grad = torch.is_grad_enabled, operator.attrgetter("requires_grad")


@dataclass
class Record:
    """What the graphs of one kind of call share, and what they have to tell."""

    settings: Settings
    uses: Uses = field(default_factory=Uses)
    ledger: Ledger = field(default_factory=Ledger)
    fallbacks: list[Fallback] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    compiled: list[GraphRunner] = field(default_factory=list)
    buckets: dict[GraphRunner, str] = field(default_factory=dict)
    """Those of `compiled` that are for a bucket of sizes, each with its label."""
    promises: bool = False
    """While set, a graph with symbols gets plans for all sizes up to its call's."""
    first_call: list[GraphRunner] = field(default_factory=list)
    """The graphs that the first call ran, in order."""
    ran: list[GraphRunner] | None = None
    """While this is a list, each graph that runs is added to it."""
    frozen_runs: int = 0
    refolds: int = 0
    """How often a frozen plan has lately had to fold its weights again."""

    @contextlib.contextmanager
    def as_first_call(self) -> Iterator[None]:
        """Context manager around a call with graph breaks, which compiles each graph as it meets it."""
        ran: list[GraphRunner] = []
        self.ran = ran
        try:
            yield
        finally:
            self.ran = None
        self.first_call = ran

    def why_not_compiled(self) -> str:
        """The reason for a call that found no compiled graph to run."""
        if declined := [each for each in self.fallbacks if each.kind != "graph_break"]:
            return f"It could not be compiled: {declined[-1].reason.rstrip('.')}."
        if self.fallbacks:
            first = self.fallbacks[0]
            return f"Nothing could be compiled round the graph break at {first.where}: {first.reason}"
        return "The tracer found no tensor op to compile."

    def add_fallback(self, fallback: Fallback) -> None:
        if fallback not in self.fallbacks:
            self.fallbacks.append(fallback)

    def add_declined(self, graph: fx.GraphModule, declined: Declined) -> None:
        self.add_fallback(Fallback(declined.kind, "graph", first_line(graph), str(declined)))

    def add_note(self, note: str | None) -> None:
        if note and note not in self.notes:
            self.notes.append(note)


class GraphCall:
    """For a graph that is the whole call, `forward` is the user's function, and eager means that function.

    In the middle of a call there is no way back to the Python, so there it means the graph on torch's kernels.
    """

    def __init__(
        self, trace: Trace, runner: GraphRunner | None, record: Record, forward: Callable[..., Any] | None = None
    ) -> None:
        assert trace.graph is not None
        self.trace, self.runner, self._record, self._forward = trace, runner, record, forward
        self.graph, self._changes = trace.graph, bool(trace.changed)
        parameters = {place: each for place, each in enumerate(trace.inputs) if isinstance(each, torch.nn.Parameter)}
        self._traced = {place: _described(each) for place, each in parameters.items()}
        self._flags = flags_of(trace.inputs) if forward else None
        self.has_gradients = _is_grad_enabled()
        """Whether it was traced with them enabled."""
        self.note_if_repeated: str | None = None
        """For a graph that was taken to be a first call's set-up."""
        self._has_run = False
        self._objects: list[Objects] = []
        """The latest walk of the model, which the copies for buckets share."""
        self._step = trace.deferred and StepCalls(trace.deferred, record.settings, record.add_note)
        self._recomputation = Recomputation(self.graph) if self.has_gradients else None
        self._ends_in_no_grad = self.has_gradients and not final_grad_mode(self.graph.graph, True)

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        if (runner := self.runner) is None:
            return self.eagerly(tensors, self._record.why_not_compiled())
        if self.note_if_repeated:
            self._record.add_note(self.note_if_repeated if self._has_run else None)
            self._has_run = True
        if self.trace.conversions:
            tensors = self.trace.converted(tensors)
        try:
            self.synchronize(tensors)
            if self._record.ran is not None:
                self._record.ran.append(runner)
            return self.run(tensors, runner)
        except OutdatedError:
            self.retire(tensors)
        return self.eagerly(tensors, _OUTDATED)

    def with_runner(self, runner: GraphRunner) -> GraphCall:
        call = copy.copy(self)
        call.runner = runner
        return call

    def retire(self, tensors: Sequence[Tensor]) -> None:
        """Torch 2.11's guards miss a change within a parameter. Have them fail until these are as they were traced."""
        weights = [weakref.ref(tensors[place]) for place in self._traced]
        traced = list(self._traced.values())
        self.trace.assumptions.add_test(lambda: [_described(each()) for each in weights] == traced, _OUTDATED)

    def run(self, tensors: Sequence[Tensor], run: Callable[[Sequence[Tensor]], Sequence[Any]]) -> Sequence[Any]:
        runner: Any = self.runner
        if runner.written and runner.overlaps(tensors):
            return self.eagerly(tensors, _OVERLAPS, is_noted=True)
        if runner.is_due and not self._check_again(tensors):
            return self.eagerly(tensors, BAD_INPUTS if self.runner else self._record.why_not_compiled())
        try:
            for warn in self.trace.warnings:
                warn()
            if _is_grad_enabled() and not runner.trains:
                run = functools.partial(self._with_recomputation, run=run)
            else:
                this_thread.outcome.ran_compiled = True
            outputs: Any = self._step.start(run, tensors, runner.program) if self._step else run(tensors)
        except Exception as error:
            if self._forward is None or isinstance(error, NbtuneError | OutdatedError):
                raise
            if runner.program.executable.overwritten:  # Made again, the call could write twice.
                raise
            if self.trace.catches:
                raise RunEagerly(_CAUGHT) from None
            raise RunEagerly(f"The compiled call raised {type(error).__name__}.", error) from None
        for log in self.trace.logs:  # Only now, since a call that fails is made again as Python.
            log()
        if self._step:
            outputs = outputs()
        if self._ends_in_no_grad and _is_grad_enabled():
            torch.set_grad_enabled(False)
        return outputs

    def synchronize(self, tensors: Sequence[Tensor]) -> Any:
        """Have a frozen plan take in whatever has changed, and give its `Watch`. May raise an `OutdatedError`."""
        runner: Any = self.runner
        if (_is_grad_enabled() or self.trace.reads_grad_mode) and self._flags not in (None, flags_of(tensors)):
            raise OutdatedError
        if not runner.settings.freeze:
            return None
        self._record.frozen_runs += 1
        old: Watch | None = runner.watch
        if old is not None and old.holds() and runner.program.inputs.are_bound_to(tensors):
            return old
        watch = self.new_watch(tensors, runner.weights, runner.written)
        runner.program.refresh(tensors)
        runner.watch = watch
        self._record.refolds += old is not None
        return runner.watch

    def new_watch(self, tensors: Sequence[Tensor], weights: Sequence[int], written: Sequence[int]) -> Watch:
        known = self._objects
        if not (known and known[0].are_unchanged()):
            known[:] = [Objects(Reachable(self._forward))]
        held, changed = ([tensors[place] for place in places] for places in (weights, written))
        return Watch(known[0], held, changed, self._record.uses)

    def _with_recomputation(self, tensors: Sequence[Tensor], run: Callable[..., Sequence[Any]]) -> Sequence[Any]:
        runner: Any = self.runner
        recomputation: Any = self._recomputation

        def eagerly(because: str) -> Sequence[Any]:
            self._go_eager(_WITH_GRADIENTS.format(because), is_noted=True)
            return self._on_torch(tensors)

        if recomputation.places or (runner.written and any(each.requires_grad for each in tensors)):
            if runner.written or runner.program.executable.draws:
                return eagerly("writes to a tensor or draws random numbers")
            if self._changes:  # A hook may keep an activation, to ask for its gradient.
                return eagerly("changes Python objects")
            if has_saved_tensor_hooks():
                return eagerly("is called under saved-tensor hooks")
        this_thread.outcome.ran_compiled = True
        with torch.no_grad():
            outputs = run(tensors)
        return recomputation.attach(outputs, tensors, runner.program) if recomputation.places else outputs

    def _check_again(self, tensors: Sequence[Tensor]) -> bool:
        runner: Any = self.runner
        try:
            runner.check_or_compile(tensors)
        except BadInputs:
            return False
        except Declined as declined:
            self._record.add_declined(self.graph, declined)
            self.runner = None
        return self.runner is not None

    def eagerly(
        self, tensors: Sequence[Tensor], reason: str, is_noted: bool = False, is_pure: bool = False
    ) -> Sequence[Any]:
        self._go_eager(reason, is_noted, is_pure)
        return self._step.start(self._on_torch, tensors)() if self._step else self._on_torch(tensors)

    def _go_eager(self, reason: str, is_noted: bool, is_pure: bool = False) -> None:
        self._record.add_note(reason if is_noted else None)
        if self._forward is not None:
            raise RunEagerly(reason, is_pure=is_pure)
        this_thread.outcome.obstacle = reason
        make_room_for_eager()

    def _on_torch(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        return self.graph(*tensors)


def flags_of(tensors: Sequence[Tensor]) -> list[bool]:
    return list(map(_requires_grad, tensors))


def _described(weight: Any) -> tuple[Any, ...]:
    return weight.shape, weight.dtype, weight.device, weight.requires_grad
