"""What tracing one Python frame found out. Tracing interprets the code, and does not run it."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from compiler.capture.deferred import DeferredCalls

OWN_BREAK = "nbtune: "
"""Begins the message of a graph break that our rules make, which is in plain words already."""


@dataclass(frozen=True)
class GraphBreak:
    message: str
    stack: Sequence[traceback.FrameSummary]
    is_crash: bool = False
    """The message is that of a fault inside Dynamo, and not about the model."""

    @staticmethod
    def own(what: str, reason: str, stack: Sequence[traceback.FrameSummary]) -> GraphBreak:
        """One that our rules find once Dynamo is done, worded as Dynamo words those that they raise."""
        return GraphBreak(f"{OWN_BREAK}{what}\nExplanation: {reason}", stack)


class Assumptions:
    """Guards that Dynamo lacks: on definitions, environment variables and caches."""

    def __init__(self) -> None:
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._tests: list[tuple[Callable[[], bool], str]] = []
        self.failure: str | None = None
        """What had changed when they last did not hold."""

    def add_attribute(self, owner: Any, name: str) -> None:
        self._owners.append(owner)
        self._names.append(name)
        self._values.append(getattr(owner, name))

    def add_test(self, test: Callable[[], bool], change: str) -> None:
        """`change` says in a sentence what has happened if the test fails."""
        self._tests.append((test, change))

    def hold(self) -> bool:
        try:
            if (values := list(map(getattr, self._owners, self._names))) != self._values:
                self.failure = self._patch_among(values)
                return False
            for test, change in self._tests:
                if not test():
                    self.failure = change
                    return False
        except Exception:  # An attribute is gone, or its new value cannot be compared.
            self.failure = "Something that the model uses was removed or replaced."
            return False
        return True

    def _patch_among(self, values: list[Any]) -> str:
        rows = zip(self._owners, self._names, values, self._values, strict=True)
        owner, name = next((owner, name) for owner, name, new, old in rows if new is not old)
        if type(owner) is FunctionType:
            return f"`{owner.__qualname__}` was patched or reloaded."
        return f"`{getattr(owner, '__name__', type(owner).__name__)}.{name}` was patched or replaced."


@dataclass
class Trace:
    graph: fx.GraphModule | None = None
    inputs: list[Any] = field(default_factory=list)
    """The real value of each placeholder."""
    arguments: set[int] = field(default_factory=set)
    """The inputs that come from a variable `args` or `kwargs` of the frame, or from a NumPy array."""
    varying: dict[int, frozenset[int]] = field(default_factory=dict)
    """By an input's identity, the dimensions that are known to vary."""
    breaks: list[GraphBreak] = field(default_factory=list)
    error: Exception | None = None
    """Why there is no bytecode for the frame."""
    changed: list[Any] = field(default_factory=list)
    """The Python objects that existed before, and that the frame changes."""
    only_fills: bool = False
    """Whether those changes only fill what was empty, as one-time set-up does."""
    conversions: dict[int, tuple[torch.dtype, torch.device]] = field(default_factory=dict)
    """The inputs that it replaces with a converted copy, as `self.mean = self.mean.type_as(x)` does."""
    assumptions: Assumptions = field(default_factory=Assumptions)
    warnings: list[Callable[[], None]] = field(default_factory=list)
    """Each issues a warning of the model's that the new bytecode leaves out."""
    logs: list[Callable[[], None]] = field(default_factory=list)
    """The same for its logging calls."""
    resumes_loop: bool = False
    """Whether it ends at a graph break within a loop, whose rest is another frame."""
    reads_grad_mode: bool = False
    """Whether the Python looks at autograd's state, and so may take another branch without gradients."""
    asks_if_compiling: bool = False
    """Whether the user's own code calls `torch.compiler.is_compiling()`."""
    uses_numpy: bool = False
    """Whether torch stands in for NumPy on some constants."""
    catches: bool = False
    """Whether an `except` clause encloses one of the graph's ops."""
    deferred: DeferredCalls | None = None
    """A training step's calls that the new bytecode leaves to whatever runs the graph."""
    wraps_results: bool = False
    """Whether tensor subclasses are put together from the graph's outputs."""
    is_refused: bool = False
    """Whether the frame is left to Python, though it has bytecode. A break says why."""

    def converted(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """With these the graph converts nothing, and is the same as in every later call."""
        tensors = list(inputs)
        for place, (dtype, device) in self.conversions.items():
            tensors[place] = tensors[place].to(device, dtype)
        return tensors
