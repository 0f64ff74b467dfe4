"""The whole search on a simulated GPU, where the right answer is known."""

import json
import logging
from collections import Counter

import optuna
import pytest

from autotune.api import autotune, compile
from autotune.config import ConfigWarning
from autotune.report import progress
from autotune.workers import Outcome
from compiler.kernels.candidate import Candidate
from tests.autotune.search.simulation import BEST, DEFAULT, Spec, World, bowl_us, objection

SMALL = {40: 2, 9: 1}
LARGE = {size: 1 + size % 3 for size in range(5, 65, 3)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuned.json"


@pytest.fixture
def world(monkeypatch):
    return World().install(monkeypatch)


def interrupt_at(world, count):
    def fault(spec, candidate):
        if len(world.timed) == count:
            world.fault = lambda spec, candidate: None
            raise KeyboardInterrupt

    world.fault = fault


def test_finds_the_best_kernels_and_reports_the_true_gain(world, path):
    fast = autotune(SMALL, (), budget=20, config=path)
    report = fast.report
    assert set(fast.executable.picks.values()) == {BEST}
    assert report.tuning_gain == pytest.approx(bowl_us(Spec(1), DEFAULT))
    assert report.speedup == pytest.approx(4.0)
    assert report.untuned_ms / report.compiled_ms == pytest.approx(report.tuning_gain)
    assert [(kernel.count, kernel.time_us) for kernel in report.kernels] == [(2, 40), (1, 9)]
    assert report.kernel_trials == len(world.timed) and report.model_trials == len(world.assembled) - 1
    assert json.loads(json.dumps(report.to_dict()))["trials"] == report.kernel_trials + report.model_trials
    assert world.open_workers == 0


def test_builds_nothing_twice_and_nothing_infeasible(world, path):
    autotune(SMALL, (), budget=60, config=path)
    assert len(set(world.timed)) == len(world.timed) > 100
    assert len(set(world.assembled)) == len(world.assembled)
    assert not any(objection(candidate) for _, candidate in world.built)


def test_a_first_compilation_that_loaded_libraries_does_not_starve_the_search(world, path):
    world.loading_seconds = 12
    report = autotune(SMALL, (), budget=10, config=path).report
    assert report.kernel_trials > 40 and report.tuning_gain and report.search_seconds <= 12


@pytest.mark.parametrize(("budget", "assemble_seconds"), [(10, 0.1), (30, 0.3), (30, 2.0), ("1m", 1.0)])
def test_the_budget_is_kept_and_used(world, path, budget, assemble_seconds):
    world.assemble_seconds, seconds = assemble_seconds, 60 if budget == "1m" else budget
    report = autotune(LARGE, (), budget=budget, config=path).report
    assert report.search_seconds == pytest.approx(seconds, abs=max(2, seconds / 10))
    assert report.tuning_gain


def test_a_budget_too_small_for_a_trial_gives_the_default_plan_and_says_so(world, path):
    world.assemble_seconds = 5
    fast = autotune(SMALL, (), budget=1, config=path)
    assert set(fast.executable.picks.values()) == {DEFAULT}
    assert fast.report.search_seconds < 1 and "larger one" in str(fast.report)


@pytest.mark.parametrize("trials", [0, 1, 2, 10, 75])
def test_trials_bounds_the_count(world, path, trials):
    report = autotune(LARGE, (), budget=None, trials=trials, config=path).report
    assert report.trials == len(world.timed) + len(world.assembled) - 1 == trials


def test_time_goes_to_the_kernels_with_most_at_stake(world, path):
    autotune({100: 1, 101: 4, 1: 4}, (), budget=10, config=path)
    trials = Counter(spec.size for spec, _ in world.timed)
    assert trials[101] > 2 * trials[100] > 4 * trials[1] > 0


def test_the_winner_in_place_beats_the_winner_alone(world, path):
    runner_up = Candidate.of("tiled", block=128, stages=4, warps=8)
    world.in_place_us = lambda spec, candidate: bowl_us(spec, candidate) * (0.7 if candidate == runner_up else 1)
    assert set(autotune(SMALL, (), config=path).executable.picks.values()) == {runner_up}


def test_an_option_that_hurts_is_turned_off_but_never_the_cuda_graph_nor_the_users(world, path):
    world.options = {"epilogue": 1.3, "dependent_launch": 0.9, "pointwise": 1.2, "cuda_graph": 0.5}
    fast = autotune(SMALL, (), config=path, disable=["pointwise"])
    assert fast.report.disabled == ["dependent_launch", "pointwise"]
    assert all("pointwise" in off and "cuda_graph" not in off for off, _ in world.assembled)
    assert compile(SMALL, (), config=path).report.disabled == ["dependent_launch"]


def test_a_few_options_are_tried_in_every_combination(world, path):
    world.options = {"epilogue": 1.3, "pointwise": 1.2, "attention": 1.1}
    autotune({40: 1}, (), config=path)
    assert len({off for off, _ in world.assembled}) == 8


def test_a_failing_candidate_never_wins_and_is_not_tried_again(world, path):
    world.fault = lambda spec, candidate: Outcome(reason="wrong numbers") if candidate == BEST else None
    fast = autotune({40: 1}, (), budget=10, config=path)
    assert BEST not in fast.executable.picks.values() and fast.report.tuning_gain
    assert fast.report.failed_trials == 1
    autotune({40: 1}, (), budget=100, config=path)
    assert world.timed.count((Spec(40), BEST)) == 1


def test_a_kernel_that_cannot_be_timed_is_named_and_left_for_later(world, path):
    short = Outcome(reason="GPU memory is short", untestable=True)
    world.fault = lambda spec, candidate: short if spec.size == 40 else None
    assert "1 of 2 kernels were not tuned: GPU memory is short." in autotune(SMALL, (), config=path).report.notes
    world.fault, world.timed = lambda spec, candidate: None, []
    assert set(autotune(SMALL, (), config=path).executable.picks.values()) == {BEST}
    assert {spec.size for spec, _ in world.timed} == {40}


def test_a_winner_that_fails_the_models_check_is_dropped(world, path):
    world.problem = "its error is 1e-1"
    fast = autotune(SMALL, (), budget=10, config=path)
    assert set(fast.executable.picks.values()) == {DEFAULT}
    assert fast.report.tuning_gain is None and "dropped: its error is 1e-1" in str(fast.report)
    assert set(compile(SMALL, (), config=path).executable.picks.values()) == {DEFAULT}


@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_knobs_that_do_nothing_yield_no_gain(monkeypatch, tmp_path, noise):
    claims = 0
    for seed in range(20):
        flat = {"alone_us": lambda spec, candidate: spec.size, "options": {"epilogue": 1.0}, "eager_factor": 1.0}
        World(seed=seed, noise=noise, **flat).install(monkeypatch)
        report = autotune(SMALL, (), trials=40, config=tmp_path / f"{seed}.json").report
        assert report.trials > 30
        claims += bool(report.tuning_gain or report.speedup)
    assert claims <= 1


def test_when_nothing_beats_eager_the_model_runs_eagerly(world, path):
    world.eager_factor = 0.8
    for fast in (autotune(SMALL, (), budget=5, config=path), compile(SMALL, (), config=path)):
        assert fast.runs_eagerly and fast.report.speedup is None
        assert "runs eagerly" in str(fast.report) and "No plan was measurably faster" in str(fast.report)
    assert not compile(SMALL, (), config=None).runs_eagerly


def test_the_file_gives_the_same_plan_with_no_trial(world, path):
    world.options["dependent_launch"] = 0.9
    tuned = autotune(LARGE, (), budget=20, config=path).executable
    saved, world.timed = path.read_bytes(), []
    for again in (compile(LARGE, (), config=path), autotune(LARGE, (), budget=20, config=path)):
        assert (again.executable.picks, again.executable.disabled) == (tuned.picks, {"dependent_launch"})
        assert (again.report.trials, again.report.config_match) == (0, "exact")
    assert not world.timed and path.read_bytes() == saved


def test_a_deeper_model_of_the_same_kernels_needs_no_kernel_trial(world, path):
    autotune(LARGE, (), budget=3, config=path)
    assert len({spec for spec, _ in world.timed}) < len(LARGE), "some kernels should have got no trial"
    report = autotune({size: 3 * count for size, count in LARGE.items()}, (), budget=6, config=path).report
    assert (report.kernel_trials, report.config_match) == (0, "partial")


@pytest.mark.parametrize("limits", [({"budget": 6}, {"budget": 30}), ({"trials": 10}, {"trials": 40})])
def test_wider_limits_go_on_and_repeat_nothing(world, path, limits):
    first, second = (autotune(LARGE, (), config=path, **each).report for each in limits)
    assert second.kernel_trials > first.kernel_trials and second.compiled_ms < first.compiled_ms
    assert len(set(world.timed)) == len(world.timed)


def test_a_near_shapes_winner_is_tried_right_after_the_default(world, path):
    autotune({40: 1}, (), config=path)
    world.timed.clear()
    autotune({4000: 1}, (), trials=5, config=path)
    assert [candidate for _, candidate in world.timed[:2]] == [DEFAULT, BEST]


def test_an_interrupt_returns_the_best_so_far_and_the_next_run_resumes(world, path):
    interrupt_at(world, 20)
    first = autotune(SMALL, (), config=path)
    assert first.report.interrupted and first.report.tuning_gain and world.open_workers == 0
    assert compile(SMALL, (), config=path).executable.picks == first.executable.picks
    counted, world.timed = set(world.timed[: first.report.kernel_trials]), []
    second = autotune(SMALL, (), config=path)
    assert second.report.kernel_trials and not second.report.interrupted
    assert not counted & set(world.timed)


@pytest.mark.parametrize("phase", ["measure", "kernels", "model"])
def test_an_interrupt_in_any_phase_returns_a_model(world, path, phase):
    pending = [phase]

    def listener(event):
        if event.phase in pending:
            pending.clear()
            raise KeyboardInterrupt

    with progress.listening(listener):
        assert "interrupted" in str(autotune(SMALL, (), budget=20, config=path).report)
    assert set(autotune(SMALL, (), budget=20, config=path).executable.picks.values()) == {BEST}
    assert world.open_workers == 0


def test_a_failed_save_is_reported_and_the_tuned_model_returned(world, tmp_path):
    def listener(event):
        if event.phase == "kernels":
            (tmp_path / "folder").touch()

    with pytest.warns(ConfigWarning, match="Could not save"), progress.listening(listener):
        report = autotune(SMALL, (), budget=10, config=tmp_path / "folder" / "tuned.json").report
    assert report.tuning_gain and report.save_error in report.notes


def test_progress_moves_forward(world, path, monkeypatch):
    monkeypatch.setattr(progress, "_INTERVAL", 0)
    events = []
    with progress.listening(events.append):
        report = autotune(SMALL, (), budget=10, config=path).report
    searching = [event for event in events if event.fraction is not None]
    assert list(dict.fromkeys(event.phase for event in searching)) == ["kernels", "model", "measure"]
    assert [event.fraction for event in searching] == sorted(event.fraction for event in searching)
    assert events[-1].trials == report.trials
    assert events[-1].best_ms == pytest.approx(report.compiled_ms)


def test_optuna_is_quiet_and_its_studies_are_reachable(world, path):
    records, handler, logger = [], logging.Handler(), logging.getLogger("optuna")
    handler.emit = records.append
    verbosity = optuna.logging.get_verbosity()
    logger.addHandler(handler)
    try:
        studies = autotune(SMALL, (), budget=20, config=path).report.studies
    finally:
        logger.removeHandler(handler)
    assert not records and optuna.logging.get_verbosity() == verbosity
    assert studies[Spec(40).signature].best_trial.user_attrs["knobs"] == BEST.knobs
    assert [study.best_value for name, study in studies.items() if name.startswith("model-")] == [pytest.approx(0.089)]
    assert all(trial.state.is_finished() for study in studies.values() for trial in study.trials)


def test_the_time_left_follows_the_trials_where_they_run_out_first(world, path):
    events = []
    with progress.listening(events.append):
        autotune(LARGE, 0, budget=3600, trials=40, config=path)
    last = [event for event in events if event.trials][-1]
    assert last.remaining < 60
