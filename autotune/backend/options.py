"""What `torch.compile`'s `options` and `mode` ask for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autotune.api import option_names
from autotune.config import ConfigStore
from autotune.search.budget import Limits
from compiler.engine.settings import Settings
from compiler.support.errors import UsageError

_SETTINGS = ("freeze", "strict", "executor", "target", "disable", "compile_after", "max_plans")
_NAMES = ("config", "budget", *_SETTINGS)


@dataclass(frozen=True)
class Options:
    settings: Settings
    store: ConfigStore
    search: dict[str, Any] | None
    """The keywords for `autotune`, if there is a budget."""


def parse_options(options: Mapping[str, Any] | None, mode: str | None) -> Options:
    if mode not in (None, "reduce-overhead"):  # CUDA graphs are always used.
        raise UsageError(f"The nbtune backend has no mode {mode!r}. To tune, pass options={{'budget': 60}} instead.")
    given = dict(options or {})
    if unknown := [name for name in given if name not in _NAMES]:
        raise UsageError(f"The nbtune backend has no option {unknown[0]!r}. Its options are: {', '.join(_NAMES)}.")
    values = {name: given[name] for name in _SETTINGS if name in given}
    values["disable"] = option_names(given.get("disable", ()))
    settings, is_search = Settings(**values), given.get("budget") is not None
    if is_search:
        Limits.of(given["budget"], None)
    store = ConfigStore.open(given.get("config"), must_exist=not is_search)
    return Options(settings, store, given | values if is_search else None)
