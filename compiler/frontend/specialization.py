"""What one kind of call was compiled to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.capture.places import definition_of
from compiler.engine.graph_runner import BadInputs, Declined, GraphRunner, failure
from compiler.engine.program import Program
from compiler.engine.settings import Fallback, PlanSummary, Settings
from compiler.frontend.dynamo.capture import Forward, RunEagerly
from compiler.frontend.example import FirstVariedCall
from compiler.frontend.graph_call import Record
from compiler.ir.serialization import inputs_label
from compiler.support.errors import summarize
from compiler.support.structure import flatten
from compiler.verify.accuracy import Verdict

Run = Callable[[Forward, tuple[Any, ...], dict[str, Any], Sequence[Tensor]], Any]
"""Makes a call, given the user's function, the arguments, and the tensors among those."""


class Specialization:
    """Of a model or, for the `torch.compile` backend, of one graph. With no `run`, it runs eagerly."""

    def __init__(
        self, record: Record, run: Run | None, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
    ) -> None:
        self.record, self.run, self.torch_device = record, run, device
        self.inputs = inputs_label(args, kwargs)
        self._first_varied = FirstVariedCall.after(flatten((args, kwargs))[1])

    def call(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
        error = None
        if (run := self.run) is not None:
            if self._first_varied and self._first_varied.is_this(tensors):
                self._first_varied = None
                for runner in self.record.compiled:
                    runner.is_due = True
            try:
                return run(forward, args, kwargs, tensors)
            except RunEagerly as signal:
                error = signal.args[0]
            except BadInputs:
                pass
        self.record.uses.count += 1
        result = forward(*args, **kwargs)  # If the fault is the model's, this raises it as the user knows it.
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
    def summary(self) -> PlanSummary:
        used = [program.executable for program in self.programs]
        return PlanSummary(
            self.inputs, sum(each.triton_kernels for each in used), sum(each.library_calls for each in used)
        )

    def use_eager(self) -> None:
        self.run, self.record.first_call, self.record.compiled = None, [], []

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
