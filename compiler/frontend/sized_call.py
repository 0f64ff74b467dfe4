"""What stands in for a graph with symbolic sizes: the plan of the smallest bucket that is ready, or else eager."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from torch import Tensor

from compiler.engine.background import background
from compiler.engine.bucket_cache import BucketCache, Entry, Wish
from compiler.engine.bucket_jobs import BucketJob, Built
from compiler.engine.buckets import Bucket
from compiler.engine.graph_runner import SHORT_OF_MEMORY, Declined, GraphRunner
from compiler.engine.padded_graph import NOT_PADDED, Padding
from compiler.engine.padded_runner import PaddedRunner, SizedGraph
from compiler.engine.settings import RaceAllowance, Settings
from compiler.frontend.graph_call import GraphCall, Record
from compiler.frontend.ledger import BUSY, CAPTURING, this_thread
from compiler.ir.labels import types_label
from compiler.ir.sizes import Point, symbols_in
from compiler.ir.symbols import Values, has_negative_zero
from compiler.runtime.cuda_graph import is_capturing
from compiler.support.errors import OutdatedError
from compiler.support.memory import release_cached_memory

_NOT_READY = "No plan was ready for these sizes. One is built in the background once such calls recur."
_NOT_COVERED = "A graph was traced for other sizes or floats: its ops take another way for these."


class SizedCall:
    """`template` is the stand-in with no runner. It has a copy, with a runner, for each bucket."""

    def __init__(
        self,
        sized: SizedGraph,
        template: GraphCall,
        record: Record,
        settings: Settings,
        values: Values,
        varying: Iterable[int],
    ) -> None:
        self.sized, self.template, self.trace = sized, template, template.trace
        self._record, self.settings = record, settings
        self.cache = BucketCache[GraphCall](
            sized.ladder, values, varying, max(settings.max_plans - 1, 1), settings.compile_after
        )
        self.is_partly_rigid = False
        """Whether the trace has fixed a size that is known to vary."""
        self.may_lend = True
        """Whether calls may wait a little for a plan that is being built."""
        self._waits = not settings.compile_after or settings.executor == "interpreter"
        self._jobs: dict[Bucket, Future[Built]] = {}
        self._lock = threading.RLock()

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        tensors = self.sized.boxed(inputs)
        return self.choose(self.sized.symbols.read(tensors), tensors)(tensors)

    @property
    def runner(self) -> GraphRunner | None:
        """That of the latest compiled call."""
        latest = max(self.cache.entries.values(), key=lambda entry: entry.last_used, default=None)
        return latest.plan.runner if latest else None

    def accepts(self, inputs: Sequence[Any]) -> bool:
        return self.sized.ladder.allows(self.sized.symbols.read(self.sized.boxed(inputs)))

    def choose(self, values: Values, tensors: Sequence[Tensor]) -> Any:
        """What makes this call: a bucket's `GraphCall`, or a function that goes back to eager."""
        if not self.sized.ladder.allows(values) or (0 in values and has_negative_zero(values)):
            return self._eager(_NOT_COVERED)
        if not self._lock.acquire(timeout=0.01):  # Another call is building its plan.
            found = (each for each in self.cache.entries.values() if each.serves(values))
            return next((each.plan for each in found), None) or self._eager(BUSY)
        try:
            if self._jobs:
                self._collect(values, tensors)
            route = self.cache.route(values)
            if (wish := self.cache.wish(values, route)) and this_thread.counts:
                if is_capturing():
                    return route.entry.plan if route.entry else self._eager(CAPTURING)
                if built := self._start(wish, values, tensors, is_served=route.entry is not None):
                    return built
            return route.entry.plan if route.entry else self._eager(self._why_eager(values))
        finally:
            self._lock.release()

    def build_for(self, values: Values, tensors: Sequence[Tensor], is_exact: bool = False) -> GraphCall | None:
        """A plan for this call, now. May raise `BadInputs`."""
        for _ in range(len(values) + 2):  # Each turn rules out a bucket, or a symbol's padding.
            bucket = self.cache.exact_bucket(values) if is_exact else self.cache.best_bucket(values)
            if self.cache.is_refused(bucket):
                break
            if found := self.build(bucket, self.sized.padding(bucket, values), tensors):
                return found
        return None

    def promise(self, values: Values, tensors: Sequence[Tensor]) -> None:
        """A plan that stays, for these sizes and all smaller ones, along every dimension that can be padded."""
        for _ in range(len(values) + 1):
            bucket = Bucket(values, self.cache.paddable())
            if entry := self.cache.entries.get(bucket):
                entry.is_promised = True
            if (
                entry
                or self.cache.is_refused(bucket)
                or self.build(bucket, self.sized.padding(bucket, values), tensors, True)
            ):
                return

    def build(
        self, bucket: Bucket, padding: Padding | None, tensors: Sequence[Tensor], is_promised: bool = False
    ) -> GraphCall | None:
        """Now, and checked on these tensors."""
        if padding is None:
            self.cache.keep_exact(self.sized.exact)
            for op in dict.fromkeys(self.sized.exact.values()):
                self._record.add_note(NOT_PADDED.format(op))
            return None
        if not padding.serves(self.sized.symbols.read(tensors)):
            self.cache.refuse(bucket)
            return None
        self._refold(tensors)
        try:
            settings = replace(self.settings, allowance=RaceAllowance())
            runner = PaddedRunner(self.sized, padding, self.trace.converted(tensors), settings)
        except Declined as declined:
            self._record.add_declined(self.sized.graph, declined)
            self.cache.refuse(bucket)
            if str(declined) != SHORT_OF_MEMORY:  # The padding may be at fault.
                self.cache.keep_exact(bucket.padded)
            return None
        return self._add(bucket, runner, is_promised)

    def label(self, bucket: Bucket) -> str:
        sized, point = self.sized, Point(bucket.values)
        types = [
            each
            for place, each in enumerate(sized.symbols.types)
            if place not in (*sized.weights, *sized.symbols.boxes)
        ]
        is_padded = not bucket.padded.isdisjoint(symbols_in(types))
        return "up to " * is_padded + types_label(point(types))

    def _start(self, wish: Wish, values: Values, tensors: Sequence[Tensor], is_served: bool) -> GraphCall | None:
        """Gives the plan, if the call is to wait for it."""
        bucket = wish.bucket
        if self.settings.executor == "interpreter" or (self._waits and not is_served):
            began = time.perf_counter()
            found = self.build(bucket, self.sized.padding(bucket, values), tensors)
            if found := found or (None if is_served else self.build_for(values, tensors)):
                self._tell(found, "", time.perf_counter() - began)
            return found
        self._refold(tensors)
        job = BucketJob(self.sized, bucket, self.trace.converted(tensors), self.settings)
        self.cache.pending.add(bucket)
        self._jobs[bucket] = background.submit(job, wish.is_urgent and self.may_lend)
        return None

    def _collect(self, values: Values, tensors: Sequence[Tensor]) -> None:
        """Takes in the finished jobs. One that has no runner yet waits for a call that it can be checked on."""
        for bucket, job in [each for each in self._jobs.items() if each[1].done()]:
            if is_capturing():
                return
            built, began = Built(None, None, 0.0) if job.exception() else job.result(), time.perf_counter()
            is_unfinished = built.padding is not None and built.runner is None
            if is_unfinished and not bucket.holds(values, self.sized.ladder.sizes) and len(self._jobs) < 4:
                continue
            del self._jobs[bucket]
            self.cache.pending.discard(bucket)
            if is_unfinished and not bucket.holds(values, self.sized.ladder.sizes):
                continue
            if built.runner:
                built.runner.settings = self.settings
                built.runner.program.adopt(self.settings)
                release_cached_memory(self.sized.device)  # What its checks have left.
                found: GraphCall | None = self._add(bucket, built.runner, is_promised=False)
            else:  # If the job failed, this raises the error again.
                found = self.build(
                    bucket, self.sized.padding(bucket, values) if job.exception() else built.padding, tensors
                )
            if found:
                self._tell(found, " It was built in the background.", built.seconds + time.perf_counter() - began)

    def _add(self, bucket: Bucket, runner: PaddedRunner, is_promised: bool) -> GraphCall:
        call, record = self.template.with_runner(runner), self._record
        cost_us = self.sized.ladder.cost_us(bucket.values)
        dropped = self.cache.add(Entry(bucket, call, runner.padding.serves, cost_us, is_promised))
        record.add_note(runner.caveat)
        record.compiled = [*(each for each in record.compiled if not dropped or each is not dropped.runner), runner]
        record.buckets = {each: label for each, label in record.buckets.items() if each in record.compiled}
        record.buckets[runner] = self.label(bucket)
        if dropped:
            record.first_call = [runner if each is dropped.runner else each for each in record.first_call]
            dropped.runner = None  # A shortcut may still hold the call.
        return call

    def _refold(self, tensors: Sequence[Tensor]) -> None:
        """A new plan takes over the others' folded weights, so those must be current."""
        for entry in list(self.cache.entries.values())[-1:]:
            with contextlib.suppress(OutdatedError):
                if entry.plan.runner:
                    entry.plan.synchronize(self.trace.converted(tensors))

    def _tell(self, call: GraphCall, how: str, seconds: float) -> None:
        label = self._record.buckets[call.runner]  # type: ignore[index]
        self._record.ledger.compiled(f"Calls of these sizes needed a plan, which took no tracing.{how}", label, seconds)

    def _why_eager(self, values: Values) -> str:
        is_refused = self.cache.is_refused(self.cache.exact_bucket(values))
        return self._record.why_not_compiled() if is_refused else _NOT_READY

    def _eager(self, reason: str) -> Any:
        trace = self.trace
        is_pure = not (self.sized.trains or self.sized.symbolic.mutated or trace.changed or trace.asks_if_compiling)
        return lambda tensors: self.template.eagerly(tensors, reason, is_pure=is_pure)
