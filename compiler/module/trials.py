"""Calls on the example that can be repeated, for timing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from compiler.module.example import Example
from compiler.module.rehearsal import Rehearsal
from compiler.module.training import Step

Trials = tuple[Callable[[], Any], Callable[[], Any]]


@contextlib.contextmanager
def repeatable(
    model: Any, eager: Callable[..., Any], compiled: Callable[..., Any], example: Example
) -> Iterator[Trials]:
    """In training, each includes its backward pass. Afterwards the model is as it was."""
    args, kwargs = example.args, example.kwargs
    rehearsal = Rehearsal(model, args, kwargs)
    if example.trains:
        step = Step(rehearsal.reachable.tensors)
        eager, compiled = step.of(eager), step.of(compiled)
    with rehearsal.run(), rehearsal.journal:
        eager(*args, **kwargs)
    changes, journal = rehearsal.changes, rehearsal.journal

    def trial(function: Callable[..., Any]) -> Callable[[], Any]:
        def call_and_rewind() -> Any:  # Or a cache would grow, and a position run past its end.
            result = function(*args, **kwargs)
            changes.undo()
            journal.undo(integers_only=True)
            return result

        return call_and_rewind if changes or journal.wrote else lambda: function(*args, **kwargs)

    with rehearsal.run(silent=False):
        yield trial(eager), trial(compiled)
