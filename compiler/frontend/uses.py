"""Tells when a frozen model may have been edited in a way that torch cannot see, as through `.data`."""

from __future__ import annotations

import dis
import sys
import traceback
from types import FrameType

from compiler.frontend.ledger import this_thread
from compiler.support.source_files import is_installed

_LOAD_METHOD, _LOAD_ATTRIBUTE = dis.opmap.get("LOAD_METHOD"), dis.opmap["LOAD_ATTR"]


class Uses:
    """Counts those times."""

    count = 0


def may_edit(frame: FrameType, is_generating: bool = False) -> bool:
    """For a frame that asks a compiled object for a module or a tensor.

    While a job or `generate()` runs, it does not if it is a library's, or if it only calls what it asks for.
    """
    if (run := this_thread.run) is not None:
        run.has_looked = True
    elif not is_generating:
        return True
    if _loads_to_call(frame):
        return False
    packages = (
        (str(each.f_globals.get("__name__")).partition(".")[0], each) for each, _ in traceback.walk_stack(frame)
    )
    asking = next((each for package, each in packages if package not in ("compiler", "torch")), frame)
    return not is_installed(asking.f_code.co_filename)


def _loads_to_call(frame: FrameType) -> bool:
    opcode, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return opcode == _LOAD_METHOD if sys.version_info < (3, 12) else opcode == _LOAD_ATTRIBUTE and bool(argument & 1)
