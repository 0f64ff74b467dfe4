"""Each op that is taken apart gives eager's results and gradients on NaN, infinities, signed zeros and its bounds."""

import math

import pytest
import torch
import torch.nn.functional as F

from compiler.capture.decompositions import training_decompositions
from compiler.support.torch_private import TorchDispatchMode
from tests.compiler.engine.support import Formula, executable_of
from tests.models.support import executor_for

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -1]
BOUNDS = [0.3, -0.3, -0.5, 0.7, -0.7, 1, 3, -3, 6, 20, -100]
GRADIENTS = [math.nan, math.inf, -0.0, -2]

# `x` and `y` are vectors, `pair` has them as columns, and `labels` alternates between 0 and 1.
GROUPS = {
    "activations": """
        F.celu(x, 0.3); F.elu(x); F.selu(x); F.gelu(x); F.gelu(x, approximate="tanh"); F.glu(pair); F.leaky_relu(x)
        F.logsigmoid(x); F.mish(x); F.prelu(x[None], y)[0]; F.silu(x); F.softplus(x, 2, 1); x.sigmoid(); x.tanh()
    """,
    "bounds": """
        F.hardshrink(x, 0.3); F.hardshrink(x, 0.7); F.softshrink(x, 0.3); F.softshrink(x, 0.7); F.hardsigmoid(x)
        F.hardswish(x); F.hardtanh(x, -0.7, 0.7); F.hardtanh(x, -0.3, 0.3); F.relu6(x) + 1
        F.threshold(x, 0.3, 2); F.threshold(x, 0.7, 2); x.relu() + 1; F.dropout(x, 1.0)
    """,
    "arithmetic": """
        x.deg2rad(); x.rad2deg(); x.frac(); x.detach().heaviside(y.detach()); x.isneginf(); x.isposinf()
        x.logaddexp(y); x.logit(); x.logit(0.25); x.nan_to_num(); x.nan_to_num(-1.0, 5, 0.3); x.sgn(); x.sinc()
        x.xlogy(y); torch.xlogy(0, x)
    """,
    "losses": """
        F.huber_loss(x, y, "none", 0.5); F.mse_loss(x, y, reduction="none"); F.smooth_l1_loss(x, y, reduction="none")
        F.smooth_l1_loss(x, y, reduction="none", beta=0.5); F.smooth_l1_loss(x[:32], y[:32])
        F.nll_loss(pair, labels, reduction="none"); F.nll_loss(pair, labels, y[:2].detach(), reduction="none")
        F.nll_loss(pair, labels, y[4:6].detach(), ignore_index=0, reduction="none"); F.nll_loss(pair[:8], labels[:8])
        F.nll_loss(pair[-8:], labels[:8], x.new_zeros(2)); F.nll_loss(pair[-8:], labels[:8] * 0, ignore_index=0)
        F.nll_loss(pair[-1], labels[1])
    """,
    "rows": """
        pair.detach().aminmax(dim=1).max; pair.count_nonzero(1); pair.logsumexp(1); pair.nansum(1); pair.softmax(1)
        pair.log_softmax(1); torch.ops.aten.norm(pair, 1, [1]); torch.std_mean(pair, 1)[0]; F.rms_norm(pair, [2])
        F.group_norm(pair, 1); torch._weight_norm(pair, y[:, None]); torch._weight_norm(x, y); pair.diag_embed()
    """,
    "products": """
        pair.mv(x.new_ones(2)); x.addmv(pair, x.new_ones(2), beta=0); x.addmv(pair, x.new_ones(2), alpha=0)
        x[:, None].addr(y, x.new_ones(2), beta=0); x[:1].dot(y[:1]); torch.linspace(0, torch.inf, 5, device=x.device)
        x[::15, None, None].baddbmm(pair[::15, None], pair[::15, :, None], beta=0)
        x[::15, None, None].baddbmm(pair[::15, None], pair[::15, :, None], alpha=0)
    """,
}
CASES = {name: [case.strip() for case in text.strip().replace("\n", ";").split(";")] for name, text in GROUPS.items()}
# These only move values or scale them by a mask, or eager has them on a GPU only.
WITHOUT_A_CASE = """
    _fused_rms_norm _fused_rms_norm_backward _unsafe_index channel_shuffle eye native_dropout native_dropout_backward
    pixel_shuffle pixel_unshuffle rot90 stack
"""


def model_of(cases):
    """Each case has inputs of its own, so that no gradients are added. The parameter makes it a training call."""
    functions = [eval(f"lambda x, y, pair, labels: {case}", {"torch": torch, "F": F}) for case in cases]

    def forward(self, labels, *inputs):
        return [function(*inputs[3 * n : 3 * n + 3], labels) for n, function in enumerate(functions)], self.gain * 2

    return Formula(forward, gain=torch.nn.Parameter(torch.ones(2)))


def inputs_of(cases, x, y, layout=torch.clone):
    leaves = [layout(tensor).requires_grad_() for _ in cases for tensor in (x, y, torch.stack([x, y], 1))]
    return torch.arange(len(x), device=x.device) % 2, *leaves


def with_gaps(tensor):
    """Eager's scalar loops on the CPU, like its GPU kernels, differ at NaN from its vectorised ones."""
    return torch.stack([tensor, tensor], -1)[..., 0]


def seed_for(result, gradient):
    """One of the gradients for each row of the result."""
    rows = len(result) if result.dim() else 1
    return gradient[-rows:].repeat_interleave(result.numel() // rows).view_as(result).to(result.dtype)


def outcomes(model, cases, inputs, gradient):
    """Each case's result and the gradients of its inputs, by name."""
    results, _ = model(*inputs)
    losses = [result for result in results if result.requires_grad]
    seeds = [seed_for(loss, gradient) for loss in losses]
    found = dict(zip(cases, results, strict=True))
    names = [f"the gradient of {name} in {case}" for case in cases for name in ("x", "y", "pair")]
    found |= zip(names, torch.autograd.grad(losses, inputs[1:], seeds, allow_unused=True), strict=True)
    return {name: tensor.detach() for name, tensor in found.items() if tensor is not None}


def agree(ours, theirs, signed):
    if not ours.is_floating_point():
        return ours == theirs
    theirs, rounding = theirs.to(ours.dtype), 8 * torch.finfo(ours.dtype).eps
    other_zero = (ours == 0) & (theirs == 0) & (ours.signbit() != theirs.signbit())
    return torch.isclose(ours.double(), theirs.double(), rounding, rounding, equal_nan=True) & ~(other_zero & signed)


@pytest.mark.parametrize(
    ("group", "dtype"),
    [
        *((group, torch.float32) for group in CASES),
        ("bounds", torch.bfloat16),
        ("bounds", torch.float64),
        pytest.param("rows", torch.float16, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_special_values_give_eagers_results_and_gradients(pair, passes, device, group, dtype):
    cases = CASES[group]
    axes = (torch.tensor(values, dtype=dtype, device=device) for values in (SPECIAL + BOUNDS, SPECIAL, GRADIENTS))
    x, y, gradient = torch.cartesian_prod(*axes).t().contiguous()
    example = inputs_of(cases, torch.rand_like(x) * 0.1 + 0.1, torch.rand_like(x) * 0.2 + 0.75)
    fast, twin = pair(model_of(cases).to(device), *example, executor=executor_for(device))

    ours = outcomes(fast, cases, inputs_of(cases, x, y), gradient)
    assert passes == ["forward", "backward"] and executable_of(fast).triton_kernels > 0
    eager = [outcomes(twin, cases, inputs_of(cases, x, y, layout), gradient) for layout in (torch.clone, with_gaps)]
    if group != "bounds":  # As in the accuracy rule, a higher precision is right too. But it would move a bound.
        eager.append(outcomes(twin, cases, inputs_of(cases, x.double(), y.double()), gradient))
    if device == "cuda" and group == "rows":  # There, the RMS norm of a short row with an infinity is all NaN.
        on_cpu = outcomes(twin.cpu(), cases, inputs_of(cases, x.cpu(), y.cpu()), gradient.cpu())
        eager.append({name: each.cuda() for name, each in on_cpu.items()})
    assert ours.keys() == eager[0].keys()
    signed = group not in ("rows", "products")  # The sign of a sum of zeros depends on how the sum is begun.
    agreeing = {name: torch.stack([agree(ours[name], each[name], signed) for each in eager]) for name in ours}
    assert [name for name, found in agreeing.items() if not found.any(0).all()] == []


def test_every_decomposition_has_a_case():
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    seen, x = set(WITHOUT_A_CASE.split()), torch.rand(32)
    for cases in CASES.values():
        with Noting():
            outcomes(model_of(cases), cases, inputs_of(cases, x, x), x)
    assert {op.overloadpacket.__name__ for op in training_decompositions() if hasattr(op, "overloadpacket")} <= seen
