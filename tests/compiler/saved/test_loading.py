"""What a load does and leaves out: no tracing and no tuning, and no check only of what was proven on this machine."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbtune
from compiler.frontend import controller_of
from compiler.ir.device import target_device
from compiler.kernels import registry
from compiler.kernels.candidate import Choices
from compiler.runtime import launch
from compiler.saved import checked_runner
from compiler.saved.contents import Tuning
from compiler.verify import checking, verified_cache
from tests.compiler.saved.support import SAMPLE_3, compiled, description_of, edited
from tests.models.support import executor_for

IN_A_NEW_PROCESS = """
import json, os, sys, torch, nbtune
path, executor, other_cache, ranged = sys.argv[1:]
torch.backends.cudnn.allow_tf32 = False
for _ in range(2):
    loaded = nbtune.load(path, strict=True, executor=executor)
    answer = loaded(torch.ones(4, 16, device=loaded.device)).tolist()
    nbtune.load(ranged, strict=True)(torch.ones(2, 3, dtype=torch.int64))
    heavy = [name for name in ("torch._dynamo", "optuna", "sympy", "tests") if name in sys.modules]
    print(json.dumps([answer, heavy, loaded.report.to_dict()]))
    os.environ["NBTUNE_CACHE_DIR"] = other_cache
"""


def second_best(key, device):
    return Choices(frozenset({"dead_taps"}), lambda spec: generated(spec)[1])


def generated(spec):
    return [each for each in registry.suggestions(spec, target_device("sm90")) if each.settings]


@pytest.fixture
def model():
    class OnlyHere(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    return OnlyHere(16, 32).eval()


@pytest.fixture
def saved(model, path):
    fast = compiled(model, torch.randn(4, 16), executor="interpreter", chooser=second_best)
    fast.save(path)
    return controller_of(fast).programs[0].executable


def interpreted(path, **options):
    return nbtune.load(path, executor="interpreter", **options)


def test_a_process_without_the_source_neither_traces_nor_tunes(device, model, path, tmp_path):
    executor, x = executor_for(device), torch.ones(4, 16, device=device)
    compiled(model.to(device), torch.randn_like(x), executor=executor).save(path)
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, path, executor, tmp_path / "other cache", SAMPLE_3]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, checked in zip(done.stdout.splitlines(), (False, True), strict=True):
        answer, heavy, report = json.loads(line)
        assert_close(torch.tensor(answer, device=device), model(x))
        assert (heavy, report["checked"], report["trials"], report["config_match"]) == ([], checked, 0, "exact")
        assert report["triton_kernels"] > 0
        assert checked or report["builds"] == 0


def test_a_warm_load_ranks_nothing_and_computes_no_reference(saved, model, path, monkeypatch):
    monkeypatch.setattr(registry, "suggestions", lambda *args: pytest.fail("it ranked candidates"))
    monkeypatch.setattr(checking, "Upcasting", lambda *args: pytest.fail("it computed a reference"))
    assert_close(interpreted(path)(torch.ones(4, 16)), model(torch.ones(4, 16)))


def test_the_tuning_travels_and_is_used_where_it_is_feasible(saved, model, path, cold):
    cold()
    tuning = Tuning.from_json(description_of(path)["tuning"])
    [(spec, _)] = saved.plan.tunable()
    assert (tuning.picks, tuning.disabled) == ({spec.signature: generated(spec)[1]}, {"dead_taps"})
    assert interpreted(path).report.config_match == "exact"
    assert tuning.choices(target_device("sm90")).pick(spec) is None
    assert replace(tuning, arch="sm90").choices(target_device("sm80")).pick(spec) == generated(spec)[1]
    for value in (1 << 20, "16"):
        edited(path, path, lambda d, value=value: d["tuning"]["picks"][spec.signature][1].update(block_m=value))
        loaded = interpreted(path, strict=True)
        assert (loaded.report.config_match, loaded.report.triton_kernels) == ("partial", 1)
        assert_close(loaded(torch.ones(4, 16)), model(torch.ones(4, 16)))


def test_a_kernel_that_is_wrong_on_another_machine_is_not_trusted(saved, model, path, cold, monkeypatch):
    cold()
    monkeypatch.setattr(launch.Generated, "__call__", lambda self, inputs, outputs, scratch: outputs[0].zero_())
    with pytest.raises(nbtune.NbtuneError, match="failed"):
        interpreted(path, strict=True)
    for _ in range(2):
        loaded = interpreted(path)
        assert (loaded.report.checked, [each.kind for each in loaded.report.fallbacks]) == (True, ["failed"])
        assert_close(loaded(torch.ones(4, 16)), model(torch.ones(4, 16)))


@pytest.mark.parametrize("error", [checking.UnsuitableError("it is off"), torch.OutOfMemoryError()])
def test_a_check_of_the_whole_that_fails_is_reported_and_proves_nothing(error, saved, model, path, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(checked_runner, "Expectation", fail)
    for _ in range(2):
        loaded = nbtune.load(path)
        assert loaded.report.checked
        assert ("it is off" if error.args else "too short") in repr(loaded.report)
        assert_close(loaded(torch.ones(4, 16)), model(torch.ones(4, 16)))


def test_a_proof_holds_for_one_file_release_and_device(saved, path, monkeypatch):
    assert not interpreted(path).report.checked
    for owner, name, value in [
        (torch, "__version__", "2.99.0"),
        (verified_cache, "_own_source", lambda: "edited"),
        (verified_cache, "describe", lambda device: target_device("sm80")),
        (torch.backends.cudnn, "allow_tf32", not torch.backends.cudnn.allow_tf32),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert interpreted(path).report.checked
    assert interpreted(edited(path, path, lambda description: description.update(name="Other"))).report.checked
