"""What each backend provides: the model ready to be timed, or the reason why not."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from autotune.comparing.results import Status
from autotune.comparing.subject import Subject
from compiler.support.errors import NbtuneError


@dataclass
class Contender:
    """The model on one backend, after its first call."""

    model: Callable[..., Any]
    notes: list[str] = field(default_factory=list)
    has_own_allocator: bool = False
    kept_bytes: int | None = None
    """What its CUDA graphs keep between calls. Left out, their pools are measured."""


Backend = Callable[[Subject], AbstractContextManager[Contender]]
"""Compiles and makes the first call on entry, and lets go of all that it holds on exit."""


class NoResultError(NbtuneError):
    """A backend cannot be timed."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status
