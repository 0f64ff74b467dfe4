"""The generated kernels of backward passes, and what the plan leaves to the library."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from compiler.frontend import controller_of
from tests.compiler.engine.support import Formula, assert_same, backward_of, executable_of
from tests.models.support import executor_for

ACTIVATIONS = "relu gelu silu mish elu hardswish hardsigmoid hardtanh leaky_relu logsigmoid softplus sigmoid tanh"


def residual_block():
    def block(self, x):
        x = F.max_pool2d(self.first(x).relu(), 2)
        return (x + self.second(x)).relu().mean((2, 3))

    first, second = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)) for _ in "ab")
    return Formula(block, first=first, second=second), (3, 8, 10, 10)


def encoder_layer():
    def layer(self, x):
        return self.norm(x + F.dropout(self.down(F.gelu(self.up(x))), 0.1)) * x

    return Formula(layer, up=nn.Linear(16, 32), down=nn.Linear(32, 16), norm=nn.LayerNorm(16)), (6, 48, 16)


def other_norms():
    def norms(self, x):
        y = self.rms(self.frozen(self.group(x)).sin())
        return y.softmax(-1) + self.instance(y).log_softmax(1)

    frozen = nn.BatchNorm1d(4)
    frozen.running_mean.normal_(), frozen.running_var.uniform_(0.5, 2)
    parts = {"group": nn.GroupNorm(2, 4), "rms": nn.RMSNorm(6), "instance": nn.InstanceNorm1d(4, affine=True)}
    return Formula(norms, frozen=frozen.eval(), **parts), (3, 4, 6)


def activations_and_a_loss():
    def loss(self, x):
        y = sum(getattr(F, name)(x * self.gain) for name in ACTIVATIONS.split())
        return F.cross_entropy(y[:, 1:], x[:, 1:].argmin(1), ignore_index=0) + F.mse_loss(y[0], x[0])

    return Formula(loss, gain=nn.Parameter(torch.randn(8))), (6, 8)


@pytest.mark.parametrize("build", [residual_block, encoder_layer, other_norms, activations_and_a_loss])
def test_generated_kernels_give_eagers_gradients(pair, device, build):
    model, shape = build()
    fast, twin = pair(model.to(device), torch.randn(shape, device=device), executor=executor_for(device))
    assert_same(backward_of(torch.randn(shape, device=device)), fast, twin, atol=1e-4)
    executable = executable_of(fast)
    assert not executable.fallbacks and not controller_of(fast).fallbacks
    assert executable.triton_kernels > 0 and executable.uses_graph


@pytest.mark.parametrize("build", [residual_block, encoder_layer])
def test_autocast(pair, passes, device, build):
    model, shape = build()
    x = torch.randn(shape, device=device)
    with torch.autocast(device, torch.bfloat16):
        fast, _ = pair(model.to(device), x, executor=executor_for(device))
    verdict = controller_of(fast).verdict
    assert 0 < verdict.error <= 2 * verdict.eager_error < 0.3 and not executable_of(fast).fallbacks
    products = [step.spec for step in executable_of(fast).plan.steps if step.spec.kind in ("matmul", "convolution")]
    assert {spec.anchors[0].dtype for spec in products} == {torch.bfloat16}


def test_a_convolutional_network_stays_channels_last_and_a_norm_takes_three_kernels_each_way(pair):
    model, shape = residual_block()
    model.first.requires_grad_(False)
    steps = executable_of(pair(model, torch.randn(8, *shape[1:]).repeat(1, 1, 2, 2))[0]).plan.steps
    large = [step for step in steps if step.spec.outputs[0].shape == (8, 8, 10, 10)]
    assert all(step.spec.outputs[0].strides[1] == 1 and step.spec.graph.nodes for step in large)
    backward = [step.spec.kind for step in steps if step.phase == "backward"]
    assert backward[:4] == ["reduction", "reduction", "pointwise", "aten"]


def test_a_checkpoint_keeps_less_for_the_backward_pass(pair):
    def saved_bytes(run):
        layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8), nn.Dropout()) for _ in "ab"
        )
        model = Formula(lambda self, x: run(self.layers[1], run(self.layers[0], x)), layers=layers)
        fast, twin = pair(model, x := torch.randn(32, 8))
        assert_same(backward_of(x), fast, twin)
        plans = executable_of(fast).passes().plans
        return sum(plans.plans[0].buffers[buffer].nbytes for buffer in plans.carried[0])

    assert 4 * saved_bytes(lambda f, x: checkpoint(f, x, use_reentrant=False)) < saved_bytes(lambda f, x: f(x))


def test_the_branches_of_a_gates_gradient_share_a_kernel(pair, device, monkeypatch):
    monkeypatch.setattr("compiler.fusion.storage._MANY_ELEMENTS", 1)
    layers = {"gate": nn.Linear(8, 24, False), "up": nn.Linear(8, 24, False), "down": nn.Linear(24, 8, False)}
    model = Formula(lambda self, x: self.down(F.silu(self.gate(x)) * self.up(x)), **layers).to(device)
    fast, twin = pair(model, x := torch.randn(2, 5, 8, device=device), executor=executor_for(device), target="sm90")
    assert_same(backward_of(x), fast, twin)
    steps = [each.spec for each in executable_of(fast).plan.steps if each.phase == "backward"]
    assert [len(each.outputs) for each in steps if each.kind == "pointwise" and "mul" in each.op_names] == [2]


def test_the_gradient_of_a_short_repeat_is_pointwise(pair, device):
    model = Formula(
        lambda self, x: (self.key.expand(2, 4, 32, 64) * x).sin(), key=nn.Parameter(torch.randn(2, 1, 32, 64))
    ).to(device)
    fast, twin = pair(model, x := torch.randn(2, 4, 32, 64, device=device), executor=executor_for(device))
    assert_same(backward_of(x), fast, twin)
    assert {each.spec.kind for each in executable_of(fast).kernels()} == {"pointwise"}


@pytest.mark.parametrize(
    "pool",
    [nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2), nn.MaxPool2d((3, 2), (1, 3), ceil_mode=True), nn.MaxPool2d(2, 2, 1, 2)],
)
def test_max_poolings_gradient_is_a_gather(pair, device, pool):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), pool).to(device)
    fast, twin = pair(model, x := torch.randn(2, 8, 7, 10, device=device), executor=executor_for(device), target="sm90")
    assert_same(backward_of(x), fast, twin)
    [use] = [each for each in executable_of(fast).kernels() if "max_pool2d_backward" in each.spec.op_names]
    assert use.candidate.settings


def test_a_residual_blocks_gradient_is_stored_once_and_in_16_bits(pair, monkeypatch):
    def blocks(self, x):
        x = self.norms[0](x)
        for convolution, norm in zip(self.convolutions, self.norms[1:], strict=True):
            x = (x + norm(convolution(x))).relu()
        return x

    monkeypatch.setattr("compiler.fusion.groups._MANY_ELEMENTS", 1)
    layers = {"convolutions": [nn.Conv2d(8, 8, 1) for _ in range(4)], "norms": [nn.BatchNorm2d(8) for _ in range(5)]}
    model = Formula(blocks, **{name: nn.ModuleList(each) for name, each in layers.items()}).bfloat16()
    fast, _ = pair(model, x := torch.randn(4, 8, 6, 6).bfloat16())
    specs = [each.spec for each in executable_of(fast).plan.steps if each.phase == "backward"]
    assert all(each.dtype == x.dtype for spec in specs for each in spec.outputs if each.numel == x.numel())
    assert max(sum(each.type.numel == x.numel() for each in spec.graph.inputs) for spec in specs) <= 4


def labels_of(fast, phase):
    return [step.spec.label for step in executable_of(fast).plan.steps if step.phase == phase]


def test_a_norms_gradient_makes_its_own_relu_mask(pair, device, monkeypatch):
    monkeypatch.setattr("compiler.passes.rematerialization._WORTH_A_PASS", 0)
    layers = nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 16)
    model, x = nn.Sequential(*layers).to(device), torch.randn(80, 8, device=device)
    fast, twin = pair(model, x, executor=executor_for(device))
    assert_same(backward_of(x), fast, twin, atol=1e-4)
    masks = [label for label in labels_of(fast, "backward") if "where" in label]
    assert masks and all("normalize" in label for label in masks)
    half, _ = pair(twin.half(), x.half(), executor=executor_for(device))
    assert not any("mm" in label and "where" in label for label in labels_of(half, "backward"))


def test_a_large_gemm_whose_result_is_kept_has_no_epilogue(pair, device, monkeypatch):
    monkeypatch.setattr("compiler.fusion.groups._LARGE_GEMM", 0)
    model = nn.Sequential(nn.Linear(512, 16), nn.GELU(), nn.Linear(16, 16), nn.GELU()).to(device)
    fast, twin = pair(model, x := torch.randn(16, 512, device=device), executor=executor_for(device))
    assert_same(backward_of(x), fast, twin)
    assert labels_of(fast, "run") == ["addmm", "gelu", "addmm + gelu"]


def test_both_passes_read_one_copy_of_a_head_of_unaligned_width(pair, device):
    model = nn.Sequential(nn.PReLU(), nn.Linear(16, 67, bias=False)).to(device)
    fast, twin = pair(model, x := torch.randn(8, 16, device=device), executor=executor_for(device))
    assert_same(backward_of(x), fast, twin)
    copies = [step.spec.outputs[0].shape for step in executable_of(fast).plan.steps if step.spec.label == "copy"]
    assert (67, 16) not in copies and (16, 67) not in copies
