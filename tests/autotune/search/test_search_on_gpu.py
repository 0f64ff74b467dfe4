"""The worker and the whole search on a real GPU."""

from contextlib import closing

import pytest
import torch
from torch import nn

import nbtune
from autotune.workers.local import LocalWorker
from compiler.engine.bench import SPILLS, Bench
from compiler.frontend import controller_of
from compiler.kernels.candidate import Candidate
from compiler.support.errors import KernelError
from tests.processes import descendants_running

pytestmark = pytest.mark.gpu


def blocks(depth):
    torch.manual_seed(0)
    layers = [layer for _ in range(depth) for layer in (nn.Conv2d(128, 128, 3, padding=1), nn.ReLU())]
    x = torch.randn(1, 128, 14, 14, device="cuda", dtype=torch.half)
    return nn.Sequential(*layers).eval().cuda().half(), x


def picks(fast):
    return {kernel.signature: (kernel.variant, kernel.knobs) for kernel in fast.report.kernels}


def test_an_illegal_access_or_a_lack_of_memory_costs_one_trial_and_not_our_context():
    with closing(LocalWorker("tests.autotune.search.gpu_faults:HarmfulTimer")) as worker:
        model, x = blocks(1)
        fast = nbtune.compile(model, x, freeze=True, strict=True)
        before, executable = fast(x), controller_of(fast).programs[0].executable
        spec = next(spec for spec, _ in executable.plan.tunable() if spec.kind == "convolution")
        fine = executable.picks[spec.signature]
        candidates = [fine, Candidate("greedy"), Candidate("aten"), Candidate("illegal"), fine]
        first, greedy, aten, illegal, last = (worker.submit(spec, each).result() for each in candidates)
    assert "out of memory" in greedy.reason and "illegal memory access" in illegal.reason
    assert aten.time_us, aten.reason
    assert 1 < first.time_us < 100 and 1 < last.time_us < 100
    assert torch.equal(fast(x), before)


def test_a_candidate_that_spills_much_is_not_launched():
    model = nn.Sequential(nn.Conv2d(1024, 512, 1), nn.ReLU()).eval().cuda().half()
    x = torch.randn(32, 1024, 14, 14, device="cuda", dtype=torch.half).contiguous(memory_format=torch.channels_last)
    plan = controller_of(nbtune.compile(model, x, freeze=True, strict=True)).programs[0].executable.plan
    bench = Bench(next(spec for spec, _ in plan.tunable() if spec.kind == "convolution"), x.device)
    knobs = {"block_m": 128, "block_n": 32, "block_k": 256, "early_loads": 1, "split": 1, "stages": 1}
    with pytest.raises(KernelError, match=SPILLS):
        bench.load(Candidate.of("pointers", **knobs, warps=1))
    bench.load(Candidate.of("pointers", **knobs, warps=8))()
    bench.check_again()


def test_a_search_keeps_its_budget_and_its_file_serves_again_and_for_a_deeper_model(tmp_path):
    options = {"config": tmp_path / "tuned.json", "freeze": True, "strict": True}
    tuned = nbtune.autotune(*blocks(4), budget=12, **options)
    report = tuned.report
    assert report.search_seconds <= 14 and report.kernel_trials > 10 and report.model_trials, report
    assert report.speedup and report.triton_kernels and not report.fallbacks and not report.failed_trials, report
    assert not descendants_running("autotune.workers")
    again = nbtune.autotune(*blocks(4), budget=12, **options)
    assert (again.report.trials, again.report.config_match, picks(again)) == (0, "exact", picks(tuned))
    assert nbtune.autotune(*blocks(6), budget=2, **options).report.kernel_trials == 0
