"""Calls on the example that can be repeated, for timing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from compiler.capture.lock import compile_lock
from compiler.module.example import Example
from compiler.module.rehearsal import Rehearsal, rewinder, rewound
from compiler.module.training import Step

TimedCalls = tuple[Callable[[], Any], Callable[[], Any]]
"""The eager one and the compiled one."""


@contextlib.contextmanager
def repeatable(
    model: Any, eager: Callable[..., Any], compiled: Callable[..., Any], example: Example
) -> Iterator[TimedCalls]:
    """In training, each includes its backward pass. Afterwards the model is as it was."""
    args, kwargs = example.args, example.kwargs
    rehearsal = Rehearsal(model, args, kwargs)
    if example.trains:
        step = Step(rehearsal.reachable.tensors)
        eager, compiled = step.of(eager), step.of(compiled)
    with compile_lock, rehearsal.run(), rehearsal.journal:
        eager(*args, **kwargs)
    rewind = rewinder(rehearsal.changes, rehearsal.journal)
    with rehearsal.run(silent=False):
        yield rewound(lambda: eager(*args, **kwargs), rewind), rewound(lambda: compiled(*args, **kwargs), rewind)
