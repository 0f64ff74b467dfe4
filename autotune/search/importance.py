"""Which parameters set a study's fast trials apart from its slow ones."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from autotune.search import studies
from autotune.search.optuna_import import optuna

LEAST_TRIALS = 6
# The default, a tenth, is too few of a short study. Optuna renamed the argument within the releases that we take.
_ARGUMENTS = inspect.signature(optuna.importance.PedAnovaImportanceEvaluator).parameters
_FAST_THIRD: dict[str, Any] = {"target_quantile" if "target_quantile" in _ARGUMENTS else "baseline_quantile": 1 / 3}


def importances(trials: Sequence[tuple[Mapping[str, int], float]]) -> dict[str, float]:
    """Shares that sum to one, largest first, from each trial's parameters and time. Empty if there are too few."""
    if len(trials) < LEAST_TRIALS:
        return {}
    values = {name: sorted({knobs[name] for knobs, _ in trials}) for name in trials[0][0]}
    varied = {name: optuna.distributions.CategoricalDistribution(few) for name, few in values.items() if len(few) > 1}
    if not varied:
        return {}
    study = studies.new_study("importance", 0)
    for knobs, time in trials:
        params = {name: knobs[name] for name in varied}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=dict(varied), value=time))
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(**_FAST_THIRD)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
