"""Finds the user's line and the module behind a traced op."""

import os
import re
from collections.abc import Mapping
from typing import Any

import torch

from compiler.ir.graph import Origin
from compiler.support.source_files import is_standard_library

_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+), in [^\n]*(?:\n(?! *File ")(?P<code>[^\n]*))?')
_FRAMEWORK = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_ROOT = re.compile(r"^(?:[LG]\[[^\]]*\](?:(?:\.\w+)*\.__self__)?|L__self__)")
_INTERNALS = re.compile(r"\.(?:__dict__|_modules)\b|\['_modules'\]")
_STEP = re.compile(r"\['?([^\]']*)'?\]")


def is_users(file: str) -> bool:
    return not file.startswith(_FRAMEWORK) and not is_standard_library(file)


def origin_of(meta: Mapping[str, Any]) -> Origin:
    """The innermost frame outside torch and nbtune, or failing that the module's path, or the innermost frame."""
    modules = list((meta.get("nn_module_stack") or {}).values())
    module = _module_path(str(modules[-1][0])) if modules else ""
    frames = list(_FRAME.finditer(meta.get("stack_trace") or ""))
    frames = [frame for frame in frames if is_users(frame["file"])] or ([] if module else frames)
    if not frames:
        return Origin(module=module)
    return Origin(frames[-1]["file"], int(frames[-1]["line"]), (frames[-1]["code"] or "").strip(), module)


def _module_path(traced: str) -> str:
    """As `named_modules()` spells it."""
    return _STEP.sub(r".\1", _INTERNALS.sub("", _ROOT.sub("", traced))).lstrip(".")
