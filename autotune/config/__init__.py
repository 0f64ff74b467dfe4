"""The tuned-config file: its entries, its store and the chooser that reads it."""

from autotune.config.chooser import Match, StoredChooser
from autotune.config.entries import DeviceKey, GraphEntry, KernelEntry, Pick, Timing
from autotune.config.errors import ConfigError, ConfigSaveError, ConfigWarning
from autotune.config.store import ConfigStore, default_path

__all__ = [
    "ConfigError",
    "ConfigSaveError",
    "ConfigStore",
    "ConfigWarning",
    "DeviceKey",
    "GraphEntry",
    "KernelEntry",
    "Match",
    "Pick",
    "StoredChooser",
    "Timing",
    "default_path",
]
