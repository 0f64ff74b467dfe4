import copy
import json
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import nbtune
from autotune.profiling import tracer, work
from compiler.support.torch_private import has_global_hooks, has_hooks
from tests.autotune.profiling.samples import Block, Net, assert_sums, line_of, row_of


def test_time_memory_and_arithmetic_go_to_their_lines_and_modules(device):
    profile = nbtune.profile(Net().eval().to(device), torch.randn(16, 32, device=device))
    assert_sums(profile)
    up, relu = row_of(profile, "self.up("), row_of(profile, "torch.relu")
    assert (up.line, up.flops) == (line_of(Block, "self.up("), 2 * 2 * 16 * 32 * 128)
    assert (relu.launches, relu.allocated_bytes, relu.moved_bytes) == (2, 2 * 16 * 128 * 4, 4 * 16 * 128 * 4)
    caller = row_of(profile, "block(x)")
    assert caller.launches == 0 and caller.total_allocated_bytes == profile.allocated_bytes
    assert 2 * 16 * 128 * 4 <= profile.peak_bytes < profile.allocated_bytes
    tree = [(row.module, row.kind) for row in profile.modules]
    assert tree[:4] == [("", "Net"), ("blocks", "ModuleList"), ("blocks.0", "Block"), ("blocks.0.norm", "LayerNorm")]
    assert len(tree) == 10 and profile.eager is None
    assert profile.verdict.name == "launch-bound"


def test_the_whole_is_the_calls_wall_time_and_python_counts():
    def model(x):
        time.sleep(0.04)
        return x + 1

    profile = nbtune.profile(model, torch.ones(4))
    assert_sums(profile)
    assert 40 <= profile.ms < 80
    assert row_of(profile, "sleep").waiting_ms > 0.95 * profile.ms


@pytest.mark.parametrize("bound", ["compute", "memory"])
def test_the_verdict(device, bound):
    side = 8192 if device == "cuda" else {"compute": 512, "memory": 2048}[bound]
    model = (lambda x: x @ x) if bound == "compute" else (lambda x: x + x)
    profile = nbtune.profile(model, torch.randn(side, side, device=device))
    assert profile.verdict.bound == bound and profile.verdict.advice


def test_arithmetic_is_counted_as_torch_counts_it(device):
    def model(image, filters, rows):
        F.conv2d(image, filters, stride=2, padding=1, groups=2)
        F.conv_transpose2d(image, filters, stride=2)
        F.conv1d(image[:, :4, 0], filters[:, :, 0], padding="same", dilation=2)
        return torch.einsum("bhik,bhjk->bhij", rows, rows), F.linear(rows, rows[0, 0])

    inputs = tuple(torch.randn(shape, device=device) for shape in ((2, 8, 9, 9), (8, 4, 3, 3), (2, 3, 16, 8)))
    with FlopCounterMode(display=False) as counter:
        model(*inputs)
    assert sum(row.flops for row in nbtune.profile(model, inputs).kernels) == counter.get_total_flops()
    attention = nbtune.profile(F.scaled_dot_product_attention, (inputs[2],) * 3)
    assert sum(row.flops for row in attention.kernels) == 4 * 2 * 3 * 16 * 16 * 8
    recurrent = nbtune.profile(nn.LSTM(8, 8).eval().to(device), inputs[2][0])
    assert sum(row.flops for row in recurrent.kernels) == 2 * 3 * 16 * 2 * 4 * 8 * 8


def test_dtypes_are_known_by_the_names_that_they_have_on_windows():
    gemm = {"Input Dims": [[2, 3], [3, 4]], "Input type": ["struct c10::Half"] * 2}
    assert work.arithmetic("aten::mm", gemm) == work.Work(48, 0, "float16")
    assert work.traffic("aten::neg", {"Input Dims": [[5]], "Input type": ["__int64"]}, result_bytes=40) == 80


def test_work_on_another_kind_of_device_is_said_to_be_unseen():
    (note,) = nbtune.profile(torch.relu, torch.ones(4, device="meta")).notes
    assert "work on meta" in note


def test_a_library_model_points_at_its_own_lines():
    resnet = pytest.importorskip("torchvision.models.resnet")
    profile = nbtune.profile(resnet.BasicBlock(8, 8).eval(), {"x": torch.randn(1, 8, 8, 8)})
    assert {row.file for row in profile.lines if row.launches} == {resnet.__file__}
    assert row_of(profile, "self.conv2(").flops == 2 * 64 * 8 * 8 * 9


def test_a_training_step_acts_once(capsys):
    def step_of(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        def step(x, scale):
            print("step")
            model(x.mul_(scale)).square().sum().backward()
            optimizer.step()

        return step

    model, x, tracing = (
        nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()),
        torch.randn(4, 8),
        sys.gettrace(),
    )
    twin, given = copy.deepcopy((model, x))
    torch.manual_seed(1)
    profile = nbtune.profile(step_of(model), x, kwargs={"scale": 1.001})
    assert row_of(profile, "backward").flops == 2 * (2 * 4 * 8 * 8) and "made once" in profile.notes[0]
    assert capsys.readouterr().out == "step\n" and sys.gettrace() is tracing
    torch.manual_seed(1)
    step_of(twin)(given, 1.001)
    torch.testing.assert_close((model.state_dict(), x), (twin.state_dict(), given), rtol=0, atol=0)
    assert not has_global_hooks() and not any(map(has_hooks, model.modules()))


def test_a_call_is_repeated_on_a_copy_of_what_it_changes(capsys):
    model, seen = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()), []

    def forward(x):
        print("call")
        seen.append(x.mul_(1.001))
        return model(x)

    x, before, random = torch.ones(4, 8), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert not nbtune.profile(forward, x).notes
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not seen and x.eq(1).all() and not capsys.readouterr().out and torch.equal(torch.get_rng_state(), random)


def test_a_cache_does_not_run_past_its_end():
    cache, position = torch.zeros(2, 4), torch.zeros(1, dtype=torch.long)

    def decode(x):
        cache.index_copy_(0, position, x)
        position.add_(1)

    nbtune.profile(decode, torch.ones(1, 4))
    assert position == 0 and not cache.any()


def test_recorded_gradients_are_pointed_out():
    model, x = nn.Linear(8, 8), torch.ones(8)
    assert "no_grad" in nbtune.profile(model, x).verdict.advice[0]
    assert "no_grad" not in nbtune.profile(model.eval(), x).verdict.advice[0]


def test_a_long_python_loop_is_cut_short_and_says_so(monkeypatch):
    def model(x):
        for _ in range(500):
            x = x.view(-1)
        return x + 1

    monkeypatch.setattr(tracer, "MOST_MARKERS", 50)
    profile = nbtune.profile(model, torch.ones(4))
    assert_sums(profile)
    assert profile.launches == 1 and "outermost line" in profile.notes[0]


def test_errors():
    with pytest.raises(RuntimeError, match="normalized_shape") as caught:
        nbtune.profile(Net(), torch.ones(2, 3))
    assert any("self.norm(x)" in str(entry.statement) for entry in caught.traceback)
    for model, words in ((Net, "an instance"), (torch.ones(2), "uncalled"), (nn.LazyLinear(2), "lazy layers")):
        with pytest.raises(nbtune.NbtuneError, match=words):
            nbtune.profile(model, torch.ones(2))
    with torch.autograd.profiler.profile(), pytest.raises(nbtune.NbtuneError, match="Another profiler"):
        nbtune.profile(torch.relu, torch.ones(2))


def test_exports(tmp_path):
    profile = nbtune.profile(Net().eval(), torch.randn(16, 32))
    data = json.loads(json.dumps(profile.to_dict(), allow_nan=False))
    assert data["ms"] == profile.ms and data["verdict"]["name"] == "launch-bound"
    profile.export_trace(tmp_path / "trace.json")
    names = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"aten::linear", "blocks", f"samples.py:{line_of(Block, 'relu')} hidden = torch.relu(hidden)"} <= names
    with pytest.raises(nbtune.NbtuneError, match="Cannot write"):
        profile.export_trace(tmp_path / "missing" / "trace.json")
    pytest.importorskip("pandas")
    for by, first in (("line", "file"), ("module", "module"), ("kernel", "kernel")):
        frame = profile.to_dataframe(by)
        assert frame.columns[0] == first and frame["share"].sum() == pytest.approx(1)
    with pytest.raises(nbtune.NbtuneError, match="'line', 'module' or 'kernel'"):
        profile.to_dataframe("op")


def test_a_script_gets_text_and_no_noise_from_the_profiler():
    script = "import nbtune, torch; print(nbtune.profile(lambda x: x.set_(x + 1), torch.ones(4)))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "launch-bound" in done.stdout and "1 x aten::add" in done.stdout
    assert not done.stderr
