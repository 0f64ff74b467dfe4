"""One graph's Optuna study, over its options and each kernel's best few candidates."""

from __future__ import annotations

import hashlib
import itertools
import random
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.search import studies
from autotune.search.optuna_import import optuna
from compiler.kernels.candidate import Candidate

_PATIENCE = 20  # Sampled trials in a row without a gain, after which the search ends.
_SAMPLER_TRIES = 10
_DRAWS = 100


@dataclass(frozen=True)
class Point:
    """The options that are off, and a candidate for each tuned kernel."""

    disabled: frozenset[str]
    picks: Mapping[str, Candidate]

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((sorted(self.disabled), sorted(self.picks.items()))).encode()).hexdigest()[:12]

    def changed_like(self, before: Point, after: Point) -> Point:
        picks = {name: pick for name, pick in after.picks.items() if pick != before.picks.get(name)}
        disabled = (self.disabled | (after.disabled - before.disabled)) - (before.disabled - after.disabled)
        return Point(disabled, {**self.picks, **picks})


class ModelStudy:
    """Proposes plans: single changes to the best so far, since trials are costly, and then TPE's combinations."""

    def __init__(
        self,
        name: str,
        baseline: Point,
        options: Sequence[str],
        shortlists: Mapping[str, Sequence[Candidate]],
        option_seeds: Sequence[frozenset[str]] = (),
        tried: Collection[str] = (),
        seed: int = 0,
    ) -> None:
        """`shortlists` has each kernel's candidates, fastest alone first, and the weightiest kernel first."""
        self.study = studies.new_study(name, seed)
        self.best = baseline
        self.tried = {*tried, baseline.digest}
        self._options = options
        self._choices = {
            signature: {str(candidate): candidate for candidate in (*shortlist, baseline.picks[signature])}
            for signature, shortlist in shortlists.items()
        }
        self._moves = self._single_changes(shortlists, option_seeds)
        self._runners_up: deque[tuple[Point, Point]] = deque()
        self._skipped: set[str] = set()
        self._pending: dict[str, optuna.Trial] = {}
        self._misses = 0
        self._rng = random.Random(seed)

    @property
    def choices(self) -> dict[str, list[Any]]:
        return {
            **{name: [True, False] for name in self._options},
            **{name: list(few) for name, few in self._choices.items()},
        }

    def as_stored(self, trial: optuna.trial.FrozenTrial) -> optuna.trial.FrozenTrial:
        return trial

    def ask(self) -> Point | None:
        if point := self._first_new(self._second_chances()) or self._first_new(self._moves):
            return point
        self._misses += 1
        if self._misses > _PATIENCE:
            return None
        # In a small space TPE soon only repeats itself.
        return self._sample() or self._first_new(self._draw() for _ in range(_DRAWS))

    def tell_baseline(self, ms: float) -> None:
        self.study.tell(self._start(self.best), ms)

    def tell(self, point: Point, ms: float, wins: bool) -> None:
        self.tried.add(point.digest)
        self.study.tell(self._pending.pop(point.digest), ms)
        if wins:
            self.best, self._misses = point, 0

    def try_again(self, before: Point, after: Point) -> None:
        """Queue a change that won but was beaten in the same round, to try on top of the new best."""
        self._runners_up.append((before, after))

    def reject(self, point: Point, reason: str) -> None:
        self.tried.add(point.digest)
        studies.reject(self.study, self._pending.pop(point.digest), reason)

    def withdraw(self, point: Point, reason: str) -> None:
        """Drop a point that was not timed after all. A later search may time it."""
        self._skipped.add(point.digest)
        studies.withdraw(self.study, self._pending.pop(point.digest), reason)

    def withdraw_pending(self, reason: str) -> None:
        while self._pending:
            studies.withdraw(self.study, self._pending.popitem()[1], reason)

    def _second_chances(self) -> Iterator[Point]:
        while self._runners_up:
            yield self.best.changed_like(*self._runners_up.popleft())

    def _single_changes(
        self, shortlists: Mapping[str, Sequence[Candidate]], option_seeds: Sequence[frozenset[str]]
    ) -> Iterator[Point]:
        """Yield points that differ from the best in one thing. Lazy, so that each builds on the current best."""
        baseline = self.best
        yield replace(baseline, picks={**baseline.picks, **{name: few[0] for name, few in shortlists.items()}})
        for disabled in option_seeds:
            yield replace(self.best, disabled=disabled.intersection(self._options))
        ranks = range(max(map(len, shortlists.values()), default=0))
        swaps = deque((name, few[rank]) for rank in ranks for name, few in shortlists.items() if rank < len(few))
        # An option that changes the plan needs new builds, so options take turns with the cheaper swaps.
        for option in itertools.chain(self._options, itertools.repeat(None, len(swaps))):
            if option:
                yield replace(self.best, disabled=self.best.disabled ^ {option})
            while swaps:
                signature, candidate = swaps.popleft()
                if self.best.picks[signature] != candidate:
                    yield replace(self.best, picks={**self.best.picks, signature: candidate})
                    break

    def _sample(self) -> Point | None:
        for _ in range(_SAMPLER_TRIES):
            trial = self.study.ask()
            if self._is_new(point := self._suggest(trial)):
                self._pending[point.digest] = trial
                return point
            studies.withdraw(self.study, trial, "a repeat")
        return None

    def _draw(self) -> Point:
        return replace(self.best, disabled=frozenset(name for name in self._options if self._rng.random() < 0.5))

    def _first_new(self, points: Iterator[Point]) -> Point | None:
        point = next(filter(self._is_new, points), None)
        if point:
            self._pending[point.digest] = self._start(point)
        return point

    def _is_new(self, point: Point) -> bool:
        return all(point.digest not in known for known in (self.tried, self._skipped, self._pending))

    def _start(self, point: Point) -> optuna.Trial:
        switches = {option: option not in point.disabled for option in self._options}
        self.study.enqueue_trial({**switches, **{name: str(point.picks[name]) for name in self._choices}})
        trial = self.study.ask()
        self._suggest(trial)
        return trial

    def _suggest(self, trial: optuna.Trial) -> Point:
        disabled = frozenset(name for name in self._options if not trial.suggest_categorical(name, [True, False]))
        picks = {name: few[trial.suggest_categorical(name, list(few))] for name, few in self._choices.items()}
        return Point(disabled, {**self.best.picks, **picks})


def timed_options(name: str, study: optuna.Study) -> list[tuple[dict[str, bool], float]]:
    """Each trial's options and milliseconds, for a graph's study. Empty for a kernel's."""
    trials = study.get_trials(deepcopy=False) if name.startswith("model-") else []
    return [
        ({option: is_on for option, is_on in trial.params.items() if isinstance(is_on, bool)}, trial.value)
        for trial in trials
        if trial.value is not None
    ]
