"""The location and permissions of the cache folder."""

import contextlib
import os
import stat
import sys
from pathlib import Path


def cache_dir() -> Path:
    """`NBTUNE_CACHE_DIR`, else the platform's cache folder. It may not exist yet. If it does, it is made private."""
    make_private(folder := _chosen_dir())
    return folder


def make_cache_dir() -> Path:
    """Creates the cache folder. Raises OSError."""
    (folder := cache_dir()).mkdir(0o700, parents=True, exist_ok=True)
    return folder


def make_private(folder: Path) -> None:
    """Removes others' access to a folder that this user owns. Sticky folders, such as /tmp, are left alone."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            found = folder.stat()
            is_own = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & stat.S_ISVTX
            if is_own and found.st_mode & 0o077:
                folder.chmod(found.st_mode & 0o700)


def _chosen_dir() -> Path:
    if chosen := os.environ.get("NBTUNE_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    if sys.platform == "win32":
        variable, usual = "LOCALAPPDATA", "AppData/Local"
    else:
        variable, usual = "XDG_CACHE_HOME", "Library/Caches" if sys.platform == "darwin" else ".cache"
    base = os.environ.get(variable, "")
    # expanduser, unlike Path.home, does not raise in a container whose user has no home.
    return Path(base if os.path.isabs(base) else os.path.abspath(os.path.expanduser(f"~/{usual}")), "nbtune")
