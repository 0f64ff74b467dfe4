"""Finds the processes that nbtune has started."""

import contextlib

import psutil


def descendants_running(module, pid=None):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # An idle build process may end at any moment.
            if module in " ".join(child.cmdline()):
                found.append(child)
    return found
