"""Architectures that no benchmark has are captured whole, and stand in for their originals."""

import pytest
import torch
from torch import nn

import nbtune
from compiler.frontend import controller_of
from tests.models import architectures
from tests.models.support import assert_right, executor_for, realistic

CASES = {
    architectures.gemma2: (torch.bfloat16, True),
    architectures.qwen2: (torch.float32, False),
    architectures.deberta: (torch.float16, True),
    architectures.t5: (torch.float32, True),
    architectures.whisper: (torch.float16, False),
    architectures.mobilenet: (torch.float16, False),
    architectures.vae_middle: (torch.float32, False),
    architectures.encoder_layer: (torch.float32, True),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("build", CASES)
def test_right_with_no_fallback(build, device):
    dtype, freeze = CASES[build]
    model, draw = realistic(build, dtype, device)
    fast = nbtune.compile(model, draw(), freeze=freeze, strict=True, executor=executor_for(device))
    assert_right(fast, model, **draw())
    assert (len(controller_of(fast).programs), fast.report.fallbacks) == (1, [])
    assert fast.report.triton_kernels > 0 and not any("frozen" in note for note in fast.report.notes)


def test_an_example_with_no_padding_still_serves_padded_input():
    model, draw = realistic(architectures.qwen2)
    example = draw()
    example["attention_mask"].fill_(1)
    assert_right(nbtune.compile(model, example, freeze=True, strict=True), model, **draw())


def test_generate_reaches_the_compiled_forward():
    model, draw = realistic(architectures.qwen2)
    options = {**draw(), "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    fast = nbtune.compile(model, strict=True)
    assert torch.equal(fast.generate(**options), model.generate(**options))
    assert (fast.report.mode, fast.report.fallbacks) == ("cpu", [])


def test_a_bare_recurrent_layer_is_named_in_place_of_a_line():
    model, x = nn.LSTM(4, 4).eval(), torch.randn(3, 2, 4)
    fast = nbtune.compile(model, x, strict=True)
    assert torch.equal(fast(x)[0], model(x)[0])
    assert [fallback.where for fallback in fast.report.fallbacks] == ["LSTM.forward"]
