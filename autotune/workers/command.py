"""Running one of our functions in a new Python process, and reading why that process ended."""

import json
import os
import sys
from typing import IO, Any

# Not multiprocessing, which would run the user's script again, and not a fork, which CUDA does not survive.
# Our packages are found before the user's path is, since that may hold a `compiler.py` of their own.
_BOOTSTRAP = """
import json, pkgutil, sys
root, path, function, arguments = json.loads(sys.argv[1])
sys.path.insert(0, root)
import autotune, compiler
sys.path[:] = path
pkgutil.resolve_name(function)(*arguments)
"""


def command(function: str, *arguments: Any) -> list[str]:
    """`function` is `MODULE:NAME`, and the arguments are JSON."""
    root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    return [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps([root, list(map(str, sys.path)), function, arguments])]


def last_line(log: IO[bytes]) -> str:
    """The last line of a process's output, cut to fit in a message. Empty if there is none."""
    log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
    lines = log.read().decode(errors="replace").strip().splitlines()
    return lines[-1][:200] if lines else ""
