"""Optuna, set up the way that both levels need it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from autotune.search.optuna_import import optuna


@contextmanager
def quiet() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def new_study(name: str, seed: int) -> optuna.Study:
    with quiet():
        # The seeds stand in for TPE's random start, and many trials are in flight at once.
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=3, multivariate=False, constant_liar=True)
        return optuna.create_study(study_name=name, direction="minimize", sampler=sampler)


def reject(study: optuna.Study, trial: optuna.Trial, reason: str) -> None:
    """End a trial as pruned. TPE avoids pruned trials, but learns nothing from failed ones."""
    trial.set_user_attr("reason", reason)
    study.tell(trial, state=optuna.trial.TrialState.PRUNED)


def withdraw(study: optuna.Study, trial: optuna.Trial, reason: str) -> None:
    """End a trial that says nothing about its parameters."""
    trial.set_user_attr("reason", reason)
    study.tell(trial, state=optuna.trial.TrialState.FAIL, skip_if_finished=True)
