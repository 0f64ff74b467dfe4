"""Copies a search's trials to the user's Optuna storage as they finish.

The search itself runs on studies in memory, so a slow or failing database costs it nothing.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from autotune.search import studies
from autotune.search.optuna_import import optuna
from compiler.ir.serialization import digest
from compiler.support.errors import UsageError, summarize

_INTERVAL_SECONDS = 2.0
_CURE = "Give an Optuna storage, or a database's URL such as 'sqlite:///studies.db'."


class Archivable(Protocol):
    study: optuna.Study

    @property
    def choices(self) -> dict[str, list[Any]]:
        """Each parameter's values."""

    def as_stored(self, trial: optuna.trial.FrozenTrial) -> optuna.trial.FrozenTrial | None:
        """The trial as people should see it, or None if it was not run in this search."""


@dataclass
class _Copy:
    source: Archivable
    name: str
    attributes: dict[str, Any]
    seen: set[int] = field(default_factory=set)
    target: optuna.Study | None = None


class Archive:
    def __init__(self, storage: object) -> None:
        self.problem: str | None = None
        """Why the copying stopped."""
        self._copies: list[_Copy] = []
        self.storage = _opened(storage)

    def add(self, source: Archivable, title: str, **attributes: Any) -> None:
        """Register a study to copy. Its name has a hash of its choices, since Optuna cannot mix different ones."""
        self._copies.append(_Copy(source, f"{title} [{digest(source.choices, 6)}]", attributes))

    @contextmanager
    def copying(self) -> Iterator[None]:
        stop = threading.Event()

        def copy_until_stopped() -> None:
            while not stop.wait(_INTERVAL_SECONDS):
                self._copy_new()
            self._copy_new()

        thread = threading.Thread(target=copy_until_stopped, name="nbtune-archive", daemon=True)
        with studies.quiet():
            thread.start()
            try:
                yield
            finally:
                stop.set()
                thread.join()

    def _copy_new(self) -> None:
        try:
            for copy in [] if self.problem else list(self._copies):
                self._copy(copy)
        except Exception as error:
            self.problem = f"Not all trials reached the storage ({_without_password(error)}). The config is complete."

    def _copy(self, copy: _Copy) -> None:
        ended = copy.source.study.get_trials(
            deepcopy=False, states=(optuna.trial.TrialState.COMPLETE, optuna.trial.TrialState.PRUNED)
        )
        new = [trial for trial in ended if trial.number not in copy.seen]
        copy.seen.update(trial.number for trial in new)
        for trial in filter(None, map(copy.source.as_stored, new)):
            if copy.target is None:
                copy.target = optuna.create_study(
                    storage=self.storage, study_name=copy.name, direction="minimize", load_if_exists=True
                )
                for name, value in copy.attributes.items():
                    copy.target.set_user_attr(name, value)
            copy.target.add_trial(trial)


def _opened(storage: object) -> optuna.storages.BaseStorage:
    if not isinstance(storage, optuna.storages.BaseStorage) and not (isinstance(storage, str) and "://" in storage):
        raise UsageError(f"storage is {repr(storage)[:80]}. {_CURE}")
    try:
        with studies.quiet():
            opened = optuna.storages.RDBStorage(storage) if isinstance(storage, str) else storage
        opened.get_all_studies()
    except Exception as error:
        raise UsageError(f"The storage cannot be opened: {_without_password(error)}\n{_CURE}") from None
    return opened


def _without_password(error: Exception) -> str:
    return re.sub(r"(://[^:/@\s]*):\S*@", r"\1:***@", summarize(error, 1000))[:200]
