"""Runs a job on its example, where that is known to change nothing."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from compiler.frontend.dynamo.effects import find_effects
from compiler.frontend.jobs.methods import ORIGINAL
from compiler.support.errors import UsageError
from compiler.support.quiet import silently
from compiler.support.source_files import is_installed

_DEFERRED = "The job's modules are compiled during its first call, and not on the example, because {}."


def run_if_harmless(fast: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Gives a note if it has not."""
    if not callable(original := getattr(fast, ORIGINAL)):
        raise UsageError(
            f"A {type(original).__name__} cannot be called. Leave the inputs out, and call one of its methods."
        )
    code = getattr(inspect.unwrap(original.__call__), "__code__", None)
    if code is None or is_installed(code.co_filename):  # No tracer gets through a library's pipeline.
        return _DEFERRED.format("what a library's pipeline does may not be safe to repeat")
    with torch.no_grad():
        obstacle = find_effects(original, args, kwargs).obstacle
    if obstacle:
        return _DEFERRED.format(obstacle)
    with silently():
        fast(*args, **kwargs)
    return None
