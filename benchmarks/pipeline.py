"""`python -m benchmarks.pipeline`: a picture from Stable Diffusion 1.5's inpainting pipeline with a ControlNet."""

import argparse
import pkgutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import nbtune
from autotune.measure.timing import time_calls
from benchmarks.job import caches_in
from benchmarks.processes import Step, Task, Turns
from benchmarks.results import add_run_options, open_results
from compiler.engine.background import background

Job = tuple[str, argparse.Namespace, Path]
"""The part, the options, and a folder that the parts share."""
Painting = tuple[Any, Callable[[Any], Any]]
"""A pipeline, and what has it make a picture as an array."""

_NAME = "sd15-inpaint-controlnet"
_PARTS = ("cold", "warm", "tuned")
_MODES = ("default", "reduce-overhead")
_MB = 1 << 20


def inpainting(device: torch.device) -> Painting:
    """Random weights in float16, 1024 by 744 pixels, 20 steps with guidance."""
    import diffusers
    import PIL.Image
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "cat": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    text = transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    sides = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    with device:
        models = {
            "vae": diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **sides),
            "text_encoder": transformers.CLIPTextModel(text),
            "unet": diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
            "controlnet": diffusers.ControlNetModel(cross_attention_dim=768),
        }
    for each in models["controlnet"].parameters():
        if not each.any():  # A fresh ControlNet adds nothing to the picture.
            each.data.normal_(0, 0.01)
    pipe = diffusers.StableDiffusionControlNetInpaintPipeline(
        **{name: each.eval().half() for name, each in models.items()},
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=77),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    image, hint, mask = (
        PIL.Image.fromarray(each.numpy()) for each in torch.randint(256, (3, 744, 1024, 3), dtype=torch.uint8)
    )

    def paint(pipe: Any) -> Any:
        draws = torch.Generator(device).manual_seed(0)
        return pipe("a cat", image, mask, hint, num_inference_steps=20, generator=draws, output_type="np").images

    return pipe, paint


def _painting(options: argparse.Namespace) -> Painting:
    torch.manual_seed(0)
    painting: Painting = pkgutil.resolve_name(options.pipeline)(torch.device(options.device))
    return painting


def _seconds(call: Callable[[], Any], options: argparse.Namespace) -> float:
    return time_calls({"picture": call}, torch.device(options.device), rounds=3)["picture"].ms / 1e3


def measure_ours(job: Job, turns: Turns) -> None:
    """The first picture includes `compile` and, if it is tuned, the search."""
    part, options, folder = job
    pipe, paint = _painting(options)

    def record(**figures: Any) -> None:
        turns.record(**{f"{part}_{name}": value for name, value in figures.items()})

    turns.enter(Step.TIME)
    began = turns.clock()
    if part == "tuned":
        fast = nbtune.autotune(pipe, budget=options.budget, config=folder / "tuned.json", freeze=True)
    else:
        fast = nbtune.compile(pipe, freeze=True)
    ours = paint(fast)
    record(first_seconds=turns.clock() - began, phase_seconds=fast.report.phase_seconds)
    background.wait()
    record(seconds=_seconds(lambda: paint(fast), options))
    if options.device != "cpu":
        record(peak_mb=torch.cuda.max_memory_reserved() / _MB)
    report = fast.report
    record(calls=report.calls, notes=report.notes, trials=report.trials)
    record(modules=list(map(asdict, report.modules)), fallbacks=list(map(asdict, report.fallbacks)))
    record(pixel_gap=float(abs(ours - paint(pipe)).mean()))
    if part == options.parts[-1]:
        turns.record(eager_seconds=_seconds(lambda: paint(pipe), options))


def measure_inductor(job: Job, turns: Turns) -> None:
    """The large modules, frozen, with channels-last weights and cuDNN's own search."""
    mode, options, _ = job
    pipe, paint = _painting(options)
    torch.backends.cudnn.benchmark = True
    for module in (pipe.unet, pipe.controlnet, pipe.vae.encoder, pipe.vae.decoder):
        module.forward = torch.compile(module.to(memory_format=torch.channels_last).forward, mode=mode, dynamic=False)
    # Left to guess where a step begins, CUDA graphs would overwrite the ControlNet's results with the UNet's.
    for module in (pipe.controlnet, pipe.vae.encoder, pipe.vae.decoder):
        module.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())
    began = turns.clock()
    paint(pipe)
    turns.record(**{f"inductor_{mode}_first_seconds": turns.clock() - began})
    turns.enter(Step.TIME)
    paint(pipe)  # It records the graphs of the modules that ran only once.
    turns.record(**{f"inductor_{mode}_seconds": _seconds(lambda: paint(pipe), options)})


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.pipeline", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="*", choices=_PARTS, default=_PARTS, help="in turn, each in a process, on one new cache (all)")
    add("--budget", type=float, default=60, help="seconds of tuning (60)")
    add("--inductor", action="store_true", help="time torch.compile too, with and without CUDA graphs")
    add("--pipeline", default=f"{__spec__.name}:inpainting", metavar="MODULE:FUNCTION", help="another in its place")
    add_run_options(parser)
    options = parser.parse_args(argv)
    results = open_results(parser, options, "pipeline")
    with tempfile.TemporaryDirectory() as folder:

        def task(part: str, whose: str) -> Task:
            function, seconds = f"benchmarks.pipeline:measure_{whose}", options.timeout + options.budget
            settings = caches_in(Path(folder, whose)) | {"TORCHINDUCTOR_FREEZING": str(int(whose == "inductor"))}
            return Task(_NAME, part, function, (part, options, Path(folder)), seconds, settings)

        ours = [task(part, "ours") for part in options.parts]  # Each compiles in its turn, with the machine to itself.
        results.run([*ours, *(task(mode, "inductor") for mode in _MODES if options.inductor)])
    results.show()
    return int(any("failures" in entry for entry in results.measured.values()))


if __name__ == "__main__":
    sys.exit(main())
