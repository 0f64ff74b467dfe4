"""Timing is interleaved and bounded, and noise does not pass for a gain."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from autotune.measure import timing
from autotune.measure.timing import Timing, gain
from autotune.search.budget import Limits, parse_seconds
from compiler.support.errors import UsageError

CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, calls=[])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(seconds):
        def call():
            clock.now += seconds
            clock.calls.append(seconds)

        return call

    clock.taking = taking
    return clock


def test_rivals_take_turns_in_seven_rounds_of_forty_milliseconds(clock):
    timings = timing.time_calls({"slow": clock.taking(0.002), "fast": clock.taking(0.001)}, CPU)
    assert timings["slow"].samples == pytest.approx([2.0] * 7) and timings["fast"].ms == pytest.approx(1.0)
    assert clock.now == pytest.approx(14 * 0.04, abs=0.04)
    assert len(list(itertools.groupby(clock.calls))) > 7
    assert timing.latency_ms(clock.taking(0.003), CPU) == pytest.approx(3.0)


@pytest.mark.parametrize(("seconds", "most"), [(1e-4, 0.3), (0.01, 0.3), (0.05, 0.31), (2.0, 3.0)])
def test_a_limit_holds_down_to_one_call_each(clock, seconds, most):
    timings = timing.time_calls({"slow": clock.taking(seconds), "fast": clock.taking(seconds / 2)}, CPU, limit=0.3)
    assert clock.now <= most
    assert gain(timings["slow"], timings["fast"]) == pytest.approx(2.0)


def test_grace_buys_a_slow_model_the_rounds_that_prove_a_small_gain(clock):
    calls = {"slow": clock.taking(0.055), "fast": clock.taking(0.05)}
    assert gain(*timing.time_calls(calls, CPU, limit=0.3).values()) is None
    assert gain(*timing.time_calls(calls, CPU, limit=0.3, grace=0.5).values()) == pytest.approx(1.1)


@pytest.mark.parametrize("rounds", [2, 3, 5, 7])
def test_noise_seldom_passes_for_a_gain(rounds):
    rng = random.Random(0)

    def noisy():
        return Timing(tuple(rng.lognormvariate(0, 0.2) for _ in range(rounds)))

    assert sum(gain(noisy(), noisy()) is not None for _ in range(2000)) < 40


def test_a_true_gain_survives_a_hiccup_but_a_tiny_one_does_not_count():
    assert gain(Timing((1.1,) * 7), Timing((1.0,) * 6 + (9.0,))) == pytest.approx(1.1)
    assert gain(Timing((1.005,) * 7), Timing((1.0,) * 7)) is None


def test_budgets_are_seconds_or_text():
    assert [parse_seconds(each) for each in (60, 0.5, "60", "90s", " 2m ", "1.5h")] == [60, 0.5, 60, 90, 120, 5400]


@pytest.mark.parametrize("budget", [-1, float("nan"), float("inf"), True, "soon", "5ms", "", None, [60]])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(UsageError, match="Give a time such as"):
        Limits.of(budget, None)


@pytest.mark.parametrize("trials", [-1, 2.5, "3", True])
def test_a_bad_count_of_trials_is_refused(trials):
    with pytest.raises(UsageError, match="Give a whole number"):
        Limits.of(60, trials)
