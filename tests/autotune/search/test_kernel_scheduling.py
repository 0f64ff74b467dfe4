"""Builds run in parallel and timings alone, with real threads and a real clock."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from autotune.search.budget import Budget, Limits
from autotune.search.kernel_search import KernelSearch, TunedKernel
from autotune.search.kernel_study import KernelStudy
from autotune.search.space import SearchSpace
from autotune.workers import Outcome
from compiler.engine.bench import SPILLS
from compiler.kernels.candidate import Candidate
from compiler.support.errors import KernelError
from tests.autotune.search.simulation import BEST, DEFAULT, SPACES, SUGGESTIONS, Spec, bowl_us, done, objection

SPACE = SearchSpace(SPACES, SUGGESTIONS, objection)


class InstantWorker:
    def submit(self, spec, candidate):
        return done(Outcome(bowl_us(spec, candidate)))


def kernels_of(*sizes):
    return [TunedKernel(Spec(size, kind="pointwise"), 1, 1.3, KernelStudy(str(size), SPACE)) for size in sizes]


def test_even_one_kernel_keeps_the_whole_pool_busy():
    # No build ends until eight run at once, so the search only gets on if it refills the pool each time.
    barrier, kernels = threading.Barrier(8, timeout=20), kernels_of(10)
    with ThreadPoolExecutor(8) as pool:
        budget = Budget(Limits(trials=40))
        KernelSearch(kernels, InstantWorker(), lambda *_: [pool.submit(barrier.wait)], 8, budget).run()
    assert len(kernels[0].study.times) == 40


def test_the_deadline_holds_against_builds_that_never_end_and_cancels_the_queued():
    release, builds, kernels = threading.Event(), [], kernels_of(10, 20)
    with ThreadPoolExecutor(2) as pool:

        def build(spec, candidate):
            builds.append(pool.submit(release.wait, 30))
            return builds[-1:]

        began = time.monotonic()
        KernelSearch(kernels, InstantWorker(), build, 2, Budget(Limits(0.5))).run()
        elapsed = time.monotonic() - began
        release.set()
    assert 0.5 <= elapsed < 2.5
    assert [build.cancelled() for build in builds] == [False, False, True]
    assert not any(kernel.study.tried or kernel.study.pending for kernel in kernels)


def test_a_candidate_that_spills_is_left_out_but_has_not_failed():
    class SpillingWorker:
        def submit(self, spec, candidate):
            spills = candidate.knobs.get("warps") == 2
            return done(Outcome(reason=SPILLS) if spills else Outcome(bowl_us(spec, candidate)))

    (kernel,) = kernels = kernels_of(10)
    KernelSearch(kernels, SpillingWorker(), lambda *_: [], 2, Budget(Limits(trials=30))).run()
    assert len(kernel.study.times) < kernel.trials and kernel.failures == 0


def test_a_build_that_fails_costs_its_trial_and_is_never_timed():
    def compile_or_fail(candidate):
        if candidate.knobs.get("warps") == 8:
            raise KernelError("it did not build")

    (kernel,) = kernels = kernels_of(10)
    with ThreadPoolExecutor(2) as pool:
        budget = Budget(Limits(trials=30))
        KernelSearch(kernels, InstantWorker(), lambda _, each: [pool.submit(compile_or_fail, each)], 2, budget).run()
    assert 0 < kernel.failures == 30 - len(kernel.study.times)
    assert all(candidate.knobs.get("warps") != 8 for candidate in kernel.study.times)


def test_a_study_begins_with_the_default_then_stored_winners_then_suggestions():
    foreign = [Candidate("unknown"), Candidate.of("tiled", block=120, stages=3, warps=16, other=1)]
    study = KernelStudy("seeded", SPACE, seeds=foreign)
    assert [study.ask() for _ in range(4)] == [DEFAULT, BEST, *SUGGESTIONS[1:]]


def test_a_study_ends_once_it_has_proposed_each_feasible_candidate_once():
    space = SearchSpace({**SPACES, "tiled": {**SPACES["tiled"], "warps": (4,)}}, SUGGESTIONS, objection)
    study, proposed = KernelStudy("whole", space), []
    while candidate := study.ask():
        proposed.append(candidate)
        study.tell(candidate, Outcome(bowl_us(Spec(1), candidate)))
    assert sorted(proposed) == sorted(space)
