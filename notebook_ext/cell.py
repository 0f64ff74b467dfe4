"""Runs a magic's body once, as IPython runs a cell: same namespace, line numbers and tracebacks."""

import ast
from types import TracebackType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from autotune.interrupts import shorten
from compiler.support.errors import UsageError
from notebook_ext.cell_job import CellJob
from notebook_ext.model_call import RECORDER, ModelCall, Recorder


def register_code(shell: InteractiveShell, body: str, is_cell: bool) -> tuple[str, str]:
    """A magic's code as Python, and the file name under which tracebacks and `inspect` find it."""
    # Blank lines stand for the magic's line and for those that IPython strips, so that numbers match the editor's.
    skipped = 1 + body[: len(body) - len(body.lstrip())].count("\n") if is_cell else 0
    source = "\n" * skipped + shell.transform_cell(body)
    number = max(len(shell.history_manager.input_hist_raw) - 1, 0) if shell.history_manager else 0
    return source, shell.compile.cache(source, number)


def run_and_find_call(
    shell: InteractiveShell, body: str, wanted: str | None, is_cell: bool = True
) -> tuple[ModelCall, Any]:
    """The model's call, and the value of the last expression unless that is the model's own output."""
    call, value = run_cell(shell, body, wanted, None, is_cell)
    assert call is not None
    return call, value


def run_cell(
    shell: InteractiveShell, body: str, wanted: str | None, job: CellJob | None, is_cell: bool = True
) -> tuple[ModelCall | None, Any]:
    """The same, but with no call if the cell ends in the job."""
    source, filename = register_code(shell, body, is_cell)
    recorder = Recorder(wanted, job)
    shell.user_ns[RECORDER] = recorder
    try:
        tree = shell.transform_ast(ast.parse(source, filename))
        last = tree.body[-1].value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        last_callee = ast.unparse(last.func) if isinstance(last, ast.Call) else None
        value = _execute(shell, recorder.visit(tree), filename)
        recorder.stop(None)
    except BaseException as error:
        recorder.stop(error)
        hide_our_frames(shell, error, filename)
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


def _execute(shell: InteractiveShell, tree: ast.Module, filename: str) -> Any:
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    codes = [shell.compile(tree, filename, "exec")]
    if isinstance(last, ast.Expr):
        codes.append(shell.compile(ast.Expression(last.value), filename, "eval"))
    return [eval(code, shell.user_global_ns, shell.user_ns) for code in codes][-1]


def hide_our_frames(shell: InteractiveShell, error: BaseException, filename: str) -> None:
    """Have IPython show the error's traceback from the user's cell on. The error still halts Run All."""
    if isinstance(error, SyntaxError) and error.filename == filename:  # It has no frame of the cell's.
        raise UsageError(f"Line {error.lineno} is not valid Python: {error.msg}. The cell did not run.") from None
    first: TracebackType | None = error.__traceback__
    while first is not None and first.tb_frame.f_code.co_filename != filename:
        first = first.tb_next
    if first is not None and isinstance(error, KeyboardInterrupt):
        shorten(error, f"Stopped in line {first.tb_lineno} of the cell.")
    elif first is not None and not hasattr(error, "_render_traceback_"):
        lines = shell.InteractiveTB.structured_traceback(type(error), error, first, tb_offset=0)
        vars(error)["_render_traceback_"] = lines.copy
