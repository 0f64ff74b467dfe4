"""One launch writes a call's tensors into a bucket's corners, and its numbers beside them."""

import ctypes

import pytest
import torch

from compiler.build.interpreter import interpret
from compiler.build.pool import build
from compiler.ir.device import TARGETS
from compiler.ir.graph import TensorType
from compiler.kernels.pad_in import pad_in_source
from compiler.runtime import pad_in
from compiler.runtime.launch import Machine
from compiler.runtime.pad_in import PadIn
from tests.plans import gpu_for


def interpreting(source, machine):
    """The interpreter takes tensors where a launcher takes addresses."""

    def at(address, dtype):
        return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)

    def launch(stream, *arguments):
        pairs = zip(source.parameters, arguments, strict=True)
        interpret(source, [value if each.role == "scalar" else at(value, each.dtype) for each, value in pairs])

    return launch


def test_only_the_corners_and_the_numbers_are_written(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(pad_in, "launcher_of", interpreting)
        monkeypatch.setattr(pad_in, "current_stream_id", lambda index: 0)
    with torch.device(device):
        sources = [
            torch.randint(1 << 40, (3, 37)),
            torch.randn(5, 9, 31).bfloat16().permute(2, 0, 1)[1:, :, ::2],
            (torch.rand(1, 7) < 0.5).expand(2, 7),
            torch.tensor(-0.0),
        ]
        shapes = [(4, 40), (32, 5, 8), (2, 8), ()]
        targets = [source.new_ones(shape) for source, shape in zip(sources, shapes, strict=True)]
        targets[1] = targets[1].transpose(0, 2).contiguous().transpose(0, 2)
        numbers = [torch.tensor([3, -37, 1 << 40]), torch.tensor([-0.1], dtype=torch.float64)]
    vectors, expected = list(map(torch.zeros_like, numbers)), list(map(torch.clone, targets))
    for whole, source in zip(expected, sources, strict=True):
        whole[tuple(map(slice, source.shape))] = source
    assert PadIn.suits(sources, targets, vectors)
    kernel = PadIn(targets, vectors, Machine(targets[0].device, gpu_for(device)))
    kernel(sources, [each.view(torch.int64).tolist() for each in numbers])
    torch.testing.assert_close([targets, vectors], [expected, numbers], rtol=0, atol=0)
    assert targets[3].signbit()


@pytest.mark.parametrize("arch", ["sm75", "sm90"])
def test_all_buckets_share_one_binary(arch):
    def source(rows):
        return pad_in_source([TensorType((rows, 640), (640, 1), torch.float16, "cuda")], [2])

    assert source(1).request(arch) == source(16).request(arch) and source(16).programs == 20
    assert build(source(1), TARGETS[arch]).result()["code"]


def test_what_torch_must_copy():
    small, large, wide = torch.ones(4), torch.ones(1 << 20), torch.ones(4, dtype=torch.complex128)
    lazy = torch.ones(4, dtype=torch.complex64).conj()
    for source, target in [(large, large), (wide, wide), (lazy, lazy.resolve_conj()), (small, small.to("meta"))]:
        assert not PadIn.suits([source], [target], [])
