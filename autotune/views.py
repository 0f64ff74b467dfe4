"""How results look in a notebook. The views are offered from above, since this package knows nothing of notebooks."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

_homes: dict[str, str] = {}


def offer_views(homes: Mapping[str, str]) -> None:
    """Each as `MODULE:FUNCTION`, which is imported at first use."""
    _homes.update(homes)


def find_view(name: str) -> Callable[..., Any] | None:
    return pkgutil.resolve_name(_homes[name]) if name in _homes else None
