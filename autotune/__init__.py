"""Timing, the search and the tuned-config file.

`api` has `compile` and `autotune`. Each runs a `session`, which compiles with the choices in `config`, may improve on
them by a `search`, and fills in a `report` with the times from `measure`. The search's trials go to `workers` here or
to a `fleet`. A `job_session` joins the sessions of a job's modules, and `interrupts` makes stopping safe.
`profiling`, `comparing`, `exploring` and `backend` serve the other public calls.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.api import autotune

__all__ = ["autotune"]


def __getattr__(name: str) -> Any:
    # Lazy, so that reading a config file or starting a worker does not import the whole compiler.
    if name == "autotune":
        _check_compiler_is_ours()
        from autotune.api import autotune

        return autotune
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _check_compiler_is_ours() -> None:
    """Raise if a user's file shadows `compiler`. `from autotune import autotune` skips `nbtune`'s own check."""
    if (spec := find_spec("compiler")) is not None:
        found = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
        if found.resolve() != (Path(__file__).parents[1] / "compiler").resolve():
            raise ImportError(f"{found} hides nbtune's own package 'compiler'. Rename it, and restart Python.")
