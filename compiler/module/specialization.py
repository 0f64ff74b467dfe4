"""The model compiled for one kind of call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from compiler.accuracy import Verdict
from compiler.capture.dynamo import DynamoCapture
from compiler.capture.export import ExportCapture, NotExportableError
from compiler.capture.places import definition_of
from compiler.capture.runner import SHORT_OF_MEMORY, Record
from compiler.capture.structure import NotRebuildableError, builder
from compiler.errors import KernelError, NbtuneError, summarize
from compiler.module.check import Baseline
from compiler.module.example import Example
from compiler.module.gradients import WithGradients
from compiler.module.reachable import Reachable
from compiler.module.training import baseline_of
from compiler.program import Program
from compiler.serialization import inputs_label
from compiler.settings import Fallback, PlanSummary, Settings
from compiler.torch_private import as_if_compiling, has_global_hooks, has_hooks

Call = Callable[[tuple[Any, ...], dict[str, Any], Sequence[Tensor]], Any]
"""Takes a call's arguments, and its tensors as `call_key` lists them."""

_NESTED = (
    "The model uses nested tensors, whose sizes depend on values. "
    "An nn.TransformerEncoder does so for a padding mask: build it with enable_nested_tensor=False."
)
_OTHER_DRAWS = (
    "The same seed gives other random draws than in eager, because the model takes another way while it is traced. "
    "It was checked against an eager run of that way."
)


class Specialization:
    def __init__(self, forward: Callable[..., Any], settings: Settings) -> None:
        self.record = Record(settings)
        self.programs: list[Program] = []
        self.verdict: Verdict | None = None
        self._inputs = ""
        self._draws_as_traced = False
        self.capture: DynamoCapture | ExportCapture | None = None
        self._forward = forward
        self._outline: list[Any] = []
        """The model as it was exported. Its flags and adapters are part of the graph."""
        self.use_eager()

    @property
    def summary(self) -> PlanSummary:
        used = [program.executable for program in self.programs]
        return PlanSummary(
            self._inputs, sum(each.triton_kernels for each in used), sum(each.library_calls for each in used)
        )

    def use_eager(self) -> None:
        forward = self._forward
        self.capture, self.programs = None, []
        self.call: Call = lambda args, kwargs, tensors: forward(*args, **kwargs)
        self.call_with_gradients: Call = self.call

    def compile(self, example: Example, baseline: Baseline) -> None:
        self._inputs = inputs_label(example.args, example.kwargs)
        if example.trains:  # Its weights change with every step, whatever was promised.
            self.record.settings = replace(self.record.settings, freeze=False)
        if baseline.rehearsal.journal.saw_nested:
            return self._give_up("unsupported", _NESTED, op="nested tensors")
        if baseline.obstacle:
            return self._give_up("unsupported", baseline.obstacle)
        baseline.compute_reference()  # First, so that its memory and the programs' are not needed at once.
        self.record.settings.on_phase("capture")
        self.capture = self._export(example, baseline) or DynamoCapture(
            self._forward, self._held(baseline), self.record
        )
        verdict = self._check(baseline)
        if verdict.problem is not None and baseline.rehearsal.torch_drew and self._is_right_as_traced(example):
            verdict = Verdict()
        if verdict.problem is not None and self.capture is not None:
            self._fail(f"The compiled model differs from eager: {verdict.problem}")
        if (capture := self.capture) is None:
            return
        if isinstance(capture, ExportCapture):
            capture.bind()
            self.call = lambda args, kwargs, tensors: capture.build_result(capture.run(tensors))
        else:
            self.call = lambda args, kwargs, tensors: capture(args, kwargs)
        self.call_with_gradients = self.call if example.trains else WithGradients(self._forward, self.call, self.record)

    def check_again(self, example: Example) -> Verdict:
        with as_if_compiling() if self._draws_as_traced else contextlib.nullcontext():
            baseline = baseline_of(self._forward, example)
            baseline.compute_reference()
        return self._check(baseline)

    def _is_right_as_traced(self, example: Example) -> bool:
        """A model may take another way while it is traced, on which the same seed gives other draws."""
        self._draws_as_traced = True
        with contextlib.suppress(Exception):  # That way may not run outside a tracer. The first verdict then stands.
            if self.check_again(example).right and self.capture is not None:
                self.record.add_note(_OTHER_DRAWS)
                return True
        return False

    def _check(self, baseline: Baseline) -> Verdict:
        self.verdict = Verdict()
        if self.capture is None:
            return self.verdict
        self.record.ran = []
        try:
            ours = baseline.run(self.capture)
            self.programs = self.record.ran or self.programs  # A bound program runs unrecorded.
            self.record.settings.on_phase("check")
            self.verdict = baseline.judge(ours)
        except torch.OutOfMemoryError:
            self._give_up("unsupported", SHORT_OF_MEMORY)
        except Exception as error:
            if isinstance(error, NbtuneError) and self.record.settings.strict:
                raise
            self._fail(f"The compiled model raised {summarize(error)}", error)
        finally:
            self.record.ran = None
        if baseline.caveat and self.programs:
            self.record.add_note(baseline.caveat)
        return self.verdict

    def refresh(self) -> bool:
        """False if the model has changed too much, and must be compiled again."""
        if isinstance(self.call_with_gradients, WithGradients):
            self.call_with_gradients = WithGradients(self._forward, self.call, self.record)
        if isinstance(self.capture, ExportCapture) and Reachable(self._forward).outline() != self._outline:
            return False
        return self.capture is None or self.capture.refresh()

    def _fail(self, reason: str, cause: Exception | None = None) -> None:
        if self.record.settings.strict:
            raise KernelError(f"{reason.rstrip('.')}. Leave out strict=True to run it eagerly.") from cause
        self._give_up("failed", reason)

    def _give_up(self, kind: Literal["unsupported", "failed"], reason: str, op: str = "model") -> None:
        self.record.add_fallback(Fallback(kind, op, definition_of(self._forward), reason))
        self.verdict = Verdict()  # What runs from now on is eager itself.
        self.use_eager()

    def _export(self, example: Example, baseline: Baseline) -> ExportCapture | None:
        if not self.record.settings.freeze:
            return None
        forward, reachable = self._forward, Reachable(self._forward)
        owner = getattr(forward, "__self__", None)  # Its own hooks run around `forward`, not within it.
        if has_global_hooks() or any(has_hooks(module) for module in reachable.modules if module is not owner):
            obstacle = "it has hooks"
        elif any(isinstance(module, torch.nn.RNNBase) for module in reachable.modules):
            obstacle = "it has a recurrent layer"  # Export would unroll what the library does in one call.
        elif baseline.has_python_effects:
            obstacle = "it changes Python state, prints or uses Python's random numbers"
        elif baseline.returns_old_objects:
            obstacle = "it returns an object that outlives the call"
        else:
            arguments, self._outline = (example.args, example.kwargs), reachable.outline()
            try:
                builder(baseline.result_structure)  # Cheaper than finding out by exporting.
                with baseline.rehearsal.run():
                    return ExportCapture(
                        forward, reachable.roots, lambda: Reachable(forward).tensors, arguments, self.record
                    )
            except NotRebuildableError as error:
                obstacle = f"it returns {error}"
            except NotExportableError as error:
                obstacle = str(error)
        self.record.add_note(f"Though frozen, the model is checked for changes at every call, because {obstacle}.")
        return None

    def _held(self, baseline: Baseline) -> Callable[[], Collection[int]]:
        """What gives the ids of the model's weights, as they are then."""
        forward, lasting = self._forward, baseline.lasting
        if baseline.changes:  # A tensor that each call replaces is no weight.
            return lambda: {
                id(tensor)
                for tensor in Reachable(forward).tensors
                if id(tensor) in lasting or isinstance(tensor, torch.nn.Parameter)
            }
        return lambda: set(map(id, Reachable(forward).tensors))
