"""Where nbtune keeps what it can make again."""

import os
import sys
from pathlib import Path


def cache_dir() -> Path:
    """`NBTUNE_CACHE_DIR`, else the platform's cache folder. It may not exist yet."""
    if chosen := os.environ.get("NBTUNE_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    if sys.platform == "win32":
        variable, usual = "LOCALAPPDATA", "AppData/Local"
    else:
        variable, usual = "XDG_CACHE_HOME", "Library/Caches" if sys.platform == "darwin" else ".cache"
    base = os.environ.get(variable, "")
    # expanduser, unlike Path.home, does not raise in a container whose user has no home.
    return Path(base if os.path.isabs(base) else os.path.abspath(os.path.expanduser(f"~/{usual}")), "nbtune")
