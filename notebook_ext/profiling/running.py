"""Runs a magic's code once, and profiles its last call or all of it."""

import ast
import functools
import os
import time
from collections import ChainMap
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from torch import nn

import autotune.profiling
from autotune.profiling import Profile
from autotune.profiling.measuring import profile_once, profile_repeats, profile_single_call, recorder_for
from autotune.profiling.places import Line
from autotune.profiling.subject import Subject
from compiler.frontend.private_copy import Call
from compiler.support.errors import NbtuneError, UsageError, summarize
from compiler.support.structure import tensors_in
from notebook_ext.cell import register_code
from notebook_ext.profiling.lone_call import lone_call, runs_model
from notebook_ext.tracebacks import hide_our_frames

_HOOK = "__nbtune_profiler__"
_OUR_FOLDERS = (os.path.dirname(__file__), os.path.dirname(autotune.profiling.__file__))


def run_and_profile(shell: InteractiveShell, line: str, cell: str | None, scope: dict[str, Any], once: bool) -> Profile:
    source, filename = register_code(shell, cell or line, is_cell=cell is not None)
    variables, hook = ChainMap(scope, shell.user_global_ns), None
    try:
        tree = shell.transform_ast(ast.parse(source, filename))
        if call := None if once else lone_call(tree, variables):
            call.func = ast.Call(ast.Name(_HOOK, ast.Load()), [call.func], [])
        code = shell.compile(ast.fix_missing_locations(tree), filename, "exec")
        run = functools.partial(exec, code, shell.user_global_ns, scope)
        if call is None:
            return profile_once(run, line or "Cell", variables)[0]
        hook = scope[_HOOK] = _Hook(Line(filename, call.lineno), variables)
        run()
    except BaseException as error:
        _drop_our_frames(error.__traceback__)
        hide_our_frames(shell, error, filename, hook.call if hook else None)
        raise
    finally:
        scope.pop(_HOOK, None)
    return hook.result()


class _Hook:
    """Stands in for the callee, so that the call is profiled within the `with` blocks around it."""

    def __init__(self, line: Line, variables: Mapping[str, Any]) -> None:
        self._line, self._variables = line, variables
        self._outcome: Profile | NbtuneError = UsageError("The code never reached its last call.")
        self._began, self._setup_ms = time.perf_counter(), 0.0
        self.call: Call | None = None
        """The model's, while it runs."""

    def __call__(self, callee: Any) -> Callable[..., Any]:
        return functools.partial(self._call, callee)

    def result(self) -> Profile:
        if isinstance(self._outcome, NbtuneError):
            raise self._outcome
        self._outcome.setup_ms = self._setup_ms
        return self._outcome

    def _call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._setup_ms = 1e3 * (time.perf_counter() - self._began)
        # A function that takes no tensor is likelier to load or save something than to be a model.
        if not (isinstance(callee, nn.Module) or (runs_model(callee) and tensors_in((args, kwargs)))):
            name = getattr(callee, "__name__", type(callee).__name__)
            self._outcome, result = profile_once(functools.partial(callee, *args, **kwargs), name, self._variables)
            return result
        subject = Subject(callee, args, kwargs)
        recorder = recorder_for(subject, (self._line,), self._variables)
        self.call = callee, args, kwargs
        if subject.obstacle:
            self._outcome, result = profile_single_call(subject, recorder)
            return result
        result = callee(*args, **kwargs)  # The user's own call comes first, so that any error is theirs.
        self.call = None
        try:
            self._outcome = profile_repeats(subject, recorder)
        except NbtuneError as error:
            self._outcome = error
        except Exception as error:
            self._outcome = UsageError(
                f"The call ran, but repeating it raised {summarize(error)}\nProfile a single run with --once."
            )
            self._outcome.__cause__ = error
        return result


def _drop_our_frames(entry: TracebackType | None) -> None:
    while entry is not None:
        while entry.tb_next is not None and entry.tb_next.tb_frame.f_code.co_filename.startswith(_OUR_FOLDERS):
            entry.tb_next = entry.tb_next.tb_next
        entry = entry.tb_next
