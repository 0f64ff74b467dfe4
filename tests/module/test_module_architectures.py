"""Public architectures are captured whole, and stand in for their originals."""

import pytest
import torch
from architectures import ARCHITECTURES, llama, swinir, whisper

from compiler.capture.structure import flatten, tensors_in
from compiler.module import compile_model
from compiler.settings import Settings

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("ignore:torch.meshgrid")]


@pytest.mark.parametrize(
    ("build", "freeze"),
    [*((build, True) for build in ARCHITECTURES), (llama, False), (whisper, False), (swinir, False)],
)
def test_captured_whole(prepared, runs, build, freeze):
    model, args, kwargs = build()
    if not freeze and getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        kwargs["use_cache"] = False  # Making their cache deep-copies the config, at which an older Dynamo breaks.
    fast, controller = prepared(model.eval(), *args, kwargs=kwargs, freeze=freeze)
    assert (len(controller.programs), controller.fallbacks, controller.notes) == (1, [], [])
    runs.clear()
    got, want = fast(*args, **kwargs), model(*args, **kwargs)
    assert len(runs) == 1
    assert flatten(got)[0] == flatten(want)[0]
    torch.testing.assert_close(tensors_in(got), tensors_in(want), rtol=1e-4, atol=1e-5)


def test_generate_reaches_the_compiled_forward_with_padded_input(runs):
    model, (tokens,), _ = llama()
    mask = torch.ones_like(tokens)
    mask[0, :3] = 0
    options = {"attention_mask": mask, "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    fast = compile_model(model.eval(), Settings(strict=True))
    assert torch.equal(fast.generate(tokens, **options), model.generate(tokens, **options))
    assert len(runs) == 2  # The check and the prompt. Each later length is seen only once.
