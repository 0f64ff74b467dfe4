"""Builds a bucket's runner away from the call that asked for it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from compiler.engine.buckets import Bucket
from compiler.engine.choosing import Builds, choose
from compiler.engine.padded_graph import Padding
from compiler.engine.padded_runner import PaddedRunner, SizedGraph
from compiler.engine.planning import Planner
from compiler.engine.program import machine_for
from compiler.engine.settings import Settings
from compiler.passes.host_inputs import with_arguments_on
from compiler.runtime.driver_private import ignore_other_captures
from compiler.support.autocast import autocasting, current_autocast
from compiler.support.memory import is_crowded
from compiler.support.tensors import copy_of
from compiler.support.torch_private import library_flags


@dataclass
class Built:
    padding: Padding | None
    """None if the bucket cannot be padded."""
    runner: PaddedRunner | None
    """None if a call must finish it. Its kernels are built by then."""
    seconds: float


def build_ahead(sized: SizedGraph, padding: Padding, settings: Settings) -> list[futures.Future[object]]:
    """Has the plan's kernels built, which needs no GPU. Whatever fails here fails again, and is told, later."""
    machine = machine_for(sized.device, settings)
    if machine.interprets or not machine.device.is_gpu:
        return []
    with contextlib.suppress(Exception):
        planner = Planner(with_arguments_on(sized.device.type, padding.graph), sized.device.type, settings)
        choices = settings.chooser(planner.key, machine.device)
        return Builds(choose(planner.plan_for(choices.disabled), choices, machine), machine).pending
    return []


class BucketJob:
    """Made during a call, and then called in the background."""

    def __init__(self, sized: SizedGraph, bucket: Bucket, tensors: Sequence[Tensor], settings: Settings) -> None:
        self._sized, self._bucket, self._values = sized, bucket, sized.symbols.read(tensors)
        self._settings = replace(settings, workspaces={}, on_phase=lambda phase: None)
        self._flags, self._autocast, self._is_inference = (
            library_flags(),
            current_autocast(),
            torch.is_inference_mode_enabled(),
        )
        # A check needs weights that stand still, and room beside the calls that go on meanwhile.
        changes_weights = sized.trains or not set(sized.weights).isdisjoint(sized.symbolic.mutated)
        self._tensors: list[Tensor] | None = None
        if not (changes_weights or is_crowded(sized.device)):
            self._tensors = [each if place in sized.weights else _copy(each) for place, each in enumerate(tensors)]
            self._storages = [tensors[place].untyped_storage() for place in sized.weights]
            """Never read: holding them keeps the weights' memory alive until the job is done."""
            self._copied = (
                torch.cuda.current_stream(sized.device).record_event() if sized.device.type == "cuda" else None
            )

    def __call__(self) -> Built:
        began, runner = time.perf_counter(), None
        if (padding := self._sized.padding(self._bucket, self._values)) and padding.serves(self._values):
            if self._tensors is None or padding.needs_tracing:
                futures.wait(build_ahead(self._sized, padding, self._settings))
            else:
                with contextlib.suppress(Exception), self._as_in_the_call():  # The weights may have changed meanwhile.
                    runner = PaddedRunner(self._sized, padding, self._tensors, self._settings)
        return Built(padding, runner if library_flags() == self._flags else None, time.perf_counter() - began)

    @contextlib.contextmanager
    def _as_in_the_call(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._copied:
                stack.enter_context(torch.cuda.device(self._sized.device))
                ignore_other_captures()
                self._copied.wait()
                stack.callback(torch.cuda.current_stream().synchronize)
            with autocasting(self._autocast), torch.inference_mode(self._is_inference), torch.no_grad():
                yield


def _copy(tensor: Tensor) -> Tensor:
    return copy_of(tensor).requires_grad_(tensor.requires_grad)
