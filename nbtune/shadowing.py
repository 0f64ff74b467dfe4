"""Names a user's own `compiler.py` or `autotune.py` that Python would import in place of our package."""

import sys
from importlib.util import find_spec
from pathlib import Path

SIBLINGS = ("compiler", "autotune", "notebook_ext")


class ShadowedError(ImportError):
    """A user's file hides one of our packages. Not an `NbtuneError`, whose package may be the hidden one."""

    def _render_traceback_(self) -> list[str]:
        return [f"ImportError: {self}"]  # IPython shows this in place of a traceback.


def check_not_shadowed() -> None:
    home = Path(__file__).parent.parent
    for name in SIBLINGS:
        found = _location(name)
        if found is not None and Path(found).resolve() != (home / name).resolve():
            cure = "Rename it, or run Python from another folder."
            restart = " Then restart Python." if name in sys.modules else ""
            raise ShadowedError(f"{found} hides nbtune's own package {name!r}. {cure}{restart}", name=name)


def _location(name: str) -> str | None:
    """The file or folder that `import name` would load, found without running it."""
    if module := sys.modules.get(name):
        return next(iter(getattr(module, "__path__", ())), getattr(module, "__file__", None) or repr(module))
    spec = find_spec(name)
    return None if spec is None else next(iter(spec.submodule_search_locations or ()), spec.origin)
