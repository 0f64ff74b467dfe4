"""Timing, the search and the tuned-config file."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.api import autotune

__all__ = ["autotune"]


def __getattr__(name: str) -> Any:
    # Lazy, so that reading a config file or starting a worker does not import the whole compiler.
    if name == "autotune":
        from autotune.api import autotune

        return autotune
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
