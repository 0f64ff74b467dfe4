"""The public calls. They live a layer down, so that `from autotune import autotune` is the same function."""

from autotune.api import autotune, compile

__all__ = ["autotune", "compile"]
