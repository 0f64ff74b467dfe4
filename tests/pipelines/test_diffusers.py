"""A diffusers pipeline, compiled as a whole or part by part."""

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    ControlNetModel,
    DDIMScheduler,
    StableDiffusionControlNetInpaintPipeline,
    UNet2DConditionModel,
)

import nbtune
from tests.models.support import executor_for

STEPS = 3
BLOCKS = {
    "block_out_channels": (8, 8),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "mid_block_type": "UNetMidBlock2D",
    "layers_per_block": 1,
    "cross_attention_dim": 8,
    "attention_head_dim": 2,
    "norm_num_groups": 2,
}


def controlnet():
    model = ControlNetModel(conditioning_embedding_out_channels=(4, 8), **BLOCKS)
    for parameter in model.parameters():
        if not parameter.any():  # A fresh ControlNet adds nothing to the picture.
            parameter.data.normal_(0, 0.2)
    return model.eval()


def pipeline(controlnets, device):
    sides = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    pipe = StableDiffusionControlNetInpaintPipeline(
        vae=AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=2, **sides).eval(),
        unet=UNet2DConditionModel(up_block_types=("UpBlock2D", "UpBlock2D"), **BLOCKS).eval(),
        controlnet=controlnets,
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
        **dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor")),
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device)


def picture(pipe, seed, size=(8, 8), scale=0.5):
    draws, count = torch.Generator().manual_seed(seed), len(getattr(pipe.controlnet, "nets", ()))
    image, *hints = torch.rand(3, 1, 3, *size, generator=draws)
    text, negative = torch.randn(2, 1, 3, 8, generator=draws)
    return pipe(
        prompt_embeds=text,
        negative_prompt_embeds=negative,
        image=image,
        mask_image=hints[0][:, :1].round(),
        control_image=hints[:count] if count else hints[0],
        controlnet_conditioning_scale=scale,
        num_inference_steps=STEPS,
        generator=draws,
        output_type="pt",
    ).images


def test_a_whole_pipeline_in_one_line_and_with_its_models_offloaded(device):
    pipe = pipeline(controlnet(), device)
    wanted, fast = picture(pipe, 0), nbtune.compile(pipe, strict=True, freeze=True)
    for number in range(3):
        torch.testing.assert_close(picture(fast, 0), wanted, atol=1e-4, rtol=0)
        if not number:
            fast.enable_model_cpu_offload(device=device)
    calls = {each.name: each.calls for each in fast.report.modules}
    assert isinstance(fast, type(pipe)) and fast.unet is pipe.unet and not fast.report.fallbacks
    assert (calls["unet"], calls["controlnet"], calls["vae.encoder"], calls["vae.decoder"]) == (STEPS, STEPS, 2, 1)
    assert fast.report.calls == {"compiled": 3 * sum(calls.values()), "eager": 0}
    assert len(fast.report.events) == len(calls) and not any("Though frozen" in note for note in fast.report.notes)


@pytest.mark.slow
@pytest.mark.parametrize("several", [False, True], ids=["one ControlNet", "a list"])
def test_parts_can_be_compiled_by_hand(several, device, launches):
    pipe = pipeline([controlnet(), controlnet()] if several else controlnet(), device)
    wanted, kinds = [picture(pipe, seed) for seed in range(2)], (type(pipe.unet), type(pipe.controlnet))
    # In the interpreter, only the smallest part is quick enough.
    pipe.unet = nbtune.compile(pipe.unet, strict=True, freeze=several)
    pipe.controlnet = nbtune.compile(pipe.controlnet, strict=True, freeze=several)
    pipe.vae.decoder = nbtune.compile(
        pipe.vae.decoder, strict=True, executor="auto" if several else executor_for(device)
    )
    for seed in range(2):
        launches.clear()
        torch.testing.assert_close(picture(pipe, seed), wanted[seed], atol=1e-4, rtol=0)
    assert len(launches) == 2 * STEPS + 1 and (all(launches) if device == "cuda" else several or launches[-1])
    assert isinstance(pipe.unet, kinds[0]) and isinstance(pipe.controlnet, kinds[1])
    assert pipe.unet.config.in_channels == 4 and pipe.device.type == device and pipe.components["unet"] is pipe.unet
    assert not [each for part in (pipe.unet, pipe.controlnet, pipe.vae.decoder) for each in part.report.fallbacks]


@pytest.mark.slow
def test_a_third_and_fourth_resolution_and_scale_need_no_tracing(device, traces):
    pipe = pipeline(controlnet(), device)
    requests = [((8, 16), 0.5), ((16, 24), 0.8), ((24, 24), 0.3), ((40, 16), 1.0)]
    wanted = [picture(pipe, 0, *each) for each in requests]
    pipe.unet = nbtune.compile(pipe.unet, strict=True, compile_after=0)
    pipe.controlnet = nbtune.compile(pipe.controlnet, strict=True, compile_after=0)
    counts = []
    for request, right in zip(requests, wanted, strict=True):
        torch.testing.assert_close(picture(pipe, 0, *request), right, atol=1e-4, rtol=0)
        counts.append(len(traces))
    assert counts[1] == counts[3]
    for part in (pipe.unet, pipe.controlnet):
        assert part.report.calls == {"compiled": 4 * STEPS, "eager": 0} and not part.report.fallbacks


def test_a_tuned_part_keeps_its_output_class_and_saves_as_it_did(tmp_path):
    pipe = pipeline(controlnet(), "cpu")
    wanted, eager = picture(pipe, 0), pipe.unet
    pipe.unet = nbtune.autotune(pipe.unet, trials=2, strict=True, freeze=True, config=tmp_path / "tuned.json")
    torch.testing.assert_close(picture(pipe, 0), wanted, atol=1e-4, rtol=0)
    assert pipe.unet.report.trials and (tmp_path / "tuned.json").exists()
    pipe.save_pretrained(tmp_path / "pipe")
    assert UNet2DConditionModel.from_pretrained(tmp_path / "pipe" / "unet").config.cross_attention_dim == 8
    assert '"UNet2DConditionModel"' in (tmp_path / "pipe" / "model_index.json").read_text()
    inputs = torch.randn(1, 4, 4, 4), 7, torch.randn(1, 3, 8)
    assert type(nbtune.compile(eager, inputs, strict=True, freeze=True)(*inputs)) is type(eager(*inputs))
