"""Attention with gradients is the library's. On a GPU its ops also return seeds, numbers and None."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from compiler.frontend import controller_of
from tests.compiler.engine.support import Formula, assert_same, backward_of, executable_of

aten = torch.ops.aten


def attending(attend):
    def layer(self, x):
        query, key, value = self.project(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return self.out(attend(query, key, value).transpose(1, 2).flatten(2))

    return Formula(layer, project=nn.Linear(32, 96), out=nn.Linear(32, 32))


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_attention_with_a_learned_bias(pair, passes, device, dropout):
    bias = nn.Parameter(torch.randn(2, 9, 9, device=device))
    x = torch.randn(2, 9, 32, device=device)
    fast, twin = pair(attending(lambda *qkv: F.scaled_dot_product_attention(*qkv, bias, dropout)).to(device), x)
    assert_same(lambda model: torch.autograd.grad(model(x).square().sum(), [bias, model.project.weight]), fast, twin)
    assert passes == ["forward", "backward"] and controller_of(fast).verdict.eager_error < 1e-5


def test_checkpointed_attention_has_a_reference(pair, device):
    def attend(*qkv):
        return checkpoint(lambda *qkv: F.scaled_dot_product_attention(*qkv).sin(), *qkv, use_reentrant=False)

    with torch.autocast(device, torch.bfloat16):
        fast, _ = pair(attending(attend).to(device), torch.randn(2, 9, 32, device=device))
    assert 0 < controller_of(fast).verdict.eager_error < 0.05 and len(controller_of(fast).notes) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["CUDNN", "FLASH", "EFFICIENT"])
def test_each_backend_draws_eagers_masks_in_a_cuda_graph(pair, name):
    x = torch.randn(2, 64, 32, device="cuda")
    model = attending(lambda *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.25)).cuda()
    with sdpa_kernel(getattr(SDPBackend, f"{name}_ATTENTION")), torch.autocast("cuda", torch.bfloat16):
        fast, twin = pair(model, x)
        assert executable_of(fast).uses_graph and not executable_of(fast).fallbacks
        assert controller_of(fast).verdict.eager_error < 0.02
        found = []
        for run in (fast, twin):
            torch.manual_seed(1)
            loss = (run(x) * run(x)).sum()
            found += [torch.autograd.grad(loss, run.project.weight, retain_graph=again)[0] for again in (True, False)]
    assert all((ours - found[-1]).norm() < 0.02 * found[-1].norm() for ours in found[:2])


def _attend(query, key, value, seed):
    weights = (query @ key.mT).softmax(-1)
    kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed.flatten()[0]))) > 0.25
    return weights, kept, (weights * kept) @ value


def _forward(op):
    def forward(query, key, value, *args, **kwargs):
        shapes = op(*[each.to("meta") for each in (query, key, value)], *args, **kwargs)
        results = [torch.zeros_like(each, device="cpu") if torch.is_tensor(each) else each for each in shapes]
        seed = results[2 if len(results) == 4 else 6].copy_(torch.randint(1000, ()) if 0.25 in args else 0)
        results[0].copy_(_attend(query, key, value, seed)[2])
        return tuple(results)

    return forward


def _backward(op):
    def backward(gradient, query, key, value, *args, **kwargs):
        names = [argument.name for argument in op._schema.arguments]
        weights, kept, _ = _attend(query, key, value, args[names.index("philox_seed") - 4])
        scaled = gradient @ value.mT * kept * weights
        scores = scaled - weights * scaled.sum(-1, keepdim=True)
        return (scores @ key, scores.mT @ query, (weights * kept).mT @ gradient, None)[: len(op._schema.returns)]

    return backward


@pytest.mark.parametrize(("name", "args"), [("cudnn", (None, True)), ("flash", ()), ("efficient", (None, True))])
def test_the_ops_of_a_gpu_are_planned_and_pass_their_seeds_on(pair, passes, name, args):
    """The CPU is given stand-ins for them."""
    op, reverse = (getattr(aten, f"_scaled_dot_product_{name}_attention{end}").default for end in ("", "_backward"))
    library, x = torch.library.Library("aten", "IMPL"), torch.randn(2, 9, 32)
    with contextlib.ExitStack() as stack:
        stack.callback(library._destroy)
        library.impl(op, _forward(op), "CPU")
        library.impl(reverse, _backward(reverse), "CPU")
        fast, twin = pair(attending(lambda *qkv: op(*qkv, *args, 0.25)[0]), x)
        assert_same(lambda model: backward_of(model(x))(model), fast, twin)
    # The second call's input needs a gradient, so it gets a graph of its own, which is checked.
    assert passes.count("backward") == 3 and not executable_of(fast).fallbacks and executable_of(fast).kernels()


def everything(x):
    return (torch.arange(8, device=x.device)[:, None] >= 0).expand(8, 8)


def past(x):
    return torch.ones(8, 8, dtype=torch.bool, device=x.device).tril()


def edited(x):
    mask = torch.ones(8, 8, dtype=torch.bool, device=x.device)
    mask[:, 5] = False
    return mask


def drawn(x):
    return torch.rand(8, 8, device=x.device) < 0.99999


@pytest.mark.parametrize(("mask", "is_dropped"), [(everything, True), (past, True), (edited, False), (drawn, False)])
def test_a_mask_that_is_made_from_sizes_is_dropped(pair, mask, is_dropped):
    def formula(self, x):
        return F.scaled_dot_product_attention(self.layer(x), x, x, mask(x))

    x = torch.randn(1, 2, 8, 16)
    fast, twin = pair(Formula(formula, layer=nn.Linear(16, 16)), x)
    assert_same(backward_of(x), fast, twin)
    anchors = [step.spec.anchors[0] for step in executable_of(fast).plan.steps]
    assert {node.args["attn_mask"] is None for node in anchors if "attention" in node.op} == {is_dropped}


def test_a_model_that_asks_if_it_is_compiled_draws_eagers_masks(pair):
    def formula(self, x):
        if torch.compiler.is_compiling():
            return F.dropout(self.layer(x).T.contiguous()).T
        return F.dropout(self.layer(x))

    x = torch.randn(8, 16)
    fast, twin = pair(Formula(formula, layer=nn.Linear(16, 16)), x)
    assert controller_of(fast).programs
    assert_same(backward_of(x), fast, twin)


def test_bert_is_trained_with_eagers_dropout(pair, device):
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=50, hidden_size=64, num_hidden_layers=1, num_attention_heads=1, intermediate_size=64)
    with torch.autocast(device, torch.bfloat16):
        fast, _ = pair(BertModel(config).to(device), torch.randint(1, 50, (2, 16), device=device))
    controller, ops = controller_of(fast), [step.spec.label for step in executable_of(fast).plan.steps]
    assert not controller.fallbacks
    assert device == "cpu" or (executable_of(fast).uses_graph and any("attention_backward" in op for op in ops))
