"""What a call would do besides returning, found without making it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from compiler.capture.places import definition_of, users_line
from compiler.frontend.dynamo import frames_private as dynamo
from compiler.frontend.dynamo.capture import entry_point, trace_only
from compiler.frontend.dynamo.effects_private import EffectRules
from compiler.frontend.dynamo.trace import Trace
from compiler.support.lock import compile_lock


@dataclass(frozen=True)
class Effects:
    unknown: str | None = None
    """The line beyond which the tracer could not follow the call. The other fields then say nothing."""
    changed: list[Any] = field(default_factory=list)
    """The Python objects that it changes."""
    written: list[Tensor] = field(default_factory=list)
    draws: bool = False
    prints: bool = False
    raises: bool = False
    """Whether it ends in an error, having changed no Python object."""
    change_line: str = ""

    @property
    def obstacle(self) -> str | None:
        """Why the call cannot simply be repeated, as a clause."""
        if self.unknown is not None:
            return f"what it does{self.unknown and f' at {self.unknown}'} may not be safe to repeat"
        if self.changed:
            return "it changes Python objects" + (f" at {self.change_line}" if self.change_line else "")
        if self.written:
            return "it writes to its inputs or its state"
        return "it draws random numbers" if self.draws else None


def find_effects(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effects:
    """For these arguments' values: others may take another branch."""
    rules = EffectRules()
    traces: list[Trace] = []

    def on_frame(frame: dynamo.Frame) -> Any:
        traces.append(frame.trace(rules, lambda *tensors: ()))
        return dynamo.SKIP_WITH_CALLEES

    with compile_lock:
        trace_only(dynamo.frame_callback(on_frame, lambda: False), entry_point(), forward, args, kwargs)
    rules.trace.inputs.clear()
    if traces and not rules.trace.breaks:
        return Effects(None, rules.trace.changed, rules.written, rules.draws, rules.prints, False, rules.change_line)
    lines = [line for found in rules.trace.breaks if (line := users_line(found.stack))]
    return Effects(lines[0] if lines else definition_of(forward), raises=rules.raises)
