import pytest
import torch

import nbtune
from autotune.measure.memory import eager_bytes
from tests.models.support import executor_for

SIZE = 64 * 64 * 4


def chain(x):
    return x.t().sin().cos().exp().add_(1)


def test_eagers_peak_counts_what_lives_at_once_and_no_view_or_input(device):
    x = torch.ones(64, 64, device=device)
    assert eager_bytes(lambda: chain(x), x.device) == 2 * SIZE
    assert eager_bytes(lambda: [x.sin() for _ in range(5)], x.device) == 5 * SIZE


def test_a_fused_chain_needs_only_its_argument_and_its_result(device):
    report = nbtune.compile(chain, torch.ones(64, 64, device=device), strict=True).report
    copied_out = SIZE if device == "cuda" else 0
    assert (report.eager_bytes, report.compiled_bytes) == (2 * SIZE, 2 * SIZE + copied_out)


def test_no_figure_is_given_for_a_model_that_partly_runs_eagerly():
    def branching(x):
        return x.sin() if x.sum() > 0 else x.cos()

    report = nbtune.compile(branching, torch.ones(64, 64), executor=executor_for("cpu")).report
    assert report.fallbacks and report.compiled_bytes is None


@pytest.mark.gpu
def test_the_users_peak_statistics_stay():
    torch.empty(1 << 26, device="cuda")
    peak = torch.cuda.max_memory_allocated()
    nbtune.compile(chain, torch.ones(64, 64, device="cuda"), strict=True)
    assert torch.cuda.max_memory_allocated() >= peak
