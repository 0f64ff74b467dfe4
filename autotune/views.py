"""How results look in a notebook. The views are offered from above, since this package knows nothing of notebooks."""

import pkgutil
from collections.abc import Mapping
from typing import Any

_OFFERER = "notebook_ext.views:attach_views"  # For those who come by `from autotune import autotune`.
_homes: dict[str, str] = {}


def offer_views(homes: Mapping[str, str]) -> None:
    """Each as `MODULE:FUNCTION`, which is imported at first use."""
    _homes.update(homes)


def find_view(name: str) -> Any:
    if name not in _homes:
        pkgutil.resolve_name(_OFFERER)()
    return pkgutil.resolve_name(_homes[name])
