"""A training step as one CUDA graph: both passes, clipping and the update. Its gradients never leave the arena."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compiler.capture.deferred import Deferred, DeferredCalls
from compiler.engine.optimizer import FusedOptimizer, NotFused, Update
from compiler.engine.program import result_of
from compiler.engine.settings import Settings
from compiler.engine.training_program import Epilogue, TrainingProgram
from compiler.runtime.cuda_graph import is_capturing
from compiler.runtime.multi_tensor import MultiTensorUpdate
from compiler.support.errors import summarize
from compiler.support.optimizers_private import (
    ScaleUpdate,
    clamp_each,
    has_accumulator_hooks,
    has_gradient_hooks,
    hooks_made,
    scale_each,
    scaler_is_fresh,
    use_count,
)

_CLIP, _REST = "(clip_norm |clip_value )?", "(zero_grad |schedule )*"
_ORDERS = re.compile(f"backward ({_CLIP}step {_REST}|(unscale_ {_CLIP})?scaled_step {_REST}update {_REST})")

Finish = Callable[[], tuple[list[Any], Tensor | None]]
"""Makes the step, and gives the graph's outputs and the gradients' norm."""


class WholeStep:
    def __init__(self, deferred: DeferredCalls, settings: Settings) -> None:
        self._calls = calls = {each.kind: each for each in deferred.after}
        self._clearing = [each for each in deferred.after if each.kind == "zero_grad"]
        self._clip = calls.get("clip_norm") or calls.get("clip_value")
        self._obstacle = _obstacle(deferred, self._clip)
        self._optimizer, self._use_counts = FusedOptimizer(settings), list[int]()

    def prepare(self, program: TrainingProgram, tensors: Sequence[Tensor]) -> Finish:
        """Changes nothing of the user's. Raises `NotFused` if the step is to go through autograd."""
        if self._obstacle is not None or is_capturing():
            raise NotFused(self._obstacle or "")
        *scaler, optimizer = (self._calls.get("step") or self._calls["scaled_step"]).owners
        trained = {id(tensors[place]): place for place in program.joint.gradients}
        self._require_untouched(program, tensors, optimizer, list(trained.values()))
        if scaler and not scaler_is_fresh(scaler[0]):
            raise NotFused("the GradScaler has been used since its last update()")
        types = program.gradient_types()
        update = self._optimizer.prepare(optimizer, {key: types[place] for key, place in trained.items()})
        places = [trained[id(each)] for each in update.parameters]
        if self._clip and sorted(each for each in self._clip.places if each in types) != sorted(places):
            raise NotFused("it clips other parameters than the optimiser's")
        if scaler and any(each.dtype == torch.float16 for each in update.parameters):
            raise NotFused  # Torch raises an error for these.
        epilogue = self._epilogue(update.kernels, places, scaler)
        try:
            program.record_step(tensors, epilogue)
        except RuntimeError as error:  # Such as a lack of memory. The passes' own graphs still serve.
            self._obstacle = f"recording it failed: {summarize(error)}"
            raise NotFused(self._obstacle) from None
        return lambda: self._finish(program, tensors, epilogue, update, optimizer, places)

    def _require_untouched(
        self, program: TrainingProgram, tensors: Sequence[Tensor], optimizer: Any, places: Sequence[int]
    ) -> None:
        leaves = [tensors[place] for place in places]
        if len(leaves) < len(program.joint.gradients) or program.joint.updated:
            raise NotFused("it writes to a tensor that needs a gradient, or is given one twice")
        if not all(each.is_leaf for each in leaves):
            raise NotFused("an input has a history of its own")
        others = [each for group in optimizer.param_groups for each in group["params"]]
        clipped = [tensors[place] for place in self._clip.places] if self._clip else []
        if any(each.grad is not None for each in (*leaves, *others, *clipped)):
            raise NotFused("it adds to earlier gradients")
        # A hook on a leaf's node comes with a new handle or, from C++, with a new holder of the node and of the leaf.
        counts = [hooks_made(), *map(use_count, leaves)]
        if has_gradient_hooks(leaves) or (counts != self._use_counts and any(map(has_accumulator_hooks, leaves))):
            raise NotFused("a parameter has a hook")
        self._use_counts = counts

    def _epilogue(self, kernels: MultiTensorUpdate, places: Sequence[int], scalers: Sequence[Any]) -> Epilogue:
        clip, controls = self._clip, kernels.controls
        update_scale = ScaleUpdate.of(scalers[0]) if scalers else None

        def launch() -> list[Tensor]:
            if update_scale:
                controls["unscale"].copy_(update_scale.tensors[0].double().reciprocal())
            norm, found_inf = kernels.measure() if update_scale or (clip and clip.kind == "clip_norm") else (None, None)
            if clip and clip.kind == "clip_value":
                controls["clip_bound"].fill_(clip.options[0])
            elif clip and norm is not None:
                controls["clip_factor"].copy_((clip.options[0] / (norm + 1e-6)).clamp(max=1))
            if found_inf is not None and update_scale:
                controls["found_inf"].copy_(found_inf)
                update_scale(controls["found_inf"])
            kernels.apply()
            return [] if norm is None else [norm]

        return Epilogue((kernels, tuple(places), update_scale), places, kernels.bind, launch)

    def _finish(
        self,
        program: TrainingProgram,
        tensors: Sequence[Tensor],
        epilogue: Epilogue,
        update: Update,
        optimizer: Any,
        places: Sequence[int],
    ) -> tuple[list[Any], Tensor | None]:
        cleared = {id(each): each for call in self._clearing for each in _parameters_of(*call.owners)}
        kept = [place for place in program.joint.gradients if id(tensors[place]) not in cleared]
        outputs, gradients, norms = program.step(tensors, epilogue, kept)
        is_scaled, controls = "scaled_step" in self._calls, update.kernels.controls
        with torch.no_grad():
            update.account(optimizer, may_have_skipped=is_scaled)
            if changed := [gradients[place] for place in places if place in gradients]:
                _scale_and_clip(changed, controls, is_scaled, self._clip)
        for each in cleared.values():
            each.grad = None
        for place, gradient in gradients.items():
            tensors[place].grad = gradient
        results = [result_of(each, tensors, outputs) for each in program.results_for(tensors)]
        if not (self._clip and self._clip.kind == "clip_norm"):
            return results, None
        dtypes = {each.dtype for each in update.parameters}
        return results, norms[0].to(dtypes.pop() if len(dtypes) == 1 else torch.float32)


def _obstacle(deferred: DeferredCalls, clip: Deferred | None) -> str | None:
    """Why the step cannot be one CUDA graph, or None. It is empty, and not reported, if the step has no update."""
    kinds = [each.kind for each in deferred.after]
    if "step" not in kinds and "scaled_step" not in kinds:
        return ""
    scalers = {each.references[0] for each in deferred.after if each.kind in ("unscale_", "scaled_step", "update")}
    optimizers = {each.references[-1] for each in deferred.after if each.kind in ("unscale_", "scaled_step")}
    if not _ORDERS.fullmatch("".join(f"{kind} " for kind in kinds)) or len(scalers) > 1 or len(optimizers) > 1:
        return "it has several optimisers, or its calls are in an unusual order"
    if any(each.kind == "zero_grad" and each.options == (False,) for each in (*deferred.before, *deferred.after)):
        return "zero_grad(set_to_none=False) keeps the gradients"
    return "it clips by another norm than 2" if clip and clip.kind == "clip_norm" and clip.options[1] != 2 else None


def _parameters_of(owner: Any) -> list[Tensor]:
    if isinstance(owner, nn.Module):
        return list(owner.parameters())
    return [each for group in owner.param_groups for each in group["params"]]


def _scale_and_clip(
    gradients: list[Tensor], controls: dict[str, Tensor], is_scaled: bool, clip: Deferred | None
) -> None:
    """Those that outlast the step are left as torch's own calls would leave them."""
    if is_scaled:
        scale_each(gradients, controls["unscale"])
    if clip and clip.kind == "clip_norm":
        scale_each(gradients, controls["clip_factor"])
    elif clip:
        clamp_each(gradients, clip.options[0])
