"""Runs a magic's body once, as IPython runs a cell: same namespace, line numbers and tracebacks."""

import ast
from contextlib import nullcontext
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from compiler.frontend.libraries import joining_jobs
from compiler.support.errors import UsageError
from notebook_ext.cell_job import CellJob
from notebook_ext.model_call import RECORDER, ModelCall, Recorder
from notebook_ext.tracebacks import hide_our_frames


def register_code(shell: InteractiveShell, body: str, is_cell: bool) -> tuple[str, str]:
    """A magic's code as Python, and the file name under which tracebacks and `inspect` find it."""
    # Blank lines stand for the magic's line and for those that IPython strips, so that numbers match the editor's.
    skipped = 1 + body[: len(body) - len(body.lstrip())].count("\n") if is_cell else 0
    source = "\n" * skipped + shell.transform_cell(body)
    number = max(len(shell.history_manager.input_hist_raw) - 1, 0) if shell.history_manager else 0
    return source, shell.compile.cache(source, number)


def run_cell(
    shell: InteractiveShell,
    body: str,
    wanted: str | None,
    job: CellJob | None = None,
    is_cell: bool = True,
    scope: dict[str, Any] | None = None,
) -> tuple[ModelCall | None, Any]:
    """The model's call, unless the cell ends in the job, and the last expression's value, unless it is that call's.

    `scope` has the variables of a function that uses the magic.
    """
    source, filename = register_code(shell, body, is_cell)
    recorder = Recorder(wanted, job)
    shell.user_ns[RECORDER] = recorder
    try:
        tree = shell.transform_ast(ast.parse(source, filename))
        last = tree.body[-1].value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        last_callee = ast.unparse(last.func) if isinstance(last, ast.Call) else None
        with joining_jobs(is_program=True) if job else nullcontext():  # Before the cell looks up a `generate`.
            value = _execute(shell, recorder.visit(tree), filename, shell.user_ns if scope is None else scope)
        recorder.stop(None)
    except BaseException as error:
        recorder.stop(error)
        hide_our_frames(shell, error, filename, recorder.unfinished)
        raise
    finally:
        shell.user_ns.pop(RECORDER, None)
    if recorder.ends_in_job:
        return None, value
    if recorder.found is None:
        if wanted:
            raise UsageError(f"The cell never calls {wanted}. End it with a call such as `{wanted}(x)`.")
        raise UsageError(
            "The cell calls no model. End it with a call such as `model(x)`, "
            "or say which of its calls you mean with --model NAME."
        )
    return recorder.found, None if last_callee == recorder.found.site.callee else value


def _execute(shell: InteractiveShell, tree: ast.Module, filename: str, scope: dict[str, Any]) -> Any:
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    codes = [shell.compile(tree, filename, "exec")]
    if isinstance(last, ast.Expr):
        codes.append(shell.compile(ast.Expression(last.value), filename, "eval"))
    return [eval(code, shell.user_global_ns, scope) for code in codes][-1]
