"""One workload's model in a measuring process, and how calls of it are timed and checked."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from autotune.measure.timing import latency_ms, time_calls
from benchmarks.processes import Step, Turns
from benchmarks.workloads import find_workload
from compiler.support.memory import recover_memory
from compiler.support.structure import tensors_in
from compiler.verify.accuracy import Verdict, judge, reference_dtype
from compiler.verify.reference import Upcasting


class Subject:
    def __init__(self, workload: str, device: str, turns: Turns) -> None:
        self.device = torch.device(device)
        self.turns = turns
        self.model, self.make_inputs = find_workload(workload)(device)
        self.inputs = self.make_inputs()

    def enter(self, step: Step) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.turns.enter(step)

    def release_memory(self) -> None:
        recover_memory(self.device)

    def time(self, **models: Callable[..., Any]) -> dict[str, float]:
        """`NAME_ms` and `NAME_latency_ms` for each, from interleaved rounds."""
        calls: dict[str, Callable[[], Any]] = {name: partial(model, *self.inputs) for name, model in models.items()}
        for call in calls.values():
            for _ in range(3):  # Inductor records its CUDA graph in the second call, and replays it from the third.
                call()
        figures = {f"{name}_ms": timing.ms for name, timing in time_calls(calls, self.device).items()}
        return figures | {f"{name}_latency_ms": latency_ms(call, self.device) for name, call in calls.items()}

    def check(self, fast: Callable[..., Any]) -> Verdict:
        """Measure the error on inputs that the compiler never saw, so that a stale or reused answer shows."""
        return check(self.model, fast, self.make_inputs())


def check(model: torch.nn.Module, fast: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Verdict:
    ours, eager = tensors_in(fast(*inputs)), tensors_in(model(*inputs))
    with Upcasting(reference_dtype([tensor.dtype for tensor in (*model.parameters(), *inputs)])):
        reference = tensors_in(model(*inputs))
    return judge(ours, eager, reference)
