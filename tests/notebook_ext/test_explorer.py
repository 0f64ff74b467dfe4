"""The explorer through its widgets: kernels on a simulated GPU, and fusions with the real compiler."""

import gc
import math
import pickle
import statistics

import pytest
import torch
from torch import nn

import nbtune
from autotune.measure.speedup import Comparison
from autotune.search.importance import importances
from autotune.workers import Outcome
from benchmarks.replay_search import RECORDED, Recording
from compiler.frontend import controller_of
from compiler.kernels.candidate import Candidate
from compiler.support.errors import UsageError
from tests.autotune.search.simulation import BEST, DEFAULT, Spec, World

pytestmark = pytest.mark.filterwarnings("ignore:Nothing in tuned.json was used")

MODEL = {40: 2, 9: 1}
BIG = Spec(40).signature


@pytest.fixture
def path(tmp_path):
    (tmp_path / "tuned.json").write_text('{"nbtune_config": 1, "devices": []}')
    return tmp_path / "tuned.json"


@pytest.fixture
def world(monkeypatch):
    return World().install(monkeypatch)


def turn(pane, **knobs):
    for name, value in knobs.items():
        pane.knobs[name].value = value


def test_a_searched_kernel_shows_its_trials_and_the_knobs_that_mattered(world, path):
    world.alone_us = lambda spec, candidate: spec.size * (1 + abs(math.log2(candidate.knobs.get("block", 1) / 128)))
    fast = nbtune.autotune(MODEL, 0, budget=30, config=path)
    pane = fast.report.explore().kernels
    timed = sum(spec.size == 40 for spec, _ in world.timed)
    assert pane.choice.value == BIG and f"{timed} timed alone" in pane.trials.value
    shares = pane.kernel.importances("tiled")
    assert next(iter(shares)) == "block" and "Which knobs mattered" in pane.trials.value
    pane.choice.index = 1
    assert "m=9" in pane.about.value and pane.candidate == fast.executable.picks[Spec(9).signature]


def test_a_knob_is_timed_then_kept_and_the_config_brings_it_back(world, path):
    fast = nbtune.compile(MODEL, 0, config=path)
    explorer = fast.report.explore()
    pane, before = explorer.kernels, fast.report.compiled_ms
    assert pane.candidate == DEFAULT and "Too few trials" in pane.trials.value
    turn(pane, **BEST.knobs)
    pane.time.click()
    assert "Alone it takes 40 µs" in explorer.status.value and "x faster" in explorer.attempts.value
    assert fast.executable.picks[BIG] == DEFAULT
    pane.keep.click()
    assert fast.executable.picks[BIG] == BEST and fast.report.compiled_ms < before
    again = nbtune.compile(MODEL, 0, config=path)
    assert (again.executable.picks[BIG], again.report.config_match) == (BEST, "exact")
    assert again.report.explore().kernels.kernel.times[BEST] == pytest.approx(40)


def test_a_slow_kernels_time_has_no_exponent(world):
    world.alone_us = lambda spec, candidate: 1234.0
    fast = nbtune.compile(MODEL, 0)
    explorer = fast.report.explore()
    explorer.kernels.time.click()
    assert "Alone it takes 1,234 µs" in explorer.status.value


def test_a_slower_choice_that_the_user_keeps_replaces_the_searchs(world, path):
    fast = nbtune.autotune(MODEL, 0, budget=30, config=path)
    explorer = fast.report.explore()
    explorer.kernels.variant.value = "aten"
    explorer.kernels.keep.click()
    again = nbtune.autotune(MODEL, 0, budget=30, config=path)
    assert (again.executable.picks[BIG], again.report.trials) == (Candidate("aten"), 0)


def test_neighbours_give_trials_where_there_was_no_search(world):
    fast = nbtune.compile(MODEL, 0)
    explorer = fast.report.explore()
    explorer.kernels.survey.click()
    assert "Timed 7 more" in explorer.status.value and "Which knobs mattered" in explorer.kernels.trials.value
    assert world.open_workers == 1


def test_infeasible_knobs_cannot_be_timed(world):
    fast = nbtune.compile(MODEL, 0)
    pane = fast.report.explore().kernels
    turn(pane, block=256, stages=5)
    assert pane.time.disabled and pane.keep.disabled and "too much shared memory" in pane.objection.value


@pytest.mark.parametrize("cause", ["worker", "check", "save", "interrupt"])
def test_a_change_that_fails_leaves_the_model_and_the_config_as_they_were(world, path, cause):
    fast = nbtune.autotune(MODEL, 0, trials=1, config=path)
    explorer, picks = fast.report.explore(), fast.executable.picks

    def fault(spec, candidate):
        if cause == "interrupt":
            raise KeyboardInterrupt
        return Outcome(reason="it crashed") if cause == "worker" else None

    world.fault, world.problem, world.assembled = fault, "wrong" if cause == "check" else None, []
    if cause == "save":
        path.write_text("not JSON")
    saved = path.read_text()
    turn(explorer.kernels, **BEST.knobs)
    explorer.kernels.keep.click()
    assert "nbt-is-error" in explorer.status.value and not explorer.kernels.keep.disabled
    assert (fast.executable.picks, path.read_text()) == (picks, saved)
    assert bool(world.assembled) == (cause == "check")  # What the worker has not proved never runs here.


def small_net(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU()).eval().to(device), torch.randn(16, 32, device=device)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_fusion_is_timed_and_kept(device, path, freeze):
    model, x = small_net(device)
    fast = nbtune.compile(model, x, config=path, strict=True, freeze=freeze)
    explorer = fast.report.explore()
    explorer.fusions.switches["epilogue"].value = False
    explorer.fusions.time.click()
    (attempt,) = explorer.explorer.attempts
    assert attempt.before.ms > 0 and attempt.after.ms > 0 and fast.report.disabled == []
    explorer.fusions.keep.click()
    assert "The model now uses it" in explorer.status.value and explorer.fusions.keep.disabled
    for each in (fast, nbtune.compile(model, x, config=path, strict=True, freeze=freeze)):
        assert (each.report.disabled, len(each.report.kernels)) == (["epilogue"], 2)
        torch.testing.assert_close(each(x), model(x))


def test_a_model_that_runs_eagerly_can_be_explored_and_won_back(path, monkeypatch):
    model, x = small_net()
    monkeypatch.setattr(Comparison, "favours_eager", True)
    fast = nbtune.autotune(model, x, trials=1, config=path, strict=True)
    explorer = fast.report.explore()
    switch = explorer.fusions.switches["epilogue"]
    for button in (explorer.fusions.time, explorer.fusions.keep):
        switch.value = not explorer.explorer.fusions["epilogue"]
        button.click()
        assert "nbt-is-done" in explorer.status.value and not controller_of(fast).programs
        assert str(fast.report).count("No plan was measurably faster") == 1
    monkeypatch.setattr(Comparison, "favours_eager", False)
    switch.value = not switch.value
    explorer.fusions.keep.click()
    assert fast.report.mode == "cpu" and controller_of(fast).programs and "No plan" not in str(fast.report)
    torch.testing.assert_close(fast(x), model(x))


def test_the_interpreter_checks_a_change_but_shows_no_time():
    fast = nbtune.compile(*small_net(), executor="interpreter", strict=True)
    explorer = fast.report.explore()
    explorer.fusions.switches["epilogue"].value = False
    explorer.fusions.time.click()
    assert "1 → 2 launches" in explorer.attempts.value and " ms" not in explorer.attempts.value
    assert explorer.fusions.keep.disabled and not explorer.kernels.buttons.children
    source, warps = explorer.kernels.source.value, explorer.kernels.knobs["warps"]
    warps.index = warps.index - 1 if warps.index else 1
    assert "triton" in source and source != explorer.kernels.source.value


def test_exploring_a_model_in_training_leaves_its_gradients_and_the_random_state_alone(path):
    model, x = small_net()
    fast = nbtune.compile(model.append(nn.Dropout()).train(), x, config=path, strict=True)
    explorer, state = fast.report.explore(), torch.get_rng_state()
    explorer.fusions.switches["epilogue"].value = False
    explorer.fusions.time.click()
    explorer.fusions.keep.click()
    assert fast.report.disabled == ["epilogue"] and model[0].weight.grad is None
    assert torch.equal(torch.get_rng_state(), state)


def test_an_explorer_does_not_keep_its_model_alive():
    fast = nbtune.compile(*small_net(), strict=True)
    explorer, report = fast.report.explore(), fast.report
    del fast
    gc.collect()
    explorer.fusions.switches["epilogue"].value = False
    explorer.fusions.time.click()
    assert "model is gone" in explorer.status.value
    for each in (report, pickle.loads(pickle.dumps(report))):
        with pytest.raises(UsageError, match="no compiled model"):
            each.explore()


@pytest.mark.gpu
def test_a_knob_is_timed_in_the_worker_and_kept_on_the_gpu(path):
    model, x = (each.half() for each in small_net("cuda"))
    fast = nbtune.compile(model, x, config=path, strict=True, freeze=True)
    explorer = fast.report.explore()
    pane = explorer.kernels
    other = next(each for each in pane.kernel.space.suggestions[1:] if each.settings)
    pane.variant.value = other.variant
    turn(pane, **other.knobs)
    for button in (pane.time, pane.keep):
        button.click()
        assert "nbt-is-done" in explorer.status.value
    explorer.close()
    for each in (fast, nbtune.compile(model, x, config=path, strict=True, freeze=True)):
        assert each.report.kernels[0].knobs == other.knobs
        torch.testing.assert_close(each(x), model(x), atol=2e-3, rtol=2e-3)


def test_on_an_h100s_timings_the_knobs_rank_as_their_mean_effects_do():
    times = Recording.read(RECORDED / "reduction.json").times_us
    trials = [(candidate.knobs, time) for candidate, time in times.items() if time and candidate.settings]

    def effect(name):
        values = {knobs[name] for knobs, _ in trials}
        means = [statistics.geometric_mean(time for knobs, time in trials if knobs[name] == each) for each in values]
        return max(means) / min(means)

    assert list(importances(trials)) == sorted(trials[0][0], key=effect, reverse=True)


def keep_off(explorer):
    explorer.fusions.switches["epilogue"].value = False
    explorer.fusions.keep.click()
    return explorer.status.value


def test_a_later_search_in_the_config_is_not_replaced(world, path):
    old = nbtune.autotune(MODEL, 0, trials=1, config=path)
    explorer = old.report.explore()
    nbtune.autotune(MODEL, 0, budget=30, config=path)
    searched = path.read_text()
    assert "a later result" in keep_off(explorer) and path.read_text() == searched


def test_two_explorers_stay_in_step_and_a_double_click_keeps_once(world, path):
    fast = nbtune.autotune(MODEL, 0, trials=1, config=path)
    first, second = fast.report.explore(), fast.report.explore()
    keep_off(first)
    first.fusions.keep.click()
    assert "Kept epilogue off" in first.status.value
    assert not second.fusions.switches["epilogue"].value and second.fusions.keep.disabled
    second.fusions.switches["epilogue"].value = True
    second.fusions.keep.click()
    assert first.fusions.switches["epilogue"].value and "epilogue" not in fast.report.disabled


def test_nothing_is_timed_in_another_mode_than_the_examples():
    model, x = small_net()
    fast = nbtune.compile(model, x, strict=True)
    explorer, before = fast.report.explore(), fast.report.to_dict()
    model.train()
    assert "Call .eval()" in keep_off(explorer) and fast.report.to_dict() == before
