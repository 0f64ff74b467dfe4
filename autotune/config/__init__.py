"""The tuned-config file: its entries, its store and the chooser that reads it.

A `store` is one open file. `reader` parses it into `tables` of raw JSON, which `codec` turns into `entries` when they
are asked for. The `chooser` picks from those, or from the `nearest` ones. A save locks the file, joins
results by the rules of `merging`, and gets its text from `writer`. `schema.json` describes the format.
"""

from typing import TYPE_CHECKING, Any

from autotune.config.entries import DeviceKey, GraphEntry, KernelEntry, Pick, Timing
from autotune.config.errors import ConfigError, ConfigSaveError, ConfigWarning
from autotune.config.store import ConfigStore, default_path

if TYPE_CHECKING:
    from autotune.config.chooser import StoredChooser

__all__ = [
    "ConfigError",
    "ConfigSaveError",
    "ConfigStore",
    "ConfigWarning",
    "DeviceKey",
    "GraphEntry",
    "KernelEntry",
    "Pick",
    "StoredChooser",
    "Timing",
    "default_path",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that showing or merging files does not import the compiler.
    if name == "StoredChooser":
        from autotune.config.chooser import StoredChooser

        return StoredChooser
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
