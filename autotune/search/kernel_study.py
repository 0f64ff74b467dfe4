"""One kernel's Optuna study: what to try next, and what came of it."""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from autotune.search import studies
from autotune.search.optuna_import import optuna
from autotune.search.space import SearchSpace
from autotune.workers import Outcome
from compiler.kernels.candidate import Candidate

_FIRST_SUGGESTIONS = 6
_PATIENCE = 80  # Trials in a row without a gain of 1%, after which the kernel counts as tuned.
_SAMPLER_TRIES = 3
_DRAWS = 300


class KernelStudy:
    """Proposes feasible candidates, each once. Optuna sees a knob as the index of its value."""

    def __init__(
        self,
        name: str,
        space: SearchSpace,
        seeds: Sequence[Candidate] = (),
        times: Mapping[Candidate, float] | None = None,
        tried: Collection[Candidate] = (),
        seed: int = 0,
    ) -> None:
        self.space = space
        self.study = studies.new_study(name, seed)
        self.times = {candidate: time for candidate, time in (times or {}).items() if candidate in space}
        self.tried = {*tried, *self.times}
        self.pending: dict[Candidate, optuna.Trial] = {}
        self._rng = random.Random(seed)
        self._since_gain = 0
        self._seeds = [*space.suggestions[:1], *self._fitted(seeds), *space.suggestions[1:_FIRST_SUGGESTIONS]]
        self._turns = itertools.cycle(
            [self._neighbour, self._suggestion, self._neighbour, self._neighbour, self._sample]
        )
        for candidate, time in self.times.items():
            self.study.tell(self._start(candidate), time)
        self._resumed = len(self.times)

    @property
    def choices(self) -> dict[str, list[Any]]:
        variants = self.space.variants
        knobs = {
            f"{variant}.{name}": list(values) for variant in variants for name, values in variants[variant].items()
        }
        return {"variant": list(variants), **knobs}

    def as_stored(self, trial: optuna.trial.FrozenTrial) -> optuna.trial.FrozenTrial | None:
        """The trial with each knob's value in place of its index, or None if it was resumed from the config."""
        if trial.number < self._resumed:
            return None
        shown, choices = copy.deepcopy(trial), self.choices
        for name in shown.params.keys() - {"variant"}:
            shown.params[name] = choices[name][trial.params[name]]
            shown.distributions[name] = optuna.distributions.IntDistribution(min(choices[name]), max(choices[name]))
        shown.system_attrs = {}
        return shown

    def ranking(self) -> list[Candidate]:
        return sorted(self.times, key=self.times.__getitem__)

    @property
    def best_us(self) -> float | None:
        return min(self.times.values(), default=None)

    def ask(self, hints: Iterable[Candidate] = ()) -> Candidate | None:
        """The next candidate, or None if none is worth a trial now. `hints` won on similar kernels."""
        if self._since_gain >= _PATIENCE:
            return None
        if candidate := self._first_new([*self._seeds[:2], *self._fitted(hints), *self._seeds[2:]]):
            return candidate
        sources: list[Callable[[], Candidate | None]] = [
            next(self._turns),
            self._neighbour,
            self._suggestion,
            self._draw,
        ]
        return next(filter(None, (source() for source in sources)), None)

    def tell(self, candidate: Candidate, outcome: Outcome) -> None:
        trial, best = self.pending.pop(candidate), self.best_us
        self.tried.add(candidate)
        self._since_gain += 1
        if outcome.time_us is None:
            studies.reject(self.study, trial, outcome.reason or "it failed")
            return
        if best is None or outcome.time_us < 0.99 * best:
            self._since_gain = 0
        self.times[candidate] = outcome.time_us
        self.study.tell(trial, outcome.time_us)

    def withdraw(self, candidate: Candidate, reason: str) -> None:
        """The candidate was not timed after all, and a later search may try it."""
        studies.withdraw(self.study, self.pending.pop(candidate), reason)

    def _fitted(self, foreign: Iterable[Candidate]) -> list[Candidate]:
        return [self.space.fit(other, other.variant) for other in foreign if other.variant in self.space.variants]

    def _suggestion(self) -> Candidate | None:
        return self._first_new(self.space.suggestions)

    def _neighbour(self) -> Candidate | None:
        for centre in self.ranking():
            neighbours = list(self.space.neighbours(centre))
            self._rng.shuffle(neighbours)
            if candidate := self._first_new(neighbours):
                return candidate
        return None

    def _draw(self) -> Candidate | None:
        return self._first_new(self.space.draw(self._rng) for _ in range(_DRAWS))

    def _sample(self) -> Candidate | None:
        for _ in range(_SAMPLER_TRIES):
            trial = self.study.ask()
            candidate = self._suggest(trial)
            if self._is_known(candidate):
                studies.withdraw(self.study, trial, "a repeat")
            elif objection := self.space.objection(candidate):
                studies.reject(self.study, trial, objection)
            else:
                self.pending[candidate] = trial
                return candidate
        return None

    def _first_new(self, candidates: Iterable[Candidate]) -> Candidate | None:
        for candidate in candidates:
            if not self._is_known(candidate) and candidate in self.space:
                self.pending[candidate] = self._start(candidate)
                return candidate
        return None

    def _is_known(self, candidate: Candidate) -> bool:
        return candidate in self.tried or candidate in self.pending

    def _start(self, candidate: Candidate) -> optuna.Trial:
        variant, space = candidate.variant, self.space.variants[candidate.variant]
        positions = {f"{variant}.{name}": space[name].index(value) for name, value in candidate.settings}
        self.study.enqueue_trial({"variant": variant, **positions})
        trial = self.study.ask()
        self._suggest(trial)
        return trial

    def _suggest(self, trial: optuna.Trial) -> Candidate:
        variant = trial.suggest_categorical("variant", list(self.space.variants))
        knobs = {
            name: values[trial.suggest_int(f"{variant}.{name}", 0, len(values) - 1)]
            for name, values in self.space.variants[variant].items()
        }
        trial.set_user_attr("knobs", knobs)
        return Candidate.of(variant, **knobs)
