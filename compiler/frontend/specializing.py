"""Compiles a call as one graph without making it, and compares that graph with the Python."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from compiler.capture.places import definition_of
from compiler.engine.settings import Fallback, RaceAllowance, Settings
from compiler.frontend.dynamo.capture import Forward, Peek
from compiler.frontend.dynamo.effects import find_effects
from compiler.frontend.dynamo.varying import Varying
from compiler.frontend.example import Example
from compiler.frontend.graph_call import GraphCall, Record
from compiler.frontend.graph_compiler import ReadsGradMode
from compiler.frontend.ledger import Ledger
from compiler.frontend.python_check import NESTED, NotRepeatableError, difference
from compiler.frontend.reachable import Reachable
from compiler.frontend.sized_call import SizedCall
from compiler.frontend.specialization import Specialization
from compiler.frontend.traced_call import TracedCall
from compiler.frontend.uses import Uses
from compiler.ir.device import describe, main_device
from compiler.support.stack import with_stack_room
from compiler.support.structure import tensors_in


@with_stack_room
def specialize(
    forward: Forward,
    example: Example,
    settings: Settings,
    uses: Uses,
    ledger: Ledger,
    for_any_grad_mode: bool,
    varying: Varying,
) -> tuple[Specialization, bool]:
    """The flag tells whether the call is one graph. If not, a first call compiles each. May raise `BadInputs`."""
    settings.on_phase("capture")
    # A training call's weights change with every step, whatever was promised.
    settings = replace(settings, freeze=settings.freeze and not example.trains, allowance=RaceAllowance())
    device = main_device([*tensors_in((example.args, example.kwargs)), *Reachable(forward).tensors])
    if settings.precision:
        settings.precision.require(describe(device))
    for is_literal in (False, True):
        with example.modes():
            record, run, peek = _trace(
                forward,
                example,
                lambda: Record(settings, uses, ledger, promises=varying.is_promised),
                for_any_grad_mode,
                is_literal,
                varying,
            )
            found = Specialization(record, run, example.args, example.kwargs, device)
            if peek is None or peek.graph.runner is None:
                break
            record.first_call = [peek.graph.runner]
            if isinstance(sized := peek.graph, SizedCall):
                found.sized, peek = sized, replace(peek, graph=sized.template, tensors=sized.sized.boxed(peek.tensors))
            if _compare_with_python(found, forward, example, peek):
                break
    return found, peek is not None


def _trace(
    forward: Forward,
    example: Example,
    new_record: Callable[[], Record],
    for_any_grad_mode: bool,
    is_literal: bool,
    varying: Varying,
) -> tuple[Record, TracedCall, Peek[Any] | None]:
    """People compile with gradients enabled, and then call both ways. One trace serves both, if it can."""
    if example.has_gradients and not example.trains:
        run = TracedCall(forward, record := new_record(), example.trains, is_literal, varying)
        run.compiler.needs_any_grad_mode = for_any_grad_mode
        with contextlib.suppress(ReadsGradMode), torch.enable_grad():
            peek = run.capture.peek(forward, example.args, example.kwargs)
            run.compiler.needs_any_grad_mode = False
            if peek or not for_any_grad_mode:
                return record, run, peek
    run = TracedCall(forward, record := new_record(), example.trains, is_literal, varying)
    return record, run, run.capture.peek(forward, example.args, example.kwargs)


def _compare_with_python(found: Specialization, forward: Forward, example: Example, peek: Peek[GraphCall]) -> bool:
    """A graph that differs is given up. False asks for a literal trace instead."""
    runner, trace = found.runners[0], peek.graph.trace
    is_literal = not (trace.asks_if_compiling or trace.uses_numpy)
    if peek.outputs is None or trace.logs:
        return is_literal
    if trace.asks_if_compiling:
        effects = find_effects(forward, example.args, example.kwargs)
        if effects.unknown is not None or effects.changed or effects.prints:
            return False
    found.settings.on_phase("check")
    call = forward, example.args, example.kwargs
    try:
        with torch.set_grad_enabled(peek.graph.has_gradients):
            problem = difference(call, peek, runner.graph, runner.written, runner.verdict.eager_error, runner.trains)
    except NotRepeatableError:
        return is_literal
    if problem and trace.uses_numpy:
        return False
    if problem == NESTED:
        found.record.add_fallback(Fallback("unsupported", "nested tensors", definition_of(forward), NESTED))
    elif problem:
        found.note_failure(forward, f"The compiled model differs from eager: {problem}")
    if problem:
        found.use_eager()
    return True
