"""The calls of a model that was saved for a range: each goes to its branch's graph, and to the plan of a bucket."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiler.engine.bucket_cache import MOST_ROUTES
from compiler.engine.buckets import Bucket
from compiler.engine.inputs import default_modes
from compiler.engine.padded_graph import NOT_PADDED
from compiler.engine.program import machine_for
from compiler.engine.settings import Fallback, RaceAllowance, Settings
from compiler.ir.labels import types_label
from compiler.ir.sizes import Point
from compiler.ir.symbols import Values
from compiler.runtime.constant_folding import ConstantFolder
from compiler.runtime.cuda_graph import is_capturing
from compiler.saved.arguments import Signature, tensor_names
from compiler.saved.branch_plans import BucketRunner, Buckets, PaddingError
from compiler.saved.checked_runner import CheckedRunner
from compiler.saved.errors import InvalidError, SavedModelError
from compiler.saved.expressions import written
from compiler.saved.ranges import Range, Shapes
from compiler.saved.report import LoadReport
from compiler.saved.values import builder
from compiler.support.errors import UsageError
from compiler.support.event import Event

_MOST_EVENTS, _MOST_NAMED = 256, 3
_WAITED = "Calls of these sizes needed a plan, which took no tracing."


@dataclass(eq=False)
class _Plan:
    runner: CheckedRunner
    is_captured: bool = False
    """Whether a CUDA graph of the user's reads its memory, which must therefore stay."""
    last_used: float = field(default_factory=time.monotonic)


class _Route(NamedTuple):
    branch: int
    plan: _Plan


class AllSizes:
    """Making one builds the plan for the largest call. `stored` is as for a `CheckedRunner`, and serves all plans."""

    def __init__(
        self, sizes: Range, stored: Sequence[Tensor | None], checksum: str, device: torch.device, settings: Settings
    ) -> None:
        self._stored, self._checksum, self._device, self._settings = stored, checksum, device, settings
        self._folder, self._lock = ConstantFolder(machine_for(device, settings)), threading.Lock()
        contents = [each.contents for each in sizes.branches]
        self._turn = self._lock if contents[0].places("state") else contextlib.nullcontext()
        """A new plan's check writes to the model's buffers and puts them back, which no call may see."""
        self._arguments, self._names = contents[0].places("argument"), tensor_names(contents[0].arguments)
        constants: list[Any] = [stored[place] for place in contents[0].places("constant")]
        self._buckets = [Buckets(each, sizes.largest, constants, device.type) for each in sizes.branches]
        pairs = zip(self._arguments, sizes.largest, strict=True)
        types = [replace(contents[0].graph.inputs[place].type, shape=shape) for place, shape in pairs]
        self.signature = Signature(contents[0].positional, contents[0].arguments, types, device, sizes.least)
        self._signatures = {
            number: Signature(each.positional, each.arguments, types, device, sizes.least)
            for number, each in enumerate(contents)
            if each.arguments != contents[0].arguments
        }
        """A branch may read a text that the first does not."""
        self._builders = [builder(each.result, len(each.results)) for each in contents]
        self._plans: dict[tuple[int, Bucket], _Plan] = {}
        self._routes: dict[Shapes, _Route] = {}
        self._failures: list[Fallback] = []
        self._largest = self._plan_for(0, sizes.branches[0].traced, None)[1].runner.report
        self.report = replace(self._largest, builds=0, fallbacks=[], notes=[], events=[])
        self._tell(self._largest)
        self._settings = replace(settings, on_phase=lambda phase: None)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors, matched = self.signature.match(args, kwargs)
        shapes = tuple([each.shape for each in tensors])
        branch, plan = self._routes.get(shapes) or self._new_route(shapes, tensors)
        if signature := self._signatures.get(branch):
            matched = signature.match(args, kwargs)[1]
        plan.last_used = time.monotonic()
        plan.is_captured = plan.is_captured or is_capturing()
        with torch.no_grad(), self._turn:
            matched.update(enumerate(plan.runner(tensors)))
        return self._builders[branch](matched)

    def _new_route(self, shapes: Shapes, tensors: list[Tensor]) -> _Route:
        unmet = []
        for buckets in self._buckets:
            unmet.append(buckets.branch.domain.unmet(shapes))
            if not unmet[-1]:
                break
        else:
            ranks = [(-len(each.branch.traced), len(failed)) for each, failed in zip(self._buckets, unmet, strict=True)]
            raise self._not_served(shapes, unmet[ranks.index(min(ranks))])  # Those of the most general graph.
        branch = len(unmet) - 1
        with self._lock:
            began, known, report = time.perf_counter(), set(self._plans), self.report
            try:
                bucket, plan = self._plan_for(branch, buckets.branch.domain.values_of(shapes), tensors)
            except InvalidError as error:
                raise SavedModelError(f"Cannot run the loaded model: {error}. Save the model again.") from None
            if (branch, bucket) not in known:
                types = Point(bucket.values)([buckets.branch.symbols.types[place] for place in self._arguments])
                label = "up to " * bool(bucket.padded) + types_label(types)
                event = Event("compiled", _WAITED, label, 1, time.perf_counter() - began)
                report.events = [*report.events, event][-_MOST_EVENTS:]
            self._tell(plan.runner.report)
            if len(self._routes) >= MOST_ROUTES:
                self._routes = {}
            self._routes[shapes] = route = _Route(branch, plan)
        return route

    def _plan_for(self, branch: int, values: Values, tensors: list[Tensor] | None) -> tuple[Bucket, _Plan]:
        """Checked on `tensors`, if it has yet to see a real call."""
        buckets = self._buckets[branch]
        while True:  # Ends, since a bucket with no padding falls back on ATen.
            key = branch, (bucket := buckets.bucket_for(values))
            try:
                if key not in self._plans:
                    self._make_room()
                    self._plans[key] = _Plan(self._build(branch, bucket))
                if tensors is not None:
                    self._plans[key].runner.check_on(tensors)
                return bucket, self._plans[key]
            except PaddingError as error:
                self._plans.pop(key, None)
                self._failures.append(replace(error.fallback, op="padding"))
                buckets.keep_exact(bucket.padded, "The graph")

    def _build(self, branch: int, bucket: Bucket) -> CheckedRunner:
        buckets, settings = self._buckets[branch], replace(self._settings, allowance=RaceAllowance())
        checksum = f"{self._checksum} {branch} {bucket.values} {sorted(bucket.padded)}"
        with default_modes(self._device):
            if bucket.padded:
                return BucketRunner(buckets, bucket, self._stored, checksum, self._device, settings, self._folder)
            contents = buckets.branch.at(bucket.values)
            return CheckedRunner(contents, self._stored, checksum, self._device, settings, self._folder)

    def _make_room(self) -> None:
        if is_capturing():
            raise UsageError("These sizes need a new plan, which a CUDA graph cannot hold. Make this call once first.")
        spare = [key for key, plan in self._plans.items() if not plan.is_captured]
        if len(spare) >= self._settings.max_plans:
            dropped = self._plans.pop(min(spare, key=lambda key: self._plans[key].last_used))
            self._routes = {shapes: route for shapes, route in self._routes.items() if route.plan is not dropped}

    def _tell(self, plan: LoadReport) -> None:
        """The counts of launches are the largest call's. The rest gathers what all plans have reported."""
        report, largest = self.report, self._largest
        report.triton_kernels, report.library_calls = largest.triton_kernels, largest.library_calls
        report.config_match, report.checked = largest.config_match, report.checked or plan.checked
        report.builds, plan.builds = report.builds + plan.builds, 0
        exact = [NOT_PADDED.format(reason) for each in self._buckets for reason in each.exact.values()]
        report.fallbacks = list(dict.fromkeys([*report.fallbacks, *self._failures, *plan.fallbacks]))
        report.notes = list(dict.fromkeys([*report.notes, *exact, *plan.notes]))

    def _not_served(self, shapes: Shapes, unmet: list[Any]) -> UsageError:
        pairs = list(zip(self._names, shapes, strict=True))
        names = [f"{name}.shape[{dim}]" for name, shape in pairs for dim in range(len(shape))]
        conditions = " and ".join(written(each, names) for each in unmet[:_MOST_NAMED])
        given = ", ".join(f"{name} is {list(shape)}" for name, shape in pairs)
        return UsageError(
            f"{given}, but this model was saved for sizes where {conditions}.\n"
            "The model refuses these sizes, or takes a way for them that was not saved. If it takes them, save it "
            "again with this call as the example."
        )
