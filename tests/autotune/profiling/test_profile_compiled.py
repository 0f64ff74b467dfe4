import pytest
import torch

import nbtune
from compiler.frontend import controller_of
from tests.autotune.profiling.samples import Block, Net, assert_sums, row_of


class Broken(Block):
    def forward(self, x):
        hidden = self.up(x)
        torch._dynamo.graph_break()
        return self.down(hidden)


@pytest.mark.parametrize("kind", ["frozen", "unfrozen", "broken"])
def test_steps_go_to_their_lines_beside_the_eager_original(device, kind):
    model, x = Net(), torch.randn(16, 32, device=device)
    if kind == "broken":
        model.blocks[1] = Broken(32)
    fast = nbtune.compile(model.eval().to(device), x, freeze=kind == "frozen", strict=True)
    programs, notes, answer = controller_of(fast).programs, controller_of(fast).notes, fast(x)
    profile = nbtune.profile(fast, x)
    assert profile.compiled and not profile.eager.compiled
    gemm = 2 * 16 * 32 * 128
    for each in (profile, profile.eager):
        assert_sums(each)
        assert row_of(each, "self.up(normed)").flops == gemm * (1 if kind == "broken" else 2)
        gemms = {row.module: row.flops for row in each.modules if row.flops}
        assert gemms == {f"blocks.{index}.{name}": gemm for index in (0, 1) for name in ("up", "down")}
    assert any(row.op.endswith("+ relu") and row.ms > 0 for row in profile.kernels)
    assert all(row.code for row in profile.lines if row.file)
    assert "Eager" in repr(profile) and profile.to_dict()["eager"]["ms"] == profile.eager.ms
    assert controller_of(fast).programs == programs and controller_of(fast).notes == notes
    assert torch.equal(fast(x), answer)


def test_a_convolution_keeps_its_time_when_a_norm_is_folded_into_it(device):
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8)).eval().to(device)
    x = torch.randn(1, 8, 8, 8, device=device)
    fast = nbtune.compile(model, x, freeze=True, strict=True)
    assert "fold_batch_norm" in fast.report.fusions
    assert [row.module for row in nbtune.profile(fast, x).modules if row.flops] == ["0"]


def test_nothing_is_compiled(monkeypatch):
    model, x = Block(32).eval(), torch.randn(16, 32)
    waiting, fast = nbtune.compile(model), nbtune.compile(model, x, freeze=True, strict=True)
    monkeypatch.setattr("compiler.frontend.compilation.specialize", None)
    for profile in (nbtune.profile(waiting, x), nbtune.profile(fast, x[:5])):
        assert not profile.compiled and "not compiled for these inputs" in profile.notes[0]


def test_a_compiled_model_within_a_function(device):
    model, x = Block(32).eval().to(device), torch.randn(16, 32, device=device)
    fast = nbtune.compile(model, x, freeze=True, strict=True)
    profile = nbtune.profile(lambda x: fast(x).sum(), x)
    assert_sums(profile)
    assert row_of(profile, "self.up(").flops == 2 * 16 * 32 * 128
    assert {row.module for row in profile.modules if row.flops} == {"Block.up", "Block.down"}
    assert {"aten::sum", "addmm + relu"} <= {row.op for row in profile.kernels}


@pytest.mark.gpu
def test_a_gpu_bound_calls_kernels_account_for_its_time():
    model, x = Net(2048).eval().cuda().half(), torch.randn(8192, 2048, device="cuda").half()
    profile = nbtune.profile(nbtune.compile(model, x, freeze=True, strict=True), x)
    for each in (profile, profile.eager):
        assert each.verdict.bound == "compute" and each.waiting_ms < 0.2 * each.ms
        assert sum(row.ms for row in each.lines if row.flops) > 0.7 * each.ms
    assert profile.peaks.dtype == "float16"
