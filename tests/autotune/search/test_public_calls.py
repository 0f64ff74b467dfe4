"""`compile` and `autotune` with the real compiler, on the CPU."""

import copy
import gc
import json
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import nbtune
from autotune.report import progress
from compiler.support.errors import NbtuneError


def small_net():
    torch.manual_seed(0)
    layers = [nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 1), nn.SiLU()]
    return nn.Sequential(*layers).eval(), torch.randn(1, 8, 8, 8)


def test_both_packages_offer_one_function_and_import_nothing_heavy():
    code = (
        "import sys, nbtune, autotune; from autotune import autotune as ours; assert ours is nbtune.autotune;"
        "print([name for name in ('optuna', 'triton', 'torch._dynamo') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[3], text=True) == "[]\n"


def test_compile_times_briefly_and_neither_searches_nor_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path))
    model, x = small_net()
    began = {}
    with progress.listening(lambda event: began.setdefault(event.phase, time.monotonic())):
        fast = nbtune.compile(model, x, strict=True)
    assert time.monotonic() - began["measure"] < 2
    report = json.loads(json.dumps(fast.report.to_dict()))
    assert (report["mode"], report["trials"], report["config_match"], report["triton_kernels"]) == ("cpu", 0, "none", 0)
    assert report["eager_ms"] > 0 and report["compiled_ms"] > 0 and report["fallbacks"] == []
    assert any("@triton.jit" in kernel["source"] for kernel in report["kernels"])
    assert not list(tmp_path.glob("*.json"))
    torch.testing.assert_close(fast(x), model(x))


def test_without_a_gpu_the_options_are_searched_once_and_the_report_says_so(tmp_path):
    model, x = small_net()
    path, state = tmp_path / "net.json", torch.get_rng_state()
    first = nbtune.autotune(model, x, budget="20s", trials=3, config=path, strict=True)
    assert first.report.model_trials > 0 == first.report.kernel_trials == first.report.failed_trials
    assert "by real CPU time" in str(first.report) and torch.equal(torch.get_rng_state(), state)
    assert "Sequential 1x8x8x8 float32" in path.read_text()
    second = nbtune.autotune(model, x, budget="20s", trials=3, config=path, strict=True)
    assert (second.report.trials, second.report.config_match) == (0, "exact")
    assert second.report.disabled == first.report.disabled
    for fast in (first, second):
        torch.testing.assert_close(fast(x), model(x))


def test_with_no_inputs_the_first_call_is_tuned(tmp_path):
    model, x = small_net()
    fast = nbtune.autotune(model, trials=1, config=tmp_path / "net.json", strict=True)
    assert "not compiled yet" in str(fast.report)
    torch.testing.assert_close(fast(x), model(x))
    assert fast.report.trials == 1 and (tmp_path / "net.json").exists()


def test_the_report_follows_later_calls_and_a_deep_copy_has_its_own():
    fast = nbtune.compile(nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval(), x := torch.randn(2, 4), strict=True)
    report, twin = fast.report, copy.deepcopy(fast)
    assert ".eval()" not in str(report) and twin.report.mode == "pending"
    twin(x)
    with torch.no_grad():
        fast.train()(x)
    assert ".eval()" in str(report) and ".eval()" not in str(twin.report) and twin.report.mode == "cpu"
    assert pickle.loads(pickle.dumps(report)).to_dict() == report.to_dict()


def test_the_interpreter_is_never_timed_nor_given_up_for_eager(tmp_path):
    x = torch.randn(4, 32)
    fast = nbtune.autotune(lambda x: (x * 2).relu(), x, config=tmp_path / "f.json", executor="interpreter", strict=True)
    report = fast.report
    assert (report.mode, report.speedup, report.compiled_ms, report.trials) == ("interpreter", None, None, 0)
    assert report.triton_kernels == 1 and torch.equal(fast(x), (x * 2).relu())


@pytest.mark.parametrize(
    "example",
    [
        lambda a, b: {"inputs": (a, b)},
        lambda a, b: {"inputs": {"a": a, "b": b}},
        lambda a, b: {"inputs": a, "kwargs": {"b": b}},
        lambda a, b: {"kwargs": {"a": a, "b": b}},
    ],
)
def test_inputs_are_a_tensor_a_tuple_or_keywords(example):
    a, b = torch.randn(2, 8)
    fast = nbtune.compile(lambda a, b: a - 2 * b, **example(a, b), strict=True)
    assert fast.report.mode == "cpu"
    torch.testing.assert_close(fast(a, b), a - 2 * b)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"disable": "epilog"}, "known fusions"),
        ({"disable": 3}, "names of fusions"),
        ({"kwargs": [1]}, "kwargs should map"),
        ({"inputs": {"input": 1}, "kwargs": {"input": 2}}, "Give it once"),
        ({"config": "no-such-file.json"}, "no-such-file.json"),
    ],
)
def test_a_bad_argument_gets_a_short_error(arguments, words):
    with pytest.raises(NbtuneError, match=words) as caught:
        nbtune.compile(nn.ReLU(), **arguments)
    assert len(str(caught.value).splitlines()) <= 2


def test_what_happens_before_the_first_good_call_is_not_its_cost():
    fast = nbtune.compile(torch.nn.Linear(3, 2).eval(), strict=True)
    with pytest.raises(RuntimeError):
        fast(torch.ones(4))
    assert nbtune.compile(torch.erf, torch.ones(1237), strict=True, target="sm90").report.builds
    began = time.monotonic()
    fast(torch.ones(3))
    assert fast.report.builds == 0 and 0 < fast.report.compile_seconds < time.monotonic() - began


def test_compiling_leaves_the_garbage_collector_as_it_was():
    before = gc.get_threshold()
    nbtune.compile(torch.sin, torch.ones(2), strict=True)
    with pytest.raises(nbtune.NbtuneError):
        nbtune.compile(torch.mm, torch.ones(2))
    assert gc.get_threshold() == before and gc.isenabled()
