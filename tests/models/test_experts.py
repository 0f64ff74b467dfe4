"""The mixtures of experts of transformers run in generated kernels, which never wait for the host."""

import pytest
import torch

import nbtune
from compiler.frontend import controller_of
from tests.support import expected, problems

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.integrations.moe")

SIZES = {"hidden_size": 32, "intermediate_size": 48, "moe_intermediate_size": 24, "num_attention_heads": 2}
SIZES |= {"vocab_size": 64, "num_hidden_layers": 1, "num_key_value_heads": 1}
SIZES |= {"num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "initializer_range": 0.3}


def block_of(family, dtype, device):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**SIZES))
    return model.layers[0].mlp.to(device, dtype).eval().requires_grad_(False)


def compiled(function, inputs, device):
    return nbtune.compile(function, inputs, executor="interpreter" if device == "cpu" else "auto", strict=True)


@pytest.mark.parametrize(
    ("family", "dtype", "tokens"),
    [("Mixtral", torch.bfloat16, 20), ("Qwen3Moe", torch.float16, 3), ("Qwen3Moe", torch.float32, 20)],
    ids=str,
)
def test_a_block_is_one_graph_of_kernels(family, dtype, tokens, device):
    block = block_of(family, dtype, device)
    example, x = torch.randn(2, 1, tokens, 32).to(device, dtype)
    fast = compiled(block, (example,), device)
    assert not problems([fast(x)], *expected(block, [x]))
    assert not fast.report.fallbacks
    assert sum("grouped_mm" in kernel.label for kernel in fast.report.kernels) == 2
    assert [note for note in fast.report.notes if device == "cuda" or "order ties" not in note] == []
    if device == "cuda":
        assert all(program.executable.uses_graph for program in controller_of(fast).programs)


def test_the_fallback_op_in_odd_sizes_and_past_its_last_group(device):
    def function(x, w, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, w, ends)

    torch.manual_seed(0)
    x, w = torch.randn(37, 21, device=device).half(), torch.randn(4, 21, 13, device=device).half()
    fast = compiled(function, (x, w, torch.tensor([5, 9, 30, 37], device=device)), device)
    assert not fast.report.fallbacks and not fast.report.notes
    x[30:] = torch.nan
    for ends in ([0, 18, 18, 30], [0, 0, 0, 0]):
        inputs = [x, w, torch.tensor(ends, device=device)]
        assert not problems([fast(*inputs)], *expected(function, inputs))
