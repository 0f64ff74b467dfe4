"""The compiler's work grows with a model's depth and no faster, and none of it is done twice."""

import cProfile
import json
import pstats
import subprocess
import sys
import tracemalloc

import pytest
import torch
import torch.nn.functional as F

from tests.plans import default_plan, schedule_of
from tests.support import capture


def blocks(x, *weights):
    for query, key, value in zip(*[iter(weights)] * 3, strict=True):
        normed = F.layer_norm(x, [16])
        x = x + F.scaled_dot_product_attention(*(F.linear(normed, weight) for weight in (query, key, value)))
    return x


def planned(depth, frozen):
    """Python calls stand for time, which a busy machine would blur."""
    inputs = [torch.randn(1, 2, 8, 16), *(torch.randn(16, 16) for _ in range(3 * depth))]
    graph = capture(blocks, inputs, range(1, len(inputs))).graph
    tracemalloc.start()
    with cProfile.Profile() as profile:
        plan = default_plan(graph, frozen=frozen)
        schedule_of(plan)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return pstats.Stats(profile).total_calls, peak, {spec.signature for spec, _ in plan.tunable()}


@pytest.mark.parametrize("frozen", [pytest.param(False, marks=pytest.mark.slow), True], ids=["guarded", "frozen"])
def test_ten_times_the_layers_take_at_most_eleven_times_the_work_and_no_new_kernel(frozen):
    (calls, peak, kernels), (more_calls, higher_peak, same_kernels) = planned(6, frozen), planned(60, frozen)
    assert more_calls <= 11 * calls and higher_peak <= 11 * peak and kernels == same_kernels


def test_nothing_is_built_again_in_this_process_or_in_a_new_one(tmp_path, monkeypatch, device):
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path))
    script = f"""
import torch, nbtune
def builds():
    model = torch.nn.Sequential(torch.nn.Linear(24, 24), torch.nn.GELU(), torch.nn.LayerNorm(24)).eval().to("{device}")
    return nbtune.compile(model, torch.randn(5, 24, device="{device}"), strict=True, target="sm90").report.builds
print([builds(), builds()])
"""
    first, second = (json.loads(subprocess.check_output([sys.executable, "-c", script])) for _ in range(2))
    assert first[0] > 0 and [first[1], *second] == [0, 0, 0]
