"""What a call costs before any kernel runs, which no kernel can win back."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

from torch import Tensor

from benchmarks.subject import Subject
from compiler.engine.program import Program


def guard_ms(subject: Subject, fast: Callable[..., Any]) -> float:
    """The time of a call that makes all its checks, and whose programs then hand back their first results."""
    run, results = Program._run, dict[Program, list[Any]]()

    def run_once(program: Program, tensors: Sequence[Tensor]) -> list[Any]:
        if program not in results:
            results[program] = run(program, tensors)
        return results[program]

    with mock.patch.object(Program, "_run", run_once):
        return subject.time(guard=fast)["guard_ms"]
