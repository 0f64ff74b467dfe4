"""Names a user's own `compiler.py` or `autotune.py` that Python would import in place of our package."""

import sys
from importlib.util import find_spec
from pathlib import Path

_SIBLINGS = ("compiler", "autotune", "notebook_ext")


def check_not_shadowed() -> None:
    home = Path(__file__).parent.parent
    for name in _SIBLINGS:
        found = _location(name)
        if found is not None and found.resolve() != (home / name).resolve():
            raise ImportError(
                f"{found} hides nbtune's own package {name!r}. Rename it, or run Python from another folder.", name=name
            )


def _location(name: str) -> Path | None:
    """The file or folder that `import name` would load, found without running it."""
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)
    if spec is None:
        return None
    place = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(place) if place else None
