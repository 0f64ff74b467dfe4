"""What one kind of call was compiled to."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.capture.places import definition_of
from compiler.engine.graph_runner import Declined, GraphRunner, failure
from compiler.engine.padded_runner import PaddedRunner
from compiler.engine.program import Program
from compiler.engine.settings import Fallback, PlanSummary, Settings
from compiler.frontend.dynamo.capture import Forward
from compiler.frontend.example import FirstVariedCall
from compiler.frontend.graph_call import Record
from compiler.frontend.kinds import Facts, label_of
from compiler.frontend.ledger import BAD_INPUTS, RunEagerly
from compiler.frontend.sized_call import SizedCall
from compiler.support.errors import BadInputs, summarize
from compiler.support.structure import flatten
from compiler.verify.accuracy import Verdict

Run = Callable[[Forward, tuple[Any, ...], dict[str, Any], Sequence[Tensor], Hashable], Any]
"""Makes a call, given the user's function, the arguments, the tensors among those, and the call's key.

It counts the call in the ledger, unless it raises `RunEagerly` or `BadInputs`.
"""


class Specialization:
    """Of a model or, for the `torch.compile` backend, of one graph. With no `run`, it runs eagerly."""

    def __init__(
        self, record: Record, run: Run | None, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
    ) -> None:
        self.record, self.run, self.torch_device = record, run, device
        tensors = flatten((args, kwargs))[1]
        self.inputs = label_of(tensors)
        self.facts: Facts = {}
        """What sets its kind of call apart from others. Whoever compiles it fills these in."""
        self.sized: SizedCall | None = None
        """Its first call's graph, if that is the whole call and has symbols."""
        self._first_varied = FirstVariedCall.after(tensors)
        self._why_eager: str | None = None
        self.last_used = time.monotonic()

    def call(
        self,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: Sequence[Tensor],
        key: Hashable = None,
    ) -> Any:
        error, is_pure, self.last_used = None, False, time.monotonic()
        if (run := self.run) is not None:
            if self._first_varied and self._first_varied.is_this(tensors):
                self._first_varied = None
                for runner in self.record.compiled:
                    runner.is_due = True
            try:
                return run(forward, args, kwargs, tensors, key)
            except RunEagerly as signal:
                reason, error, is_pure = signal.reason, signal.error, signal.is_pure
            except BadInputs:
                reason = BAD_INPUTS
        else:
            reason = self._why_eager or self.record.why_not_compiled()
        self.record.uses.count += not is_pure
        # If the fault is the model's, this raises it as the user knows it.
        result = self.record.ledger.run_eagerly(reason, label_of(tensors), forward, args, kwargs)
        if isinstance(error, torch.OutOfMemoryError):
            self.record.add_note("A call ran eagerly, because memory was short.")
        elif error is not None:
            self.note_failure(forward, f"A compiled call raised {summarize(error)}, and ran eagerly instead")
        return result

    @property
    def settings(self) -> Settings:
        return self.record.settings

    @property
    def fallbacks(self) -> list[Fallback]:
        return self.record.fallbacks

    @property
    def has_breaks(self) -> bool:
        return any(each.kind == "graph_break" for each in self.fallbacks)

    @property
    def was_slower(self) -> bool:
        return self._why_eager is not None

    @property
    def runners(self) -> list[GraphRunner]:
        """Those that its first call ran, in order."""
        return self.record.first_call

    @property
    def programs(self) -> list[Program]:
        return [runner.program for runner in self.runners]

    @property
    def verdict(self) -> Verdict:
        verdicts = [runner.verdict for runner in self.runners]
        return max(verdicts, key=lambda verdict: (not verdict.right, verdict.error), default=Verdict())

    @property
    def summaries(self) -> list[PlanSummary]:
        """Of its first call, and of each bucket."""
        buckets = self.record.buckets
        first = (
            []
            if buckets and all(isinstance(each, PaddedRunner) for each in self.runners)
            else [_summary(self.inputs, self.runners)]
        )
        return [*first, *(_summary(label, [runner]) for runner, label in list(buckets.items()))]

    def use_eager(self, reason: str | None = None) -> None:
        """With no reason, the last fallback gives it."""
        self._why_eager = reason
        self.run, self.record.first_call, self.record.compiled = None, [], []
        self.record.buckets, self.sized = {}, None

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

    def note_failure(self, forward: Forward, reason: str) -> None:
        """Under `strict`, raise it."""
        error = failure(reason, self.settings)
        if not isinstance(error, Declined):
            raise error
        self.record.add_fallback(Fallback("failed", "model", definition_of(forward), reason))


def _summary(label: str, runners: Sequence[GraphRunner]) -> PlanSummary:
    used = [runner.program.executable for runner in runners]
    return PlanSummary(label, sum(each.triton_kernels for each in used), sum(each.library_calls for each in used))
