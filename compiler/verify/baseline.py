"""What torch's own kernels make of a captured graph: the standard that its compiled form is held to."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from compiler.ir.device import main_device
from compiler.runtime.cuda_graph import LARGE_BLOCK_BYTES
from compiler.runtime.lanes import make_room_for_check
from compiler.support.autocast import NO_AUTOCAST, autocasting
from compiler.support.draws import Drawing, private_draws
from compiler.support.errors import summarize
from compiler.support.memory import allocated_bytes, recover_memory, release_cached_memory
from compiler.support.tensors import copy_of
from compiler.verify.accuracy import FEW_VALUES, Verdict, judge, judge_gradients, reference_dtype
from compiler.verify.offloading import offloading
from compiler.verify.reference import Upcasting

Run = Callable[[Sequence[Tensor]], Sequence[Any]]

_MAX_WRITTEN_BYTES = 128 << 20  # Larger caches are left to each program's own check, to spare three copies.


@dataclass(frozen=True)
class Trial:
    """Inputs for a run of a graph that touches none of the user's tensors, gradients or hooks."""

    tensors: Sequence[Tensor]
    written: Collection[int]
    differentiated: Collection[int]
    """The inputs that need gradients. None do in inference."""

    def inputs(self) -> tuple[list[Tensor], list[Tensor]]:
        """With copies of what the graph writes to. Then the leaves among them, or behind them."""
        inputs = [copy_of(each) if place in self.written else each.detach() for place, each in enumerate(self.tensors)]
        leaves = [inputs[place].requires_grad_() for place in self.differentiated]
        with torch.enable_grad():
            for place in set(self.differentiated).intersection(self.written):
                inputs[place] = inputs[place].clone()
        return inputs, leaves

    def nudged(self, share: float, seed: int) -> Trial:
        """With each float changed by up to that share of itself. The opposite `share` makes the opposite changes."""

        def nudge(place: int, tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point() or tensor.itemsize == 1:
                return tensor
            generator = torch.Generator(tensor.device).manual_seed(seed * len(self.tensors) + place)
            return torch.empty_like(tensor).uniform_(-1, 1, generator=generator).mul_(share).add_(1).mul_(tensor)

        with torch.no_grad():
            return dataclasses.replace(self, tensors=list(itertools.starmap(nudge, enumerate(self.tensors))))


class BackwardPass:
    """From a made-up gradient for each output."""

    def __init__(self) -> None:
        self._seeds: dict[int, Tensor] = {}

    def __call__(self, outputs: Sequence[Any], leaves: Sequence[Tensor]) -> Sequence[Tensor | None]:
        ends = {place: end for place, end in enumerate(outputs) if isinstance(end, Tensor) and end.requires_grad}
        if not ends or not leaves:
            return [None] * len(leaves)
        for place in ends.keys() - self._seeds.keys():
            self._seeds[place] = fill_with_noise(_like_a_tangent(ends[place]), place)
        with torch.enable_grad():  # Given tensors, `autograd.grad` would leave the reference's function mode.
            last, first = ([get_gradient_edge(each) for each in tensors] for tensors in (ends.values(), leaves))
        # In this thread, whose draws are private.
        with autocasting(NO_AUTOCAST), torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(last, first, [self._seeds[place] for place in ends], allow_unused=True)


class Baseline:
    """Making one raises whatever the graph raises. The answers are outputs, written inputs and then gradients."""

    def __init__(self, graph: Callable[..., Sequence[Any]], trial: Trial, dtypes: Collection[torch.dtype]) -> None:
        """`dtypes` are all that the graph computes in."""
        self._eagerly: Run = lambda tensors: graph(*tensors)
        self._trial, self._dtypes, self._backward = trial, dtypes, BackwardPass()
        floats = [dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
        self._precision = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
        self._reached: list[bool] | None = None
        self._saved_bytes = 0
        """What eager's forward pass leaves on the GPU for its backward pass."""
        with Drawing() as drawing:
            self._eager = self.run(self._eagerly)
        self.draws = drawing.count > 0
        self._reference: list[Tensor] | None = None
        self.caveat: str | None = None
        """Why the check is looser than usual."""

    def compute_reference(self) -> None:
        dtype = reference_dtype(list(self._dtypes))
        device = main_device(self._eager)
        release_cached_memory(device)  # Tensors of other sizes would be reserved on top of the cached blocks.
        try:
            with Drawing(), Upcasting(dtype) as upcasting:
                self._reference = self.run(self._eagerly, upcasting)
        except Exception as error:
            problem = "there was too little memory" if isinstance(error, torch.OutOfMemoryError) else summarize(error)
            self.caveat = (
                f"The whole model was compared with eager alone, and loosely: it did not run in {dtype} ({problem})."
            )
        (recover_memory if self._reference is None else release_cached_memory)(device)
        if self._saved_bytes >= LARGE_BLOCK_BYTES and self._trial.differentiated:
            _repack([self._eager, self._reference or []], device)

    def run(self, function: Run, upcasting: Upcasting | None = None, trial: Trial | None = None) -> list[Tensor]:
        if upcasting:
            upcasting.is_suspended = True
        inputs, leaves = (trial or self._trial).inputs()
        if upcasting:
            upcasting.is_suspended = False
        with private_draws(), torch.set_grad_enabled(bool(leaves)):
            before = allocated_bytes(device := main_device(inputs))
            try:
                with offloading(self._saved_bytes if upcasting and leaves else 0, inputs):
                    outputs = [each for each in function(inputs) if isinstance(each, Tensor)]
            finally:
                torch.clear_autocast_cache()
            if self._reached is None:
                self._saved_bytes = allocated_bytes(device) - before
            written = [inputs[place] for place in self._trial.written]
            is_small = sum(tensor.nbytes for tensor in written) <= _MAX_WRITTEN_BYTES
            answers = [tensor.detach() for tensor in outputs + written * is_small]
            if upcasting:
                upcasting.in_backward = True
            gradients = self._backward(outputs, leaves)
        reached = [gradient is not None for gradient in gradients]
        if self._reached not in (None, reached):
            raise RuntimeError("other tensors have gradients than in eager")
        self._reached = reached
        return answers + [gradient.detach().to_dense() for gradient in gradients if gradient is not None]

    def judge(self, ours: list[Tensor], max_error: float = 0.0) -> Verdict:
        """`max_error` is what narrow layers may cost."""
        if max_error and (verdict := self.judge(ours)).error <= max_error:
            return dataclasses.replace(verdict, problem=None)
        if self._reference is not None:
            return self._judge(ours, self._reference)
        # Eager's own error is unknown, so only a gross difference tells anything.
        verdict = self._judge(ours, self._eager)
        floats = {dtype for dtype in self._dtypes if dtype.is_floating_point} | {torch.float16}
        is_close = verdict.error <= math.sqrt(max(torch.finfo(dtype).eps for dtype in floats))
        return dataclasses.replace(verdict, problem=None) if is_close else verdict

    def _judge(self, ours: list[Tensor], reference: list[Tensor]) -> Verdict:
        if not self._trial.differentiated or len(ours) != len(self._eager):
            return judge(ours, self._eager, reference)
        count, verdicts = len(ours) - sum(self._reached or ()), []

        def with_room(start: int, stop: int) -> Verdict:
            answers = ours[start:stop], self._eager[start:stop], reference[start:stop]
            return judge_gradients(*answers, self._precision, lambda place: self._sensitivities[start + place])

        for place, got in enumerate(ours[:count]):
            is_loss = got.is_floating_point() and got.numel() < FEW_VALUES  # It gets a small gradient's room.
            verdicts.append(
                with_room(place, place + 1) if is_loss else judge([got], [self._eager[place]], [reference[place]])
            )
        gradients = with_room(count, len(ours))
        problem = gradients.problem and f"in a gradient, {gradients.problem}"
        verdicts.append(dataclasses.replace(gradients, problem=problem))
        # A running mean that should be zero is all rounding, in eager too. Its error would say nothing of the model.
        return max(verdicts, key=lambda verdict: (not verdict.right, verdict.eager_error < 1, verdict.error))

    @functools.cached_property
    def _sensitivities(self) -> list[float]:
        """How far each answer moves in eager when the inputs change by a few roundings, which tips the same kinks."""
        share = torch.finfo(self._precision).eps * (64 if self._precision.itemsize >= 4 else 2)
        moves = []
        make_room_for_check()
        try:
            for sign, seed in itertools.product((1, -1), range(2)):
                trial = self._trial.nudged(sign * share, seed)
                with Drawing():
                    answers = self.run(self._eagerly, trial=trial)
                moves.append(list(map(_distance, answers, self._eager)))
        except RuntimeError:  # Memory is short, or the graph asserts something of its inputs.
            return [math.inf] * len(self._eager)
        return list(map(max, *moves))


def _repack(lists: Sequence[list[Tensor]], device: torch.device) -> None:
    """Gradients are made in the gaps between activations, and so keep all those blocks reserved."""
    homes = [[each.device for each in tensors] for tensors in lists]
    for tensors in lists:
        tensors[:] = [each.cpu() for each in tensors]
    release_cached_memory(device)
    for tensors, own in zip(lists, homes, strict=True):
        tensors[:] = map(Tensor.to, tensors, own)


def _like_a_tangent(output: Tensor) -> Tensor:
    """Laid out as a plan takes it. cuDNN's attention goes on using the strides of the first gradient that it saw."""
    is_channels_last = output.dim() > 3 and output.stride(1) == 1
    return torch.empty_like(
        output, memory_format=torch.preserve_format if is_channels_last else torch.contiguous_format
    )


def _distance(one: Tensor, other: Tensor) -> float:
    is_measured = one.is_floating_point() or one.is_complex()
    return float(torch.linalg.vector_norm((one - other).abs().nan_to_num(0, 0, 0).double())) if is_measured else 0.0


def fill_with_noise(tensor: Tensor, seed: int = 0) -> Tensor:
    """A made-up gradient, which leaves torch's generators alone."""
    generator = torch.Generator(tensor.device).manual_seed(seed)
    return tensor.copy_(torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device=tensor.device))
