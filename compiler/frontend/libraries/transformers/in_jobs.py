"""Hands a job the `generate()` calls that it makes on models as they are."""

from __future__ import annotations

import functools
from typing import Any

import torch
from transformers.generation.utils import GenerationMixin

from compiler.frontend.jobs.calls_private import watching_run

GENERATE_WITH = "_nbtune_generate_with"
"""A compiled model's method. It takes the class's own `generate`, and that one's arguments."""


@functools.cache
def see_generate_calls() -> None:
    """Only a thread that runs a job is affected. A model's own `generate`, such as Whisper's, ends up here too."""
    original = GenerationMixin.generate

    @functools.wraps(original)
    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (
            not torch.compiler.is_dynamo_compiling()
            and (run := watching_run())
            and not hasattr(type(self), GENERATE_WITH)
        ):
            fast = run.job.controller_for(self).compiled
            if hasattr(type(fast), GENERATE_WITH):
                return getattr(fast, GENERATE_WITH)(original, *args, **kwargs)
        return original(self, *args, **kwargs)

    GenerationMixin.generate = generate
