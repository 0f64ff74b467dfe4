"""The call that every backend makes, and what eager answers to it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from autotune.timing import Call
from compiler.accuracy import Verdict
from compiler.capture.structure import tensors_in
from compiler.device import main_device
from compiler.errors import UsageError
from compiler.module import compile_model, controller_of
from compiler.module.check import Baseline
from compiler.module.example import Example
from compiler.module.reachable import Reachable
from compiler.module.rehearsal import rewinder, rewound
from compiler.module.validation import check_ready, rejection
from compiler.settings import Settings


class Subject:
    """Whatever runs within `protected()` leaves the model, the inputs and the random state as they were."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model = controller_of(compile_model(model, Settings())).model  # Checked, and rid of any compiler.
        self.name: str = getattr(self.model, "__name__", type(self.model).__name__)
        reachable = Reachable(self.model)
        check_ready(reachable, (args, kwargs))
        kinds = {tensor.device.type for tensor in (*reachable.tensors, *tensors_in((args, kwargs)))}
        if others := kinds - {"cpu", "cuda", "meta"}:  # Offloaded weights wait on the meta device.
            raise UsageError(f"compare runs on CUDA and the CPU only, not on {min(others)}. Move the model and inputs.")
        example = Example(args, kwargs, trains=False)
        self.args, self.kwargs = example.args, example.kwargs
        with uncompiled():
            try:
                self._baseline = Baseline(self.model, example)
            except Exception as error:
                raise rejection(error, reachable, (args, kwargs)) from error
            self.is_random = self._baseline.rehearsal.torch_drew
            self._baseline.compute_reference()
        self.caveat = self._baseline.caveat
        self.is_training = any(root.training for root in reachable.roots)
        self.device = main_device(self._baseline.rehearsal.reachable.tensors)

    def protected(self) -> AbstractContextManager[None]:
        return self._baseline.rehearsal.run(silent=False)

    def repeatable(self, model: Callable[..., Any]) -> Call:
        args, kwargs = self.args, self.kwargs
        rewind = rewinder(self._baseline.changes, self._baseline.rehearsal.journal)
        return rewound(lambda: model(*args, **kwargs), rewind)

    def judge(self, model: Callable[..., Any]) -> Verdict:
        """At once, since a CUDA graph's next call overwrites its outputs."""
        return self._baseline.judge(self._baseline.run(lambda args, kwargs: model(*args, **kwargs)))


def uncompiled() -> AbstractContextManager[Any]:
    """Parts of the model may have been through `torch.compile`."""
    return torch.compiler.set_stance("force_eager")
