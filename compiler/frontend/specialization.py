"""The model compiled for one kind of call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compiler.capture.places import definition_of
from compiler.engine.graph_runner import BadInputs, Declined, GraphRunner, failure
from compiler.engine.program import Program
from compiler.engine.settings import Fallback, PlanSummary, Settings
from compiler.frontend.dynamo.capture import DynamoCapture, Peek, RunEagerly
from compiler.frontend.dynamo.effects import Effects, find_effects
from compiler.frontend.dynamo.rules_private import Rules
from compiler.frontend.example import Example, FirstVariedCall
from compiler.frontend.graph_call import GraphCall, Record
from compiler.frontend.graph_compiler import NOT_FROZEN, GraphCompiler, ReadsGradMode
from compiler.frontend.python_check import NESTED, NotRepeatableError, difference
from compiler.frontend.reachable import Reachable
from compiler.frontend.shortcut import STALE, Shortcut, Wiring
from compiler.frontend.watch import Uses
from compiler.ir.serialization import inputs_label
from compiler.support.errors import OutdatedError, summarize
from compiler.support.structure import NotRebuildableError, builder, flatten
from compiler.verify.accuracy import Verdict

Forward = Callable[..., Any]

_MANY_REFOLDS, _CALLS_FOR_A_REFOLD = 16, 8  # Refolding costs about as much as that many calls save by it.
_is_grad_enabled = torch.is_grad_enabled


class Specialization:
    def __init__(self, settings: Settings, uses: Uses, example: Example) -> None:
        # A training call's weights change with every step, whatever was promised.
        self._settings, self._uses = replace(settings, freeze=settings.freeze and not example.trains), uses
        self._trains, self._inputs = example.trains, inputs_label(example.args, example.kwargs)
        self._first_varied = FirstVariedCall.after(flatten((example.args, example.kwargs))[1])
        self.record = Record(self._settings, uses)
        self._compiler: GraphCompiler | None = None
        self.use_eager()

    @property
    def programs(self) -> list[Program]:
        """Those that its first call ran, in order."""
        return [runner.program for runner in self.runners]

    @property
    def all_programs(self) -> list[Program]:
        return [runner.program for runner in self._compiler.runners] if self._compiler else []

    @property
    def verdict(self) -> Verdict:
        verdicts = [runner.verdict for runner in self.runners]
        return max(verdicts, key=lambda verdict: (not verdict.right, verdict.error), default=Verdict())

    @property
    def summary(self) -> PlanSummary:
        used = [program.executable for program in self.programs]
        return PlanSummary(
            self._inputs, sum(each.triton_kernels for each in used), sum(each.library_calls for each in used)
        )

    def use_eager(self) -> None:
        self.runners: list[GraphRunner] = []
        self._capture: DynamoCapture[GraphCall] | None = None
        self._shortcuts: dict[Hashable, Shortcut | None] = {}
        self._compiler, self._is_modal, self._calls = None, False, 0

    def call(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
        if (capture := self._capture) is None:
            self._uses.count += 1
            return forward(*args, **kwargs)
        if self._first_varied and self._first_varied.is_this(tensors):
            self._first_varied = None
            for runner in self._compiler.runners if self._compiler else ():
                runner.is_due = True
        try:
            if self.record.settings.freeze:
                return self._call_frozen(forward, args, kwargs, tensors)
            self._uses.count += 1
            return capture(forward, args, kwargs)
        except RunEagerly as signal:
            error = signal.args[0]
        except BadInputs:
            error = None
        self._uses.count += 1
        result = forward(*args, **kwargs)  # If the fault is the model's, this raises it as the user knows it.
        if isinstance(error, torch.OutOfMemoryError):
            self.record.add_note("A call ran eagerly, because memory was short.")
        elif error is not None:
            self._note_failure(forward, f"A compiled call raised {summarize(error)}, and ran eagerly instead")
        return result

    def compile_whole(self, forward: Forward, example: Example, for_any_grad_mode: bool) -> bool:
        """Compile the call as one graph, without making it. False if it is not one. May raise `BadInputs`."""
        self._settings.on_phase("capture")
        for is_literal in (False, True):
            with example.modes():
                peek = self._peek_anew(forward, example, for_any_grad_mode, is_literal)
                if peek is None:
                    return False
                self.runners = [peek.graph.runner] if peek.graph.runner else []
                if not self.runners or self._is_settled(forward, example, peek):
                    break
        return True

    @contextlib.contextmanager
    def compiling_fragments(self) -> Iterator[None]:
        """Around a first call, in which each graph is compiled as it is met."""
        ran: list[GraphRunner] = []
        self.record.ran = ran
        try:
            yield
        finally:
            self.record.ran = None
        self.runners = ran

    def effects(self, forward: Forward, example: Example) -> Effects:
        """Those of the example's call, as the model is now."""
        with example.modes(), contextlib.suppress(BadInputs):
            peek = self._capture.peek(forward, example.args, example.kwargs) if self._capture else None
            if peek and (runner := peek.graph.runner) and not peek.graph.trace.asks_if_compiling:
                written = [peek.tensors[place] for place in runner.written]
                return Effects(None, peek.graph.trace.changed, written, runner.program.executable.draws)
        with example.modes():
            return find_effects(forward, example.args, example.kwargs)

    def check_again(self, forward: Forward) -> Verdict:
        try:
            for runner in dict.fromkeys(self.runners):
                runner.check()
        except BadInputs as error:
            return Verdict(problem=f"eager raises {summarize(error.__cause__ or error)}")
        except Declined as declined:
            self.record.add_fallback(Fallback(declined.kind, "model", definition_of(forward), str(declined)))
            self.use_eager()
        return self.verdict

    def _start(self, forward: Forward, is_literal: bool = False) -> DynamoCapture[GraphCall]:
        self.use_eager()
        self._compiler = GraphCompiler(forward, self.record, self._trains)
        rules = functools.partial(
            Rules, not is_literal, not is_literal, not self._trains, not self.record.settings.freeze
        )
        self._capture = DynamoCapture(self._compiler, rules)
        return self._capture

    def _peek_anew(
        self, forward: Forward, example: Example, for_any_grad_mode: bool, is_literal: bool
    ) -> Peek[GraphCall] | None:
        """People compile with gradients enabled, and then call both ways. One trace serves both, if it can."""
        if example.has_gradients and not example.trains:
            self.record = Record(self._settings, self._uses)
            capture, compiler = self._start(forward, is_literal), self._compiler
            assert compiler is not None
            compiler.needs_any_grad_mode = for_any_grad_mode
            with contextlib.suppress(ReadsGradMode), torch.enable_grad():
                peek = capture.peek(forward, example.args, example.kwargs)
                compiler.needs_any_grad_mode = False
                if peek or not for_any_grad_mode:
                    return peek
        self.record = Record(self._settings, self._uses)
        return self._start(forward, is_literal).peek(forward, example.args, example.kwargs)

    def _is_settled(self, forward: Forward, example: Example, peek: Peek[GraphCall]) -> bool:
        """Compares the graph with the Python. False asks for a literal trace, which takes no liberty with that."""
        runner, trace = self.runners[0], peek.graph.trace
        is_literal = not (trace.asks_if_compiling or trace.uses_numpy)
        if peek.outputs is None:
            return is_literal
        if trace.asks_if_compiling and self._differs_in_effects(forward, example):
            return False
        self._settings.on_phase("check")
        call = forward, example.args, example.kwargs
        try:
            with torch.set_grad_enabled(peek.graph.has_gradients):
                problem = difference(
                    call, peek, runner.graph, runner.written, runner.verdict.eager_error, runner.trains
                )
        except NotRepeatableError:
            return is_literal
        if problem and trace.uses_numpy:
            return False
        if problem == NESTED:
            self.record.add_fallback(Fallback("unsupported", "nested tensors", definition_of(forward), NESTED))
        elif problem:
            self._note_failure(forward, f"The compiled model differs from eager: {problem}")
        if problem:
            self.use_eager()
        return True

    def _differs_in_effects(self, forward: Forward, example: Example) -> bool:
        effects = find_effects(forward, example.args, example.kwargs)
        return effects.unknown is not None or bool(effects.changed) or effects.prints

    def _note_failure(self, forward: Forward, reason: str) -> None:
        error = failure(reason, self._settings)
        if not isinstance(error, Declined):
            raise error
        self.record.add_fallback(Fallback("failed", "model", definition_of(forward), reason))

    def _call_frozen(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor]
    ) -> Any:
        self._calls += 1
        mode = self._mode(tensors) if self._is_modal or _is_grad_enabled() else None
        shortcut = self._shortcuts.get(mode)
        if shortcut is not None and (result := shortcut(tensors)) is not STALE:
            return result
        refolds = self.record.refolds
        if refolds >= _MANY_REFOLDS and refolds * _CALLS_FOR_A_REFOLD > self._calls:
            self.record.add_note(NOT_FROZEN.format("it is used or changed between most of them"))
            self.record.settings = replace(self._settings, freeze=False)
            capture = self._start(forward)
            with self.compiling_fragments():
                return capture(forward, args, kwargs)
        if shortcut is not None or mode not in self._shortcuts:
            self._shortcuts[mode] = self._find_shortcut(forward, args, kwargs, mode is not None)
        assert self._capture is not None
        runs, versions = self.record.frozen_runs, self._capture.versions
        try:
            return self._capture(forward, args, kwargs)
        finally:
            self._uses.count += self.record.frozen_runs == runs  # The call may have edited the weights unseen.
            if self._capture and self._capture.versions != versions:
                self._shortcuts.pop(mode, None)

    def _mode(self, tensors: Sequence[Tensor]) -> Hashable:
        return _is_grad_enabled(), torch.is_inference_mode_enabled(), *[each.requires_grad for each in tensors]

    def _find_shortcut(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], is_modal: bool
    ) -> Shortcut | None:
        assert self._capture is not None
        structure, tensors = flatten((args, kwargs))
        if any(vars(each) or type(each) not in (Tensor, torch.nn.Parameter) for each in tensors):
            return None
        try:
            # Other objects on the same memory, in case the model itself holds one of this call's tensors.
            given = [each.detach().requires_grad_(each.requires_grad) for each in tensors]
            args, kwargs = builder(structure)(given)
            peek = self._capture.peek(forward, args, kwargs)
            if peek is None or peek.outputs is None or not (peek.graph.runner and peek.graph.runner.settings.freeze):
                return None
            if peek.graph.trace.reads_grad_mode and not is_modal:
                self._is_modal = True
                return None
            wiring = Wiring.of(peek, peek.graph.trace.arguments, given, Reachable(forward, args, kwargs))
            return Shortcut(peek.graph, wiring, peek.tensors, is_modal)
        except (NotRebuildableError, OutdatedError):
            return None
