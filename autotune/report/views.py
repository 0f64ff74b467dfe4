"""A registry of notebook views, which `notebook_ext` fills since this package may not import it."""

import pkgutil
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from compiler.support.errors import UsageError

_views: dict[str, str] = {}


def offer_views(views: Mapping[str, str]) -> None:
    """Register views by name, each as `MODULE:FUNCTION`, which is imported at first use."""
    _views.update(views)


def has_view(name: str) -> bool:
    if not _views:  # The user came by `from autotune import autotune`, and `nbtune` has offered none.
        for entry in metadata.entry_points(group="nbtune.views"):
            entry.load()()
    return name in _views


def find_view(name: str) -> Any:
    if not has_view(name):
        raise UsageError("nbtune is not installed, so its views were not found. Use the calls of `import nbtune`.")
    return pkgutil.resolve_name(_views[name])
