"""Classifies and shortens source paths: a notebook cell, a library's file or the user's own. Imports no torch."""

import functools
import os
import re
import sys
import sysconfig
from pathlib import Path

# An absolute path may hold spaces. One before a slash begins the next path, as does a drive's colon.
_FOLDERS = r"(?<!\S)(?:(?:[A-Za-z]:\\|/(?=\S))(?:[^:\s]| (?!/))*|\S*)"
_KERNELS_CELL, _TERMINALS_CELL = r"(?:ipykernel_\d+[/\\]|ipython-input-)[\d-]+\.py", r"<ipython-input-[\w-]+>"
_PACKAGES = r"[/\\](?:site|dist)-packages[/\\]"
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")


def is_cell(file: str) -> bool:
    return bool(re.search(rf"(?:{_KERNELS_CELL}|{_TERMINALS_CELL})$", file))


def is_installed(file: str) -> bool:
    return bool(re.search(_PACKAGES, file)) or file.startswith(_installed_elsewhere(*sys.path))


@functools.lru_cache(maxsize=1)
def _installed_elsewhere(*folders: str) -> tuple[str, ...]:
    """The packages that `pip install --target` put in a folder of any name."""
    others = (Path(each).absolute() for each in folders if not re.search(_PACKAGES, os.path.join(each, "")))
    return tuple(
        os.path.join(folder, name, "")
        for folder in others
        for record in folder.glob("*.dist-info/RECORD")
        for name in set(re.findall(r"^(\w+)/", record.read_text("utf-8"), re.MULTILINE))
    )


def is_standard_library(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not is_installed(file)


def short_name(file: str) -> str:
    if is_cell(file):
        return "cell"
    return re.split(_PACKAGES, file)[-1] if re.search(_PACKAGES, file) else os.path.basename(file)


def with_short_paths(text: object) -> str:
    """Rewrites a cell's temporary file name as `cell line N`, and drops the site-packages prefix from paths."""
    named = re.sub(rf"(?:{_FOLDERS}{_KERNELS_CELL}|{_TERMINALS_CELL}):(\d+)", r"cell line \1", str(text))
    return re.sub(_FOLDERS + _PACKAGES, "", named)
