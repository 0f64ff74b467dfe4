"""With the real onnxruntime."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import nbtune
from autotune.comparing import onnx_runtime
from autotune.comparing.contender import NoResultError
from autotune.comparing.measuring import measure

onnxruntime = pytest.importorskip("onnxruntime")
cpu_build = pytest.mark.skipif(onnx_runtime.CUDA in onnxruntime.get_available_providers(), reason="it has CUDA")


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 8)

    def forward(self, x, *, mask, unused, scale):
        y = self.layer(x) * mask * scale
        return {"y": y, "best": y.argmax(-1)}


def test_keywords_strided_inputs_and_a_dict_of_results(x):
    pytest.importorskip("onnxscript")
    keywords = {"unused": torch.ones(2), "mask": torch.rand(32, 1) > 0.2, "scale": 2.0}
    row = nbtune.compare(Masked().eval(), x.T, ["onnxruntime"], kwargs=keywords)["onnxruntime"]
    assert row.status == "ok" and row.steady_ms > 0 and row.error < 1e-6, row
    assert row.peak_bytes is None and "own allocations" in row.notes[0]


def test_a_model_that_cannot_be_exported(x):
    pytest.importorskip("onnxscript")
    row = nbtune.compare(lambda x: x if x.sum() > 0 else -x, x, ["onnxruntime"])["onnxruntime"]
    assert row.status == "failed" and row.reason.startswith("The export to ONNX failed") and "\n" not in row.reason


def test_one_command_installs_all_that_is_missing(net, x, monkeypatch):
    for name in ("onnxruntime", "onnx", "onnxscript"):
        monkeypatch.setitem(sys.modules, name, None)
    row = nbtune.compare(net, x, ["onnxruntime"])["onnxruntime"]
    assert row.status == "missing" and row.reason.endswith("pip install onnxruntime onnx onnxscript")


@cpu_build
def test_a_missing_provider_is_named_before_any_export(monkeypatch):
    monkeypatch.setattr("autotune.comparing.measuring.pooled_bytes", lambda device: 0)
    row = measure("onnxruntime", onnx_runtime.onnx_runtime, SimpleNamespace(device=torch.device("cuda", 0)))
    assert (row.status, row.steady_ms) == ("missing", None)
    assert "CUDAExecutionProvider" in row.reason and "pip install onnxruntime-gpu" in row.reason


@cpu_build
@pytest.mark.gpu
def test_a_model_on_a_gpu_is_not_timed_on_the_cpu(net, x):
    row = nbtune.compare(net.cuda(), x.cuda(), ["onnxruntime"])["onnxruntime"]
    assert row.steady_ms is None and "CUDAExecutionProvider" in row.reason and "onnxruntime-gpu" in row.reason


@pytest.fixture
def relu(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = '<ir_version: 8, opset_import: ["" : 18]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "relu.onnx")
    return tmp_path / "relu.onnx"


@cpu_build
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_whose_provider_did_not_start(relu):
    with pytest.raises(NoResultError, match="CUDAExecutionProvider did not start") as caught:
        onnx_runtime.open_session(relu, onnx_runtime.CUDA, {})
    assert caught.value.status == "fell_back"


def test_a_session_whose_ops_ran_on_the_cpu(relu):
    session = onnx_runtime.open_session(relu, onnx_runtime.CPU, {})
    session.run(None, {"x": torch.ones(2).numpy()})
    with pytest.raises(NoResultError, match=r"1 of its 1 ops ran on the CPU .*\(Relu\)"):
        onnx_runtime.check_placement(session, onnx_runtime.CUDA)
