"""The command that runs one of our functions in a new Python process."""

import json
import os
import sys
from typing import Any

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
