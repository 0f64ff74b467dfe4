from collections import defaultdict
from contextlib import suppress
from itertools import combinations

import psutil

from benchmarks.processes import Step, Task, run_tasks


def task(name, function, argument=None, timeout=60, **environment):
    return Task(name, "sample", f"tests.benchmarks.measurements:{function}", argument, timeout, environment)


def run(*tasks):
    figures, failures = defaultdict(list), {}
    run_tasks(
        tasks,
        lambda task, found: figures[task.workload].append(found),
        lambda task, reason: failures.update({task.workload: reason}),
    )
    return figures, failures


def test_timed_steps_are_taken_alone_and_the_others_together():
    steps = [Step.TIME, Step.CAPTURE_FOR_TUNING, Step.TUNE]
    figures, failures = run(
        task("late", "take_turns", [Step.TIME_FROM_CONFIG]),
        task("a", "take_turns", steps, SAMPLE_SETTING="on"),
        task("b", "take_turns", steps),
    )
    assert not failures
    assert [figures[name][0]["setting"] for name in "ab"] == ["on", None]
    spans = sorted((span for spans in figures.values() for span in spans), key=lambda span: span["began"])
    assert [span["step"] for span in spans] == sorted([Step.COMPILE] * 3 + steps * 2 + [Step.TIME_FROM_CONFIG])
    for first, second in combinations(spans, 2):
        together = first["step"] == second["step"] and not first["step"].is_timed
        assert (second["began"] < first["ended"]) == together


def test_a_hang_or_a_crash_costs_only_its_own_measurement_and_waiting_is_not_charged():
    figures, failures = run(
        task("hangs", "hang_in_turn", timeout=4),
        task("crashes", "crash_in_turn"),
        task("fine", "take_turns", [Step.TIME], timeout=3.5),
    )
    assert failures == {"hangs": "timed out after 4 s", "crashes": "the process died with exit code 7"}
    assert figures["fine"][-1]["step"] == Step.TIME
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(figures["hangs"][0]["worker"]).status() == psutil.STATUS_ZOMBIE
