"""One tuned-config file: what it held when it was opened, and the results that wait to be saved in it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from autotune.config.codec import decode_graph, decode_kernel, encode
from autotune.config.entries import DeviceKey, Entry, KernelEntry
from autotune.config.errors import ConfigError, ConfigNotFoundError, ConfigSaveError, ConfigWarning, printable
from autotune.config.reader import MAX_BYTES, read_config
from autotune.config.tables import TunedConfig, name_of, version_of
from autotune.config.writer import render
from compiler.support.errors import UsageError
from compiler.support.files import replace_atomically
from compiler.support.paths import cache_dir, make_cache_dir

if TYPE_CHECKING:
    from compiler.ir.device import Device

LOCK_TIMEOUT_S = 120.0
_MAX_WARNINGS = 10


def default_path() -> Path:
    return cache_dir() / "tuned.json"


class ConfigStore:
    def __init__(self, path: Path, config: TunedConfig) -> None:
        self.path = path
        self.config = config
        self.warnings: list[str] = []
        """What was skipped so far, each also given once as a ConfigWarning."""
        self._unsaved: dict[tuple[DeviceKey, type, str, int], tuple[Entry | None, Entry]] = {}
        """Each new entry, after the one that it replaces."""

    @staticmethod
    def open(path: str | os.PathLike[str] | None, *, must_exist: bool = False) -> ConfigStore:
        """Read a config file. None means the default one, which may be absent or damaged; other damage raises."""
        store = ConfigStore(default_path() if path is None else _absolute(path), TunedConfig())
        try:
            store.config = read_config(store.path)
        except ConfigNotFoundError:
            if must_exist and path is not None:
                raise
        except ConfigError as error:
            if path is not None:
                raise
            store._warn(f"Going on without the default tuned config. {error}")
        return store

    def record(self, device: Device | DeviceKey, entry: Entry) -> None:
        """Replace what this store holds for the same kernel or graph, even with a slower time."""
        entry = (decode_kernel if isinstance(entry, KernelEntry) else decode_graph)(encode(entry))
        device = DeviceKey.of(device)
        slot = (device, type(entry), name_of(entry), version_of(entry))
        replaced = self._unsaved[slot][0] if slot in self._unsaved else _counterpart(self.config, device, entry)
        self._unsaved[slot] = (replaced, entry)
        self.config.section(device).table_for(entry).replace(entry)

    def save(self) -> None:
        """Write what was recorded, merged with what others saved meanwhile. Raises only ConfigSaveError."""
        if self._unsaved:
            update_file(self.path, self._apply_unsaved)
            self._unsaved.clear()

    def skip(self, problem: str) -> None:
        self._warn(f"{printable(self.path.name)}: skipped {problem}.")

    def _apply_unsaved(self, on_disk: TunedConfig) -> None:
        for (device, *_), (replaced, entry) in self._unsaved.items():
            if _counterpart(on_disk, device, entry) == replaced:
                on_disk.section(device).table_for(entry).replace(entry)
            else:
                on_disk.add(device, entry)

    def _warn(self, message: str) -> None:
        if len(self.warnings) == _MAX_WARNINGS:
            message = f"{printable(self.path.name)}: skipped more entries, which are not listed."
        if len(self.warnings) <= _MAX_WARNINGS and message not in self.warnings:
            self.warnings.append(message)
            warnings.warn(message, ConfigWarning, stacklevel=3)


def update_file(path: Path, change: Callable[[TunedConfig], None]) -> TunedConfig:
    """Read, change and replace the file under its lock. One that cannot be read is never overwritten."""
    failure = f"Could not save {printable(path, 1000)}"
    try:
        target = Path(os.path.realpath(path))
        if is_default := path == default_path():
            make_cache_dir()
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and not target.is_file():
            raise ConfigSaveError(f"{failure}: it is not a regular file. Give another path.")
        # Beside the file and writable by all, so that every user and machine that shares the file can take it.
        mode = 0o600 if is_default else 0o666
        with filelock.FileLock(target.with_name(f".{target.name}.lock"), timeout=LOCK_TIMEOUT_S, mode=mode):
            config = read_config(target) if target.exists() else TunedConfig()
            change(config)
            data = render(config).encode()
            if len(data) > MAX_BYTES:
                raise ConfigSaveError(f"{failure}: it would pass {MAX_BYTES // 10**6} MB. Start another file.")
            replace_atomically(target, data, locked=True, mode=mode)
    except ConfigError as error:
        raise ConfigSaveError(f"Not saved, so as not to overwrite a file that cannot be read. {error}") from None
    except RecursionError:
        raise ConfigSaveError(f"{failure}: a field in it is nested too deep. Remove that field.") from None
    except filelock.Timeout:
        raise ConfigSaveError(f"{failure}: another process has held its lock for {LOCK_TIMEOUT_S:g} s.") from None
    except OSError as error:
        raise ConfigSaveError(f"{failure}: {error.strerror or error}. Fix that, or give another path.") from None
    return config


def _counterpart(config: TunedConfig, device: DeviceKey, entry: Entry) -> Entry | None:
    stored = config.section(device).table_for(entry).get(name_of(entry))
    return next((other for other in stored if version_of(other) == version_of(entry)), None)


def _absolute(path: object) -> Path:
    """The path made absolute now, since a notebook may change its working folder before the save."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"config is {printable(repr(path), 60)}. Give the path of a file, such as 'net.tuned.json'.")
    return Path(os.path.expanduser(os.fsdecode(path))).absolute()
