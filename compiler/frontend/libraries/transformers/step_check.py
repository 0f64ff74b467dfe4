"""Compares a compiled step with the model on its own cache. The graph's own check has only shown it right on ours."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Callable
from typing import Any

import torch

from compiler.frontend.decoding.replayed import Bound, Refused
from compiler.frontend.ledger import own_calls
from compiler.frontend.libraries.transformers.step import Step
from compiler.frontend.libraries.transformers.step_call import CACHE, StepCall
from compiler.support.draws import Drawing, private_draws
from compiler.support.quiet import silently
from compiler.support.units import figure
from compiler.verify.accuracy import judge

_LOUD = 1000.0
_TIMINGS = 3
_NOISE, _CALL_MS = 1.1, 10.0  # Within these it is level with eager. Without a CUDA graph, each op costs some Python.


@private_draws()
def check_step(step: Step, bound: Bound, call: StepCall, is_strict: bool) -> Any:
    """The class of the model's output. Raises `Refused`. The step is to be cleared and loaded again afterwards.

    It is one graph that changes nothing but its cache, so the model's Python can be repeated on a copy of its own.
    """
    if bound.runner.program.executable.draws:
        raise Refused("It draws random numbers, as dropout does in train mode.")
    if not set(map(id, bound.written)) <= set(map(id, step.own.parameters())):
        raise Refused("It writes to other tensors than its cache.")
    step.load(call, 0)
    cursor, verdict = call.cursor(0), bound.runner.verdict
    (output, eager_ms), (logits, ms) = _eagerly(step, bound, call), _timed(lambda: bound(cursor), call)
    if extra := [name for name in output if name not in ("logits", CACHE) and not name.startswith("encoder_")]:
        raise Refused(f"It returns `{extra[0]}`.")
    difference = judge([logits[: call.batch]], [output.logits[:, -1]], [output.logits[:, -1]])
    # Each may be as far from the exact answer as the graph's own check found.
    if not (difference.right or difference.error <= 4 * (verdict.error + verdict.eager_error)):
        raise Refused("With a cache of a fixed size, the model gives other logits.")
    if not is_strict and _is_loss(ms, eager_ms):
        ms = min(_timed(lambda: bound(cursor), call)[1] for _ in range(_TIMINGS))
        if _is_loss(ms, eager_ms := min(_eagerly(step, bound, call)[1] for _ in range(_TIMINGS))):
            raise Refused(f"Ours was slower: {figure(ms)} ms against {figure(eager_ms)} ms.")
    if not _hides_old_tokens(step, lambda: bound(cursor)):
        raise Refused("It leaves its sliding window to the cache, and not to the mask.")
    return type(output)


def _eagerly(step: Step, bound: Bound, call: StepCall) -> tuple[Any, float]:
    kwargs = call.kwargs | {CACHE: copy.deepcopy(call.kwargs[CACHE])}
    with own_calls(), silently(), Drawing() if bound.runner.program.draws else contextlib.nullcontext():
        return _timed(lambda: step.call(**kwargs), call)


def _timed(run: Callable[[], Any], call: StepCall) -> tuple[Any, float]:
    call.tokens.cpu()  # Waits for the stream.
    began, result = time.perf_counter(), run()
    call.tokens.cpu()
    return result, 1e3 * (time.perf_counter() - began)


def _is_loss(ms: float, eager_ms: float) -> bool:
    return ms > max(_NOISE * eager_ms, eager_ms + _CALL_MS)


def _hides_old_tokens(step: Step, run: Callable[[], torch.Tensor]) -> bool:
    """Whether the mask drops what a sliding cache would, which a short prompt does not show."""
    capacity, layers = step.sizes.capacity, zip(step.own, step.windows, strict=True)
    old = [stores[-1][-1, :, :, : capacity - window] for stores, window in layers if window and window < capacity]
    if not old:
        return True
    step.length.fill_(capacity - 1)
    before = run()
    for values in old:
        values.fill_(_LOUD)
    return judge([run()], [before], [before]).right
