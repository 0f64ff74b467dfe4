"""How results look in a notebook. The views are offered from above, since this package knows nothing of notebooks."""

import pkgutil
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from compiler.support.errors import UsageError

_homes: dict[str, str] = {}


def offer_views(homes: Mapping[str, str]) -> None:
    """Each as `MODULE:FUNCTION`, which is imported at first use."""
    _homes.update(homes)


def has_view(name: str) -> bool:
    if not _homes:  # The user came by `from autotune import autotune`, and `nbtune` has offered none.
        for entry in metadata.entry_points(group="nbtune.views"):
            entry.load()()
    return name in _homes


def find_view(name: str) -> Any:
    if not has_view(name):
        raise UsageError("nbtune is not installed, so its views were not found. Use the calls of `import nbtune`.")
    return pkgutil.resolve_name(_homes[name])
