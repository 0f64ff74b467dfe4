"""What all our rules are written with: hooks on Dynamo's tracer, graph breaks, and the values behind its variables."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any, NoReturn
from unittest import mock

from torch._dynamo import variables
from torch._dynamo.exc import RestartAnalysis, unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalSource
from torch._dynamo.variables import ConstantVariable, VariableTracker

from compiler.capture.origins import is_users
from compiler.frontend.dynamo.trace import OWN_BREAK

MISS = object()
"""In place of a result that is not known, since None may be one."""

Hook = tuple[Any, str, Callable[..., Any]]
"""An owner, the name of one of its functions, and what is called instead. That is given the original first."""


@contextlib.contextmanager
def hooked(hooks: Iterable[Hook]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, hook in hooks:
            stack.enter_context(mock.patch.object(owner, name, _around(hook, getattr(owner, name))))
        yield


def _around(hook: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: hook(original, *args, **kwargs)


def leave_to_python(what: str, reason: str) -> NoReturn:
    unimplemented(gb_type=OWN_BREAK + what, context="", explanation=reason, hints=[])
    raise AssertionError


def start_over(tx: Any) -> NoReturn:
    """After one-time set-up that was done for real, since what was traced so far saw things as they were before."""
    tx.speculation_log.clear()
    raise RestartAnalysis(restart_reason="one-time set-up")


def is_within_except(tx: Any) -> bool:
    """Whether an `except` clause of the user's encloses the present instruction, in this frame or a caller's."""
    while tx is not None:
        entry = tx.current_instruction.exn_tab_entry
        while entry is not None and is_users(tx.f_code.co_filename):
            start = tx.indexof[entry.target]
            handler = [each.opname for each in tx.instructions[start : start + 12]]
            if handler[:2] == ["PUSH_EXC_INFO", "POP_TOP"] or "CHECK_EXC_MATCH" in handler:
                return True
            entry = entry.target.exn_tab_entry
        tx = getattr(tx, "parent", None)
    return False


def callee(variable: Any) -> Any:
    """The real function behind one of Dynamo's variables, if it has one."""
    found = next((found for name in ("fn", "value") if callable(found := getattr(variable, name, None))), None)
    return found.__func__ if isinstance(found, MethodType) else found


def method_name(variable: Any) -> str | None:
    """That of a tensor's method, if this is one."""
    is_method = isinstance(getattr(variable, "obj", None), variables.TensorVariable)
    return getattr(variable, "name", None) or getattr(variable, "method_name", None) if is_method else None


def real_argument(variable: Any) -> Any:
    """The guarded value of an argument to a call that is made for real. Breaks the graph if it has none yet."""
    if variable.is_python_constant():
        return variable.as_python_constant()
    if isinstance(variable, variables.UserDefinedObjectVariable) and variable.source:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        return variable.value
    leave_to_python(
        "Cached function", "Its cache is keyed on a value that is not known until the call. Remove the cache."
    )


def as_variable(tx: Any, value: Any) -> VariableTracker:
    """For a real value, which is the same object in every call."""
    if ConstantVariable.is_literal(value) and not isinstance(value, list | set):
        return VariableTracker.build(tx, value)
    return VariableTracker.build(tx, value, GlobalSource(tx.output.install_global_by_id("known", value)))
