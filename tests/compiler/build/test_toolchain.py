"""Faults of Triton, ptxas and the libraries that a plan must stay clear of."""

import json
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from triton.compiler import CompiledKernel

from compiler.build import pool, ptx
from compiler.build.triton_private import compile_request
from compiler.ir.aten import call, parameters
from compiler.ir.device import TARGETS
from compiler.kernels import registry
from compiler.kernels.candidate import Candidate, Choices
from tests.compiler.kernels.machine_code import unwritten_registers
from tests.plans import plan_of
from tests.support import check

HOPPER = TARGETS["sm90"]


def built(function, inputs, candidate):
    [spec] = [step.spec for step in plan_of(function, inputs).steps if step.spec.flops]
    assert registry.objection(spec, candidate, HOPPER) is None
    [source] = registry.sources(spec, candidate, HOPPER)
    return compile_request(source.request("sm90"))


def test_no_packed_index_sum_reaches_the_gpu():
    knobs = {"block_m": 16, "block_n": 16, "block_k": 64, "warps": 2, "stages": 2, "split": 1, "early_loads": 1}
    binary = built(F.conv2d, [torch.randn(2, 4, 5, 6), torch.randn(8, 4, 3, 3)], Candidate.of("pointers", **knobs))
    assert "FFMA" in binary.asm["sass"]
    assert "VIADD.16x2" not in binary.asm["sass"]


def test_patches_reach_the_tensor_cores_straight_from_shared_memory():
    knobs = {"block_m": 128, "block_n": 128, "block_k": 64, "warps": 8, "stages": 3, "resident": 0, "early_loads": 0}
    inputs = [torch.randn(shape).half() for shape in ((2, 64, 16, 16), (128, 64, 3, 3))]
    code = built(lambda x, w: F.conv2d(x, w, padding=1), inputs, Candidate.of("patches", **knobs)).asm["ttgir"]
    assert "warp_group_dot" in code
    assert "local_load" not in code


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def gated_inputs(device="cpu"):
    return [torch.randn(shape, device=device).half() / 4 for shape in ((2304, 256), (1024, 256), (1024, 256))]


PERSISTENT = Candidate.of(
    "descriptors", block_m=128, block_n=128, block_k=64, warps=8, stages=3, resident=1, early_loads=0
)


def test_a_persistent_gate_issues_a_steps_products_without_waiting():
    code = built(gated, gated_inputs(), PERSISTENT).asm["sass"]
    assert re.findall(r"HGMMA|WARPGROUP\.DEPBAR", code)[:9] == ["HGMMA"] * 8 + ["WARPGROUP.DEPBAR"]


@pytest.mark.gpu
def test_a_persistent_gate_is_right():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("the fault is in Hopper's matrix instructions")
    choices = Choices(pick=lambda spec: PERSISTENT)
    compiled = check(gated, lambda: gated_inputs("cuda"), "cuda", chooser=lambda key, device: choices)
    assert list(compiled.executable.picks.values()) == [PERSISTENT]


@pytest.mark.parametrize("between", ["wgmma.commit_group.sync.aligned;", "$L__BB0_2:  // A loop"])
def test_a_wait_stays_where_a_product_may_be_pending(between):
    code = f"wgmma.wait_group.sync.aligned 0;\n{between}\nwgmma.wait_group.sync.aligned 0;\n"
    assert ptx.patched(code) == code


DROP_ONE_KEEP_ONE = """
import json, sys, types
from compiler.build.triton_private import triton, unpacked

triton.runtime.driver.set_active(types.SimpleNamespace(utils=types.SimpleNamespace(unload_module=print)))
request, binary = json.load(sys.stdin)
unpacked(request, binary).module = "dropped"
json.kernel = unpacked(request, binary)
json.kernel.module = "kept"
sys.kept_modules = dict(sys.modules)  # Python then empties those that were imported last first.
"""


def test_a_kernel_is_unloaded_when_dropped_and_quiet_at_exit():
    [step] = plan_of(torch.tanh, [torch.randn(300)]).steps
    [source] = registry.sources(step.spec, registry.suggestions(step.spec, HOPPER)[0], HOPPER)
    kernel = json.dumps([source.request(HOPPER.arch), pool.build(source, HOPPER).result()])
    done = subprocess.run([sys.executable, "-c", DROP_ONE_KEEP_ONE], input=kernel, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["dropped"] if hasattr(CompiledKernel, "__del__") else [], "")


# A head's two pieces take turns at one address in shared memory, where loads are not pipelined.
IN_PIECES = [(40, 256, 64, 64, 1, 4), (40, 256, 128, 64, 1, 8), (80, 448, 64, 128, 3, 4), (40, 896, 64, 256, 3, 4)]


def flash(block_m, block_n, stages, warps):
    return Candidate.of("flash", block_m=block_m, block_n=block_n, stages=stages, warps=warps)


def test_no_matrix_descriptor_comes_from_an_unwritten_register():
    head, length, *knobs = IN_PIECES[0]
    inputs = [torch.randn(1, 2, length, head).half() for _ in range(3)]
    code = built(F.scaled_dot_product_attention, inputs, flash(*knobs)).asm["sass"]
    assert "HGMMA" in code and not unwritten_registers(code)
    assert unwritten_registers("UMOV UR4, 0x1;\nUIADD3 UR6, UP0, UR6, UR4, URZ;") == {6}


def test_attentions_weights_take_one_instruction_each():
    inputs = [torch.randn(1, 2, 256, 64).half() for _ in range(3)]
    code = built(F.scaled_dot_product_attention, inputs, flash(64, 64, 3, 4)).asm["ptx"]
    assert set(re.findall(r"ex2[.\w]+", code)) == {"ex2.approx.ftz.f32"}


@pytest.mark.gpu
@pytest.mark.parametrize("case", IN_PIECES)
def test_heads_in_two_pieces_are_right(case):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("the fault is in Hopper's matrix instructions")
    head, length, *knobs = case
    compiled = check(
        F.scaled_dot_product_attention,
        lambda: [torch.randn(2, 4, length, head, device="cuda").half() for _ in range(3)],
        "cuda",
        disable=frozenset({"cuda_graph"}),  # So that it can run under compute-sanitizer with no caching allocator.
        chooser=lambda key, device: Choices(pick=lambda spec: flash(*knobs)),
    )
    assert list(compiled.executable.picks.values()) == [flash(*knobs)]


def test_a_bfloat16_filter_that_is_larger_than_its_volume_on_the_cpu():
    op, last = "aten.convolution_backward.default", torch.channels_last_3d
    tensors = [torch.randn(shape).bfloat16() for shape in ((3, 24, 2, 3, 2), (3, 3, 1, 3, 1), (24, 3, 2, 3, 2))]
    rest = None, [1] * 3, [1] * 3, [1] * 3, False, [0] * 3, 1, [False, True, False]
    wanted = torch.ops.aten.convolution_backward(*(each.double() for each in tensors), *rest)[1]
    values = [*(torch.empty_like(each, memory_format=last).copy_(each) for each in tensors), *rest]
    for size in range(20):
        torch.full((1 << size,), 1e9)
        got = call(op, dict(zip((each.name for each in parameters(op)), values, strict=True)))[1]
        torch.testing.assert_close(got, wanted.bfloat16())
