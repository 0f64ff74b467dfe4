"""Quantized weights, custom ops, generation and saved models."""

import copy
import math

import pytest
import torch
from torch import nn

import nbtune
from tests.contract.public.support import (
    assert_compiled,
    close,
    mlp,
)
from tests.models.support import executor_for


def test_dynamically_quantized_layers(compiled, device):
    """quantize_dynamic's layers choose a scale for each call's values. They exist on the CPU only."""
    model = torch.ao.quantization.quantize_dynamic(mlp("cpu").eval(), {nn.Linear})
    fast = compiled(model, (torch.randn(4, 6),), may_run_eagerly=True)
    for size in (1, 100, 0.01):
        x = torch.randn(4, 6) * size
        close(fast(x), model(x))


class Int8Weight(torch.Tensor):
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return "Int8Weight"

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride):
        return Int8Weight(parts["codes"], parts["scale"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scale)
        if func is torch.ops.aten.t.default:
            return cls(args[0].codes.t(), args[0].scale)
        return func(*[arg.codes * arg.scale if isinstance(arg, cls) else arg for arg in args], **kwargs or {})

    __torch_function__ = torch._C._disabled_torch_function_impl


def test_weight_is_a_quantized_subclass(compiled, device):
    """A weight is a wrapper of int8 codes and a scale, as in torchao and quanto."""
    model = mlp(device).eval()
    codes = torch.randint(-127, 128, (8, 6), device=device, dtype=torch.int8)
    model[0].weight = nn.Parameter(Int8Weight(codes, torch.tensor(0.004, device=device)), requires_grad=False)
    fast = compiled(model, (torch.randn(4, 6, device=device),), may_run_eagerly=True)
    for _ in range(2):
        x = torch.randn(4, 6, device=device)
        close(fast(x), model(x))


@torch.library.custom_op("contract::swap_and_bump", mutates_args=("a", "b"))
def swap_and_bump(a: torch.Tensor, b: torch.Tensor) -> None:
    old = a.clone()
    a.copy_(b + 1)
    b.copy_(old * 2)


def test_custom_op_writes_two_views(compiled, device):
    """A custom op writes to two rows of one tensor, and later ops and the caller see both."""

    def model(state):
        swap_and_bump(state[0], state[1])
        return state.sum(0).tanh()

    fast = compiled(model, (torch.randn(2, 5, device=device),), may_run_eagerly=True)
    for _ in range(3):
        mine = torch.randn(2, 5, device=device)
        theirs = mine.clone()
        close(fast(mine), model(theirs))
        close(mine, theirs)


def tiny_llama(device):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {"vocab_size": 32, "pad_token_id": 0, "eos_token_id": None}
    config = LlamaConfig(num_hidden_layers=1, initializer_range=0.5, **sizes, **tokens)
    return LlamaForCausalLM(config).to(device).eval()


def test_padding_mask_after_a_full_example(compiled, device):
    """The example's attention mask is all ones, and later ones hide tokens."""
    model, ids = tiny_llama(device), torch.randint(1, 32, (2, 5), device=device)
    fast = compiled(model, (ids,), {"attention_mask": torch.ones_like(ids), "use_cache": False})
    for rows in ([[0, 0, 1, 1, 1], [1] * 5], [[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]]):
        mask = torch.tensor(rows, device=device)
        got, want = (net(ids, attention_mask=mask, use_cache=False).logits for net in (fast, model))
        close(got[mask.bool()], want[mask.bool()], 1e-3)


@pytest.mark.parametrize("freeze", [pytest.param(False, marks=pytest.mark.slow), True], ids=["guarded", "frozen"])
def test_generation_is_repeated_with_a_static_cache(compiled, device):
    """Padded prompts, sampling and beams give eager's tokens, one generate() after another."""
    model = tiny_llama(device)
    twin, fast = copy.deepcopy(model), compiled(model, (torch.randint(1, 32, (2, 4), device=device),))
    for padding, batch, how in ((0, 2, {}), (2, 2, {}), (1, 2, {"do_sample": True}), (1, 1, {"num_beams": 2})):
        ids = torch.randint(1, 32, (batch, 4), device=device)
        ids[0, :padding] = 0
        texts = []
        for net in (fast, twin):
            torch.manual_seed(1)
            options = {"max_new_tokens": 4, "cache_implementation": "static", "disable_compile": True, **how}
            texts.append(net.generate(ids, attention_mask=(ids > 0).long(), **options))
        close(*texts, 0)


def test_saved_counter_goes_on(compiled, device, tmp_path):
    """A saved model's one-element buffer advances with each call, and its -inf fill survives the file."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.ones(1))

        def forward(self, x):
            self.calls += 1
            return (x * self.calls).masked_fill(x < 0, -math.inf)

    model, twin = Net().to(device).eval(), Net().to(device).eval()
    compiled(model, (torch.rand(5, device=device),)).save(tmp_path / "net.nbt")
    loaded = nbtune.load(tmp_path / "net.nbt", strict=True, executor=executor_for(device))
    for _ in range(3):
        x = torch.randn(5, device=device)
        close(loaded(x), twin(x))
    assert_compiled(loaded.report)
