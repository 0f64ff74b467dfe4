"""`python -m benchmarks.generation`: tokens a second from transformers' `generate()`, greedy, at batch 1."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

import nbtune
from autotune.measure.timing import time_calls
from benchmarks.processes import Step, Task, Turns
from benchmarks.results import Results, add_run_options, provenance, short_name
from benchmarks.subject import Subject
from benchmarks.workloads import find_workload
from compiler.capture.tracing_private import on_compile_end
from compiler.frontend import controller_of
from compiler.ir.device import describe
from compiler.support.errors import UsageError

_STATIC = {"cache_implementation": "static"}


def _generate(model: Any, subject: Subject, tokens: int, **options: Any) -> torch.Tensor:
    [prompt] = subject.inputs
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    greedy = {"do_sample": False, "use_cache": True, "pad_token_id": 0, "attention_mask": torch.ones_like(prompt)}
    return model.generate(prompt, **lengths, **greedy, **options)[:, prompt.shape[1] :]


def _rate(model: Any, subject: Subject, tokens: int, **options: Any) -> float:
    """The prompt's own pass counts too."""
    subject.enter(Step.TIME)
    calls = {"text": lambda: _generate(model, subject, tokens, **options)}
    return 1e3 * tokens / time_calls(calls, subject.device, rounds=5)["text"].ms


def measure_ours(options: argparse.Namespace, turns: Turns) -> None:
    subject, tokens = Subject(options.name, options.device, turns), options.tokens
    fast = nbtune.compile(subject.model, freeze=True, strict=True)
    ours = _generate(fast, subject, tokens, **_STATIC)
    theirs = _generate(subject.model, subject, tokens, **_STATIC, disable_compile=True)
    _generate(subject.model, subject, tokens)  # Its attention is slow the first time that it meets each length.
    turns.record(
        # With random weights the best two logits are often within rounding, and all that follows then differs.
        equal_tokens=int((ours == theirs).all(0).cumprod(0).sum()),
        plans=[asdict(plan) for plan in controller_of(fast).plans],
        notes=fast.report.notes,
        nbtune_tokens_per_s=_rate(fast, subject, tokens, **_STATIC),
        eager_tokens_per_s=_rate(subject.model, subject, tokens),
    )


def measure_inductor(options: argparse.Namespace, turns: Turns) -> None:
    """Given a static cache on a GPU, transformers compiles the decoding step itself, with CUDA graphs."""
    subject = Subject(options.name, options.device, turns)
    on_compile_end(lambda event: turns.enter(Step.TIME))
    _generate(subject.model, subject, options.tokens, **_STATIC)
    turns.record(inductor_tokens_per_s=_rate(subject.model, subject, options.tokens, **_STATIC))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.generation", description=__doc__)
    add = parser.add_argument
    add("name", nargs="?", default="llama135m-b1", help="a workload that is a causal language model (llama135m-b1)")
    add("--tokens", type=int, default=64, help="new tokens in each text (64)")
    add("--inductor", action="store_true", help="time torch.compile too")
    add_run_options(parser)
    options = parser.parse_args(argv)
    device = describe(torch.device(options.device))
    try:
        find_workload(options.name)
        if options.inductor and not device.is_gpu:
            raise UsageError("transformers turns to Inductor only on a GPU. Leave out --inductor.")
        results = Results(options.output / f"{short_name(device)}-generation.json", device, provenance(options.commit))
    except (UsageError, OSError) as error:
        parser.exit(2, f"{error}\n")
    results.add(options.name, {"tokens": options.tokens})
    rivals = {"nbtune": "measure_ours"} | ({"inductor": "measure_inductor"} if options.inductor else {})
    tasks = [
        Task(options.name, rival, f"benchmarks.generation:{function}", options, options.timeout)
        for rival, function in rivals.items()
    ]
    results.run(tasks)
    entry = results.measured[options.name]
    print(*(f"{key}: {value}" for key, value in entry.items() if value is not None), f"Wrote {results.path}", sep="\n")
    return int("failures" in entry)


if __name__ == "__main__":
    sys.exit(main())
