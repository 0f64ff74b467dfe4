"""The time goes to the right text, and the advice fits its cause."""

import importlib
import os
import time

import numpy as np
import pytest
import torch

import nbtune
from autotune.measure.speedup import Comparison
from tests.autotune.profiling.samples import Block, assert_sums, row_of

BEFORE = """import torch
def net(x):
    h = x @ x.T
    return h.relu()
"""
AFTER = BEFORE.replace("    h = x @ x.T", "    x = x + 1\n    h = x @ x.T")


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """A module that was profiled and compiled, and whose file was then edited."""
    (path := tmp_path / f"{tmp_path.name}.py").write_text(BEFORE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(path.stem)
    assert row_of(nbtune.profile(module.net, torch.ones(8, 8)), "x @ x.T").line == 3
    path.write_text(AFTER)
    os.utime(path, (time.time() + 5,) * 2)
    return module


def test_after_a_reload_the_times_lie_over_the_new_text(edited):
    profile = nbtune.profile(importlib.reload(edited).net, torch.ones(8, 8))
    assert [(row.line, row.code) for row in profile.lines if row.flops] == [(4, "h = x @ x.T")]
    assert "x = x + 1" in profile.sources[edited.__file__][2] and not profile.notes


def test_after_a_reload_the_card_quotes_the_new_text(edited):
    report = nbtune.compile(importlib.reload(edited).net, torch.ones(8, 8), strict=True).report
    lines = AFTER.splitlines()
    origins = [origin for kernel in report.kernels for origin in kernel.origins]
    assert origins and all(origin.code == lines[origin.line - 1].strip() for origin in origins)


def test_without_a_reload_they_never_lie_over_the_new_text(edited):
    old = edited.net
    assert row_of(nbtune.profile(old, torch.ones(8, 8)), "x @ x.T").line == 3
    nbtune.profile(importlib.reload(edited).net, torch.ones(8, 8))
    profile = nbtune.profile(old, torch.ones(8, 8))
    assert not any(row.code for row in profile.lines) and "has changed since it was imported" in profile.notes[0]
    assert not any(profile.sources[edited.__file__])


def test_after_autoreload(shell, tmp_path, monkeypatch):
    (path := tmp_path / "autoreloaded.py").write_text(BEFORE)
    monkeypatch.syspath_prepend(tmp_path)
    for cell in (
        "%load_ext autoreload\n%autoreload 2\n%load_ext nbtune",
        "from autoreloaded import net",
        "%profile net(x)",
    ):
        shell.run_cell(cell).raise_error()
    path.write_text(AFTER)
    os.utime(path, (time.time() + 5,) * 2)
    profile = shell.run_cell("%profile net(x)").result
    assert [row.code for row in profile.lines if row.flops] == ["h = x @ x.T"]


def test_a_model_that_runs_eagerly_is_not_shown_as_compiled(monkeypatch):
    monkeypatch.setattr(Comparison, "is_loss", lambda *_: True)
    fast = nbtune.compile(Block(32).eval(), x := torch.randn(16, 32))
    profile = nbtune.profile(fast, x)
    assert not profile.compiled and profile.eager is None and "runs these inputs eagerly" in profile.notes[0]
    for shown in (repr(fast.report), fast.report._repr_html_().partition("</style>")[2]):
        assert "eagerly" in shown and not any(word in shown for word in ("Kernels", "Fusions", "Launches"))
    assert "<b>Not in use</b>" in shown


def sleeps(x):
    time.sleep(0.02)
    return x + 1


def uses_numpy(x):
    return torch.from_numpy(np.sort(np.tile(x.numpy(), 4000), axis=None)) + 1


def counts(x):
    total = 0
    for number in range(20_000):
        total += number
    return x + total


@pytest.mark.parametrize("function", [sleeps, uses_numpy, counts])
def test_time_outside_torch_is_not_told_to_use_a_larger_batch(function):
    profile = nbtune.profile(function, torch.randn(8, 8))
    assert_sums(profile)
    assert profile.verdict.bound == "host" and profile.kernels[0].kernel == "Work outside torch"
    assert not any("batch" in advice for advice in profile.verdict.advice)


def gated(x):
    return (x.sin() * x.cos()).tanh()


@pytest.mark.slow
def test_inductors_kernels_are_kernels_and_its_file_is_not_shown(device):
    compiled, x = torch.compile(gated), torch.randn(1024, 1024, device=device)
    compiled(x)
    profile = nbtune.profile(compiled, x)
    assert_sums(profile)
    assert [("_fused_" in row.kernel, row.launches) for row in profile.kernels if row.launches] == [(True, 1)]
    assert set(profile.sources) <= {__file__} and not any("has changed" in note for note in profile.notes)
