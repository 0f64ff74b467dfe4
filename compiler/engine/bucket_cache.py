"""Which of a graph's plans serves a call, which bucket is worth a plan next, and which plan gives way to it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from compiler.engine.buckets import Bucket, Ladder
from compiler.ir.symbols import Values

Plan = TypeVar("Plan")

MOST_ROUTES = 4096
_STEADY_CALLS = 32  # So many calls of one size in a row get a plan with no padding.
_HISTORY, _ENOUGH_HISTORY = 1024, 20
_CALLS_PER_REVIEW = 16  # While plans are being built. A review takes as long as a small call.
_URGENT_SHARE = 0.1  # Of the time of recent calls.


@dataclass(eq=False)
class Entry(Generic[Plan]):
    bucket: Bucket
    plan: Plan
    serves: Callable[[Values], bool]
    cost_us: float
    is_promised: bool = False
    """Whether the user asked for its sizes to be ready. It then serves them even where eager may be quicker."""
    last_used: float = field(default_factory=time.monotonic)


class Route(NamedTuple, Generic[Plan]):
    entry: Entry[Plan] | None
    cost_us: float
    buckets: list[Bucket]
    """Ever finer ones for the call. The last is good enough."""
    is_good: bool


class Wish(NamedTuple):
    bucket: Bucket
    is_urgent: bool


class BucketCache(Generic[Plan]):
    """It builds nothing itself. Its owner holds a lock round each use."""

    def __init__(self, ladder: Ladder, first: Values, varying: Iterable[int], most: int, compile_after: int) -> None:
        self._ladder, self._first, self._most, self._compile_after = ladder, first, most, compile_after
        self.entries: dict[Bucket, Entry[Plan]] = {}
        self.pending: set[Bucket] = set()
        self._refused: set[Bucket] = set()
        self._varying, self._exact = frozenset(varying), frozenset[int]()
        self._sizes = sorted(ladder.sizes)
        self._routes: dict[Values, Route[Plan]] = {}
        self._largest = self._last = first
        self._streak = self._misses = self._unreviewed = 0
        self._calls = Counter[Bucket]()
        """Recent calls, by the bucket that is good for them."""
        self._served_us: dict[Bucket, float] = {}
        self._wanted_since: dict[Bucket, float] = {}

    def route(self, values: Values) -> Route[Plan]:
        """Counts a call."""
        route = self._routes.get(values) or self._new_route(values)
        is_same = values == self._last or all(values[number] == self._last[number] for number in self._sizes)
        self._last, self._streak = values, self._streak + 1 if is_same else 1
        if route.entry:
            route.entry.last_used = time.monotonic()
        self._calls[good := route.buckets[-1]] += 1
        self._served_us[good] = route.cost_us
        return route

    def wish(self, values: Values, route: Route[Plan]) -> Wish | None:
        """The plan to build, after the call that took this route."""
        if route.entry is None:
            found = self._wish_for_eager_call(values, route)
        elif self._streak == _STEADY_CALLS and not route.entry.bucket.padded.isdisjoint(self._sizes):
            found = Wish(self.exact_bucket(values), is_urgent=False)
        else:
            found = None if route.is_good else self._wish_for_finer(route)
        return found if found and self.is_new(found.bucket) and self._has_room_for(found.bucket) else None

    def best_bucket(self, values: Values) -> Bucket:
        """For a call that waits for its plan."""
        fresh = filter(self.is_new, reversed((self._routes.get(values) or self._new_route(values)).buckets))
        return next(fresh, self.exact_bucket(values))

    def exact_bucket(self, values: Values) -> Bucket:
        return self._canonical(Bucket(values, self.padded - self._ladder.sizes))

    @property
    def padded(self) -> frozenset[int]:
        return self._varying - self._exact

    @property
    def room(self) -> int:
        return self._most - len(self.entries)

    def keep_exact(self, symbols: Iterable[int]) -> None:
        self._exact, self._routes = self._exact.union(symbols), {}

    def paddable(self) -> frozenset[int]:
        """Whether or not they were seen to vary."""
        return frozenset(range(len(self._first))) - self._exact

    def refuse(self, bucket: Bucket) -> None:
        self._refused.add(bucket)

    def is_refused(self, bucket: Bucket) -> bool:
        return bucket in self._refused

    def add(self, entry: Entry[Plan]) -> Plan | None:
        """Gives the plan that had to go, if any."""
        victim = self._victim()
        kept = {bucket: each for bucket, each in self.entries.items() if each is not victim}
        self.entries, self._routes, self._misses = kept | {entry.bucket: entry}, {}, 0
        self._wanted_since.pop(entry.bucket, None)
        return victim.plan if victim else None

    def _new_route(self, values: Values) -> Route[Plan]:
        ladder = self._ladder
        if varied := {number for number, value in enumerate(values) if value != self._first[number]} - self._varying:
            self._varying, self._routes = self._varying | varied, {}
        self._largest = tuple(map(max, self._largest, values))
        eager_us, exact_us = ladder.eager_us(values), ladder.cost_us(values)
        usable = (each for each in self.entries.values() if each.is_promised or each.cost_us <= eager_us)
        entry = next((each for each in sorted(usable, key=_rank) if each.serves(values)), None)
        buckets = list(map(self._canonical, ladder.buckets_for(values, self.padded)))
        is_good = entry is not None and (entry.bucket == buckets[-1] or ladder.is_good(entry.cost_us, exact_us))
        if len(self._routes) >= MOST_ROUTES:
            self._routes = {}
        self._routes[values] = route = Route(entry, entry.cost_us if entry else eager_us, buckets, is_good)
        return route

    def _wish_for_eager_call(self, values: Values, route: Route[Plan]) -> Wish | None:
        """One plan for all the sizes so far, if that beats eager on these."""
        ladder = self._ladder
        self._misses += 1
        is_coming = any(each.holds(values, ladder.sizes) for each in self.pending)
        if self._misses <= self._compile_after or (is_coming and self._compile_after):  # At 0, no call is to be eager.
            return None
        largest = tuple(
            self._largest[number] if number in self.padded & ladder.sizes else each
            for number, each in enumerate(values)
        )
        cover = [self._canonical(ladder.rounded(largest, self.padded, 1))] if ladder.allows(largest) else []
        buckets = [] if self._streak > max(self._compile_after, 1) else [*cover, *route.buckets]
        worthy = (each for each in buckets if self.is_new(each) and ladder.cost_us(each.values) <= route.cost_us)
        return Wish(next(worthy, self.exact_bucket(values)), is_urgent=True)

    def _wish_for_finer(self, route: Route[Plan]) -> Wish | None:
        """Of the call's buckets, the one that would have saved recent calls most."""
        ladder, calls = self._ladder, self._calls[route.buckets[-1]]
        self._unreviewed += 1
        if calls % (self._compile_after + 1) or (len(self.pending) > 1 and self._unreviewed < _CALLS_PER_REVIEW):
            return None
        self._unreviewed = 0
        if self._calls.total() > _HISTORY:
            self._calls = Counter({bucket: count // 2 for bucket, count in self._calls.items() if count > 1})
            self._served_us = {bucket: self._served_us[bucket] for bucket in self._calls}
        times = dict(self._served_us)

        def use(bucket: Bucket) -> dict[Bucket, float]:
            cost = ladder.cost_us(bucket.values)
            return {
                each: min(us, cost) if bucket.holds(each.values, ladder.sizes) else us for each, us in times.items()
            }

        def total(times: dict[Bucket, float]) -> float:
            return sum(self._calls[bucket] * us for bucket, us in times.items())

        for bucket in self.pending:
            times = use(bucket)
        gains = {bucket: total(times) - total(use(bucket)) for bucket in filter(self.is_new, route.buckets)}
        if not gains or gains[best := max(gains, key=gains.__getitem__)] <= 0:
            return None
        is_urgent = self._calls.total() >= _ENOUGH_HISTORY and gains[best] >= _URGENT_SHARE * total(times)
        return Wish(best, is_urgent) if len(self.pending) < (4 if is_urgent else 2) else None

    def is_new(self, bucket: Bucket) -> bool:
        return bucket not in self.entries and bucket not in self.pending and bucket not in self._refused

    def _has_room_for(self, bucket: Bucket) -> bool:
        """A plan gives way only to one that was wanted twice since its own last use, so that they do not take turns."""
        if len(self.entries) + len(self.pending) < self._most:
            return True
        if self.pending or (victim := self._victim()) is None:
            return False
        if self._wanted_since.get(bucket, 0.0) > victim.last_used:
            return True
        if len(self._wanted_since) >= MOST_ROUTES:
            self._wanted_since.clear()
        self._wanted_since[bucket] = time.monotonic()
        return False

    def _victim(self) -> Entry[Plan] | None:
        if len(self.entries) < self._most:
            return None
        unpromised = (each for each in self.entries.values() if not each.is_promised)
        return min(unpromised, key=lambda each: each.last_used, default=None)

    def _canonical(self, bucket: Bucket) -> Bucket:
        """Where no shape depends on a padded symbol, as on a float, its value does not tell buckets apart."""
        free = bucket.padded - self._ladder.sizes
        values = tuple(self._first[number] if number in free else each for number, each in enumerate(bucket.values))
        return Bucket(values, bucket.padded) if free and self._ladder.allows(values) else bucket


def _rank(entry: Entry[Plan]) -> tuple[float, int]:
    return entry.cost_us, len(entry.bucket.padded)
