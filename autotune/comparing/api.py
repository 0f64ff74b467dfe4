"""`nbtune.compare`: times one model on several backends."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from autotune.api import example_of
from autotune.comparing.backends import resolve
from autotune.comparing.contender import Backend
from autotune.comparing.measuring import measure
from autotune.comparing.results import EAGER, Row, Standings
from autotune.comparing.subject import Subject
from autotune.config import ConfigStore
from autotune.measure import memory
from autotune.report import progress
from autotune.search.budget import Limits
from compiler.ir.device import describe
from compiler.support.errors import UsageError
from compiler.support.memory import recover_memory

_TRAINING = "The model is in train mode, and only its forward pass was timed. For inference, call .eval()."


def compare(
    model: Any,
    inputs: Any = None,
    backends: Iterable[str | Callable[..., Any]] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    freeze: bool = False,
    budget: float | str | None = None,
    repeat: bool = False,
) -> Standings:
    """Time a model's inference on several backends, and check each one's answer. An interrupt keeps the rows so far.

    Args:
        model: A module or a function. It is left as it was.
        inputs: A tensor, a tuple of arguments or a dict of keywords.
        backends: Any of "inductor", "inductor:reduce-overhead", "inductor:max-autotune", "onnxruntime", "tensorrt"
            and "nbtune" (all of these if left out), or any `backend` of `torch.compile`. Eager is always included.
        kwargs: Keywords that go with the inputs.
        config: The tuned-config file for nbtune's row.
        freeze: Freeze the model in nbtune's row.
        budget: Tune nbtune's row for this long, as `autotune` does. Left out, there is no search.
        repeat: Go ahead even if the call has effects that cannot be kept to a copy, and so would be repeated.
    """
    example = example_of(inputs, kwargs)
    if example is None:
        raise UsageError("There are no inputs to time the model on. Pass them: nbtune.compare(model, x).")
    chosen = resolve(backends, {"config": config, "freeze": freeze, "budget": budget})
    # A typo must not wait for the rows before nbtune's.
    if budget is not None:
        Limits.of(budget, None)
    if config is not None:
        ConfigStore.open(config, must_exist=budget is None)
    with progress.publishing() as publisher:
        publisher.update(phase="eager")
        subject = Subject(model, *example, repeat)
        standings = Standings(subject.name, describe(subject.device).name, notes=_notes(subject))
        try:
            for name, backend in chosen.items():
                title = f"Measuring {name} ({len(standings.rows) + 1} of {len(chosen)})"
                row = _announced(title, publisher, name, backend, subject)
                standings.rows.append(_with_speedup(row, standings[EAGER] if standings.rows else row))
        except KeyboardInterrupt:
            left = list(chosen)[len(standings.rows) :]
            standings.rows += [Row(name, "interrupted", "The comparison was stopped first.") for name in left]
    device = subject.device
    del subject
    recover_memory(device)
    return standings


def _announced(title: str, publisher: progress.Publisher, name: str, backend: Backend, subject: Subject) -> Row:
    publisher.update(phase=title)
    if publisher.listener is None:  # A log has no bar, and a backend may take minutes.
        print(f"{title}...", file=sys.stderr, flush=True)
    with progress.listening(lambda event: publisher.update(phase=f"{title}: {event.title.lower()}")):
        return measure(name, backend, subject)


def _with_speedup(row: Row, eager: Row) -> Row:
    if row.status == "ok" and row.steady_ms and eager.steady_ms:
        return replace(row, speedup=eager.steady_ms / row.steady_ms)
    return row


def _notes(subject: Subject) -> list[str]:
    return [_TRAINING] * subject.is_training + [
        subject.caveat or "Error is relative to a run in higher precision.",
        memory.METHOD,
    ]
