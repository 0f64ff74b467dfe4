"""Tells when a frozen model may have been edited in a way that torch cannot see, as through `.data`."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import traceback
from types import CodeType, FrameType

from compiler.frontend.ledger import this_thread
from compiler.support.source_files import is_installed

_DESCRIPTIONS = ("config", "device", "dtype", "shape", "training")


class Uses:
    """Counts the occasions on which a frozen model may have been edited unseen. Each one ends its `Watch`."""

    count = 0


def may_edit(frame: FrameType, is_generating: bool = False) -> bool:
    """Whether a frame that asks a compiled object for a module or a tensor may edit it.

    While a job or `generate()` runs, it does not if it is a library's, or if it only calls or describes what it gets.
    """
    if (run := this_thread.run) is not None:
        run.has_looked = True
    elif not is_generating:
        return True
    if frame.f_lasti in _harmless_loads(frame.f_code):
        return False
    packages = (
        (str(each.f_globals.get("__name__")).partition(".")[0], each) for each, _ in traceback.walk_stack(frame)
    )
    asking = next((each for package, each in packages if package not in ("compiler", "torch")), frame)
    return not is_installed(asking.f_code.co_filename)


@functools.lru_cache(maxsize=1024)
def _harmless_loads(code: CodeType) -> set[int]:
    """The offsets within the instructions that load an attribute only to call it, or to read its description.

    Once Python 3.12 has specialized a load, a frame's `f_lasti` is at the end of that instruction's inline cache.
    """
    pairs = itertools.pairwise(each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    return {
        offset
        for load, use in pairs
        if _loads_to_call(load) or (load.opname == use.opname == "LOAD_ATTR" and use.argval in _DESCRIPTIONS)
        for offset in range(load.offset, use.offset, 2)
    }


def _loads_to_call(load: dis.Instruction) -> bool:
    return load.opname == "LOAD_METHOD" or (
        sys.version_info >= (3, 12) and load.opname == "LOAD_ATTR" and bool((load.arg or 0) & 1)
    )
