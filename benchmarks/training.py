"""`python -m benchmarks.training`: times a whole optimiser step of float32 weights under bfloat16 autocast."""

import argparse
import copy
import pkgutil
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import nbtune
from autotune.measure.timing import time_calls
from benchmarks.processes import Step, Task, Turns
from benchmarks.profiling import kernel_times
from benchmarks.results import Results, add_run_options, provenance, short_name
from compiler.capture.tracing_private import on_compile_end
from compiler.ir.device import describe
from compiler.support.errors import UsageError, summarize

_STEPS, _BATCHES = 50, 4
_LOSS_GAP = 0.05  # Of the first loss. Rounding alone lets two runs drift apart.
_TOP_KERNELS = 30


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    batch: Callable[[], tuple[Tensor, Tensor]]
    """New inputs and their classes."""
    optimizer: Callable[[Any], torch.optim.Optimizer]


def _resnet50() -> Workload:
    from torchvision.models import resnet50

    model = resnet50()
    for name, norm in model.named_modules():
        if name.endswith("bn3"):  # With full-sized branches, rounding alone changes the first gradients entirely.
            nn.init.constant_(norm.weight, 0.1)
    sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    return Workload(model, lambda: (torch.randn(32, 3, 224, 224), torch.randint(1000, (32,))), sgd)


def _bert() -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    model, adam = BertForSequenceClassification(BertConfig(num_labels=8)), partial(torch.optim.AdamW, lr=2e-5)
    return Workload(model, lambda: (torch.randint(1, 30000, (32, 128)), torch.randint(8, (32,))), adam)


WORKLOADS = {"resnet50-b32": _resnet50, "bert-b32": _bert}


def _find(name: str) -> Callable[[], Workload]:
    try:
        return WORKLOADS.get(name) or pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        known = ", ".join(WORKLOADS)
        raise UsageError(f"Cannot load {name!r} ({summarize(error)}). Use MODULE:FUNCTION, or: {known}.") from None


class _Trainer:
    def __init__(self, model: Any, workload: Workload, batches: list[tuple[Tensor, Tensor]]) -> None:
        self.model, self._batches, self._optimizer = model, batches, workload.optimizer(model.parameters())
        self.device = batches[0][0].device

    def backward(self, number: int = 0) -> Tensor:
        inputs, classes = self._batches[number % _BATCHES]
        self._optimizer.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16):
            result = self.model(inputs)
            loss = nn.functional.cross_entropy(getattr(result, "logits", result), classes)
        loss.backward()
        return loss.detach()

    def step(self, number: int = 0) -> Tensor:
        loss = self.backward(number)
        self._optimizer.step()
        return loss

    def gradient(self) -> Tensor:
        torch.manual_seed(1)
        self.backward(1)
        return torch.cat([each.grad.flatten() for each in self.model.parameters() if each.grad is not None])

    def losses(self) -> list[float]:
        torch.manual_seed(2)
        return torch.stack([self.step(number) for number in range(_STEPS)]).tolist()

    def wait_for(self, turns: Turns) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        turns.enter(Step.TIME)


def _load(name: str, device: str) -> tuple[Workload, list[tuple[Tensor, Tensor]]]:
    torch.manual_seed(0)
    workload = _find(name)()
    workload.model.to(device).train()
    batches = [workload.batch() for _ in range(_BATCHES)]
    return workload, [(inputs.to(device), classes.to(device)) for inputs, classes in batches]


def _times(**trainers: _Trainer) -> dict[str, float]:
    """The time of a whole step, and of its forward and backward pass alone."""
    calls: dict[str, Callable[[], Any]] = {f"{name}_ms": each.step for name, each in trainers.items()}
    calls |= {f"{name}_passes_ms": each.backward for name, each in trainers.items()}
    timings = time_calls(calls, next(iter(trainers.values())).device, rounds=5, round_seconds=0.12)
    return {name: timing.ms for name, timing in timings.items()}


def measure_ours(job: tuple[str, argparse.Namespace], turns: Turns) -> None:
    name, options = job
    workload, batches = _load(name, options.device)
    eager, began = _Trainer(copy.deepcopy(workload.model), workload, batches), turns.clock()
    with torch.autocast(options.device, torch.bfloat16):
        fast = nbtune.compile(workload.model, batches[0][0], disable=options.disable)
    ours, report = _Trainer(fast, workload, batches), fast.report.to_dict()
    told = ("error", "eager_error", "triton_kernels", "library_calls", "notes", "fallbacks", "mode")
    turns.record(nbtune_first_call_seconds=turns.clock() - began, **{key: report[key] for key in told})
    theirs = eager.gradient()
    turns.record(gradient_gap=float((ours.gradient() - theirs).norm() / theirs.norm()))
    losses, eager_losses = ours.losses(), eager.losses()
    gap = statistics.fmean(abs(mine - other) for mine, other in zip(losses, eager_losses, strict=True))
    turns.record(losses=losses, eager_losses=eager_losses, loss_gap=gap / eager_losses[0])
    ours.wait_for(turns)
    turns.record(**_times(eager=eager, nbtune=ours))
    if options.profile:
        times, launches = kernel_times(ours.step, ours.device)
        top = [{"name": name, "count": launches[name], "us": us} for name, us in list(times.items())[:_TOP_KERNELS]]
        turns.record(profile={"total_us": sum(times.values()), "kernels": top})


def measure_inductor(job: tuple[str, argparse.Namespace], turns: Turns) -> None:
    """At its best, as in `benchmarks.inductor`: with CUDA graphs, channels-last weights and cuDNN's own search."""
    workload, batches = _load(job[0], job[1].device)
    torch.backends.cudnn.benchmark = True
    model = workload.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    began, trainer = turns.clock(), _Trainer(torch.compile(model, mode="reduce-overhead"), workload, batches)
    on_compile_end(lambda event: turns.enter(Step.TIME))  # Its first run times kernels, which a busy GPU would spoil.
    trainer.step()
    trainer.wait_for(turns)
    turns.record(inductor_first_call_seconds=turns.clock() - began)
    for _ in range(3):  # It records its CUDA graphs in the second step.
        trainer.step()
    turns.record(**_times(inductor=trainer))


def _problems(entry: dict[str, Any]) -> list[str]:
    found = [f"{name} failed: {reason}" for name, reason in entry.get("failures", {}).items()]
    if entry.get("mode") == "eager":
        found.append("the model ran eagerly")
    if "loss_gap" in entry and (entry["loss_gap"] is None or entry["loss_gap"] > _LOSS_GAP):
        found.append("the losses do not follow eager's")
    if "gradient_gap" in entry and (entry["gradient_gap"] is None or entry["gradient_gap"] > 3 * entry["eager_error"]):
        found.append("the gradients are further from eager's than eager's own error explains")
    return found


def _show(name: str, entry: dict[str, Any]) -> None:
    figures = [f"{key} {value:.3g}" for key, value in sorted(entry.items()) if isinstance(value, float | int)]
    print(name, *figures, *entry.get("notes", ()), *entry.get("fallbacks", ()), sep="\n  ")
    for kernel in entry.get("profile", {}).get("kernels", ()):
        print(f"  {kernel['us']:8.0f} us {kernel['count']:4.0f} x {kernel['name']}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"MODULE:FUNCTION, or any of {', '.join(WORKLOADS)} (all)")
    add("--inductor", action="store_true", help="time torch.compile too")
    add("--profile", action="store_true", help="give the kernels that take most of our step")
    add("--disable", action="append", default=[], metavar="FUSION", help="leave a fusion off")
    add_run_options(parser)
    options = parser.parse_intermixed_args(argv)
    names, device = options.names or list(WORKLOADS), describe(torch.device(options.device))
    try:
        for name in names:
            _find(name)
        results = Results(options.output / f"{short_name(device)}-training.json", device, provenance(options.commit))
    except (UsageError, OSError) as error:
        parser.exit(2, f"{error}\n")
    rivals = {"nbtune": "measure_ours"} | ({"inductor": "measure_inductor"} if options.inductor else {})
    results.run(
        [
            Task(name, rival, f"benchmarks.training:{function}", (name, options), options.timeout)
            for name in names
            for rival, function in rivals.items()
        ]
    )
    for name, entry in results.measured.items():
        _show(name, entry)
    problems = [f"{name}: {problem}" for name, entry in results.measured.items() for problem in _problems(entry)]
    print(*problems, f"Wrote {results.path}", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
