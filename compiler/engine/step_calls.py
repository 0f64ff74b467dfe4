"""Makes the calls that a training step's trace has deferred: as a `WholeStep` if it can, and else one by one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from compiler.capture.deferred import Deferred, DeferredCalls
from compiler.engine.optimizer import FusedOptimizer, NotFused
from compiler.engine.program import Program
from compiler.engine.settings import Settings
from compiler.engine.training_program import TrainingProgram
from compiler.engine.whole_step import WholeStep
from compiler.runtime.cuda_graph import is_capturing
from compiler.support.torch_private import apply_of

_APART = "The step's passes and its update run one after the other, and not as one CUDA graph, because {}."
_TORCHS_OWN = "The optimiser runs on torch's kernels, because {}."
_SPENT = "Trying to backward through the graph a second time. The compiled step has called backward() already."


class StepCalls:
    def __init__(self, deferred: DeferredCalls, settings: Settings, add_note: Callable[[str], None]) -> None:
        self._deferred, self._add_note = deferred, add_note
        self._whole = WholeStep(deferred, settings)
        self._optimizers = defaultdict[int, FusedOptimizer](lambda: FusedOptimizer(settings))

    def start(
        self,
        run: Callable[[Sequence[Tensor]], Sequence[Any]],
        tensors: Sequence[Tensor],
        program: Program | None = None,
    ) -> Callable[[], list[Any]]:
        """Does all that can be done again after an error, and gives a function for the rest. `run` runs the graph."""
        for call in self._deferred.before:
            self._make(call, tensors)
        if self._deferred.has_backward and isinstance(program, TrainingProgram):
            try:
                finish = self._whole.prepare(program, tensors)
                return lambda: self._after_whole_step(*finish())
            except NotFused as reason:
                self._tell(_APART, reason)
        outputs = list(run(tensors))
        return lambda: self._one_by_one(outputs, tensors)

    def _after_whole_step(self, outputs: list[Any], norm: Tensor | None) -> list[Any]:
        for call in self._deferred.after:
            if call.kind == "schedule":
                self._make(call, ())
        return self._results(outputs[:-1], dict.fromkeys(self._deferred.norms.values(), norm))

    def _one_by_one(self, outputs: list[Any], tensors: Sequence[Tensor]) -> list[Any]:
        loss = [outputs.pop()] if self._deferred.has_backward else []
        calls = enumerate(self._deferred.after)
        return self._results(outputs, {place: self._make(call, [*tensors, *loss]) for place, call in calls})

    def _make(self, call: Deferred, tensors: Sequence[Tensor]) -> Any:
        """The loss is the last of `tensors`."""
        match call.kind, call.owners:
            case "backward", _:
                return tensors[-1].backward()
            case "clip_norm" | "clip_value", _:
                clip: Any = clip_grad_norm_ if call.kind == "clip_norm" else clip_grad_value_
                return clip([tensors[place] for place in call.places], *call.options)
            case "step", [optimizer] if not is_capturing():
                try:
                    return self._optimizers[id(optimizer)].step(optimizer)
                except NotFused as reason:
                    self._tell(_TORCHS_OWN, reason)
        owner, *given = call.owners
        return getattr(owner, "step" if call.kind in ("scaled_step", "schedule") else call.kind)(*given, *call.options)

    def _results(self, outputs: list[Any], returned: dict[int, Any]) -> list[Any]:
        with torch.enable_grad():
            for place in self._deferred.spent:
                outputs[place] = _spent(outputs[place], _ANCHOR)
        for place, call in self._deferred.norms.items():
            outputs.insert(place, returned[call])
        return outputs

    def _tell(self, note: str, reason: NotFused) -> None:
        if str(reason):
            self._add_note(note.format(reason))


class _Spent(torch.autograd.Function):
    """As in eager, a loss still requires a gradient after its backward pass, and a second pass is an error."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, anchor: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise RuntimeError(_SPENT)


_spent = apply_of(_Spent)
with torch.inference_mode(False):
    _ANCHOR = torch.zeros((), device="cpu", requires_grad=True)
