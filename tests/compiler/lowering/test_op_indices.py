"""Indices that come from data, and offsets that need 64 bits."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from compiler.build.pool import build
from compiler.ir.device import TARGETS
from compiler.kernels import registry
from tests.plans import plan_of
from tests.support import Compiled, check, random

LOOKUPS = {
    "embedding": (lambda x, i: F.embedding(i, x) * 2, (-1, 5)),
    "gather": (lambda x, i: x.gather(0, i[:, None]) * 2, (-1, 5)),
    "index_select": (lambda x, i: x.index_select(1, i).sum(1), (-1, 7, 2**32)),
    "index": (lambda x, i: x[i] * 2, (-6, 5)),
    "one row": (lambda x, i: (x[:1] * 2)[i // 4], (-5, 4)),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:3] * 2), (-1, 5)),
    "one_hot": (lambda x, i: F.one_hot(i, 7) * x[0], (-1, 7)),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_raises(name):
    function, bad_indices = LOOKUPS[name]
    x, good = random((5, 7), torch.float32), torch.tensor([2, 0, 3])
    compiled = check(function, lambda: [x, good], "cpu")
    for bad in bad_indices:
        for run in (function, compiled):
            with pytest.raises((IndexError, RuntimeError)):
                run(x, torch.tensor([2, bad, 3]))
    torch.testing.assert_close(compiled(x, good), [function(x, good)])


def test_an_index_that_padding_hides_is_not_checked(device):
    def function(x, i):
        return F.pad(x.index_select(0, i - 1), (0, 0, 2, 2)) * 2

    inputs = [random((5, 7), torch.float32, device), torch.tensor([2, 1, 5], device=device)]
    check(function, lambda: inputs, device, target="sm80" if device == "cpu" else None)


@pytest.mark.gpu
def test_an_index_out_of_range_stops_the_gpu_as_in_eager():
    script = """
import torch
from tests.support import Compiled
x, i = torch.ones(5, 7, device="cuda"), torch.tensor([2, 0, 3], device="cuda")
compiled = Compiled(lambda x, i: x[i] * 2, [x, i], "cuda")
compiled.assert_generated()
print("compiled", flush=True)
print(compiled(x, i + 2)[0].cpu())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "compiled" in done.stdout and "device-side assert" in done.stderr


def _huge(x, i, w):
    return x.flip(0) * 2, x.amax(1), x[i] + 1, (x @ w).relu()


def test_a_huge_tensor_gets_64_bit_offsets():
    shapes = [((2**22 + 3, 512), torch.float16), ((9,), torch.int64), ((512, 16), torch.float16)]
    plan = plan_of(_huge, [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in shapes])
    specs = [spec for spec, _ in plan.tunable()]
    assert sorted(spec.kind for spec in specs) == ["matmul", "pointwise", "pointwise", "reduction"]
    device = TARGETS["sm80"]
    for spec in specs:
        candidate = next(candidate for candidate in registry.suggestions(spec, device) if candidate.settings)
        [source] = registry.sources(spec, candidate, device)
        assert "tl.cast(tl.program_id(0), tl.int64)" in source.text
        build(source, device).result()


@pytest.mark.gpu
def test_a_tensor_of_over_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GB of GPU memory")

    def function(x, i):
        return x.flip(0) + 1, x.amax(1), x[i] + 1

    rows = 2**22 + 3
    x = torch.randint(-100, 100, (rows, 512), dtype=torch.int8, device="cuda")
    i = torch.tensor([0, rows - 1, -2], device="cuda")
    compiled = Compiled(function, [x, i], "cuda", disable=frozenset({"cuda_graph"}))
    compiled.assert_generated()
    assert all(map(torch.equal, compiled(x, i), function(x, i)))
