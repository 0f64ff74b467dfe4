"""What it means for an answer to be right.

For each output, our distance from a reference in higher precision is at most twice eager's own
plus twice the dtype's epsilon. float64 has no wider type to measure eager's own error by, so that is taken to be
what a change in the order of sums can cause. Non-finite values are in the same places, and integers match.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

_CHUNK = 1 << 22  # Comparing piece by piece keeps the float64 copies small.
_FLOAT64_ERROR = 16 * torch.finfo(torch.float64).eps
FEW_VALUES = 32  # In fewer, eager's error may be small by luck.
_MOST_SENSITIVITY = 2**-6  # Of a gradient's norm. More is never allowed, whatever is measured.
_NOISE = 1e-4  # A gradient below this share of all is only noise.
_NEAR_TIES = 0.01  # The share of integers that rounding may tip, where a sample is too small to show it.


@dataclass(frozen=True)
class Verdict:
    """The errors of the worst output, relative to the reference's norm."""

    error: float = 0.0
    eager_error: float = 0.0
    problem: str | None = None

    @property
    def right(self) -> bool:
        return self.problem is None


def reference_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """float32 for a computation that involves 16-bit floats, and float64 for any other."""
    narrow = any(dtype.is_floating_point and dtype.itemsize == 2 for dtype in dtypes)
    return torch.float32 if narrow else torch.float64


def are_constant(arguments: Sequence[torch.Tensor]) -> bool:
    """Whether a check on these would prove little, as on zeros. A constant mask beside varied data is no matter."""
    floats = [each for each in arguments if each.is_floating_point() and each.numel() > 1 and each.itemsize > 1]
    integers = [each for each in arguments if not (each.is_floating_point() or each.is_complex()) and each.numel() > 1]
    deciding = [max(floats, key=torch.numel)] if floats else []
    varied = [[bool(each.detach().amax() > each.detach().amin()) for each in group] for group in (deciding, integers)]
    if floats and integers and deciding[0].numel() <= max(map(torch.numel, integers)):
        return not any(varied[0] + varied[1])
    return bool(floats or integers) and not any(varied[0] or varied[1])


def judge(ours: Sequence[torch.Tensor], eager: Sequence[torch.Tensor], reference: Sequence[torch.Tensor]) -> Verdict:
    if len(ours) != len(eager):
        return Verdict(math.inf, 0.0, f"there are {len(ours)} outputs where eager has {len(eager)}")
    verdicts = [_judge_output(*tensors) for tensors in zip(ours, eager, reference, strict=True)]
    return max(verdicts, key=lambda verdict: (not verdict.right, verdict.error), default=Verdict())


def judge_gradients(
    ours: Sequence[torch.Tensor],
    eager: Sequence[torch.Tensor],
    reference: Sequence[torch.Tensor],
    precision: torch.dtype,
    sensitivity: Callable[[int], float],
) -> Verdict:
    """Each must be right on its own. The errors are those of all the gradients as one vector.

    Some are only noise, as a bias's before a norm, and eager's error in a few numbers may be small by luck. So each
    gets a rounding's room at `precision`, the graph's lowest. One activation that rounding tips over a ReLU's kink
    changes a gradient by a step, so one that misses also gets its `sensitivity`: how far rounding can move it in eager.
    """
    epsilon = torch.finfo(precision).eps
    rounding = epsilon * (16 if precision.itemsize >= 4 else 0.5)
    verdicts = [_judge_output(*tensors) for tensors in zip(ours, eager, reference, strict=True)]
    norms = [float(torch.linalg.vector_norm(exact.nan_to_num(0, 0, 0))) for exact in reference]
    total = math.hypot(*norms) or 1.0
    distances = [verdict.error * (norm or 1.0) for verdict, norm in zip(verdicts, norms, strict=True)]
    theirs = [verdict.eager_error * (norm or 1.0) for verdict, norm in zip(verdicts, norms, strict=True)]
    eager_error = math.hypot(*theirs) / total
    for place, (got, verdict, norm) in enumerate(zip(ours, verdicts, norms, strict=True)):
        usual = max(theirs[place], eager_error * norm) if got.numel() < FEW_VALUES else theirs[place]
        excess = 0.0 if verdict.right else distances[place] - 4 * usual
        if excess > rounding * max(norm, _NOISE * total):
            most = _MOST_SENSITIVITY * max(norm, max(_NOISE, epsilon) * total)
            if excess > most or excess > 2 * sensitivity(place):
                return verdict
    return Verdict(math.hypot(*distances) / total, eager_error)


def _judge_output(ours: torch.Tensor, eager: torch.Tensor, reference: torch.Tensor) -> Verdict:
    if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        got, wanted = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (ours, eager))
        return Verdict(math.inf, 0.0, f"an output is {got} where eager's is {wanted}")
    if reference.shape != eager.shape:  # A size that depends on values can change with the precision.
        reference = eager
    if ours.is_complex():
        ours, eager, reference = (torch.view_as_real(t.resolve_conj()) for t in (ours, eager, reference))
    return (_judge_floats if ours.is_floating_point() else _judge_integers)(ours, eager, reference)


def _judge_floats(ours: torch.Tensor, eager: torch.Tensor, reference: torch.Tensor) -> Verdict:
    totals = torch.zeros(4, dtype=torch.float64, device=ours.device)
    for got, theirs, exact in _chunks(ours, eager, reference):
        finite = got.isfinite() & theirs.isfinite() & exact.isfinite()
        # Where only eager overflows, the reference's finite value is right too.
        misplaced = (_kind(got) != _kind(theirs)) & (_kind(got) != _kind(exact))
        squares = [part.where(finite, 0).square().sum() for part in (got - exact, theirs - exact, exact)]
        totals += torch.stack([*squares, misplaced.sum()])
    distance, eager_distance, norm, misplaced_count = totals.tolist()
    error, eager_error = (math.sqrt(squared / (norm or 1.0)) for squared in (distance, eager_distance))
    if misplaced_count:
        return Verdict(math.inf, eager_error, f"{misplaced_count:.0f} values differ from eager's in NaN or infinity")
    own = max(eager_error, _FLOAT64_ERROR if ours.dtype == torch.float64 else 0.0)
    if error > 2 * own + 2 * torch.finfo(ours.dtype).eps:
        return Verdict(error, eager_error, f"its error is {error:.2e} where eager's is {eager_error:.2e}")
    return Verdict(error, eager_error)


def _judge_integers(ours: torch.Tensor, eager: torch.Tensor, reference: torch.Tensor) -> Verdict:
    count = max(ours.numel(), 1)
    wrong, tipped = int(((ours != eager) & (ours != reference)).sum()), int((eager != reference).sum())
    # Eager's own disagreement with the reference shows how many near-ties there are.
    if wrong > (max(2 * tipped, _NEAR_TIES * count) if tipped else 0):
        return Verdict(wrong / count, tipped / count, f"{wrong} of {count} integers differ from eager's")
    return Verdict(wrong / count, tipped / count)


def _chunks(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    first = tensors[0]
    if first.numel() <= _CHUNK:
        yield [tensor.detach().double() for tensor in tensors]
        return
    longest = max(range(first.dim()), key=first.size)
    for halves in zip(*(tensor.chunk(2, longest) for tensor in tensors), strict=True):
        yield from _chunks(*halves)


def _kind(values: torch.Tensor) -> torch.Tensor:
    """0 for a finite value, and one code each for NaN and the two infinities."""
    return values.where(~values.isfinite(), 0).nan_to_num(nan=1, posinf=2, neginf=3)
