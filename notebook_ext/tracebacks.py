"""How IPython shows an error in a magic's code."""

from collections.abc import Iterator
from types import TracebackType

from IPython.core.interactiveshell import InteractiveShell

from autotune.interrupts import shorten
from compiler.capture.origins import is_users
from compiler.frontend.private_copy import Call
from compiler.frontend.reachable import Reachable
from compiler.frontend.validation import rejection
from compiler.support.errors import UsageError
from compiler.support.source_files import is_installed


def hide_our_frames(shell: InteractiveShell, error: BaseException, filename: str, call: Call | None = None) -> None:
    """Have IPython show the error's traceback from the user's cell on. The error still halts Run All.

    If it came from a model's `call`, only the user's own frames are shown, and then why the inputs were rejected.
    """
    if isinstance(error, SyntaxError) and error.filename == filename:  # It has no frame of the cell's.
        if error.msg.startswith(("'await' outside", "'async ")):
            raise UsageError(
                f"Line {error.lineno} awaits, which a magic's code cannot. Do that in a cell before it. Nothing ran."
            ) from None
        raise UsageError(f"Line {error.lineno} is not valid Python: {error.msg}. The cell did not run.") from None
    first = next((each for each in _entries(error.__traceback__) if _file(each) == filename), None)
    if first is not None and isinstance(error, KeyboardInterrupt):
        shorten(error, f"Stopped in line {first.tb_lineno} of the cell.")
    elif first is not None and not hasattr(error, "_render_traceback_"):
        shown = error
        if call and isinstance(error, Exception) and _concerns_inputs(error, first):
            shown, first = rejection(error, Reachable(call[0]), call[1:]), _users_only(first)
        lines = shell.InteractiveTB.structured_traceback(type(shown), shown, first, tb_offset=0)
        vars(error)["_render_traceback_"] = lines.copy


def _concerns_inputs(error: Exception, first: TracebackType) -> bool:
    """A slip in the user's own code, such as a wrong name, is shown as Python words it."""
    *_, last = _entries(first)
    return isinstance(error, RuntimeError) or not _is_own(last)


def _users_only(first: TracebackType) -> TracebackType | None:
    kept = None
    for each in reversed([each for each in _entries(first) if _is_own(each)]):
        kept = TracebackType(kept, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return kept


def _is_own(entry: TracebackType) -> bool:
    return is_users(_file(entry)) and not is_installed(_file(entry))


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _file(entry: TracebackType) -> str:
    return entry.tb_frame.f_code.co_filename
