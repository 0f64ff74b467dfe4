"""Finds the user's line and the module behind a traced op."""

import os
import re
from collections.abc import Mapping
from typing import Any

import torch

from compiler.graph import Origin

_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+), in [^\n]*(?:\n(?! *File ")(?P<code>[^\n]*))?')
_FRAMEWORK = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_PATH_NOISE = re.compile(r"^L\['[^']*'\]|^G\['[^']*'\]|\._modules")
_PATH_KEY = re.compile(r"\['([^']*)'\]|\[(\d+)\]")


def origin_of(meta: Mapping[str, Any]) -> Origin:
    """The innermost frame outside torch and nbtune, or failing that the innermost."""
    frames = list(_FRAME.finditer(meta.get("stack_trace") or ""))
    frames = [frame for frame in frames if not frame["file"].startswith(_FRAMEWORK)] or frames
    modules = list((meta.get("nn_module_stack") or {}).values())
    path = _PATH_NOISE.sub("", str(modules[-1][0])) if modules else ""
    module = _PATH_KEY.sub(lambda key: f".{key[1] or key[2]}", path).lstrip(".")
    if not frames:
        return Origin(module=module)
    return Origin(frames[-1]["file"], int(frames[-1]["line"]), (frames[-1]["code"] or "").strip(), module)
