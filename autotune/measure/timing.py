"""Timing whole calls, and telling a gain from noise.

A round is back-to-back calls between two synchronisations. The rivals' rounds take turns, so that
a change in the machine's load falls on all of them.
"""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Call = Callable[[], object]

ROUNDS = 7
ROUND_SECONDS = 0.04
LEAST_GAIN = 1.01  # Two copies of one plan can differ by less than this, through where their buffers lie.
_CHANCE = 0.015  # How often noise alone may pass for a gain. Seven rounds then forgive one hiccup.
FEW_ROUNDS = 4  # With fewer, no order of the samples is that unlikely...
_PLAIN_GAP = 1.5  # ...so only a gap that no usual noise makes counts.


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]
    """Milliseconds a call, for each round."""

    @property
    def ms(self) -> float:
        return statistics.median(self.samples)


def time_calls(
    calls: Mapping[str, Call],
    device: torch.device,
    rounds: int = ROUNDS,
    round_seconds: float = ROUND_SECONDS,
    limit: float = math.inf,
    grace: float = 0.0,
) -> dict[str, Timing]:
    """Time the calls interleaved. To stay near `limit` seconds, rounds get shorter, and then fewer.

    Slow calls may take `grace` seconds more, to reach the rounds that can prove a gain.
    """
    deadline = time.perf_counter() + limit
    round_seconds = min(round_seconds, limit / (len(calls) * (rounds + 2)))
    # A first call may allocate or pick algorithms, so it counts only where there is far too little time for another.
    first = {name: _round(call, 1, device) for name, call in calls.items()}
    if min(first.values()) > limit + grace:
        return {name: Timing((1e3 * seconds,)) for name, seconds in first.items()}
    counts = {name: _calls_in(round_seconds, call, device, deadline) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    for done in range(1, rounds + 1):
        began = time.perf_counter()
        for name in order:
            samples[name].append(1e3 * _round(calls[name], counts[name], device))
        order.reverse()
        if 2 * time.perf_counter() - began > deadline + (grace if done <= FEW_ROUNDS else 0.0):
            break
    return {name: Timing(tuple(values)) for name, values in samples.items()}


def race(first: Call, second: Call, device: torch.device, rounds: int, seconds: float) -> tuple[Timing, Timing]:
    """Time two calls in alternating rounds, in about `seconds`, warm-up included."""
    timings = time_calls({"first": first, "second": second}, device, rounds, seconds / (2 * (rounds + 2)))
    return timings["first"], timings["second"]


def latency_ms(call: Call, device: torch.device, repeats: int = 21) -> float:
    """The median time of one synchronised call."""
    return 1e3 * statistics.median(_round(call, 1, device) for _ in range(repeats))


def gain(baseline: Timing, rival: Timing, least: float = LEAST_GAIN) -> float | None:
    """How many times faster `rival` is, or None if noise could explain it (a Mann-Whitney test)."""
    ratio = baseline.ms / rival.ms
    if ratio < least:
        return None
    sizes = len(baseline.samples), len(rival.samples)
    if min(sizes) < FEW_ROUNDS:
        return ratio if min(baseline.samples) > _PLAIN_GAP * max(rival.samples) else None
    upsets = sum(theirs <= ours for theirs in baseline.samples for ours in rival.samples)
    chance = sum(_orders(*sizes, count) for count in range(upsets + 1)) / math.comb(sum(sizes), sizes[0])
    return ratio if chance <= _CHANCE else None


def ratio_range(baseline: Timing, rival: Timing) -> tuple[float, float]:
    """The least and greatest speed-up over any pair of rounds, since the two need not have taken turns."""
    return min(baseline.samples) / max(rival.samples), max(baseline.samples) / min(rival.samples)


@functools.cache
def _orders(first: int, second: int, upsets: int) -> int:
    """The ways to rank two sets of samples so that this many pairs are the wrong way round."""
    if upsets < 0 or not first or not second:
        return int(upsets == 0)
    return _orders(first - 1, second, upsets - second) + _orders(first, second - 1, upsets)


def _calls_in(seconds: float, call: Call, device: torch.device, deadline: float) -> int:
    if time.perf_counter() > deadline:
        return 1
    each = _round(call, 1, device)
    if (count := int(seconds / 4 / each)) > 1:  # One call alone is mostly the synchronisation.
        each = _round(call, count, device)
    return max(math.ceil(seconds / each), 1)  # Rounded down to one, a round would time a latency.


def _round(call: Call, count: int, device: torch.device) -> float:
    _synchronize(device)
    began = time.perf_counter()
    for _ in range(count):
        call()
    _synchronize(device)
    return max(time.perf_counter() - began, 1e-9) / count


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu" and device.type != "meta":
        torch.accelerator.synchronize(device)
